"""Choose the bundle and the pods for a schedule's canary run, and start it."""

from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.clock import Clock, utc_now
from rollout.control.operations import lifecycle
from rollout.control.operations.directives import set_target
from rollout.control.plans import plans
from rollout.control.plans.site_policy import policy_for
from rollout.control.state.halts import halt_in_force
from rollout.control.state.rollout import RolloutRecord, live_rollouts
from rollout.db.command_log import Operator
from rollout.db.tables import BundleRow, PodRow, ScheduleRow, TargetRow
from rollout.files.home import Home
from rollout.inventory.bans import ban_on, promote
from rollout.inventory.bundles import catalogue
from rollout.inventory.directives import current, frozen_pods
from rollout.inventory.selectors import select_pods
from rollout.model.bundle import Bundle
from rollout.model.cron import is_repeat
from rollout.model.errors import Conflict, InputError, NotFound, suggest
from rollout.model.interruptions import Comparison
from rollout.model.jobs import Snapshot
from rollout.model.plan import Plan
from rollout.model.policy import Policy
from rollout.model.states import (
    IN_FLIGHT,
    NOT_OUT_YET,
    ON_BUNDLE,
    BundleStatus,
    PodStep,
    Purpose,
    RolloutState,
)
from rollout.model.values import format_duration
from rollout.planning.forecast.request import Scenario
from rollout.planning.plan import make_plan

NOTHING_TRIED = "nothing was tried"
_UNFINISHED = NOT_OUT_YET | IN_FLIGHT | {PodStep.BLOCKED}


class NoCanaryRunError(Exception):
    """This canary run has nothing to do. That is not a failure."""


@dataclass(frozen=True)
class CanaryRun:
    """This holds a canary run that has been planned but not started."""

    plan: Plan
    policy: Policy
    canary_pods: list[str]  # for every platform, kept for later runs


def find_schedule(session: Session, name: str) -> ScheduleRow:
    row = session.get(ScheduleRow, name)
    if row is None:
        names = list(session.scalars(select(ScheduleRow.name)))
        hint = suggest(name, names) if names else "Make one with `rollout schedule create`."
        raise NotFound(f"No schedule is named {name!r}. {hint}")
    return row


def all_schedules(session: Session) -> list[ScheduleRow]:
    return list(session.scalars(select(ScheduleRow).order_by(ScheduleRow.name)))


def unfinished_canary_run(session: Session, name: str) -> RolloutRecord | None:
    """Return the schedule's canary run, or that run's rollback, if one is still under way."""
    return next(
        (rollout for rollout in live_rollouts(session) if rollout.row.schedule == name), None
    )


def check_due(session: Session, name: str, due_at: datetime) -> ScheduleRow:
    """Return a schedule. Raise NoCanaryRunError if its run for `due_at` may not begin."""
    schedule = find_schedule(session, name)
    if (utc_now() - due_at).total_seconds() > schedule.window:
        raise NoCanaryRunError(f"it was over {format_duration(schedule.window)} late")
    if is_repeat(schedule.cron, schedule.timezone, due_at):
        raise NoCanaryRunError("the clocks went back, and its time had already come once")
    return schedule


def own_policy(schedule: ScheduleRow) -> Policy | None:
    return Policy.model_validate(schedule.policy) if schedule.policy else None


