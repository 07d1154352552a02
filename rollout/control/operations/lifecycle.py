"""Apply an operator's commands to a rollout: start, pause, resume, approve and abort."""

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from rollout.clock import Clock, utc_now
from rollout.control.plans.plans import store_plan
from rollout.control.state import binding, transitions
from rollout.control.state.halts import halt_in_force, pause_if_halted
from rollout.control.state.restores import needs_recovery
from rollout.control.state.rollout import RolloutRecord, count_changes, in_charge, revision_of
from rollout.control.state.switches import add_switches, try_switches_again
from rollout.db.command_log import Operator
from rollout.db.tables import (
    IN_USE,
    OUT_FOR_REPAIR,
    DeviceResultRow,
    DeviceRow,
    PlanRow,
    PodRow,
    RolloutPodRow,
    RolloutRow,
)
from rollout.files.site import SchedulerSettings
from rollout.inventory.bans import lift_ban, refuse_if_banned
from rollout.inventory.bundles import adopt, bundle_row, catalogue
from rollout.inventory.directives import frozen_pods, frozen_switches
from rollout.inventory.platforms import stored_platforms
from rollout.inventory.switches import listed_switches
from rollout.model.errors import Conflict, Invalid
from rollout.model.ethernet import EthernetPlan
from rollout.model.jobs import holder_label
from rollout.model.plan import Plan
from rollout.model.policy import Policy
from rollout.model.states import IN_FLIGHT, Answer, Mode, PauseCause, PodStep, Purpose, RolloutState
from rollout.model.text import some
from rollout.model.values import CountOrShare, format_duration

_END_BY_THEMSELVES = (PauseCause.HALT, PauseCause.SITE)


def is_started(session: Session, plan_id: str) -> bool:
    return session.get(RolloutRow, plan_id) is not None


def check_start(session: Session, plan: Plan) -> None:
    """Raise Conflict if a plan may not be started, or is out of date."""
    known = set(session.scalars(select(DeviceRow.pod).where(IN_USE).distinct()))
    planned = [*(pod for wave in plan.waves for pod in wave.pods), *(b.pod for b in plan.blocked)]
    if gone := [pod for pod in planned if pod not in known]:
        raise Conflict(
            f"Plan {plan.id} has {some(gone)}, which the inventory has lost. Plan again."
        )
    if plan.ethernet:
        _refuse_if_switches_moved(session, plan, plan.ethernet)
    if plan.mode is not Mode.VERIFY and plan.purpose is not Purpose.RECOVERY:
        refuse_if_banned(session, [plan.bundle])
    refuse_if_restored(session)
    if plan.purpose.judges_its_bundle:
        binding.refuse_if_firmware_changed(session, plan, [*planned, *plan.up_to_date])


def _refuse_if_switches_moved(session: Session, plan: Plan, ethernet: EthernetPlan) -> None:
    listed = listed_switches(session, ethernet.switches)
    now = {name: (s.fabric, s.plane, list(s.pods)) for name, s in listed.items()}
    moved = [
        name
        for group in (*ethernet.leaves, *ethernet.spines)
        for name in group.switches
        if now.get(name) != (group.fabric, group.plane, group.pods)
    ]
    if moved:
        raise Conflict(f"Plan {plan.id} has {some(moved)}, which has moved or gone. Plan again.")


def check_freezes(session: Session, plan: Plan, override: bool, operator: Operator) -> None:
    """Refuse a plan that has frozen pods, unless the operator overrides that with a reason."""
    if override and not (operator.reason or "").strip():
        raise Invalid("--override-freeze needs a --reason, which is kept in the log.")
    frozen = {} if override else frozen_pods(session)
    names = [pod for wave in plan.waves for pod in wave.pods]
    if plan.ethernet and not override:
        frozen |= frozen_switches(session)
        names += [name for group in plan.ethernet.spines for name in group.switches]
    if pods := [name for name in names if name in frozen]:
        raise Conflict(
            f"Nothing can start on {some(pods)}, since {frozen[pods[0]]}. Wait, select other "
            "pods, or pass --override-freeze with a --reason."
        )


