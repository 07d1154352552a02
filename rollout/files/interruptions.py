"""Reading interruptions from CSV or JSON Lines."""

import json
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta, tzinfo
from pathlib import Path

from rollout.files.table import Row, read_rows
from rollout.files.text import read_text
from rollout.model.errors import InputError, suggest
from rollout.model.interruptions import Interruption
from rollout.model.text import printable

_PLACES = ("pod", "node", "device")
_CLOCKS_MAY_DIFFER = timedelta(minutes=5)
_EARLIEST_YEAR = 2000
_MOST_ERRORS = 20


def parse_time(text: str, zone: tzinfo = UTC) -> datetime:
    try:
        time = datetime.fromisoformat(text.strip().upper().replace(" UTC", "Z"))
        if time.tzinfo is None:
            time = time.replace(tzinfo=zone)
            if time.utcoffset() != time.replace(fold=1).utcoffset():
                raise InputError(f"{text!r} falls in a clock change of {zone}. Add its offset.")
        if time.year < _EARLIEST_YEAR:
            raise InputError(f"{text!r} is before {_EARLIEST_YEAR}. Check the year.")
        return time.astimezone(UTC)
    except (ValueError, OverflowError):
        raise InputError(
            f"{text!r} is not an ISO 8601 time. Write it like 2026-12-25T14:30:00Z."
        ) from None


def read_interruptions(
    path: Path, pod_of: Mapping[str, Mapping[str, str]], zone: tzinfo, now: datetime
) -> list[Interruption]:
    """`pod_of` is by column, and then by name. Raises InputError with every bad line."""
    text = read_text(path)
    is_json = text.lstrip()[:1] in ("{", "[") or path.suffix.lower() in (".jsonl", ".ndjson")
    rows = _json_rows(path, text) if is_json else read_rows(path, ["time"], ["id", *_PLACES])
    found, errors = [], []
    for line, row in rows:
        try:
            found.append(_interruption(row, pod_of, zone, now))
        except InputError as error:
            errors.append(f"{path}:{line}: {error}")
    if errors:
        more = [f"{len(errors) - _MOST_ERRORS:,} more lines are bad."] * (
            len(errors) > _MOST_ERRORS
        )
        raise InputError("\n".join([*errors[:_MOST_ERRORS], *more, "Nothing was imported."]))
    return found


def _interruption(
    row: dict[str, str], pod_of: Mapping[str, Mapping[str, str]], zone: tzinfo, now: datetime
) -> Interruption:
    time = parse_time(row.get("time", ""), zone)
    if time > now + _CLOCKS_MAY_DIFFER:
        raise InputError(f"{row['time']!r} is in the future. Check --timezone.")
    column = next((column for column in _PLACES if row.get(column)), None)
    if column is None:
        raise InputError("it names no `pod`, `node` or `device`. Add one.")
    name, known = row[column], pod_of[column]
    if name not in known:
        raise InputError(f"the inventory has no {column} {name!r}. {suggest(name, known)}")
    pod = known[name]
    return Interruption(id=row.get("id") or f"{pod}@{time.isoformat()}", time=time, pod=pod)


def _json_rows(path: Path, text: str) -> Iterator[Row]:
    for line, written in enumerate(
        text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), start=1
    ):
        if not written.strip():
            continue
        try:
            row = json.loads(written, parse_int=str, parse_float=str)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            raise InputError(f"{path}:{line}: it is not a JSON object. Put one on each line.")
        yield (
            line,
            {key.lower(): printable(str(v).strip()) for key, v in row.items() if v is not None},
        )