def bundle_to_try(session: Session, name: str, due_at: datetime, site_policy: Policy) -> str:
    """Return the newest candidate bundle that the schedule should try.

    Raises NoCanaryRunError if there is none, or if the run may not start now.
    """
    schedule, now = check_due(session, name, due_at), utc_now().timestamp()
    selected = set(select_pods(session, schedule.selectors))
    if policy_for(own_policy(schedule), site_policy, selected).next_start(now, 0) != now:
        raise NoCanaryRunError("it is outside its policy's windows")
    if halted := halt_in_force(session):
        raise NoCanaryRunError(f"everything is {halted}")

    pods = session.execute(select(PodRow.name, PodRow.platform, PodRow.layers)).all()
    platforms = {platform for pod, platform, _ in pods if pod in selected}
    known = catalogue(session)
    # Skip bundles that pods run or would roll back to, and those that a later bundle has replaced.
    in_use = {layer for _, _, layers in pods for layer in layers}
    old: set[str | None] = set(in_use)
    old |= {rollout.row.bundle for rollout in live_rollouts(session)}
    old |= {bundle.rollback_to for bundle in known.bundles.values()}
    old |= {bundle.extends for bundle in known.bundles.values() if bundle.is_fix}
    statuses = dict(session.execute(select(BundleRow.name, BundleRow.status)).all())
    trusted: list[Bundle] = []  # that were added later
    for bundle in reversed(known.bundles.values()):
        is_in_use = bundle.name in in_use and statuses[bundle.name] is not BundleStatus.BANNED
        if (is_in_use or statuses[bundle.name] is BundleStatus.PROMOTED) and not bundle.is_fix:
            trusted.append(bundle)
        newer = (each for each in trusted if not known.is_past([bundle.name], each.name))
        wanted_on = platforms.difference(*(each.platforms for each in newer))
        is_new = statuses[bundle.name] is BundleStatus.CANDIDATE and bundle.name not in old
        if is_new and bundle.platforms & wanted_on and not ban_on(session, [bundle.name]):
            return bundle.name
    raise NoCanaryRunError("there is no candidate to try")


def plan_canary_run(
    session: Session, name: str, bundle: str, snapshot: Snapshot, home: Home
) -> CanaryRun:
    """Plan a one-wave rollout to the schedule's canary pods, which rolls back if it fails."""
    schedule = find_schedule(session, name)
    selected = select_pods(session, schedule.selectors)
    policy = policy_for(own_policy(schedule), home.policy, selected)
    named, policy.canary.pods = schedule.canary_pods or policy.canary.pods, []
    full_request = plans.gather(session, bundle, policy, selected, snapshot, home, Purpose.TRIAL)
    fleet = full_request.fleet
    if not full_request.pods_to_upgrade:
        raise NoCanaryRunError(f"every pod already runs {bundle}")
    kept = [
        p
        for p in named
        if p in selected and p not in full_request.unfit and not fleet[p].quarantined
    ]
    taken = {
        pod.pod
        for rollout in live_rollouts(session)
        for pod in rollout.pods()
        if pod.step in _UNFINISHED
    }
    taken |= {pod.name for pod in fleet.values() if pod.other_rollout}
    frozen = frozen_pods(session)

    # A platform that has no canary pods yet is given the planner's first wave.
    covered_platforms = {fleet[pod].pool[1] for pod in kept}
    wanted = set(full_request.pods_to_upgrade)
    full_request.selected = [
        pod
        for pod in full_request.pods_to_upgrade
        if fleet[pod].pool[1] not in covered_platforms and fleet[pod].usable and pod not in taken
        if pod not in frozen
    ]
    kept += next(iter(Scenario(full_request).waves), [])
    pods = [pod for pod in kept if pod in wanted and pod not in taken]
    if why_frozen := next((frozen[pod] for pod in pods or sorted(wanted) if pod in frozen), None):
        raise NoCanaryRunError(why_frozen)
    if not pods:
        why = "another rollout has" if taken else f"{bundle} can't be tried on"
        raise NoCanaryRunError(f"{why} its canary pods")

    overrides: dict[str, object] = {"waves": ["100%"], "on_failure": "rollback", "deadline": None}
    if schedule.moves_target and policy.approve_after:
        overrides["approve_after"] = [1]  # a trial has no other wave
    policy = Policy.model_validate(policy.model_dump(mode="json") | overrides)
    request = plans.gather(session, bundle, policy, pods, snapshot, home, Purpose.TRIAL)
    plan, _ = make_plan(plans.new_plan_id(), request)
    if plan.rollback and not plan.rollback.possible:
        raise Conflict(
            f"{bundle} could not be rolled back if it failed: {plan.rollback.reason}. Add the "
            "bundle that the pods run, and scan them"
        )
    if plan.blocked and not plan.waves:
        raise Conflict(
            f"{bundle} can't be tried on {plan.blocked[0].pod}: {plan.blocked[0].reason}"
        )
    if plan.over_budget:
        raise Conflict(
            f"{bundle} is forecast at a pod P90 of {plan.forecast.pod_p90_minutes:g} min, over the "
            f"budget of {plan.budget_minutes:g}. Make the schedule again with a larger budget.p90"
        )
    return CanaryRun(plan, policy, kept)


