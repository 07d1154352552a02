"""Gives a cron expression the meaning that it has in a crontab, where Temporal's differs.

Temporal needs both day fields to match, and crontab either. When the clocks change, Temporal runs
a fixed time twice or not at all, and crontab once.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

FIVE_FIELDS = "Write five fields, like '0 9 * * mon-fri'."

_NICKNAMES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_MONTHS = ("", "jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_WEEKDAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_ZONE = re.compile(r"\s*(?:CRON_)?TZ=(\S+)")
_DAYS_AHEAD = 28 * 365  # how far ahead clock changes are allowed for
_MINUTE, _DAY = timedelta(minutes=1), timedelta(days=1)


class _Fields(NamedTuple):
    second: str
    minute: str
    hour: str
    day: str
    month: str
    weekday: str
    year: str

    @property
    def takes_either_day(self) -> bool:
        return not (self.day.startswith("*") or self.weekday.startswith("*"))

    @property
    def has_fixed_times(self) -> bool:
        return not (self.minute.startswith("*") or self.hour.startswith("*"))

    def is_due(self, time: datetime) -> bool:
        """Return whether it runs in this minute of the wall clock."""
        weekdays = {day % 7 for day in _values(self.weekday, 0, 7, _WEEKDAYS)}
        days = (time.day in _values(self.day, 1, 31), time.isoweekday() % 7 in weekdays)
        return (
            (any(days) if self.takes_either_day else all(days))
            and time.minute in _values(self.minute, 0, 59)
            and time.hour in _values(self.hour, 0, 23)
            and time.month in _values(self.month, 1, 12, _MONTHS)
            and time.year in _values(self.year, 2000, 2100)
        )


def for_temporal(cron: str, zone: str, now: datetime) -> list[str]:
    """Return Temporal's expressions for a crontab's, or raise ValueError if it is unclear.

    Temporal checks the fields' values. The caller must skip each run for which `is_repeat` is true.
    """
    fields = _parse(cron, zone)
    if fields is None:
        return [cron]
    each = [fields]
    if fields.takes_either_day:
        each = [fields._replace(weekday="*"), fields._replace(day="*")]
    expressions = [" ".join(fields) for fields in each]
    with suppress(ValueError):  # a value is malformed, and Temporal will say which
        for skipped, after in _skipped_times(ZoneInfo(zone), now) if fields.has_fixed_times else ():
            if any(map(fields.is_due, skipped)):
                expressions.append(f"{after:0 %M %H %d %m * %Y}")
    return expressions


def is_repeat(cron: str, zone: str, due_at: datetime) -> bool:
    """Return whether a run is due only because the clocks went back, and its time came again."""
    local = due_at.astimezone(ZoneInfo(zone))
    # Temporal offers a repeated time twice only west of Greenwich. Elsewhere it picks one of them.
    if not local.fold or (local.utcoffset() or timedelta()) >= timedelta():
        return False
    with suppress(ValueError):  # older versions stored expressions that are refused now
        fields = _parse(cron, zone)
        return bool(fields and fields.has_fixed_times and fields.is_due(local))
    return False


def _parse(cron: str, zone: str) -> _Fields | None:
    """Split an expression into its fields. Return None for an interval, such as `@every 6h`."""
    if named := _ZONE.match(cron):
        if named[1] != zone:
            raise ValueError(f"its zone is not {zone}. Remove it, and pass --timezone {named[1]}.")
        cron = cron[named.end() :]
    if re.match(r"[^#]*[^#\s]#", cron):
        raise ValueError(
            "# begins a comment, so it can't choose a week of the month. "
            "For the first Monday, write '0 9 */100,1-7 * mon'."
        )
    text = cron.partition("#")[0].strip()
    if text.startswith("@every"):
        return None
    words = _NICKNAMES.get(text, text).split()
    if len(words) == 5:
        words.append("*")
    elif len(words) == 6 and not re.match(r"[0-9]{4}", words[-1]):
        raise ValueError(
            f"six fields could begin with the second or end with the year. {FIVE_FIELDS}"
        )
    if len(words) not in (6, 7):
        raise ValueError(f"it is not a cron expression. {FIVE_FIELDS}")
    return _Fields(*["0", *words][-7:])


def _values(field: str, least: int, most: int, names: tuple[str, ...] = ()) -> set[int]:
    def number(word: str) -> int:
        named = (n for n, name in enumerate(names) if word and name.startswith(word[:3].lower()))
        return int(next(named, word))

    values: set[int] = set()
    for part in field.split(","):
        span, _, step = part.partition("/")
        first, _, last = (f"{least}-{most}" if span == "*" else span).partition("-")
        end = number(last) if last else most if step else number(first)
        values.update(range(number(first), min(end, most) + 1, int(step or 1)))
    return values


def _skipped_times(zone: ZoneInfo, now: datetime) -> Iterator[tuple[list[datetime], datetime]]:
    """Yield the wall-clock minutes that each coming clock change skips, and the one after them."""

    def offset(moment: datetime) -> timedelta:
        return moment.astimezone(zone).utcoffset() or timedelta()

    start = now.astimezone(UTC).replace(second=0, microsecond=0)
    for moment in (start + days * _DAY for days in range(_DAYS_AHEAD)):
        if (jump := offset(moment + _DAY) - (before := offset(moment))) > timedelta():
            while offset(moment) == before:
                moment += _MINUTE
            after = moment.astimezone(zone).replace(tzinfo=None)
            yield [after - (n + 1) * _MINUTE for n in range(jump // _MINUTE)], after
