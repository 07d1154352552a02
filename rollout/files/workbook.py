"""Reads the cells of an .xlsx file as text."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date, time
from pathlib import Path
from typing import Any

from rollout.files.limits import LARGEST_TABLE, LARGEST_WORKBOOK, LARGEST_WORKBOOK_PART, MOST_LINES
from rollout.model.errors import InputError

_ZIP, _OLD_EXCEL = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_LEAST_ROUNDED = 10**15  # a spreadsheet keeps fifteen digits
_HELD_IN_MEMORY = re.compile(r"(sharedstrings|styles|workbook|types\]|theme\d*)\.xml$|\.rels$")

Records = Iterator[tuple[int, list[str]]]  # each with its line


class DateCell(str):
    """Marks a cell that the spreadsheet stores as a date, whatever was typed into it."""


def is_workbook(raw: bytes) -> bool:
    return raw.startswith((_ZIP, _OLD_EXCEL))


def sheets(path: Path, raw: bytes) -> dict[str, Records]:
    import openpyxl

    with _refusing_damage(path):
        _check_size(path, zipfile.ZipFile(io.BytesIO(raw)).infolist())
        with warnings.catch_warnings(action="ignore"):  # about styles, which we don't read
            book = openpyxl.load_workbook(
                io.BytesIO(raw), read_only=True, data_only=True, keep_links=False
            )
        return {sheet.title: _records(path, sheet) for sheet in book.worksheets}


def _check_size(path: Path, members: list[zipfile.ZipInfo]) -> None:
    fix = "Save it as CSV, or split it."
    if sum(member.file_size for member in members) > LARGEST_WORKBOOK:
        raise InputError(f"{path}: it unpacks to over {LARGEST_WORKBOOK >> 20} MiB. {fix}")
    for member in members:
        name = member.filename.lower()
        largest = LARGEST_TABLE if "sharedstrings" in name else LARGEST_WORKBOOK_PART
        if member.file_size > largest and _HELD_IN_MEMORY.search(name):
            raise InputError(f"{path}: its {member.filename} is over {largest >> 20} MiB. {fix}")


@contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception:  # openpyxl passes on whatever its parsers raise
        raise InputError(
            f"{path}: it is not a whole .xlsx file. Save it as .xlsx or CSV, with no password."
        ) from None


def _records(path: Path, sheet: Any) -> Records:
    sheet.reset_dimensions()  # some programs state a wrong size
    with _refusing_damage(path):
        for line, row in enumerate(sheet.iter_rows(), start=1):
            if line > MOST_LINES:
                raise InputError(f"{path}: it has over {MOST_LINES:,} rows. Split it.")
            yield line, [_text(cell) for cell in row]


def _text(cell: Any) -> str:
    value = cell.value
    if value is None or isinstance(value, str):
        return (value or "").strip()
    if isinstance(value, date | time):
        return DateCell(value.isoformat())
    if isinstance(value, int | float) and not isinstance(value, bool):
        if abs(value) >= _LEAST_ROUNDED:
            return f"{value:.14E}"
        if value == int(value):  # the format 000 shows 7 as 007
            width = len(cell.number_format) if re.fullmatch("0+", cell.number_format) else 0
            return str(int(value)).zfill(width)
    return str(value)
