"""Store what a scan has read, and record holds on the trays that don't belong in their pods."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from rollout.control.state.holds import record_scan_holds
from rollout.control.state.restores import needs_recovery
from rollout.db.command_log import Operator
from rollout.db.tables import IN_USE, DeviceRow, HoldRow
from rollout.inventory.baselines import mismatched_devices, pods_being_changed
from rollout.inventory.devices import devices_of
from rollout.inventory.firmware import forget_hardware, forget_versions, record_observations
from rollout.inventory.switches import (
    find_switch_baselines,
    listed_switches,
    record_scanned,
    switch_rows,
)
from rollout.model.device import Device
from rollout.model.documents.inventory import Scanned
from rollout.model.ethernet import Switch, SwitchObservation
from rollout.model.observations import Observation
from rollout.model.platform import Kind
from rollout.model.states import HoldPurpose
from rollout.model.text import count

# When more than this many devices, on more than this share of the nodes, differ at once, the cause
# is the site's, such as renewed certificates. Holding them all would starve every job.
_MOST_HELD, _LARGEST_SHARE_HELD = 5, 0.25


@dataclass(frozen=True)
class DeviceReading:
    """Holds what was read from a slot, or a sentence on the unlisted hardware that answered."""

    device: Device
    began_at: datetime
    found: Observation | str


def store_readings(session: Session, readings: list[DeviceReading], operator: Operator) -> Scanned:
    """Store a batch of readings, and return the counts and the devices that were not stored.

    A pod that is being upgraded is skipped, so that the history credits its changes to the rollout.
    """
    result, busy, observations = Scanned(), pods_being_changed(session), []
    in_batch = DeviceRow.name.in_([reading.device.name for reading in readings])
    query = select(DeviceRow.name, DeviceRow.scanned_at, DeviceRow.serial).where(IN_USE, in_batch)
    stored = {name: (scanned_at, serial) for name, scanned_at, serial in session.execute(query)}
    for reading in (each for each in readings if each.device.name in stored):
        name, found = reading.device.name, reading.found
        scanned_at, serial = stored[name]
        if reading.device.pod in busy:
            result.failed[name] = "a rollout is upgrading it, and will record its versions"
        elif serial != reading.device.serial or (scanned_at and scanned_at > reading.began_at):
            result.scanned += isinstance(found, Observation)  # what is stored is newer
        elif isinstance(found, str):
            _record_other_hardware(session, name, found, operator)
        elif serial not in (None, found.hardware.serial) and (why := _listed_twice(session, found)):
            result.failed[name] = why
            _record_other_hardware(session, name, why, operator)
        else:
            if serial not in (None, found.hardware.serial):
                _accept(session, found, operator)
            observations.append(found)
    result.changes = record_observations(session, observations)
    result.scanned += len(observations)
    return result


def switches_to_scan(
    session: Session, names: Sequence[str] | None
) -> list[tuple[Switch, dict[str, str]]]:
    """Return those of these Ethernet switches that are not excluded, with their pins."""
    listed, rows = listed_switches(session, names), switch_rows(session, names)
    return [(listed[row.name], dict(row.pins)) for row in rows if row.excluded is None]


def store_switch_readings(
    session: Session, found: Mapping[str, SwitchObservation | str], began_at: datetime
) -> Scanned:
    """Store what was read from Ethernet switches, except those that a rollout is working on."""
    result, rows = Scanned(), switch_rows(session, found)
    for row in rows:
        if row.claimed_by:
            result.failed[row.name] = "a rollout is upgrading it, and will record its version"
        elif isinstance(seen := found[row.name], str):
            result.failed[row.name] = seen
        else:
            result.scanned += 1
            if not (row.scanned_at and row.scanned_at > began_at):
                result.changes += record_scanned(session, seen)
    find_switch_baselines(session, rows)
    return result


def _listed_twice(session: Session, seen: Observation) -> str | None:
    other = session.scalar(select(DeviceRow.name).filter_by(serial=seen.hardware.serial))
    return other and (
        f"it has the serial number of {other}. Correct the addresses; or if it was moved, import "
        f"{other}'s new serial number."
    )


def _accept(session: Session, seen: Observation, operator: Operator) -> None:
    """Record that the slot has new hardware, as `inventory replace` would."""
    row = session.get_one(DeviceRow, seen.device)
    why = f"a scan found {seen.hardware.serial} in place of {row.serial} (accept_new_serials)"
    forget_hardware(session, row, operator.name)
    row.serial = seen.hardware.serial
    Operator(operator.name, why).record(session, "inventory replace", seen.device)


def _record_other_hardware(session: Session, name: str, what: str, operator: Operator) -> None:
    row = session.get_one(DeviceRow, name)
    forget_versions(session, row, operator.name)
    row.other_hardware = what


def hold_mismatched(session: Session, pods: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Record holds for the trays that don't belong in these pods. Return them, and any warning.

    A switch tray affects every GPU of its pod, so all of that pod's nodes are held.
    """
    found = {} if needs_recovery(session) else mismatched_devices(session, pods)
    affected = {
        name: _nodes_affected(session, each.device)
        for name, each in found.items()
        if each.device.kind is not Kind.POWER
    }
    already = set(session.scalars(select(HoldRow.node).filter_by(purpose=HoldPurpose.UNHEALTHY)))
    more = {name: nodes - already for name, nodes in affected.items() if nodes - already}
    fleet = session.scalar(select(func.count(DeviceRow.node)).where(IN_USE)) or 0
    warnings = []
    if len(more) > _MOST_HELD and len(set().union(*more.values())) > fleet * _LARGEST_SHARE_HELD:
        affected = {name: nodes for name, nodes in affected.items() if name not in more}
        warnings.append(
            f"{count(len(more), 'device')} differ from the inventory or from their pods, such as "
            f"{min(more)}. That is too many to be replacements, so none was held. Check their "
            "addresses and certificates."
        )
    for name, its_nodes in affected.items():
        record_scan_holds(session, found[name].device.pod, its_nodes, found[name].is_new)
    return {name: found[name].why for name in affected}, warnings


def _nodes_affected(session: Session, device: Device) -> set[str]:
    trays = [device] if device.node else devices_of(session, [device.pod])
    return {tray.node for tray in trays if tray.node}
