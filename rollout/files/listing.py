"""Reads and writes a list of devices in the inventory's own columns."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from rollout.files import ranges
from rollout.files.limits import LARGEST_TABLE, MOST_ROWS
from rollout.files.problems import Problems
from rollout.files.table import Columns, Row, read_rows
from rollout.files.text import read_bytes
from rollout.files.version_columns import HEADINGS, VersionColumns
from rollout.files.workbook import is_workbook
from rollout.model.errors import InputError
from rollout.model.platform import Kind

Devices = Sequence[Mapping[str, Any]]

REQUIRED = ("fabric", "pod", "rack", "name", "kind", "platform", "bmc")
OPTIONAL = ("node", "os", "serial")
REPEATING = ("fabric", "pod", "rack", "kind", "platform")

_ADDRESSES = ("address", "ip", "ip_address", "addr", "host", "hostname", "url")
OTHER_HEADINGS = {
    "fabric": ["fabric_name"],
    "pod": ["pod_name"],
    "rack": ["rack_name"],
    "name": ["device_name"],
    "kind": ["device_kind"],
    "platform": ["platform_name"],
    "bmc": [f"bmc_{word}" for word in _ADDRESSES],
    "node": ["node_name", "scheduler_node", "slurm_node", "kubernetes_node", "k8s_node"],
    "os": [f"os_{word}" for word in _ADDRESSES],
    "plane": ["plane_name"],
    "serial": ["serial_number", "serial_no", "serial_num", "serial_nr", "sn"],
}

# A spreadsheet runs what begins like this, unless an apostrophe comes first.
_LIKE_A_FORMULA = re.compile(r"'*[=+\-@＝＋－＠]")  # noqa: RUF001
# So that a fabric whose name begins with # can be exported, and not come back as a comment.
_LIKE_A_COMMENT = re.compile(r"'*#")


@dataclass
class Listing:
    """Holds the rows of devices to import, and the problems found in them so far."""

    rows: list[Row]
    problems: Problems
    has_pods_from_blocks: bool = False

    def take_rows(self) -> Iterator[Row]:
        """Remove and yield each row in turn, so that its memory can be used again."""
        self.rows.reverse()
        while self.rows:
            yield self.rows.pop()


def is_switch(cells: Mapping[str, str]) -> bool:
    """Return whether a row lists an Ethernet switch."""
    return cells["kind"].lower() == Kind.ETHERNET


def read_listing(path: Path, sheet: str | None = None, needs_pods: bool = True) -> Listing:
    required = [name for name in REQUIRED if needs_pods or name != "pod"]
    columns = Columns(
        required,
        ["pod", *OPTIONAL, "plane"],
        OTHER_HEADINGS,
        repeating=REPEATING,
        passed_over=HEADINGS,
        stand_ins={"bmc": {"os", "plane"}, "pod": {"plane"}},  # in a file of switches alone
    )
    raw, problems = read_bytes(path), Problems(path)
    rows = _whole(read_rows(path, raw, columns, problems, sheet), required, problems)
    if b"'" in raw and not is_workbook(raw):
        rows = ((line, {n: _unescaped(v) for n, v in cells.items()}) for line, cells in rows)
    return expanded(_with_fabrics_unescaped(rows, problems), problems)


def _whole(rows: Iterable[Row], required: list[str], problems: Problems) -> Iterator[Row]:
    """Yield the rows, unless one is a tray's and the file has only a switch's columns."""
    for line, cells in rows:
        if not ("bmc" in cells and "pod" in cells) and not is_switch(cells):
            for name in (name for name in required if name not in cells):
                raise InputError(
                    f"{problems.source}:{line}: its kind is {cells['kind'][:40]!r}, and only "
                    f"`ethernet` can do without the column {name}. Correct the kind, or add that."
                )
        yield line, cells


def expanded(rows: Iterable[Row], problems: Problems) -> Listing:
    """Expand each row that has ranges into one row per device.

    The rows are counted first, so that too many are refused quickly.
    """
    sized, devices, in_ranges = [], 0, 0
    for line, cells in rows:
        try:
            size = _size(cells) if "[" in "".join(cells.values()) else None
        except ValueError as error:
            problems.add(line, error)
            continue
        sized.append((line, cells, size))
        if (devices := devices + (size or 1)) > MOST_ROWS:
            raise InputError(
                f"{problems.source}: it stands for over {MOST_ROWS:,} devices. "
                "Check its ranges, or split it."
            )
        if size and size > 1 and (in_ranges := in_ranges + _bytes(cells, size)) > LARGEST_TABLE:
            raise InputError(
                f"{problems.source}: its ranges stand for over {LARGEST_TABLE >> 20} MiB. "
                "Check them, or split it."
            )
    listed: list[Row] = []
    for line, cells, size in sized:
        if size is None:
            listed.append((line, cells))
            continue
        values = [[v] if _stays(name, cells) else ranges.expand(v) for name, v in cells.items()]
        for each in zip(*(v * (size // len(v)) for v in values), strict=True):
            listed.append((line, dict(zip(cells, each, strict=True))))
    return Listing(listed, problems)


def _stays(column: str, cells: dict[str, str]) -> bool:
    """Return whether a cell is kept as it is. A range of pods is all one leaf's."""
    is_one_leaf = column == "pod" and is_switch(cells) and "[" not in cells["name"]
    return column == "serial" or is_one_leaf


