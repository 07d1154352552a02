"""Which hardware a rollout is using, so that the inventory is not changed under it."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.db.tables import ClaimRow, HoldRow
from rollout.model.errors import Conflict


def all_labels(session: Session) -> dict[str, str]:
    return dict(session.execute(select(HoldRow.node, HoldRow.label)).all())


def refuse_if_claimed(session: Session, pod: str) -> None:
    if claim := session.get(ClaimRow, pod):
        raise Conflict(f"Rollout {claim.rollout} is working on {pod}. Try again when it is done.")
