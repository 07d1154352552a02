"""Takes hardware out of the inventory, and keeps its history."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.db.command_log import Operator
from rollout.db.tables import IN_USE, DeviceChangeRow, DeviceRow, PodRow
from rollout.inventory.bundles import set_layers
from rollout.inventory.devices import find_device, pods_of_nodes
from rollout.inventory.entries import DeviceListing, stored_entries
from rollout.inventory.firmware import forget_hardware
from rollout.inventory.import_checks import live_rollout
from rollout.inventory.in_use import all_labels, refuse_if_claimed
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
    if removed and (live := live_rollout(session)):
        raise Conflict(
            f"{removed[0].name} can't be retired until rollout {live} ends. "
            "Until then, `inventory exclude` keeps rollouts off it."
        )
    for name in emptied:
        refuse_if_claimed(session, going[name].pod)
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
    in_use = set(session.scalars(select(DeviceRow.pod).where(IN_USE).distinct()))
    for name in {entry.pod for entry in entries} - in_use:
        pod = session.get_one(PodRow, name)
        set_layers(session, pod, [])
        pod.baseline = pod.quarantined_by = pod.handed_off = None
    gone = {entry.node for entry in entries} - pods_of_nodes(session).keys()
    return {node: label for node, label in all_labels(session).items() if node in gone}


def replace_hardware(session: Session, name: str, operator: Operator) -> None:
    """Record that a slot has new hardware, about which nothing is known yet."""
    row = find_device(session, name)
    refuse_if_claimed(session, row.pod)
    forget_hardware(session, row, operator.name)
    if row.excluded == EMPTY_SLOT:
        row.excluded = None
