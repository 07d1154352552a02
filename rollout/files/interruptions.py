"""Reads interruptions from a table or from JSON Lines."""

import json
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta, tzinfo
from pathlib import Path

from rollout.files.limits import MOST_ROWS
from rollout.files.problems import Problems
from rollout.files.table import Columns, Row, read_rows
from rollout.files.text import Lines, read_bytes
from rollout.files.times import parse_time
from rollout.files.workbook import is_workbook
from rollout.model.errors import InputError, suggest
from rollout.model.interruptions import Interruption
from rollout.model.text import printable, some

# By column and name: the pod, and the node if there is one.
Places = Mapping[str, Mapping[str, tuple[str, str | None]]]

_PLACES = ("pod", "node", "device")
# A time this far ahead is put down to clock skew. A wrong time zone is off by much more.
_CLOCKS_MAY_DIFFER = timedelta(minutes=5)
_MOST_HINTS = 10  # each searches every name in the fleet
_COLUMNS = Columns(
    ["time"],
    ["id", *_PLACES],
    {"time": ["timestamp"]} | {place: [f"{place}_name"] for place in _PLACES},
    times=["time"],
    comment="# ",  # with the space, since a row may begin with an id such as #123
)


def read_interruptions(
    path: Path,
    places: Places,
    zone: tzinfo,
    now: datetime,
    sheet: str | None = None,
) -> tuple[list[Interruption], list[str]]:
    """Return a file's interruptions and warnings, or raise an InputError with every bad line."""
    raw, problems = read_bytes(path), Problems(path)
    is_json = path.suffix.lower() in (".jsonl", ".ndjson") or (
        not is_workbook(raw) and _first_character(Lines(path, raw)) in ("{", "[")
    )
    if is_json:
        rows = _json_rows(Lines(path, raw), problems)
    else:
        rows = read_rows(path, raw, _COLUMNS, problems, sheet)
    found: list[Interruption] = []
    unplaced: list[str] = []
    for line, row in rows:
        if len(found) == MOST_ROWS:
            raise InputError(f"{path}: it has over {MOST_ROWS:,} rows. Split it.")
        try:
            found.append(_interruption(row, places, zone, now, len(problems.lines) < _MOST_HINTS))
        except InputError as error:
            problems.add(line, error)
            continue
        if found[-1].node is None and (tray := row.get("node")):
            unplaced.append(tray)
    if unplaced:
        problems.warnings.append(
            f"{path}: {some(sorted(set(unplaced)))}: not a compute tray of the pod on its line, so "
            "the interruption counts for the pod alone. Check the name."
        )
    problems.refuse_if_any()
    return found, problems.warnings


def _first_character(lines: Lines) -> str:
    return next((line.lstrip()[0] for line in lines if line.strip()), "")


def _interruption(
    row: dict[str, str],
    places: Places,
    zone: tzinfo,
    now: datetime,
    hints: bool,
) -> Interruption:
    time = parse_time(row.get("time", ""), zone)
    if time > now + _CLOCKS_MAY_DIFFER:
        raise InputError(f"{row['time']!r} is in the future. Check --timezone.")
    column = next((column for column in _PLACES if row.get(column)), None)
    if column is None:
        raise InputError("it names no `pod`, `node` or `device`. Add one.")
    name, known = row[column], places[column]
    if name not in known:
        hint = suggest(name, known) if hints else "Check the name."
        raise InputError(f"the inventory has no {column} {name!r}. {hint}")
    pod = known[name][0]
    named = (places[each].get(row.get(each, ""), (None, None)) for each in _PLACES)
    node = next((node for its_pod, node in named if node and its_pod == pod), None)
    incident = row.get("id") or f"{pod}@{time.isoformat()}"
    return Interruption(id=incident, time=time, pod=pod, node=node)


def _json_rows(lines: Lines, problems: Problems) -> Iterator[Row]:
    for line, written in enumerate(lines, start=1):
        if not written.strip():
            continue
        try:
            row = json.loads(written, parse_int=str, parse_float=str)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            problems.add(line, "it is not a JSON object. Put one on each line.")
            continue
        yield (
            line,
            {key.lower(): printable(str(v).strip()) for key, v in row.items() if v is not None},
        )
