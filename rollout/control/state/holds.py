"""Keep the record of our holds.

The "own holds only" rule depends on it: a hold that isn't recorded here is not ours to lift.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.control.state.rollout import RolloutRecord, live_rollouts
from rollout.db.tables import (
    IN_USE,
    DeviceResultRow,
    DeviceRow,
    HoldRow,
    MoveRow,
    PodRow,
    RolloutPodRow,
    RolloutRow,
)
from rollout.inventory.devices import pods_of_nodes
from rollout.model.documents.rollouts import Hold
from rollout.model.jobs import (
    ReplicaState,
    Snapshot,
    holder_label,
    holder_of,
    is_our_label,
    reserved_label,
)
from rollout.model.states import HoldPurpose

NodesByLabel = dict[str, list[str]]
ON_NODES_IN_USE = HoldRow.node.in_(select(DeviceRow.node).where(IN_USE))

_SCAN_LABEL = holder_label("scan")
_SCAN_REASON = "a scan found it, or a switch of its pod, replaced or on other firmware"
_WHY = {
    HoldPurpose.RESERVED: "healthy, and kept from queued jobs",
    HoldPurpose.WORK: "being upgraded",
}


def by_label(holds: Iterable[HoldRow]) -> NodesByLabel:
    """Group the holds' nodes by label."""
    nodes = defaultdict(list)
    for hold in holds:
        nodes[hold.label].append(hold.node)
    return dict(nodes)


def holds_on(session: Session, pod: str) -> dict[str, HoldRow]:
    """Return our holds on a pod, by node."""
    return {hold.node: hold for hold in session.scalars(select(HoldRow).where(HoldRow.pod == pod))}


def record_holds(
    rollout: RolloutRecord, pod: str, nodes: Iterable[str], purpose: HoldPurpose
) -> NodesByLabel:
    """Record holds on the nodes, and return the holds to ask the scheduler for.

    A node that an earlier rollout left behind is taken over under that rollout's label, because no
    scheduler can transfer a hold in one step. The node counts as unhealthy until it is verified.
    """
    existing = holds_on(rollout.session, pod)
    label = (
        reserved_label(rollout.row.holder)
        if purpose is HoldPurpose.RESERVED
        else rollout.row.holder
    )
    recorded = []
    for node in nodes:
        hold = existing.get(node)
        if hold is None:
            hold = HoldRow(node=node, pod=pod, placed_at=rollout.now)
            rollout.session.add(hold)
        if purpose is HoldPurpose.UNHEALTHY and hold.label:
            hold.purpose = purpose
        elif hold.purpose is not HoldPurpose.UNHEALTHY or purpose is HoldPurpose.RESERVED:
            hold.label, hold.purpose = label, purpose
        hold.rollout, hold.changed_at, hold.reason = rollout.id, rollout.now, None
        recorded.append(hold)
    return by_label(recorded)


def record_scan_holds(session: Session, pod: str, nodes: Iterable[str], is_new: bool) -> None:
    """Record that a scan holds these nodes until they are verified.

    A node that a rollout has reserved is taken from it under that rollout's label, because a
    scheduler can change between a holder's two labels in one step. So is one that an ended rollout
    left behind, if the hardware `is_new`.
    """
    existing, now = holds_on(session, pod), utc_now()
    live = {rollout.id for rollout in live_rollouts(session)}
    for node in nodes:
        hold = existing.get(node)
        if hold is None:
            session.add(hold := HoldRow(node=node, pod=pod, placed_at=now, label=_SCAN_LABEL))
        elif hold.purpose is not HoldPurpose.RESERVED and (hold.rollout in live or not is_new):
            continue
        hold.rollout, hold.label = None, holder_of(hold.label)
        hold.purpose, hold.changed_at = HoldPurpose.UNHEALTHY, now


def holds_of_scans(session: Session, devices: Collection[str] = ()) -> NodesByLabel:
    """Return the holds that scans own, and those on these devices if they were left behind."""
    named = HoldRow.node.in_(select(DeviceRow.node).where(DeviceRow.name.in_(devices)))
    ended = HoldRow.rollout.in_(select(RolloutRow.id).where(RolloutRow.ended_at.is_not(None)))
    query = select(HoldRow).where(ON_NODES_IN_USE, HoldRow.rollout.is_(None) | (named & ended))
    return by_label(session.scalars(query.filter_by(purpose=HoldPurpose.UNHEALTHY)))


