"""Reads the whole fleet's status. It uses only SQL, so it works while Temporal is down."""

from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.control.state.halts import halt_in_force
from rollout.control.state.rollout import live_rollouts
from rollout.db.tables import RolloutRow
from rollout.inventory.directives import list_freezes, list_pins, list_targets
from rollout.model.documents.directives import Target
from rollout.model.documents.fleet import Baseline, FleetStatus, TargetProgress
from rollout.model.status import Status
from rollout.queries.attention import needs_a_person
from rollout.queries.standing import Standing
from rollout.queries.status import rollout_status, summary_of


def fleet_status(session: Session, has_no_server: bool = False) -> FleetStatus:
    return fleet_status_given(session, live_statuses(session, has_no_server))


def live_statuses(session: Session, has_no_server: bool) -> list[tuple[RolloutRow, Status]]:
    """Return the row and the status of each live rollout, oldest first."""
    rows = [rollout.row for rollout in live_rollouts(session)]
    # A rollback is steered by the id of the rollout that it undoes.
    return [(r, rollout_status(session, r.undoes or r.id, False, has_no_server)) for r in rows]


def fleet_status_given(session: Session, live: Sequence[tuple[RolloutRow, Status]]) -> FleetStatus:
    """Return the fleet's status, for a caller that has already read `live_statuses`."""
    standing, targets = Standing(session), list_targets(session)
    pods, baselines = standing.survey.pods, _baselines(standing)
    statuses = [status for _, status in live]
    summaries = [
        summary_of(session, row).model_copy(update={"state": now.state, "stalled": now.stalled})
        for row, now in live
    ]
    return FleetStatus(
        at=utc_now(),
        pods=len(pods),
        gpus=sum(pod.platform.gpus for pod in pods),
        devices=standing.counts(),
        baselines=baselines,
        targets=[_progress(target, standing) for target in targets],
        pins=list_pins(session),
        freezes=list_freezes(session),
        halt=halt_in_force(session),
        rollouts=summaries,
        attention=needs_a_person(session, standing, statuses, targets, baselines),
    )


def _baselines(standing: Standing) -> list[Baseline]:
    """Group the pods by platform and layers, the largest group of each platform first."""
    groups = defaultdict(list)
    for pod in standing.survey.pods:
        groups[pod.row.platform, tuple(pod.row.layers)].append(pod.row.name)
    found = [Baseline(platform=p, layers=[*each], pods=pods) for (p, each), pods in groups.items()]
    return sorted(found, key=lambda group: (group.platform, -len(group.pods), group.layers))


def _progress(target: Target, standing: Standing) -> TargetProgress:
    survey = standing.survey
    in_doubt = {survey.devices[name].pod for name in survey.unknown}
    progress = TargetProgress(**dict(target), on_target=[], off_target=[], unknown=[], pinned=[])
    for pod in target.pods:
        if pod in standing.pinned:
            progress.pinned.append(pod)
        elif pod in standing.pods_off[target.bundle]:
            progress.off_target.append(pod)
        else:
            (progress.unknown if pod in in_doubt else progress.on_target).append(pod)
    return progress
