"""Reads a CSV, TSV or .xlsx file by its column names."""

import csv
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

from rollout.files import workbook
from rollout.files.limits import LONGEST_ROW
from rollout.files.problems import Problems
from rollout.files.text import Lines
from rollout.files.workbook import DateCell, Records
from rollout.model.errors import InputError, suggest
from rollout.model.text import count, some

_SEPARATORS = ",;\t|"
# How far down to look for the header: room for a title and notes, without scanning a whole file.
_LINES_ABOVE_HEADER = 20
_COMMENTS_ABOVE_HEADER = 200
_MOST_COLUMNS_NAMED = 100
_FAILED_FORMULAS = ("#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#SPILL!")
_IS_FAILED = frozenset(_FAILED_FORMULAS)

Row = tuple[int, dict[str, str]]  # its line, and its cells by column


@lru_cache(maxsize=1024)
def column_name(heading: str) -> str:
    """Normalize a heading, so that `OOB IP`, `oob-ip` and `oob_ip` are the same name."""
    return re.sub(r"[\W_]+", "_", heading.casefold()).strip("_")


@dataclass(frozen=True)
class Columns:
    required: Sequence[str]
    optional: Sequence[str] = ()
    also_called: Mapping[str, Sequence[str]] = field(default_factory=dict)  # the best name first
    times: Sequence[str] = ()  # those that may hold a spreadsheet's dates
    repeating: Sequence[str] = ()  # those with few values, which the rows share to save memory
    comment: str = "#"  # what a row that is a comment begins with
    if_lacking: str = ""
    passed_over: tuple[str, ...] = ()  # how the headings begin that are left out with no warning
    # A required column may be left out of a file that has one of these others.
    stand_ins: Mapping[str, set[str]] = field(default_factory=dict)

    def missing_from(self, names: Sequence[str]) -> list[str]:
        missing = [name for name in self.required if name not in names]
        is_lacking = any(self.stand_ins.get(name, set()).isdisjoint(names) for name in missing)
        return missing if is_lacking else []

    def named(self, cells: list[str]) -> list[str]:
        """Return the column that each heading stands for. Separators in a heading don't count."""
        names = [column_name(cell) for cell in cells]
        joined = [name.replace("_", "") for name in names]
        own = (*self.required, *self.optional)
        for column in (column for column in own if column not in names):
            others = (other for other in self.also_called.get(column, ()) if other not in own)
            spellings = (each.replace("_", "") for each in (column, *others))
            if found := next((each for each in spellings if each in joined), None):
                pairs = zip(names, joined, strict=True)
                names = [column if j == found and n not in own else n for n, j in pairs]
        return names

    def is_comment(self, start: str) -> bool:
        return start.startswith(self.comment) and not start.startswith(_FAILED_FORMULAS)


@dataclass
class _Candidate:
    """Holds one way to read a file: from one of its sheets, or with one separator."""

    name: str
    records: Records
    line: int = 1
    headings: list[str] = field(default_factory=list)  # as written
    missing: Sequence[str] = ()

    def seek_header(self, columns: Columns) -> None:
        """Skip to just after the header. If there is none, remember the closest line.

        A comment serves as the header only if no other line does.
        """
        self.missing = columns.required
        seen, comments = [], 0
        for line, cells in islice(self.records, _LINES_ABOVE_HEADER + _COMMENTS_ABOVE_HEADER):
            seen.append((line, cells))
            names, is_comment = columns.named(cells), columns.is_comment("".join(cells[:1]))
            missing = columns.missing_from(names)
            is_header = not missing and not is_comment
            if is_header or len(missing) < len(self.missing):
                self.line, self.headings, self.missing = line, cells, missing
            comments += is_comment
            if is_header or len(seen) - comments == _LINES_ABOVE_HEADER:
                break
        self.records = chain([each for each in seen if each[0] > self.line], self.records)


