"""Lays out the columns in which an export gives each device's versions."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from rollout.model.text import printable

_READ_AT, _PREFIX, _OTHERS = "firmware_read_at", "firmware:", "firmware_others"
HEADINGS = (_READ_AT, _PREFIX, _OTHERS)  # how they begin

# Devices choose their own ids and versions. These bounds keep a row within what an import reads,
# and a cell within what a spreadsheet holds.
_MOST_COLUMNS, _LONGEST_TEXT, _LONGEST_OTHERS = 200, 256, 20_000


class VersionColumns:
    """Gives a column to each component. If there are too many, the rarest share the last one."""

    def __init__(self, devices: Sequence[Mapping[str, Any]]) -> None:
        seen = Counter(name for device in devices for name in device.get("firmware", ()))
        self._components = dict.fromkeys(sorted(n for n, _ in seen.most_common(_MOST_COLUMNS)))
        self._has_others = len(seen) > _MOST_COLUMNS
        own = [_PREFIX + _cut(name, _LONGEST_TEXT) for name in self._components]
        self.headings = [_READ_AT, *own, *[_OTHERS] * self._has_others] if seen else []

    def cells(self, device: Mapping[str, Any]) -> list[str]:
        if not self.headings:
            return []
        versions = device["firmware"]
        cells = [_cut(versions.get(name) or "", _LONGEST_TEXT) for name in self._components]
        if self._has_others:
            rest = (f"{n}={v or ''}" for n, v in versions.items() if n not in self._components)
            cells.append(_cut("; ".join(rest), _LONGEST_OTHERS))
        return [device["scanned_at"] or "", *cells]


def _cut(text: str, longest: int) -> str:
    text = printable(text)
    return text if len(text) <= longest else text[: longest - 1] + "…"
