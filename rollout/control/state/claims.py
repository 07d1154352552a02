"""Find the claimed pods whose workflows must be started or checked."""

from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.db.tables import ClaimRow, PodRow, RolloutPodRow
from rollout.model.states import IN_FLIGHT, PodStep

# Each check may cost a call to Temporal, but a terminated workflow isn't replaced until the next.
_RECHECK_AFTER = timedelta(seconds=10)


@dataclass(frozen=True)
class Claim:
    """A claim names a pod that a rollout is working on, and says if its workflow was launched."""

    pod: str
    fabric: str
    wave: int
    step: PodStep
    launched: bool


def claims_to_check(session: Session, rollout_id: str, most: int) -> list[Claim]:
    """Return up to `most` claims, and mark them as checked.

    Pods whose workflows have not been started come first, then those unchecked for longest.
    """
    now = utc_now()
    seen = ClaimRow.workflow_seen_at
    query = (
        select(ClaimRow, RolloutPodRow.wave, RolloutPodRow.step, PodRow.fabric)
        .join(PodRow, PodRow.name == ClaimRow.pod)
        .join(RolloutPodRow, RolloutPodRow.pod == ClaimRow.pod)
        .where(ClaimRow.rollout == rollout_id, RolloutPodRow.rollout == rollout_id)
        .where(RolloutPodRow.step.in_(IN_FLIGHT), seen.is_(None) | (seen < now - _RECHECK_AFTER))
        .order_by(seen.nulls_first(), RolloutPodRow.position)
        .limit(most)
    )
    claims = []
    for row, wave, step, fabric in session.execute(query).all():
        claims.append(Claim(row.pod, fabric, wave, step, row.workflow_seen_at is not None))
        row.workflow_seen_at = now
    return claims


def is_claim_current(session: Session, rollout_id: str, claim: Claim) -> bool:
    """Return whether the pod is still at the step that it had when the claim was read."""
    return session.get_one(RolloutPodRow, (rollout_id, claim.pod)).step is claim.step