def read_rows(
    path: Path, raw: bytes, columns: Columns, problems: Problems, sheet: str | None = None
) -> Iterator[Row]:
    """Yield each row's line number and cells, and add the bad rows to `problems`.

    Blank rows, a title above the header and stray spaces are ignored. Other columns and comments
    are left out too, and `problems` gets a warning about them.
    """
    is_workbook = workbook.is_workbook(raw)
    if sheet and not is_workbook:
        raise InputError(f"--sheet {sheet}: {path} is not an .xlsx file. Drop the option.")
    candidate = (
        _of_workbook(path, raw, columns, sheet) if is_workbook else _of_text(path, raw, columns)
    )
    header = columns.named(candidate.headings)
    wanted = _positions(f"{path}:{candidate.line}", header, candidate.missing, columns)
    first, repeating = columns.required[0], [n for n in columns.repeating if n in wanted]
    unread = {i: h.strip() for i, h in enumerate(candidate.headings) if i not in wanted.values()}
    untitled = [index for index, heading in unread.items() if not heading]
    titles = {first, candidate.headings[wanted[first]].strip().casefold()}
    comments = []
    for line, cells in candidate.records:
        if cells and columns.is_comment(cells[0]):
            comments.append(line)
            continue
        is_too_wide = any(cells[len(header) :])
        if is_too_wide and not is_workbook:
            fix = f"Put quotes round a cell that holds {candidate.name!r}."
            problems.add(line, f"{len(cells)} cells under {len(header)} columns. {fix}")
            continue
        cells += [""] * (len(header) - len(cells))
        row = {name: cells[index] for name, index in wanted.items()}
        if not any(row.values()):
            continue
        if row[first].casefold() in titles and columns.named(cells)[: len(header)] == header:
            continue  # the header again, where files were joined
        for index in chain(untitled, range(len(header), len(cells)) if is_too_wide else ()):
            if cells[index]:
                unread[index] = f"column {index + 1}, which has no heading"
        if is_workbook or not _IS_FAILED.isdisjoint(cells):
            for problem in _mangled(row, columns):
                problems.add(line, problem)
        if line not in problems.lines:
            for name in repeating:
                row[name] = sys.intern(row[name])
            yield line, row
    unexpected = [h for h in unread.values() if h and not h.lower().startswith(columns.passed_over)]
    problems.warnings += _left_out(path, unexpected, comments, columns)


def _positions(
    place: str, header: list[str], missing: Sequence[str], columns: Columns
) -> dict[str, int]:
    """Return where each column is in the header, or raise InputError."""
    if missing:
        raise InputError(
            f"{place}: the header lacks {', '.join(missing)}. "
            + (columns.if_lacking or f"It needs these columns: {','.join(columns.required)}")
        )
    wanted = {n: header.index(n) for n in (*columns.required, *columns.optional) if n in header}
    for name in wanted:
        if header.count(name) > 1:
            raise InputError(f"{place}: two columns are named {name!r}. Remove one.")
    return wanted


def _left_out(
    path: Path, headings: list[str], comments: list[int], columns: Columns
) -> Iterator[str]:
    if headings:
        known = ", ".join(dict.fromkeys([*columns.required, *columns.optional]))
        yield (
            f"{path}: these columns were not read: {some(headings, _MOST_COLUMNS_NAMED)}. "
            f"The columns that rollout reads are {known}."
        )
    if comments:
        yield (
            f"{path}:{comments[0]}: a row that begins with # is a comment. "
            f"rollout skipped {count(len(comments), 'such row')}."
        )


def _mangled(row: dict[str, str], columns: Columns) -> Iterator[str]:
    for name, cell in row.items():
        if cell in _IS_FAILED:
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
    lines = Lines(path, raw)
    candidates = []
    for separator in _SEPARATORS:
        # Line by line, since a title may hold a quote that is never closed.
        heads = (
            (line, next(csv.reader([text], delimiter=separator, skipinitialspace=True)))
            for line, text in enumerate(lines, start=1)
        )
        candidates.append(candidate := _Candidate(separator, heads))
        candidate.seek_header(columns)
    best = min(candidates, key=lambda each: len(each.missing))
    best.records = _records(path, lines, best, columns)
    return best


def _records(path: Path, lines: Lines, header: _Candidate, columns: Columns) -> Records:
    line, unclosed = header.line + 1, "Look for an unclosed quote."
    written: list[str] = []  # the lines of the record that is being read

    def below_header() -> Iterator[str]:
        size = 0
        for text in islice(lines, header.line, None):
            if not written:
                size = 0
                text = text.removeprefix("\ufeff")  # where files were joined
                if columns.is_comment(text.lstrip(" ")):
                    text = f"{columns.comment}.\n"  # so that its quotes open no cell
            if (size := size + len(text)) > LONGEST_ROW:
                raise csv.Error(f"the row has over {LONGEST_ROW:,} characters")
            written.append(text)
            yield text

    try:
        for cells in csv.reader(below_header(), delimiter=header.name, skipinitialspace=True):
            after = line + len(written)
            if len(written) > 1 and _swallows_rows(written, header.name, len(header.headings)):
                raise InputError(f"{path}:{line}: a cell runs on to line {after - 1}. {unclosed}")
            yield line, [cell.strip() for cell in cells]
            line = after
            written.clear()
    except csv.Error as error:
        raise InputError(f"{path}:{line}: {error}. {unclosed}") from None


def _swallows_rows(lines: list[str], separator: str, columns: int) -> bool:
    """Return whether a cell that spans these lines looks like rows caught by a stray quote."""
    like_rows = sum(line.count(separator) >= max(columns - 1, 1) for line in lines)
    return like_rows > 1 or "".join(lines).count('"') % 2 == 1
