"""Builds the pieces that all terminal views use. Names and messages are never read as markup."""

from collections.abc import Iterable, Sequence
from datetime import datetime

from rich.cells import cell_len
from rich.table import Table
from rich.text import Text

from rollout.model.text import printable
from rollout.model.values import format_duration

_MOST_IN_A_TABLE = 500  # rows; Rich takes half a millisecond for each


def plain(value: object, style: str = "") -> Text:
    """Return a value as literal text, with control characters spelled out."""
    return Text("" if value is None else printable(str(value)), style=style)


def _cell(value: object) -> Text:
    return value if isinstance(value, Text) else plain(value)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    result = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        result.add_column(plain(heading), overflow="fold")
    for row in rows:
        result.add_row(*map(_cell, row))
    return result


def listing(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table | str:
    """Return a table, or plain aligned lines if there are too many rows to lay out quickly."""
    if len(every := list(rows)) <= _MOST_IN_A_TABLE:
        return table(headings, every)
    lines = [["" if v is None else printable(str(v)) for v in row] for row in (headings, *every)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(cell + " " * (w - cell_len(cell)) for cell, w in zip(line, widths, strict=True))
        for line in lines
    )


def facts(rows: Iterable[tuple[str, object]]) -> Table:
    """Return a two-column grid of labels and values."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for label, value in rows:
        grid.add_row(plain(label), _cell(value))
    return grid


def minutes(value: float) -> str:
    return format_duration(round(value) * 60 if value >= 1 else round(value * 60))


def hours(value: float) -> str:
    return minutes(value * 60)


def age(then: datetime, now: datetime) -> str:
    """Return the time since an instant, in its largest whole unit."""
    seconds = max((now - then).total_seconds(), 0)
    unit = next((unit for unit in (86_400, 3600, 60) if seconds >= unit), 1)
    return format_duration(seconds // unit * unit)


def grouped(reasons: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """Group (name, reason) pairs by reason, with the commonest reason first."""
    groups: dict[str, list[str]] = {}
    for name, reason in reasons:
        groups.setdefault(reason, []).append(name)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))
