"""Parses and checks one row of an inventory file."""

import re
import sys
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.db.tables import IN_USE, DeviceRow, PodRow
from rollout.files.listing import REQUIRED
from rollout.model.device import OsAddress, check_address
from rollout.model.errors import suggest
from rollout.model.ethernet import SWITCH_PLATFORMS, Switch
from rollout.model.platform import Kind, Platform
from rollout.model.values import check_name

_ROUNDED = re.compile(r"[0-9][.,][0-9]+E\+[0-9]+")
_NO_SERIAL = frozenset({"n/a", "na", "-", "--", "?", "none", "null", "unknown", "tbd"})
_BROKEN_RANGE = re.compile(r"\[[0-9][^\]]*\]")
_PADDED_IPV4 = re.compile(r"(?:https?://)?(?=[0-9.]+(?:[:/ ]|$))(?:[0-9]+\.)*0[0-9]")
_KINDS = {kind.value: kind for kind in Kind}


class DeviceListing(NamedTuple):
    """Describes a device as an operator lists it."""

    name: str
    fabric: str
    pod: str
    rack: str
    kind: Kind
    bmc: str
    node: str | None
    os: str | None
    serial: str | None
    platform: str  # the platform of its pod


DEVICE_COLUMNS = DeviceListing._fields[:-1]
BATCH = 10_000  # devices read or written at once, which bounds the memory that takes


def stored_entries(session: Session) -> dict[str, DeviceListing]:
    columns = (*(getattr(DeviceRow, name) for name in DEVICE_COLUMNS), PodRow.platform)
    query = select(*columns).join(PodRow).where(IN_USE).execution_options(yield_per=BATCH)
    rows = session.connection().execute(query)
    entries, shared = {}, sys.intern  # thousands of devices have the same few values
    for name, fabric, pod, rack, kind, bmc, node, os, serial, platform in rows:
        place, node = (shared(fabric), shared(pod), shared(rack)), name if node == name else node
        entries[name] = DeviceListing(name, *place, kind, bmc, node, os, serial, shared(platform))
    return entries


def entry_of(
    cells: dict[str, str], old: DeviceListing | None, platforms: dict[str, Platform]
) -> DeviceListing:
    """Parse one row, or raise ValueError. A column that the file lacks keeps its old value."""
    kind = _KINDS.get(cells["kind"].lower())
    if kind is None and cells["kind"]:
        raise ValueError(f"kind: unknown {cells['kind']!r}. {suggest(cells['kind'], Kind)}")
    if cells["platform"].lower() in SWITCH_PLATFORMS and cells["platform"] not in platforms:
        raise ValueError(f"kind: {cells['platform']} is for Ethernet switches. Write `ethernet`.")
    check_cells(cells, old)
    assert kind  # an empty cell has just been refused
    platform = cells["platform"] if cells["platform"] in platforms else cells["platform"].lower()
    if platform not in platforms:
        raise ValueError(f"platform: unknown {cells['platform']!r}. {suggest(platform, platforms)}")
    node = cells.get("node", old and old.node) or cells["name"]
    node = cells["name"] if node == cells["name"] else node  # one copy in memory
    return DeviceListing(
        name=cells["name"],
        fabric=cells["fabric"],
        pod=cells["pod"],
        rack=cells["rack"],
        kind=kind,
        bmc=cells["bmc"],
        node=node if kind is Kind.COMPUTE else None,
        os=cells.get("os", old.os if old else None) or None,
        serial=serial_in(cells) or (old.serial if old else None),
        platform=platform,
    )


def check_cells(cells: dict[str, str], old: DeviceListing | Switch | None) -> None:
    """Raise ValueError for the first cell that is empty and must not be, or is malformed."""
    for column, value in cells.items():
        try:
            if not value:
                if column in REQUIRED:
                    raise ValueError("it is empty. Fill it in.")
            elif column in ("bmc", "os", "serial") and old and value == getattr(old, column):
                pass  # a device may report an odd serial, and older versions took odd addresses
            elif column in ("bmc", "os") and _PADDED_IPV4.match(value):
                raise ValueError(f"{value} has a number that begins with 0. Remove the padding.")
            elif column == "bmc":
                check_address(value)
            elif column == "os":
                OsAddress.check(value)
            elif column != "serial":
                if "[" in check_name(value) and _BROKEN_RANGE.search(value):
                    raise ValueError(f"{value} is not a range. Write it like n[01-18].")
            else:
                _check_serial(value)
        except ValueError as error:
            raise ValueError(f"{column}: {error}") from None


def serial_in(cells: dict[str, str]) -> str:
    serial = cells.get("serial", "")
    return "" if serial.lower() in _NO_SERIAL else serial


def _check_serial(serial: str) -> None:
    if _ROUNDED.fullmatch(check_name(serial)):
        raise ValueError(f"a spreadsheet has rounded it to {serial}. Format the column as text.")
