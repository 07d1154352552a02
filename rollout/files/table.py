"""Reading a CSV file by its column names."""

import csv
import io
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from rollout.files.text import read_text
from rollout.model.errors import InputError

_SEPARATORS = ",;\t|"
_LINES_ABOVE_HEADER = 20

Row = tuple[int, dict[str, str]]  # its line, and its cells by column


def read_rows(path: Path, required: Sequence[str], optional: Sequence[str]) -> Iterator[Row]:
    """Other columns, blank rows, a title above the header and stray spaces are passed over."""
    lines = io.StringIO(read_text(path), newline=None).readlines()
    above, separator, header = _find_header(path, lines, required)
    columns = {name: header.index(name) for name in (*required, *optional) if name in header}
    for name in columns:
        if header.count(name) > 1:
            raise InputError(f"{path}:{above + 1}: two columns are named {name!r}. Remove one.")
    reader = csv.reader(lines[above + 1 :], delimiter=separator, skipinitialspace=True)
    line = above + 2
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            if any(cells[len(header) :]):
                raise InputError(
                    f"{path}:{line}: {len(cells)} cells under {len(header)} columns. "
                    f"Put quotes round a cell that holds {separator!r}."
                )
            cells += [""] * (len(header) - len(cells))
            if any(cells) and [cell.lower() for cell in cells] != header:
                yield line, {name: cells[index] for name, index in columns.items()}
            line = above + 2 + reader.line_num
    except csv.Error as error:
        raise InputError(f"{path}:{line}: {error}. Look for an unclosed quote.") from None


def _find_header(
    path: Path, lines: list[str], required: Sequence[str]
) -> tuple[int, str, list[str]]:
    nearest: tuple[int, list[str]] = (0, list(required))
    for index, line in enumerate(islice(lines, _LINES_ABOVE_HEADER)):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True))
            header = [cell.strip().lower() for cell in cells]
            missing = [name for name in required if name not in header]
            if not missing:
                return index, separator, header
            if len(missing) < len(nearest[1]):
                nearest = (index, missing)
    raise InputError(
        f"{path}:{nearest[0] + 1}: the header lacks {', '.join(nearest[1])}. "
        f"It needs these columns: {','.join(required)}"
    )
