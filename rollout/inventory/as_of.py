"""Rebuilds the inventory as it was at an earlier time, from its append-only histories."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import Select, func, select
from sqlalchemy.orm import Session

from rollout.db.tables import DeviceChangeRow, DeviceRow, FirmwareChangeRow
from rollout.inventory.entries import stored_entries
from rollout.inventory.selectors import Place, matching, switch_place
from rollout.inventory.switch_records import switches_as_of
from rollout.model.errors import NotFound
from rollout.model.ethernet import Switch
from rollout.model.platform import Kind

Record = dict[str, Any]


def devices_as_of(session: Session, moment: datetime, serial: str | None = None) -> list[Record]:
    """Return the devices at `moment`, each with its last known versions and their origins."""
    unread = select(DeviceRow.name, DeviceRow.serial).where(DeviceRow.scanned_at.is_(None))
    only_listed = dict(session.execute(unread).all())
    history, slots = FirmwareChangeRow, None
    switches = [s for s in switches_as_of(session, moment) if serial in (None, s["serial"])]
    if serial is not None:
        slots = session.scalars(select(history.device).filter_by(serial=serial).distinct()).all()
        if not (slots or switches or serial in only_listed.values()):
            raise NotFound(f"--serial {serial}: no import, scan or rollout has seen it. Check it.")
    devices = []
    for entry, running in _running(session, moment, select(history), slots):
        its_serial = running[0].serial if running else None
        if not running and entry["serial"] == only_listed.get(entry["name"]):
            its_serial = entry["serial"]
        if serial in (None, its_serial):
            running.sort(key=lambda change: change.component)
            firmware = {change.component: change.version for change in running}
            origins = {change.component: _origin(change) for change in running}
            devices.append(entry | {"serial": its_serial, "firmware": firmware, "changes": origins})
    return sorted(devices, key=lambda device: (device["pod"], device["name"])) + switches


def versions_as_of(session: Session, moment: datetime) -> list[Record]:
    """Return the devices at `moment` with their versions alone, which is several times quicker."""
    history = FirmwareChangeRow
    columns = select(history.id, history.device, history.serial, history.component, history.version)
    return [
        entry | {"firmware": {part: version for _, _, _, part, version in running}}
        for entry, running in _running(session, moment, columns)
    ] + switches_as_of(session, moment)


def select_listed(devices: Sequence[Record], selectors: Sequence[str]) -> list[Record]:
    """Return those of an earlier time's devices that the selectors mean."""
    chosen = matching([*map(_place_of, devices)], selectors)
    pods, switches = set(chosen.pods), set(chosen.switches)
    return [
        device
        for device in devices
        if device["name"] in switches
        or (
            device["kind"] != Kind.ETHERNET and device["pod"] in pods and chosen.has(device["name"])
        )
    ]


def _place_of(device: Record) -> Place:
    if device["kind"] != Kind.ETHERNET:
        return device | {"device": device["name"]}
    own = (device[key] for key in ("name", "fabric", "rack", "platform", "os", "plane"))
    name, fabric, rack, platform, os, plane = own
    return switch_place(Switch(name, fabric, rack, platform, os, plane, (*device["pod"].split(),)))


def listed_as_of(session: Session, moment: datetime) -> dict[str, Record]:
    """Return each device's row of the inventory at `moment`."""
    listed: dict[str, Record | None] = {n: e._asdict() for n, e in stored_entries(session).items()}
    later = select(DeviceChangeRow).where(DeviceChangeRow.until > moment)
    for change in session.scalars(later.order_by(DeviceChangeRow.id.desc())):
        listed[change.device] = change.was
    for name in session.scalars(select(DeviceRow.name).where(DeviceRow.added_at > moment)):
        listed[name] = None
    return {name: entry for name, entry in listed.items() if entry}


def _running(
    session: Session,
    moment: datetime,
    columns: Select[*tuple[Any, ...]],
    slots: Sequence[str] | None = None,
) -> Iterator[tuple[Record, list[Any]]]:
    """Yield each device at `moment`, with the change that gave each component its version."""
    history = FirmwareChangeRow
    latest = select(func.max(history.id)).where(history.seen_at <= moment)
    if slots is not None:
        latest = latest.where(history.device.in_(slots))
    query = columns.where(history.id.in_(latest.group_by(history.device, history.component)))
    seen = defaultdict(list)
    for change in session.connection().execute(query.order_by(history.id)).all():
        seen[change.device].append(change)
    for name, entry in listed_as_of(session, moment).items():
        changes = seen.get(name, [])
        # Hardware that has left a slot ends its history there with no versions.
        serial = changes[-1].serial if changes else None
        yield entry, [change for change in changes if change.version and change.serial == serial]


def _origin(change: Any) -> Record:
    since = change.seen_at.isoformat()
    return {"since": since, "rollout": change.rollout, "changed_by": change.changed_by}
