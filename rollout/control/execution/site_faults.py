"""Stop a rollout for a fault at the site, and let it go on when the fault has cleared.

An outage leaves the rollout running, with a `site_fault` that admits nothing. A wrong setting
pauses it, because it needs a person. Either way it goes on by itself.
"""

from dataclasses import dataclass

from sqlalchemy import select

from rollout.control.operations.inventory_edits import skip
from rollout.control.operations.lifecycle import try_again
from rollout.control.plans.fleet import Fleet
from rollout.control.state import binding, transitions, workers
from rollout.control.state.rollout import RolloutRecord
from rollout.db.tables import MoveRow, PlanRow, RolloutPodRow
from rollout.files.site import SchedulerSettings
from rollout.inventory.layout import layout_of
from rollout.model.progress import LOGIN_REFUSED
from rollout.model.states import (
    BEING_CHECKED,
    IN_FLIGHT,
    NOT_OUT_YET,
    PauseCause,
    PodStep,
    RolloutState,
)


@dataclass(frozen=True)
class WorkerView:
    """Holds what the deciding worker knows of the site's settings."""

    scheduler: SchedulerSettings | None  # as its site.yaml has it now
    unfit: str | None  # why it couldn't upgrade a pod
    logins: str | None  # a digest of them


def find_outage(rollout: RolloutRecord, fleet: Fleet, pods: list[RolloutPodRow]) -> str | None:
    """Return the fault that a pod is waiting out, or the fabric that has no worker, or None."""
    reported = (pod.site_fault for pod in pods if pod.step in IN_FLIGHT)
    to_do = (pod.pod for pod in pods if pod.step in NOT_OUT_YET or pod.step in IN_FLIGHT)
    fabrics = {fleet.pods[name].pool[0] for name in to_do}
    return next(filter(None, reported), None) or workers.unserved(rollout.session, fabrics)


def set_site_fault(rollout: RolloutRecord, reason: str | None) -> None:
    """Record the fault that stops admission, with an event when it begins and when it clears."""
    row = rollout.row
    if reason and not row.site_fault:
        rollout.log("site_fault", reason=reason)
    elif row.site_fault and not reason:
        rollout.log("site_fault_cleared", reason=row.site_fault)
        restart_deadlines(rollout)
    row.site_fault = reason


def restart_deadlines(rollout: RolloutRecord) -> None:
    """Give replicas their full time again, and forget the rechecks, after an outage."""
    rollout.row.last_progress, rollout.row.stalled_since = rollout.now, None
    for move in rollout.session.scalars(select(MoveRow).filter_by(rollout=rollout.id)):
        move.failing_since = None
        if not move.seen_stopped:
            move.stopped_at = rollout.now
    for pod in rollout.pods():
        pod.recheck_began_at = None


def pause_for_settings(rollout: RolloutRecord, worker: WorkerView) -> None:
    """Pause while a setting is wrong or differs from the plan's, and resume once it doesn't."""
    row = rollout.row
    changed = binding.scheduler_change(binding.scheduler_of(row), worker.scheduler)
    problem = (
        (changed and f"{changed}. Put it back") or binding.profile_change(rollout) or worker.unfit
    )
    if problem and row.state is RolloutState.RUNNING and not row.aborting:
        transitions.pause(rollout, PauseCause.SITE, problem)
    elif problem and row.pause_cause is PauseCause.SITE:
        row.reason = problem
    elif row.pause_cause is PauseCause.SITE:
        _resume(rollout, "the settings are right again")


def retry_refused_logins(
    rollout: RolloutRecord, pods: list[RolloutPodRow], logins: str | None
) -> None:
    """Try the pods that refused our login again, once site.yaml has another."""
    row, refused = rollout.row, [pod for pod in pods if LOGIN_REFUSED in (pod.lockout or "")]
    if not refused or row.refused_logins is None:
        row.refused_logins = logins if refused else None
    elif logins not in (None, row.refused_logins) and not any(p.step in IN_FLIGHT for p in refused):
        for pod in refused:
            pod.lockout = None
            if pod.step in (PodStep.BLOCKED, PodStep.READY):
                try_again(rollout, pod)
        row.refused_logins = None
        if row.pause_cause is PauseCause.UNTESTED:
            _resume(rollout, "the login has changed")


def _resume(rollout: RolloutRecord, why: str) -> None:
    transitions.resume(rollout, rollout.abort_reason())
    rollout.log("resumed", reason=f"resumed by itself, since {why}")


def block_changed_pods(rollout: RolloutRecord, pods: list[RolloutPodRow]) -> None:
    """Leave out the pods that are not what this rollout planned for.

    A pod that another rollout has given other firmware since is blocked.
    """
    _skip_unplanned_pods(rollout, pods)
    if not rollout.row.purpose.judges_its_bundle:
        return
    session = rollout.session
    planned_at = session.scalars(select(PlanRow.created_at).filter_by(id=rollout.id)).one()
    changed = binding.upgraded_by_others(session, rollout.id, rollout.row.bundle, planned_at)
    for pod in pods if changed else ():
        other, at = changed.get(pod.pod, (None, planned_at))
        if other and pod.step in NOT_OUT_YET - BEING_CHECKED and at > (pod.bound_at or planned_at):
            reason = (
                f"rollout {other} has changed its firmware since this was planned. "
                "`rollout pod retry` upgrades it all the same"
            )
            rollout.step(pod, PodStep.BLOCKED, reason)
            rollout.log("pod_blocked", pod=pod.pod, reason=reason)


def _skip_unplanned_pods(rollout: RolloutRecord, pods: list[RolloutPodRow]) -> None:
    """Skip the pods that have left the inventory, or whose platform the plan has no times for.

    An edit skips its pods itself. This catches one that was made before the rollout started, and a
    pod that has been retried since.
    """
    session = rollout.session
    waiting = [pod for pod in pods if pod.step in NOT_OUT_YET - BEING_CHECKED]
    if not waiting:
        return
    planned = session.scalars(select(PlanRow.document["step_times"]).filter_by(id=rollout.id)).one()
    pools = layout_of(session).pools
    for pod in waiting:
        if pod.pod not in pools:
            skip(rollout, pod, "it left the inventory after this was planned")
        elif (platform := pools[pod.pod][1]) not in planned:
            skip(rollout, pod, f"the plan did not expect the platform {platform}. Plan again")