def _size(cells: dict[str, str]) -> int:
    sizes = {name: ranges.size_of(v) for name, v in cells.items() if not _stays(name, cells)}
    for name, size in sizes.items():
        if size not in (1, sizes["name"]):
            raise ValueError(
                f"{name}: it stands for {size:,} values, and `name` for {sizes['name']:,}. "
                "Give one, or as many."
            )
    if sizes["name"] > 1 and cells.get("serial"):
        raise ValueError("serial: a range of devices can't share one. Leave it empty.")
    return sizes["name"]


def _bytes(cells: dict[str, str], size: int) -> int:
    return sum(ranges.bytes_of(value) * size // ranges.size_of(value) for value in cells.values())


def _unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _LIKE_A_FORMULA.match(cell) else cell


def _with_fabrics_unescaped(rows: Iterable[Row], problems: Problems) -> Iterator[Row]:
    for line, cells in rows:
        if (fabric := cells["fabric"]).startswith("#"):  # as when a comment's columns were moved
            fix = f"For a comment, begin the row with #. For a name, write '{fabric}."
            problems.add(line, f"fabric: it begins with #. {fix}")
            continue
        if _LIKE_A_COMMENT.match(fabric):
            cells["fabric"] = fabric[1:]
        yield line, cells


def _table(devices: Devices) -> Iterator[list[str]]:
    versions = VersionColumns(devices)
    own = [*REQUIRED, *OPTIONAL, *["plane"] * any(device.get("plane") for device in devices)]
    yield [*own, *versions.headings]
    for device in devices:
        cells = [str(device.get(name) or "") for name in own]
        if _LIKE_A_COMMENT.match(cells[0]):
            cells[0] = f"'{cells[0]}"
        # Only a device's own serial number can be unprintable, and an empty one is kept.
        yield [cell if cell.isprintable() else "" for cell in cells] + versions.cells(device)


def write_text(devices: Devices, file: IO[str], separator: str = ",") -> None:
    # Always quoted, so that a spreadsheet that expects semicolons starts no cell in mid-text.
    writer = csv.writer(file, delimiter=separator, quoting=csv.QUOTE_ALL, lineterminator="\n")
    for row in _table(devices):
        writer.writerow(f"'{cell}" if _LIKE_A_FORMULA.match(cell) else cell for cell in row)


def write_file(devices: Devices, path: Path, kind: str) -> None:
    """Write devices in the format that `kind` names: `.xlsx`, `.tsv`, or anything else for CSV."""
    if kind != ".xlsx":
        # Without a byte order mark, Excel takes UTF-8 for the local code page.
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            return write_text(devices, file, "\t" if kind == ".tsv" else ",")
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    book = Workbook(write_only=True)
    sheet = book.create_sheet("devices")
    for row in _table(devices):
        cells = [WriteOnlyCell(sheet, text) for text in row]
        for cell in cells:
            cell.data_type, cell.number_format = "s", "@"
        sheet.append(cells)
    return book.save(path)
