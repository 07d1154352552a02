"""Reads a CSV, TSV or .xlsx file by its column names."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from rollout.files import workbook
from rollout.files.limits import MOST_ROWS
from rollout.files.problems import Problems
from rollout.files.text import decode
from rollout.files.workbook import DateCell, Records
from rollout.model.errors import InputError, suggest

_SEPARATORS = ",;\t|"
# How far down to look for the header: room for a title and notes, without scanning a whole file.
_LINES_ABOVE_HEADER = 20
_FAILED_FORMULAS = frozenset({"#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#SPILL!"})

Row = tuple[int, dict[str, str]]  # its line, and its cells by column


def column_name(heading: str) -> str:
    """Normalize a heading, so that `OOB IP`, `oob-ip` and `oob_ip` are the same name."""
    return re.sub(r"[\W_]+", "_", heading.casefold()).strip("_")


@dataclass(frozen=True)
class Columns:
    required: Sequence[str]
    optional: Sequence[str] = ()
    also_called: Mapping[str, str] = field(default_factory=dict)
    times: Sequence[str] = ()  # those that may hold a spreadsheet's dates
    if_lacking: str = ""

    def named(self, cells: list[str]) -> list[str]:
        names = [column_name(cell) for cell in cells]
        other = self.also_called
        return [other[n] if n in other and other[n] not in names else n for n in names]


@dataclass
class _Candidate:
    """Holds one way to read a file: from one of its sheets, or with one separator."""

    name: str
    records: Records
    line: int = 1
    header: list[str] = field(default_factory=list)
    missing: Sequence[str] = ()

    def seek_header(self, columns: Columns) -> None:
        """Read up to and including the header. If there is none, remember the closest line."""
        self.missing = columns.required
        for line, cells in islice(self.records, _LINES_ABOVE_HEADER):
            names = columns.named(cells)
            missing = [name for name in columns.required if name not in names]
            if len(missing) < len(self.missing):
                self.line, self.header, self.missing = line, names, missing
            if not missing:
                return


def read_rows(
    path: Path, raw: bytes, columns: Columns, problems: Problems, sheet: str | None = None
) -> Iterator[Row]:
    """Yield each row's line number and cells, and add the bad rows to `problems`.

    Other columns, blank rows, a title above the header and stray spaces are ignored.
    """
    is_workbook = workbook.is_workbook(raw)
    if sheet and not is_workbook:
        raise InputError(f"--sheet {sheet}: {path} is not an .xlsx file. Drop the option.")
    candidate = (
        _of_workbook(path, raw, columns, sheet) if is_workbook else _of_text(path, raw, columns)
    )
    header = candidate.header
    if candidate.missing:
        raise InputError(
            f"{path}:{candidate.line}: the header lacks {', '.join(candidate.missing)}. "
            + (columns.if_lacking or f"It needs these columns: {','.join(columns.required)}")
        )
    wanted = {n: header.index(n) for n in (*columns.required, *columns.optional) if n in header}
    for name in wanted:
        if header.count(name) > 1:
            raise InputError(
                f"{path}:{candidate.line}: two columns are named {name!r}. Remove one."
            )
    first = columns.required[0]
    for line, cells in candidate.records:
        if not is_workbook and any(cells[len(header) :]):
            fix = f"Put quotes round a cell that holds {candidate.name!r}."
            problems.add(line, f"{len(cells)} cells under {len(header)} columns. {fix}")
            continue
        cells += [""] * (len(header) - len(cells))
        row = {name: cells[index] for name, index in wanted.items()}
        if not any(row.values()):
            continue
        if row[first][:1].casefold() == first[0] and columns.named(cells)[: len(header)] == header:
            continue  # the header again, where files were joined
        if is_workbook or not _FAILED_FORMULAS.isdisjoint(cells):
            for problem in _mangled(row, columns):
                problems.add(line, problem)
        if line not in problems.lines:
            yield line, row


def _mangled(row: dict[str, str], columns: Columns) -> Iterator[str]:
    for name, cell in row.items():
        if cell in _FAILED_FORMULAS:
            yield f"{name}: its formula failed with {cell}. Fix it."
        elif isinstance(cell, DateCell) and name not in columns.times:
            yield f"{name}: the spreadsheet made it the date {cell}. Format the column as text."


def _of_workbook(path: Path, raw: bytes, columns: Columns, sheet: str | None) -> _Candidate:
    sheets = workbook.sheets(path, raw)
    if sheet and sheet not in sheets:
        raise InputError(f"--sheet {sheet}: {path} has no such sheet. {suggest(sheet, sheets)}")
    candidates = [_Candidate(name, rows) for name, rows in sheets.items() if sheet in (None, name)]
    for candidate in candidates:
        candidate.seek_header(columns)
    if len(fitting := [each.name for each in candidates if not each.missing]) > 1:
        raise InputError(
            f"{path}: the sheets {', '.join(fitting)} all have the header. Name one with --sheet."
        )
    nothing = _Candidate("", iter(()), missing=columns.required)
    return min(candidates, key=lambda each: len(each.missing), default=nothing)


def _of_text(path: Path, raw: bytes, columns: Columns) -> _Candidate:
    lines = text_lines(path, raw)
    candidates = []
    for separator in _SEPARATORS:
        # Line by line, since a title may hold a quote that is never closed.
        heads = (
            (line, next(csv.reader([text[:100_000]], delimiter=separator, skipinitialspace=True)))
            for line, text in enumerate(lines, start=1)
        )
        candidates.append(candidate := _Candidate(separator, heads))
        candidate.seek_header(columns)
    best = min(candidates, key=lambda each: len(each.missing))
    best.records = _records(path, lines, best.line, best.name, len(best.header))
    return best


def text_lines(path: Path, raw: bytes) -> list[str]:
    text = decode(path, raw)
    if max(text.count("\n"), text.count("\r")) > MOST_ROWS:
        raise InputError(f"{path}: it has over {MOST_ROWS:,} lines. Split it.")
    return io.StringIO(text, newline=None).readlines()


def _records(
    path: Path, lines: list[str], header_line: int, separator: str, columns: int
) -> Records:
    reader = csv.reader(lines[header_line:], delimiter=separator, skipinitialspace=True)
    line = header_line + 1
    unclosed = "Look for an unclosed quote."
    try:
        for cells in reader:
            after = header_line + 1 + reader.line_num
            if after - line > 1 and _swallows_rows(lines[line - 1 : after - 1], separator, columns):
                raise InputError(f"{path}:{line}: a cell runs on to line {after - 1}. {unclosed}")
            yield line, [cell.strip() for cell in cells]
            line = after
    except csv.Error as error:
        raise InputError(f"{path}:{line}: {error}. {unclosed}") from None


def _swallows_rows(lines: list[str], separator: str, columns: int) -> bool:
    """Return whether a cell that spans these lines looks like rows caught by a stray quote."""
    like_rows = sum(line.count(separator) >= max(columns - 1, 1) for line in lines)
    return like_rows > 1 or "".join(lines).count('"') % 2 == 1
