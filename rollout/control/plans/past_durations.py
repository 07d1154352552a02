"""Load how long pods have taken to upgrade at this site, for the forecast."""

from collections import defaultdict

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from rollout.clock import Clock
from rollout.db.tables import PhaseResultRow, PlanRow, PodRow, RolloutPodRow, RolloutRow
from rollout.model.platform import Platform
from rollout.model.states import Phase, PodStep, Purpose
from rollout.planning.forecast.sampling import Recorded

# Each rollout costs two queries, and old ones say less about the site as it is now.
_LATEST_ROLLOUTS = 50
# For each platform and kind of work. This is plenty to estimate a P90 from.
_LATEST_PODS = 500


def recorded_upgrades(
    session: Session, platforms: dict[str, Platform], clock: Clock
) -> dict[str, list[Recorded]]:
    """Return the durations of recent pod upgrades, by platform.

    They leave out waits for bandwidth or for a job to leave, because the simulation adds those.
    """
    rollouts = (
        select(RolloutRow.id, RolloutRow.policy, PlanRow.document["step_times"])
        .join(PlanRow, PlanRow.id == RolloutRow.id)
        .where(
            RolloutRow.speed == clock.speed,
            RolloutRow.purpose.in_((Purpose.UPGRADE, Purpose.TRIAL)),
        )
        .order_by(RolloutRow.started_at.desc())
        .limit(_LATEST_ROLLOUTS)
    )
    found: dict[tuple[str, str], list[Recorded]] = defaultdict(list)
    for rollout, policy, times in session.execute(rollouts).all():
        work = {platform: each["work"] for platform, each in times.items()}
        if not policy["limits"]["upload_gbps"] and any(
            len(found[key]) < _LATEST_PODS for key in work.items()
        ):
            for platform, pod in _pods_of(session, rollout, work, platforms, clock):
                found[platform, pod.work].append(pod)
    recorded: dict[str, list[Recorded]] = defaultdict(list)
    for (platform, _), pods in found.items():
        recorded[platform] += pods[:_LATEST_PODS]
    return recorded


def _pods_of(
    session: Session,
    rollout: str,
    work: dict[str, str],
    platforms: dict[str, Platform],
    clock: Clock,
) -> list[tuple[str, Recorded]]:
    phases = select(PhaseResultRow.pod, PhaseResultRow.phase, func.max(PhaseResultRow.ended_at))
    phases = phases.where(PhaseResultRow.rollout == rollout)
    ended = {
        (pod, phase): at
        for pod, phase, at in session.execute(
            phases.group_by(PhaseResultRow.pod, PhaseResultRow.phase)
        )
    }
    upgraded = select(RolloutPodRow, PodRow.platform).join(PodRow, PodRow.name == RolloutPodRow.pod)
    upgraded = upgraded.where(
        RolloutPodRow.rollout == rollout,
        RolloutPodRow.step.in_((PodStep.UPGRADED, PodStep.DEGRADED)),
    )
    pods = []
    for row, platform in session.execute(upgraded.order_by(RolloutPodRow.back_at.desc())):
        prepared = ended.get((row.pod, Phase.STAGE)) or ended.get((row.pod, Phase.CHECK))
        drained, finished = ended.get((row.pod, Phase.DRAIN)), ended.get((row.pod, Phase.RELEASE))
        # A pod that needed only a few trays upgraded is not typical of the rest.
        is_whole = 2 * row.attempted_devices >= platforms[platform].compute_trays
        spans = (row.checked_at, prepared), (drained, row.back_at), (drained, finished)
        seconds = [clock.between(start, end) for start, end in spans if start and end]
        if platform in work and is_whole and len(seconds) == len(spans):
            pods.append((platform, Recorded(work[platform], *seconds)))
    return pods
