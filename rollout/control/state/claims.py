"""Claimed pods, and whether each has its workflow."""

from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.db.tables import ClaimRow, PodRow, RolloutPodRow
from rollout.model.states import IN_FLIGHT, PodStep

# How long a workflow goes unchecked, and so how soon one that was terminated is replaced.
_TRUSTED_FOR = timedelta(seconds=10)


@dataclass(frozen=True)
class Claim:
    pod: str
    fabric: str
    wave: int
    step: PodStep
    launched: bool


def claims_to_check(session: Session, rollout_id: str, most: int) -> list[Claim]:
    """Pods whose workflows have yet to be started, then those longest unchecked."""
    now = utc_now()
    seen = ClaimRow.workflow_seen_at
    query = (
        select(ClaimRow, RolloutPodRow.wave, RolloutPodRow.step, PodRow.fabric)
        .join(PodRow, PodRow.name == ClaimRow.pod)
        .join(RolloutPodRow, RolloutPodRow.pod == ClaimRow.pod)
        .where(ClaimRow.rollout == rollout_id, RolloutPodRow.rollout == rollout_id)
        .where(RolloutPodRow.step.in_(IN_FLIGHT), seen.is_(None) | (seen < now - _TRUSTED_FOR))
        .order_by(seen.nulls_first(), RolloutPodRow.position)
        .limit(most)
    )
    claims = []
    for row, wave, step, fabric in session.execute(query).all():
        claims.append(Claim(row.pod, fabric, wave, step, row.workflow_seen_at is not None))
        row.workflow_seen_at = now
    return claims


def still_stands(session: Session, rollout_id: str, claim: Claim) -> bool:
    return session.get_one(RolloutPodRow, (rollout_id, claim.pod)).step is claim.step
