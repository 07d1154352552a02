"""Defines maintenance windows in local time, and works out when they are open."""

import math
import re
from collections.abc import Sequence
from datetime import UTC, date, datetime, time, timedelta
from functools import lru_cache
from itertools import product
from typing import Annotated, Self
from zoneinfo import ZoneInfo, available_timezones

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    WithJsonSchema,
    model_validator,
)

from rollout.model.errors import suggest
from rollout.model.values import FileModel, listed

_DAY_NAMES = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
DAYS = tuple(name[:3] for name in _DAY_NAMES)
_DAY_MINUTES = 24 * 60
_CLOCK = r"([0-9]{1,2}):([0-5][0-9])(?::00)?"
# Every window comes twice in this time, so one that a clock change cuts short is not the last.
_LOOK_AHEAD_DAYS = 16

Span = tuple[float, float]  # epoch seconds


def _day(text: str) -> str:
    for name in _DAY_NAMES:
        if len(text) >= 3 and name.startswith(text.lower()):
            return name[:3]
    raise ValueError(f"{text!r} is not a day. List them like [{', '.join(DAYS)}].")


def _minutes(text: object) -> int:
    clock = re.fullmatch(_CLOCK, str(text).strip())
    if not clock or (minutes := int(clock[1]) * 60 + int(clock[2])) > _DAY_MINUTES:
        raise ValueError(f"{text!r} is not a time of day. Write it like 09:00 or 17:30.")
    return minutes


def check_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        hint = suggest(name, available_timezones())
        raise ValueError(f"{name!r} is not a time zone, like America/New_York. {hint}") from None
    return name


TimeOfDay = Annotated[
    int,
    PlainValidator(_minutes),
    PlainSerializer(lambda m: f"{m // 60:02}:{m % 60:02}"),
    # YAML 1.1 reads an unquoted 17:30 as a number.
    WithJsonSchema({"type": ["string", "integer"], "pattern": f"^{_CLOCK}$"}),
]
Day = Annotated[str, AfterValidator(_day)]


class Window(FileModel):
    """Sets a time of the week when pods may be upgraded.

    `days` are the days on which it opens. If `to` is earlier than `from`, it runs past midnight.
    """

    model_config = ConfigDict(frozen=True, serialize_by_alias=True)

    days: Annotated[tuple[Day, ...], BeforeValidator(listed), Field(min_length=1)] = DAYS
    opens: TimeOfDay = Field(alias="from")
    closes: TimeOfDay = Field(alias="to")
    timezone: Annotated[str, AfterValidator(check_zone)] = "UTC"

    @model_validator(mode="after")
    def _lasts(self) -> Self:
        if self.opens == self.closes or (self.opens, self.closes) == (_DAY_MINUTES, 0):
            raise ValueError("it ends as it begins. For a whole day, write 00:00 to 24:00.")
        return self

    def on(self, day: date) -> Span:
        """Return when the window opens on this day, and when it closes."""
        closes = self.closes + (_DAY_MINUTES if self.closes < self.opens else 0)
        zone = ZoneInfo(self.timezone)
        return _instant(day, self.opens, zone), _instant(day, closes, zone)


def _instant(day: date, minutes: int, zone: ZoneInfo) -> float:
    """Return when the local clock first reads this time or later. A clock change may skip it."""
    local = datetime.combine(day, time(), zone) + timedelta(minutes=minutes)
    instant = min(local.timestamp(), local.replace(fold=1).timestamp())
    while datetime.fromtimestamp(instant, zone) < local:  # in one zone, wall clocks are compared
        instant += 60
    return instant


@lru_cache(maxsize=256)
def _spans(windows: tuple[Window, ...], today: date) -> list[Span]:
    """Return the open periods around `today`, in order, joining those that touch."""
    days = [today + timedelta(days=offset) for offset in range(-2, _LOOK_AHEAD_DAYS)]
    joined: list[Span] = []
    for opens, closes in sorted(
        window.on(day) for window in windows for day in days if DAYS[day.weekday()] in window.days
    ):
        if joined and opens <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(joined[-1][1], closes))
        else:
            joined.append((opens, closes))
    return joined


def next_start(
    windows: Sequence[Window], now: float, seconds: float, within: Sequence[Window] = ()
) -> float | None:
    """Return the first instant from `now` at which work this long fits in a window, or None.

    If `within` is given, one of those windows must be open too.
    """
    today = datetime.fromtimestamp(now, UTC).date()
    bounds = _spans(tuple(within), today) if within else [(now, math.inf)]
    for (opens, closes), (earliest, latest) in product(_spans(tuple(windows), today), bounds):
        if (start := max(opens, earliest, now)) + seconds <= min(closes, latest):
            return start
    return None
