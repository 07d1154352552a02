"""Fits labelled rows onto one screen, dropping the least important lines first."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.text import Text

from rollout.report.text import facts

_GAP = 2


@dataclass(frozen=True)
class Row:
    label: str
    text: Text
    rank: float = 0  # rows with a higher rank are dropped first
    ticks: bool = False  # it changes with the clock alone


def all_rows(rows: Sequence[Row]) -> RenderableType:
    """Return every row, with a label only where it differs from the one above."""
    above = [None, *(row.label for row in rows)]
    return facts(
        ("" if row.label == above[n] else row.label, row.text) for n, row in enumerate(rows)
    )


@dataclass(frozen=True)
class FittedRows:
    """Renders rows within the terminal's height, ending with `overflow_hint` if any were cut."""

    rows: Sequence[Row]
    overflow_hint: str

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        indent = max(len(row.label) for row in self.rows) + _GAP
        width = max(options.max_width - indent, 1)
        wrapped = [list(row.text.wrap(console, width, overflow="fold")) for row in self.rows]
        room = options.size.height - 1  # the cursor has the last line
        is_cut = sum(map(len, wrapped)) > room
        shares = self._allocate_lines(wrapped, room - is_cut)
        above = None
        for row, lines, share in zip(self.rows, wrapped, shares, strict=True):
            if 0 < share < len(lines):
                lines[share - 1].rstrip()
                lines[share - 1].truncate(width - 1)
                lines[share - 1].append("…")
            for line in lines[:share]:
                label = "" if row.label == above else row.label
                yield Text.assemble((label.ljust(indent), "bold"), line, no_wrap=True)
                above = row.label
        if is_cut:
            yield Text(self.overflow_hint, "dim", no_wrap=True, overflow="ellipsis")

    def _allocate_lines(self, wrapped: list[list[Text]], room: int) -> list[int]:
        """Return how many lines each row gets. A row's later lines are dropped before its first."""
        claims = [
            (row.rank + line, index)
            for index, row in enumerate(self.rows)
            for line in range(len(wrapped[index]))
        ]
        shares = [0] * len(self.rows)
        for _, index in sorted(claims)[: max(room, 0)]:
            shares[index] += 1
        return shares
