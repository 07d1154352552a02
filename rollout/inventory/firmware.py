"""Records component versions, and the history of their changes."""

from collections.abc import Sequence
from dataclasses import asdict

from sqlalchemy import delete, insert, select, update
from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.db.tables import ComponentRow, DeviceRow, FirmwareChangeRow, RolloutRow
from rollout.inventory.discoveries import store_discoveries
from rollout.model.bundle import Image
from rollout.model.device import source_of
from rollout.model.documents.inventory import FirmwareChange
from rollout.model.observations import Observation


def record_observations(
    session: Session, observations: Sequence[Observation], rollout: RolloutRow | None = None
) -> int:
    """Store what was read from devices, and return the number of versions that changed.

    Seeing the same versions again adds nothing to the history.
    """
    latest = {observation.device: observation for observation in observations}
    if not latest:
        return 0
    known: dict[str, dict[str, str | None]] = {device: {} for device in latest}
    query = select(ComponentRow.device, ComponentRow.name, ComponentRow.version)
    for device, component, version in session.execute(query.where(ComponentRow.device.in_(latest))):
        known[device][component] = version

    now = utc_now()
    # A component whose source was not read this time, such as NVOS, keeps its stored version.
    versions = {
        device: {name: v for name, v in known[device].items() if source_of(name) not in s.sources}
        | dict(s.versions)
        for device, s in latest.items()
    }
    changes = []
    for device, observation in latest.items():
        before, after = known[device], versions[device]
        for component in sorted(before.keys() | after.keys()):
            if before.get(component) == after.get(component):
                continue
            image = _cause(observation, component)
            changes.append(
                {
                    "device": device,
                    "serial": observation.hardware.serial,
                    "component": component,
                    "previous": before.get(component),
                    "version": after.get(component),
                    "image_sha256": image.sha256 if image else None,
                    "seen_at": now,
                    "rollout": rollout.id if rollout and observation.activated else None,
                    "changed_by": rollout.started_by if rollout and observation.activated else None,
                }
            )
    stale = [device for device in latest if known[device] != versions[device]]
    components = [
        {"device": device, "name": name, "version": version}
        for device in stale
        for name, version in versions[device].items()
    ]
    if stale:
        session.execute(delete(ComponentRow).where(ComponentRow.device.in_(stale)))
    for table, rows in ((ComponentRow, components), (FirmwareChangeRow, changes)):
        if rows:
            session.connection().execute(insert(table), rows)
    digests = store_discoveries(session, (s.discovery for s in latest.values() if s.discovery))
    seen = [
        {"name": s.device, "pins": dict(s.pins), "scanned_at": now, "other_hardware": None}
        | {"discovery": digests.get(id(s.discovery))}
        | asdict(s.hardware)
        for s in latest.values()
    ]
    session.execute(update(DeviceRow), seen)
    return len(changes)


def _cause(observation: Observation, component: str) -> Image | None:
    """Return the activated image that covers a component, if there is one."""
    return next(
        (image for image in observation.activated if observation.is_covered(component, image)), None
    )


def firmware_history(session: Session, device: str) -> list[FirmwareChange]:
    query = select(FirmwareChangeRow).where(FirmwareChangeRow.device == device)
    return [
        FirmwareChange(
            seen_at=change.seen_at,
            serial=change.serial,
            component=change.component,
            previous=change.previous,
            version=change.version,
            image_sha256=change.image_sha256,
            rollout=change.rollout,
            changed_by=change.changed_by,
        )
        for change in session.scalars(query.order_by(FirmwareChangeRow.id))
    ]


def forget_versions(session: Session, device: DeviceRow, by: str) -> None:
    """Record that the slot's versions are no longer known."""
    in_slot = ComponentRow.device == device.name
    gone = {"device": device.name, "serial": device.serial, "seen_at": utc_now(), "changed_by": by}
    session.add_all(
        FirmwareChangeRow(**gone, component=row.name, previous=row.version)
        for row in session.execute(select(ComponentRow.name, ComponentRow.version).where(in_slot))
        if row.version
    )
    session.execute(delete(ComponentRow).where(in_slot))
    device.scanned_at = None


def forget_hardware(session: Session, device: DeviceRow, by: str) -> None:
    """Record that hardware has left its slot. Its history stays, under its serial number."""
    if device.retired_at:
        device.replaced_at = None
    elif device.scanned_at or device.other_hardware:
        device.replaced_at = utc_now()
    device.hardware_since = utc_now()
    forget_versions(session, device, by)
    device.serial = device.manufacturer = device.part_number = device.other_hardware = None
    device.pins, device.has_faults, device.discovery = {}, False, None
    device.powered_off_by = None
    session.flush()