def overrides_freezes(session: Session, plan_id: str) -> bool:
    return is_started(session, plan_id) and bool(in_charge(session, plan_id).row.overrides_freezes)


def override_freezes(session: Session, rollout_id: str, operator: Operator) -> None:
    """Let a rollout, or the rollback that has taken over from it, work during freezes."""
    rollout = in_charge(session, rollout_id)
    if not (rollout.row.overrides_freezes or rollout.row.state.ended):
        rollout.row.overrides_freezes = True
        operator.record(session, "start --override-freeze", rollout.id)
        rollout.log("freeze_overridden", by=operator.name, reason=operator.describe("overridden"))


def start(session: Session, plan: Plan, clock: Clock, operator: Operator) -> None:
    """Create the rollout for a stored plan. Starting the same plan again does nothing."""
    if is_started(session, plan.id):
        return
    check_start(session, plan)
    now = utc_now()
    session.add(
        RolloutRow(
            id=plan.id,
            bundle=plan.bundle,
            policy=session.get_one(PlanRow, plan.id).policy,
            mode=plan.mode,
            purpose=plan.purpose,
            compared_since=now,
            repairs=plan.repairs,
            holder=holder_label(plan.id),
            speed=clock.speed,
            state=RolloutState.RUNNING,
            waves=max(len(plan.waves) + (plan.ethernet.spine_waves if plan.ethernet else 0), 1),
            wave_opened_at=now,
            last_progress=now,
            steered_at=now,
            started_at=now,
            started_by=operator.name,
        )
    )
    session.flush()
    waves = {pod: number for number, wave in enumerate(plan.waves, start=1) for pod in wave.pods}
    rows = [RolloutPodRow(pod=pod, wave=wave) for pod, wave in waves.items()]
    rows += [
        RolloutPodRow(pod=b.pod, wave=len(plan.waves) or 1, step=PodStep.BLOCKED, reason=b.reason)
        for b in plan.blocked
        if b.pod not in waves
    ]
    only_for_leaves = set(plan.ethernet.pods_only_for_leaves if plan.ethernet else ())
    for position, row in enumerate(rows):
        row.only_for_leaves = row.pod in only_for_leaves
        row.rollout, row.position, row.devices = plan.id, position, plan.devices.get(row.pod)
    session.add_all(rows)
    # Only some devices of a pod were looked at if the plan selected devices.
    up_to_date = set(plan.up_to_date) - plan.devices.keys()
    known_bundles, platforms = catalogue(session), stored_platforms(session)
    for pod in session.scalars(select(PodRow)):
        if pod.name in up_to_date:
            adopt(session, pod, plan.bundle, known_bundles, platforms[pod.platform])
    rollout = RolloutRecord(session, plan.id)
    if plan.ethernet:
        add_switches(rollout, plan.ethernet, plan.bundle)
    if basis := binding.basis_of(session, plan.id):
        binding.bind_profiles(rollout, basis.profiles)
    _record(rollout, "start", "started", operator)
    if reason := halt_in_force(session):
        rollout.log("halted", reason=reason)
        pause_if_halted(rollout)


def store_and_start(
    session: Session, plan: Plan, policy: Policy, clock: Clock, operator: Operator
) -> None:
    store_plan(session, plan, policy, operator)
    session.flush()
    start(session, plan, clock, operator)


def pause(session: Session, rollout_id: str, operator: Operator) -> None:
    """Stop admitting pods. The pause stays in force when a halt or a site fault ends."""
    rollout = find_live_rollout(session, rollout_id)
    if rollout.row.state is RolloutState.RUNNING or rollout.row.pause_cause in _END_BY_THEMSELVES:
        transitions.pause(rollout, PauseCause.OPERATOR, operator.describe("paused"))
        operator.record(session, "pause", rollout.id)


