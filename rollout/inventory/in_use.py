"""Finds the hardware that rollouts are using, so that it is not changed in the meantime."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.db.tables import ClaimRow, HoldRow
from rollout.model.errors import Conflict


def all_labels(session: Session) -> dict[str, str]:
    """Return the label of each of our holds, by node."""
    return dict(session.execute(select(HoldRow.node, HoldRow.label)).all())


def refuse_if_claimed(session: Session, pod: str) -> None:
    if claim := session.get(ClaimRow, pod):
        raise Conflict(f"Rollout {claim.rollout} is working on {pod}. Try again when it is done.")
