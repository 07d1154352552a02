"""Finds the hardware that rollouts are using, so that it is not changed in the meantime."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.db.tables import ClaimRow, HoldRow, IntentRow, MoveRow, RolloutPodRow, RolloutRow
from rollout.model.errors import Conflict
from rollout.model.states import IN_FLIGHT, HoldPurpose, PodStep

LATER = "Try again when it has finished with the pod."


def all_labels(session: Session) -> dict[str, str]:
    """Return the label of each of our holds, by node."""
    return dict(session.execute(select(HoldRow.node, HoldRow.label)).all())


def pods_in_use(session: Session) -> dict[str, str]:
    """Return the pods that must keep their devices for now, each with a clause that says why."""
    found = {}
    holds = select(HoldRow.pod, HoldRow.rollout).where(HoldRow.purpose != HoldPurpose.UNHEALTHY)
    for pod, rollout in session.execute(holds.distinct()):
        found[pod] = f"rollout {rollout} has reserved {pod}"
    closed = select(RolloutPodRow.pod, RolloutPodRow.rollout).filter_by(step=PodStep.CLOSING)
    for pod, rollout in session.execute(
        closed.join(RolloutRow).where(RolloutRow.ended_at.is_(None))
    ):
        found[pod] = f"rollout {rollout} has closed {pod}, and waits for its jobs to end"
    for move in session.scalars(select(MoveRow)):
        for pod in (*move.origin, *move.promised, *move.destination):
            found[pod] = (
                f"rollout {move.rollout} is moving {move.job}/{move.replica} to or from {pod}"
            )
    for pod, rollout in session.execute(select(ClaimRow.pod, ClaimRow.rollout)):
        found[pod] = f"rollout {rollout} is working on {pod}"
    return found


def refuse_if_claimed(session: Session, pod: str) -> None:
    if claim := session.get(ClaimRow, pod):
        raise Conflict(f"Rollout {claim.rollout} is working on {pod}. Try again when it is done.")


def sent_in_flight(session: Session, device: str) -> list[str]:
    """Return what has been sent to a device since its pod went out, if it is still out."""
    pod = RolloutPodRow
    query = select(IntentRow.action).filter_by(device=device).order_by(IntentRow.id)
    query = query.join(pod, (pod.rollout == IntentRow.rollout) & (pod.pod == IntentRow.pod))
    return list(session.scalars(query.where(pod.step.in_(IN_FLIGHT), IntentRow.at >= pod.out_at)))