def check_resume(rollout: RolloutRecord, operator: Operator, budget: float | None) -> None:
    """Raise an error that says why, if the rollout may not be resumed."""
    row = rollout.row
    if row.aborting:
        raise Conflict(f"{rollout.id} is being aborted. Make a new plan once it has ended.")
    _refuse_if_halted(rollout)
    refuse_if_restored(rollout.session)
    if row.pause_cause is PauseCause.APPROVAL:
        raise Conflict(f"{row.reason}. Run `rollout approve {rollout.id}`.")
    if row.pause_cause is PauseCause.BUDGET and not (budget or (operator.reason or "").strip()):
        raise Invalid(f"{rollout.id}: {row.reason}. To go on, give a --reason or a new --budget.")
    banned_by_this_rollout = bundle_row(rollout.session, row.bundle).banned_by_rollout == rollout.id
    if not banned_by_this_rollout and row.mode is not Mode.VERIFY:
        refuse_if_banned(rollout.session, [row.bundle])


def resume(
    session: Session,
    rollout_id: str,
    operator: Operator,
    budget: float | None = None,
    pods_out: CountOrShare | None = None,
    saw: int | None = None,
) -> None:
    """Resume the rollout, optionally with a new budget or a new limit on pods out.

    Blocked pods and switches are tried again. If a gate had failed, its evidence is set aside.
    `saw` is the revision that the operator decided on, for the audit.
    """
    rollout = find_live_rollout(session, rollout_id)
    check_resume(rollout, operator, budget)
    if rollout.row.state is RolloutState.RUNNING and not (budget or pods_out):
        return
    sets_aside = rollout.row.pause_cause is not None and rollout.row.pause_cause.has_evidence
    out_for_repair = set(session.scalars(select(PodRow.name).where(OUT_FOR_REPAIR)))
    for pod in rollout.pods():
        if sets_aside:
            _accept(rollout, pod)
        if pod.step is PodStep.BLOCKED and pod.pod not in out_for_repair:
            try_again(rollout, pod)
    try_switches_again(rollout, sets_aside)
    if sets_aside:
        _accept_findings(rollout)
    if sets_aside and bundle_row(session, rollout.row.bundle).banned_by_rollout == rollout.id:
        lift_ban(session, rollout.row.bundle, operator.describe(f"{rollout.id} was resumed"))
        operator.record(session, "bundle ban --lift", rollout.row.bundle)
    rollout.policy.budget.p90 = budget or rollout.policy.budget.p90
    rollout.policy.limits.pods_out = pods_out or rollout.policy.limits.pods_out
    rollout.row.policy = rollout.policy.model_dump(mode="json")
    binding.accept_site_profiles(rollout)
    transitions.resume(rollout)
    changes = {"pods_out": pods_out and str(pods_out), "budget": budget and format_duration(budget)}
    _record(rollout, "resume", "resumed", operator, **changes, **_seen(rollout, rollout_id, saw))


def check_approve(rollout: RolloutRecord) -> str:
    """Return a description of what awaits approval. Raise Conflict if nothing does."""
    row = rollout.row
    _refuse_if_halted(rollout)
    refuse_if_restored(rollout.session)
    if row.pause_cause is PauseCause.APPROVAL:
        return row.reason
    if row.state is RolloutState.RUNNING and row.inconclusive and not row.aborting:
        return f"the gate of wave {row.wave} is inconclusive: {row.inconclusive}"
    state = f"paused ({row.reason})" if row.state is RolloutState.PAUSED else "running"
    raise Conflict(f"{rollout.id} is {state}, and no gate of it waits for approval.")


def approve(session: Session, rollout_id: str, operator: Operator, saw: int | None = None) -> None:
    """Approve the current wave's gate, and let the rollout continue."""
    rollout = find_live_rollout(session, rollout_id)
    check_approve(rollout)
    rollout.row.approved_wave = rollout.row.wave
    transitions.resume(rollout)
    seen = _seen(rollout, rollout_id, saw)
    _record(rollout, "approve", "approved", operator, wave=rollout.row.wave, **seen)


def _seen(rollout: RolloutRecord, asked_of: str, saw: int | None) -> dict[str, int]:
    """Return the revision for an event. A rollback's leaves out those of the rollout it undoes."""
    if saw is None:
        return {}
    session = rollout.session
    return {"revision": saw - revision_of(session, asked_of) + count_changes(session, [rollout.id])}


