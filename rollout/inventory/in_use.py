"""Finds the hardware that rollouts are using, so that it is not changed in the meantime."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.db.tables import ClaimRow, HoldRow, IntentRow, RolloutPodRow
from rollout.model.errors import Conflict
from rollout.model.states import IN_FLIGHT


def all_labels(session: Session) -> dict[str, str]:
    """Return the label of each of our holds, by node."""
    return dict(session.execute(select(HoldRow.node, HoldRow.label)).all())


def refuse_if_claimed(session: Session, pod: str) -> None:
    if claim := session.get(ClaimRow, pod):
        raise Conflict(f"Rollout {claim.rollout} is working on {pod}. Try again when it is done.")


def sent_in_flight(session: Session, device: str) -> list[str]:
    """Return what has been sent to a device since its pod went out, if it is still out."""
    pod = RolloutPodRow
    query = select(IntentRow.action).filter_by(device=device).order_by(IntentRow.id)
    query = query.join(pod, (pod.rollout == IntentRow.rollout) & (pod.pod == IntentRow.pod))
    return list(session.scalars(query.where(pod.step.in_(IN_FLIGHT), IntentRow.at >= pod.out_at)))