def start_canary_run(session: Session, name: str, canary_run: CanaryRun, clock: Clock) -> None:
    """Start the planned run, unless a rollout of this schedule or bundle has begun meanwhile."""
    if any(
        rollout.row.schedule == name or rollout.row.bundle == canary_run.plan.bundle
        for rollout in live_rollouts(session)
    ):
        raise NoCanaryRunError("another run has just begun")
    operator = Operator(f"schedule {name}")
    lifecycle.store_and_start(session, canary_run.plan, canary_run.policy, clock, operator)
    RolloutRecord(session, canary_run.plan.id).row.schedule = name
    find_schedule(session, name).canary_pods = canary_run.canary_pods
    record_outcome(session, name, f"began a trial of {canary_run.plan.bundle}", canary_run.plan.id)


def conclude_canary_run(rollout: RolloutRecord, state: RolloutState) -> None:
    """Promote the bundle of a run that has the evidence that its policy names, and say so.

    If the schedule asks for it, the bundle also becomes the target of the schedule's pods.
    """
    session, row = rollout.session, rollout.row
    schedule = session.get(ScheduleRow, row.schedule or "")
    if lacking := _evidence_lacking(rollout, state):
        outcome = f"{row.bundle} was not promoted: {lacking}"
    else:
        evidence = f"it passed {rollout.id}: {rollout.events('gate')[-1]['reason']}"
        promote(session, row.bundle, evidence)
        rollout.log("bundle_promoted", bundle=row.bundle)
        outcome = f"{row.bundle} was promoted, since {evidence}"
        if schedule and schedule.moves_target:
            outcome += _move_target(rollout, schedule, evidence)
    record_conclusion(rollout, outcome)


def record_conclusion(rollout: RolloutRecord, outcome: str) -> None:
    """Put a canary run's verdict in its schedule's listing, and keep the time that it began."""
    if schedule := rollout.session.get(ScheduleRow, rollout.row.schedule or ""):
        schedule.last_outcome, schedule.last_rollout = outcome, rollout.row.undoes or rollout.id


def _evidence_lacking(rollout: RolloutRecord, state: RolloutState) -> str | None:
    if state not in (RolloutState.COMPLETE, RolloutState.PARTIAL):
        return rollout.row.reason or f"its run was {state}"
    if not any(pod.step in ON_BUNDLE and pod.out_at for pod in rollout.pods()):
        return "no pod was upgraded"
    wanted = rollout.policy.canary.rule_out
    found = Comparison.model_validate(rollout.row.comparison)
    if wanted and not (found.ruled_out and found.ruled_out <= wanted):
        return f"the policy asks to rule out a {wanted}-fold rise, and it had {found.figures}"
    return ban_on(rollout.session, [rollout.row.bundle])


def _move_target(rollout: RolloutRecord, schedule: ScheduleRow, evidence: str) -> str:
    """Make the bundle the target, unless someone has set one since the run began."""
    session, row = rollout.session, rollout.row
    if not rollout.policy.canary.rule_out:
        return ". The target stays, since the policy has no canary.rule_out"
    if any(target.created_at > row.started_at for target in current(session, TargetRow)):
        return ". The target stays, since someone has set one meanwhile"
    try:
        with session.begin_nested():
            operator = Operator(f"schedule {schedule.name}", evidence)
            set_target(session, row.bundle, schedule.selectors, None, operator)
    except InputError as error:
        return f". The target stays: {error}"
    rollout.log("target_set", bundle=row.bundle)
    return ". It is now the target"


def record_outcome(session: Session, name: str, outcome: str, rollout: str | None = None) -> None:
    """Record the outcome of a schedule's latest run, if the schedule still exists."""
    if schedule := session.get(ScheduleRow, name):
        schedule.last_run_at, schedule.last_outcome = utc_now(), outcome
        schedule.last_rollout = rollout