def abort(session: Session, rollout_id: str, operator: Operator) -> None:
    """Begin to abort the rollout. This also cancels a rollback that has not begun."""
    rollout = find_live_rollout(session, rollout_id)
    if not rollout.row.aborting or rollout.row.rolling_back:
        transitions.abort(
            rollout, operator.describe("aborted"), operator.name, then_roll_back=False
        )
        operator.record(session, "abort", rollout.id)


def find_live_rollout(session: Session, rollout_id: str) -> RolloutRecord:
    """Return the rollout, or its live rollback. Raise Conflict if it has ended."""
    rollout = in_charge(session, rollout_id)
    if rollout.row.state.ended:
        raise Conflict(
            f"{rollout_id} has ended ({rollout.row.state}). To go on, run `rollout plan` again."
        )
    return rollout


def refuse_if_restored(session: Session) -> None:
    if reason := needs_recovery(session):
        raise Conflict(f"Nothing can start, because {reason}.")


def rebind(
    session: Session, rollout_id: str, scheduler: SchedulerSettings, operator: Operator
) -> None:
    """Bind a rollout to the site's present profiles, and to its scheduler at a new address."""
    rollout = find_live_rollout(session, rollout_id)
    bound = binding.scheduler_of(rollout.row)
    if bound and bound.kind != scheduler.kind:
        raise Conflict(
            f"{rollout.id} holds nodes in a `{bound.kind}` scheduler, so it can't move to "
            f"`{scheduler.kind}`. Put site.yaml back, or abort it and plan again."
        )
    binding.bind_scheduler(rollout, scheduler)
    binding.bind_profiles(rollout, stored_platforms(session))
    operator.record(session, "resume --rebind", rollout.id)


def _refuse_if_halted(rollout: RolloutRecord) -> None:
    if reason := halt_in_force(rollout.session):
        raise Conflict(f"Everything is {reason}. Run `rollout halt --lift` first.")


def _accept(rollout: RolloutRecord, pod: RolloutPodRow) -> None:
    """Set aside what is known against the pod so far. A pod in flight can still fail a gate."""
    pod.alarm = pod.lockout = None
    if pod.out_at is not None:
        time_out = rollout.clock.between(pod.out_at, pod.back_at or rollout.now)
        pod.lateness_accepted |= time_out > rollout.policy.budget.p90
        pod.accepted = pod.step not in IN_FLIGHT


def _accept_findings(rollout: RolloutRecord) -> None:
    """Set aside the failed gate, with any canary alarm and failed probes."""
    row = rollout.row
    row.accepted_wave = row.wave
    transitions.set_gate_failed(rollout, False)
    if row.comparison.get("alarm"):
        row.comparison, row.compared_since = {}, rollout.now
    row.probes = {
        name: result | {"waived": result["verdict"] == Answer.FAIL}
        for name, result in row.probes.items()
    }


def try_again(rollout: RolloutRecord, pod: RolloutPodRow) -> None:
    """Return the pod to pending, and clear its stored progress and results."""
    rollout.step(pod, PodStep.PENDING)
    clear_results(rollout, pod)


def clear_results(rollout: RolloutRecord, pod: RolloutPodRow) -> None:
    pod.cause = pod.site_failures = pod.firmware_seconds = pod.recheck_began_at = None
    pod.checked_at = pod.out_at = pod.back_at = pod.skip_asked = pod.wanted_at = None
    pod.accepted = pod.lateness_accepted = False
    pod.attempted_devices = pod.failed_devices = 0
    pod.staged, pod.usable_after, pod.progress = False, True, {}
    rollout.session.execute(delete(DeviceResultRow).filter_by(rollout=rollout.id, pod=pod.pod))


def _record(
    rollout: RolloutRecord, command: str, event: str, operator: Operator, **details: object
) -> None:
    operator.record(rollout.session, command, rollout.id)
    rollout.log(event, by=operator.name, reason=operator.describe(event), **details)
