"""Takes hardware out of the inventory, and keeps its history."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.db.command_log import Operator
from rollout.db.tables import DeviceChangeRow, DeviceRow, PodRow
from rollout.inventory.bundles import set_layers
from rollout.inventory.devices import find_device, pods_in_inventory, pods_of_nodes
from rollout.inventory.entries import DeviceListing, stored_entries
from rollout.inventory.firmware import forget_hardware
from rollout.inventory.in_use import LATER, all_labels, pods_in_use, refuse_if_claimed
from rollout.model.device import EMPTY_SLOT
from rollout.model.documents.inventory import Retired
from rollout.model.errors import Conflict
from rollout.model.platform import Kind


def retire(session: Session, names: Sequence[str], operator: Operator) -> Retired:
    """Retire devices. In a pod that stays, a retired tray leaves an empty, excluded slot."""
    entries = stored_entries(session)
    going = {name: entries[find_device(session, name).name] for name in names}
    empty = set(session.scalars(select(DeviceRow.name).where(DeviceRow.excluded == EMPTY_SLOT)))
    staying = {e.pod for name, e in entries.items() if name not in going and name not in empty}
    ending = {entry.pod for entry in going.values()} - staying
    going |= {name: entries[name] for name in sorted(empty) if entries[name].pod in ending}
    emptied = [n for n, e in going.items() if e.pod in staying and e.kind is not Kind.POWER]
    removed = [entry for name, entry in going.items() if name not in emptied]
    busy = pods_in_use(session)
    for entry in (entry for entry in going.values() if entry.pod in busy):
        raise Conflict(
            f"{entry.name} can't be retired while {busy[entry.pod]}. {LATER} "
            "Until then, `inventory exclude` keeps rollouts off it."
        )
    for name in emptied:
        row = session.get_one(DeviceRow, name)
        forget_hardware(session, row, operator.name)
        row.excluded = EMPTY_SLOT
    return Retired(
        removed=[entry.name for entry in removed],
        emptied=emptied,
        holds_left=remove(session, removed, operator),
    )


def remove(
    session: Session, entries: Sequence[DeviceListing], operator: Operator
) -> dict[str, str]:
    """Remove devices from the inventory, and return our holds on their nodes.

    The holds stay, both in the scheduler and in the database, because the nodes have not been
    verified and may come back.
    """
    if not entries:
        return {}
    now = utc_now()
    for entry in entries:
        row = session.get_one(DeviceRow, entry.name)
        session.add(DeviceChangeRow(device=entry.name, until=now, was=entry._asdict()))
        row.retired_at, row.excluded = now, None
        forget_hardware(session, row, operator.name)
    forget_empty_pods(session, {entry.pod for entry in entries})
    gone = {entry.node for entry in entries} - pods_of_nodes(session).keys()
    return {node: label for node, label in all_labels(session).items() if node in gone}


def forget_empty_pods(session: Session, pods: set[str]) -> None:
    """Clear the baseline and the quarantine of those of these pods that have no devices left."""
    for name in pods - pods_in_inventory(session):
        pod = session.get_one(PodRow, name)
        set_layers(session, pod, [])
        pod.baseline = pod.quarantined_by = pod.handed_off = None


def replace_hardware(session: Session, name: str, operator: Operator) -> None:
    """Record that a slot has new hardware, about which nothing is known yet."""
    row = find_device(session, name)
    refuse_if_claimed(session, row.pod)
    forget_hardware(session, row, operator.name)
    if row.excluded == EMPTY_SLOT:
        row.excluded = None