def list_holds(session: Session) -> list[Hold]:
    """Return our holds, each with its reason. An unhealthy node shows its most recent error."""
    errors = (
        select(DeviceRow.node, DeviceResultRow.error)
        .join(DeviceRow, DeviceRow.name == DeviceResultRow.device)
        .join(RolloutRow, RolloutRow.id == DeviceResultRow.rollout)
        .join(HoldRow, HoldRow.node == DeviceRow.node)
        .where(DeviceResultRow.error.is_not(None), HoldRow.purpose == HoldPurpose.UNHEALTHY)
    )
    failed = dict(session.execute(errors.order_by(RolloutRow.started_at)).all())
    is_off = DeviceRow.powered_off_by.is_not(None)
    off = set(session.scalars(select(DeviceRow.node).where(IN_USE, is_off)))
    other = select(DeviceRow.node, DeviceRow.other_hardware)
    unlisted = dict(session.execute(other.where(DeviceRow.other_hardware.is_not(None))).all())
    holds = []
    for hold, pod in session.execute(
        select(HoldRow, PodRow)
        .join(PodRow)
        .where(ON_NODES_IN_USE)
        .order_by(HoldRow.pod, HoldRow.node)
    ):
        why_unhealthy = hold.reason or failed.get(hold.node) or "it has not been verified"
        reason = _WHY.get(hold.purpose) or why_unhealthy
        if hold.rollout is None:
            reason = unlisted.get(hold.node) or _SCAN_REASON
        if pod.quarantined_by and hold.purpose is HoldPurpose.UNHEALTHY:
            result = session.get(RolloutPodRow, (pod.quarantined_by, pod.name))
            reason = f"quarantined: {(result and result.reason) or reason}"
        holds.append(
            Hold(
                node=hold.node,
                pod=hold.pod,
                purpose=hold.purpose,
                label=hold.label,
                rollout=hold.rollout,
                since=hold.placed_at,
                reason=f"we have left it powered off; {reason}" if hold.node in off else reason,
                powered_off=hold.node in off,
                handed_off=pod.handed_off if hold.purpose is HoldPurpose.UNHEALTHY else None,
            )
        )
    return holds


def compare_holds(session: Session, snapshot: Snapshot, unknown: Mapping[str, str]) -> list[Hold]:
    """Return our holds with what the scheduler says of each, and the `unknown` ones too."""
    holds = [hold for hold in list_holds(session) if hold.node not in unknown]
    for hold in holds:
        hold.in_scheduler = hold.node in snapshot.holds or hold.node in snapshot.closed
    pod_of = pods_of_nodes(session) if unknown else {}
    holds += [
        Hold(
            node=node,
            pod=pod_of[node],
            purpose=HoldPurpose.WORK if label == holder_of(label) else HoldPurpose.RESERVED,
            label=label,
            rollout=holder_of(label).removeprefix(holder_label("")),
            since=None,
            reason="the database doesn't know of this hold. Run `rollout recover`",
            handed_off=None,
            recorded=False,
            in_scheduler=True,
        )
        for node, label in unknown.items()
    ]
    return sorted(holds, key=lambda hold: (hold.pod, hold.node))


def unknown_holds(session: Session, snapshot: Snapshot, read_at: datetime) -> dict[str, str]:
    """Return the holds of ours that the scheduler has and the database can't account for, by node.

    A hold is recorded before it is placed and forgotten after it is lifted, so these show a
    restored database. One that changed while the scheduler was being read may appear too, so read
    twice.
    """
    ours = {node: label for node, label in snapshot.holds.items() if is_our_label(label)}
    if not ours:
        return {}
    session.flush()
    rows = session.connection().execute(select(HoldRow.node, HoldRow.purpose, HoldRow.changed_at))
    for node, purpose, changed_at in rows:
        label = ours.get(node, "")
        # Slurm keeps its maintenance hold on a node that is down, whatever we ask.
        is_unverified = purpose is HoldPurpose.RESERVED and label == holder_of(label)
        if not is_unverified or node in snapshot.down or (changed_at and changed_at >= read_at):
            ours.pop(node, None)
    if ours and not unexplained_stops(session, snapshot):
        # A late request can leave a reservation behind, which its live rollout lifts.
        live = {reserved_label(rollout.row.holder) for rollout in live_rollouts(session)}
        ours = {node: label for node, label in ours.items() if label not in live}
    known = pods_of_nodes(session) if ours else {}
    return {node: label for node, label in ours.items() if node in known}


def unexplained_stops(session: Session, snapshot: Snapshot) -> list[tuple[str, str]]:
    """Return the movable replicas that are stopped or stopping, and that no move accounts for."""
    moving = {
        (job, replica) for job, replica in session.execute(select(MoveRow.job, MoveRow.replica))
    }
    return [
        (job.name, replica.name)
        for job in snapshot.jobs
        for replica in job.replicas
        if job.movable and replica.state in (ReplicaState.STOPPED, ReplicaState.STOPPING)
        if (job.name, replica.name) not in moving
    ]


def keep_held(session: Session, away: set[str]) -> None:
    """Mark nodes whose scheduler agents are down as unhealthy, so they stay held until verified."""
    for hold in session.scalars(select(HoldRow).where(HoldRow.node.in_(away))):
        hold.purpose, hold.label = HoldPurpose.UNHEALTHY, holder_of(hold.label)


def forget_reserved(session: Session, rollout_id: str, pods: list[str]) -> None:
    """Delete the rollout's reserved holds on these pods, once the scheduler has lifted them."""
    ours = (HoldRow.rollout == rollout_id) & (HoldRow.purpose == HoldPurpose.RESERVED)
    for pod in pods:
        session.execute(delete(HoldRow).where(ours, HoldRow.pod == pod))


def unhealthy_holds(session: Session, rollout_id: str) -> list[HoldRow]:
    """Return the rollout's holds on nodes that were left behind."""
    ours = (HoldRow.rollout == rollout_id) & (HoldRow.purpose == HoldPurpose.UNHEALTHY)
    return list(session.scalars(select(HoldRow).where(ours)))
