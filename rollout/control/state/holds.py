"""Keep the record of our holds.

The "own holds only" rule depends on it: a hold that isn't recorded here is not ours to lift.
"""

from collections import defaultdict
from collections.abc import Iterable

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from rollout.control.state.rollout import RolloutRecord
from rollout.db.tables import (
    IN_USE,
    DeviceResultRow,
    DeviceRow,
    HoldRow,
    PodRow,
    RolloutPodRow,
    RolloutRow,
)
from rollout.model.documents.rollouts import Hold
from rollout.model.jobs import holder_of, reserved_label
from rollout.model.states import HoldPurpose

NodesByLabel = dict[str, list[str]]
ON_NODES_IN_USE = HoldRow.node.in_(select(DeviceRow.node).where(IN_USE))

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
        hold.rollout = rollout.id
        recorded.append(hold)
    return by_label(recorded)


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
    holds = []
    for hold, pod in session.execute(
        select(HoldRow, PodRow)
        .join(PodRow)
        .where(ON_NODES_IN_USE)
        .order_by(HoldRow.pod, HoldRow.node)
    ):
        reason = _WHY.get(hold.purpose) or failed.get(hold.node) or "it has not been verified"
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
                reason=reason,
                handed_off=pod.handed_off if hold.purpose is HoldPurpose.UNHEALTHY else None,
            )
        )
    return holds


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
