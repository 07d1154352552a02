"""Rebuilds the inventory as it was at an earlier time, from its append-only histories."""

from collections import defaultdict
from datetime import datetime
from typing import Any

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from rollout.db.tables import DeviceChangeRow, DeviceRow, FirmwareChangeRow
from rollout.inventory.entries import stored_entries
from rollout.model.errors import NotFound

Record = dict[str, Any]


def devices_as_of(session: Session, moment: datetime, serial: str | None = None) -> list[Record]:
    """Return the devices at `moment`, each with its last known versions and their origins."""
    listed: dict[str, Record | None] = {n: e._asdict() for n, e in stored_entries(session).items()}
    later = select(DeviceChangeRow).where(DeviceChangeRow.until > moment)
    for change in session.scalars(later.order_by(DeviceChangeRow.id.desc())):
        listed[change.device] = change.was
    for name in session.scalars(select(DeviceRow.name).where(DeviceRow.added_at > moment)):
        listed[name] = None
    unread = select(DeviceRow.name, DeviceRow.serial).where(DeviceRow.scanned_at.is_(None))
    only_listed = dict(session.execute(unread).all())
    seen = _last_seen(session, moment, serial, serial in only_listed.values())
    devices = []
    for name, entry in listed.items():
        changes = seen.get(name, [])
        # Hardware that has left a slot ends its history there with no versions.
        running = [c for c in changes if c.version and c.serial == changes[-1].serial]
        its_serial = running[0].serial if running else None
        if entry and not running and entry["serial"] == only_listed.get(name):
            its_serial = entry["serial"]
        if entry and serial in (None, its_serial):
            running.sort(key=lambda change: change.component)
            firmware = {change.component: change.version for change in running}
            origins = {change.component: _origin(change) for change in running}
            devices.append(entry | {"serial": its_serial, "firmware": firmware, "changes": origins})
    return sorted(devices, key=lambda device: (device["pod"], device["name"]))


def _last_seen(
    session: Session, moment: datetime, serial: str | None, is_listed: bool
) -> dict[str, list[Any]]:
    """Return the latest change to each component up to `moment`, by device."""
    history = FirmwareChangeRow
    latest = select(func.max(history.id)).where(history.seen_at <= moment)
    if serial is not None:
        slots = session.scalars(select(history.device).filter_by(serial=serial).distinct()).all()
        if not (slots or is_listed):
            raise NotFound(f"--serial {serial}: no import, scan or rollout has seen it. Check it.")
        latest = latest.where(history.device.in_(slots))
    query = select(history).where(
        history.id.in_(latest.group_by(history.device, history.component))
    )
    seen = defaultdict(list)
    for change in session.connection().execute(query.order_by(history.id)):
        seen[change.device].append(change)
    return seen


def _origin(change: Any) -> Record:
    since = change.seen_at.isoformat()
    return {"since": since, "rollout": change.rollout, "changed_by": change.changed_by}
