"""Parses times as people and spreadsheets write them, and refuses any that is ambiguous."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo

from dateutil import parser

from rollout.model.errors import InputError
from rollout.model.values import parse_duration

# An earlier year is a typo, or a number that was misread as a date.
_EARLIEST_YEAR = 2000
_LONGEST = 60  # characters: room for a date in words, but not for a stray paragraph
_LIKE_THIS = "Write it like 2026-12-25T14:30:00Z."
_EPOCH = re.compile(r"([0-9]{10}(?:\.[0-9]+)?)|[0-9]{13}")  # seconds, or milliseconds
_NUMBERS_WITH_YEAR_LAST = re.compile(r"(?<![0-9:/.-])([0-9]{1,2})([/. -])([0-9]{1,2})\2([0-9]+)")
_FRACTION_OF_AN_HOUR_OR_MINUTE = re.compile(r"[T ][0-9]{1,2}(:[0-9]{2})?[.,][0-9]+(?![0-9.])", re.I)
# They differ in every field, so whatever the text leaves out shows.
_FILLERS = (datetime(2004, 1, 1, 0), datetime(2008, 3, 2, 1))  # noqa: DTZ001


def parse_time(text: str, zone: tzinfo = UTC, day_ends: bool = False) -> datetime:
    """Parse a date or a time, and return it in UTC.

    `zone` applies if the text has no offset. A date alone means the start of that day, or its end
    with `day_ends`.
    """
    try:
        time, has_hour = _read(text.strip())
        if day_ends and not has_hour:
            time += timedelta(days=1, microseconds=-1)
        if time.tzinfo is None:
            time = time.replace(tzinfo=zone)
            if time.utcoffset() != time.replace(fold=1).utcoffset():
                raise InputError(f"{text!r} falls in a clock change of {zone}. Add its offset.")
        if time.year < _EARLIEST_YEAR:
            raise InputError(f"{text!r} is before {_EARLIEST_YEAR}. Check the year.")
        return time.astimezone(UTC)
    except (ValueError, ArithmeticError):
        raise InputError(f"{text[:_LONGEST]!r} is not a date and time. {_LIKE_THIS}") from None


def parse_moment(
    text: str, now: datetime, zone: tzinfo = UTC, day_ends: bool = False, ahead: bool = False
) -> datetime:
    """Parse a time, or a duration such as `2h` that means that long ago, or that far `ahead`."""
    with suppress(ValueError):
        return now + timedelta(seconds=parse_duration(text)) * (1 if ahead else -1)
    return parse_time(text, zone, day_ends)


def _read(text: str) -> tuple[datetime, bool]:
    """Return the time, and whether the text gave a time of day."""
    if epoch := _EPOCH.fullmatch(text):
        return datetime.fromtimestamp(float(text) / (1 if epoch[1] else 1000), UTC), True
    if _FRACTION_OF_AN_HOUR_OR_MINUTE.search(text):
        raise ValueError(text)
    with suppress(ValueError):
        time = datetime.fromisoformat(text.upper().replace(" UTC", "Z"))
        return time, len(text) > len("2026-12-25")
    if len(text) > _LONGEST or (re.fullmatch(r"[0-9.,]*", text) and text.count(".") != 2):
        raise ValueError(text)
    if numbers := _NUMBERS_WITH_YEAR_LAST.search(text):
        first, second = int(numbers[1]), int(numbers[3])
        if len(numbers[4]) != 4:
            raise InputError(f"{text!r} doesn't show which number is the year. {_LIKE_THIS}")
        # Nobody puts the month first with dots.
        if numbers[2] != "." and first != second and max(first, second) <= 12:
            raise InputError(f"{text!r} could have the day or the month first. {_LIKE_THIS}")
    day_first = bool(numbers and numbers[2] == ".")
    # In GMT+2, dateutil would take the sign as POSIX does, which is backwards.
    plain = re.sub(r"(?i)(?:GMT|UTC)(?=[+-])", "", text)
    one, other = (
        parser.parse(plain, default=filler, dayfirst=day_first, tzinfos=_zone)
        for filler in _FILLERS
    )
    if one.date() != other.date() or not re.search(r"[0-9]{4}", text):
        raise ValueError(text)
    return one, one.hour == other.hour


def _zone(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:
        raise InputError(
            f"the zone {name} has more than one meaning. Write its offset, like -05:00."
        )
    return offset
