"""Find the claimed pods whose workflows must be started or checked."""

from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy import func, select, update
from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.db.tables import ClaimRow, PodRow, RolloutPodRow
from rollout.model.states import IN_FLIGHT, PodStep

# Each check costs a call to Temporal, but a terminated workflow isn't replaced until the next.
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
    """Return up to `most` claims whose workflows were never started, and mark them as started.

    Every few seconds, all the others follow, so that they can be checked with one call.
    """
    now, seen, ours = utc_now(), ClaimRow.workflow_seen_at, ClaimRow.rollout == rollout_id
    query = (
        select(ClaimRow.pod, PodRow.fabric, RolloutPodRow.wave, RolloutPodRow.step, ~seen.is_(None))
        .join(PodRow, PodRow.name == ClaimRow.pod)
        .join(RolloutPodRow, RolloutPodRow.pod == ClaimRow.pod)
        .where(ours, RolloutPodRow.rollout == rollout_id, RolloutPodRow.step.in_(IN_FLIGHT))
        .order_by(RolloutPodRow.position)
    )
    rows = list(session.execute(query.where(seen.is_(None)).limit(most)))
    oldest = session.scalar(select(func.min(seen)).where(ours))
    if oldest and oldest < now - _RECHECK_AFTER:
        rows += session.execute(query.where(seen.is_not(None)))
    if claims := [Claim(*row) for row in rows]:
        found = ClaimRow.pod.in_([claim.pod for claim in claims])
        session.connection().execute(update(ClaimRow).where(found).values(workflow_seen_at=now))
    return claims


def is_claim_current(session: Session, rollout_id: str, claim: Claim) -> bool:
    """Return whether the pod is still at the step that it had when the claim was read."""
    return session.get_one(RolloutPodRow, (rollout_id, claim.pod)).step is claim.step
