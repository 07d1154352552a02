"""An operator's commands: start, pause, resume and abort."""

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.inventory.bundles import adopt, catalogue
from rollout.inventory.commands import Operator
from rollout.inventory.platforms import stored_platforms
from rollout.inventory.run import Run
from rollout.inventory.tables import (
    DeviceResultRow,
    DeviceRow,
    PlanRow,
    PodRow,
    RolloutPodRow,
    RolloutRow,
)
from rollout.model.errors import InputError
from rollout.model.jobs import holder_label
from rollout.model.plan import Plan
from rollout.model.states import IN_FLIGHT, PauseCause, PodStep, RolloutState
from rollout.model.text import some
from rollout.model.values import CountOrShare


def is_started(session: Session, plan_id: str) -> bool:
    return session.get(RolloutRow, plan_id) is not None


def start(session: Session, plan: Plan, speed: float, operator: Operator) -> None:
    """Starting a plan twice makes one rollout."""
    if is_started(session, plan.id):
        return
    known = set(session.scalars(select(DeviceRow.pod).distinct()))
    planned = [*(pod for wave in plan.waves for pod in wave.pods), *(b.pod for b in plan.blocked)]
    if gone := [pod for pod in planned if pod not in known]:
        raise InputError(
            f"Plan {plan.id} has {some(gone)}, which the inventory has lost. Plan again."
        )
    now = utc_now()
    session.add(
        RolloutRow(
            id=plan.id,
            bundle=plan.bundle,
            policy=session.get_one(PlanRow, plan.id).policy,
            mode=plan.mode,
            repairs=plan.repairs,
            holder=holder_label(plan.id),
            speed=speed,
            state=RolloutState.RUNNING,
            waves=max(len(plan.waves), 1),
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
    for position, row in enumerate(rows):
        row.rollout, row.position = plan.id, position
    session.add_all(rows)
    up_to_date = set(plan.up_to_date)
    known_bundles, platforms = catalogue(session), stored_platforms(session)
    for pod in session.scalars(select(PodRow)):
        if pod.name in up_to_date:
            adopt(pod, plan.bundle, known_bundles, platforms[pod.platform])
    _record(Run(session, plan.id), "start", "started", operator)


def pause(session: Session, rollout_id: str, operator: Operator) -> None:
    run = live_run(session, rollout_id)
    if run.row.state is RolloutState.RUNNING:
        run.pause(PauseCause.OPERATOR, _by("paused", operator))
        operator.did(session, "pause", rollout_id)


def resume(
    session: Session,
    rollout_id: str,
    operator: Operator,
    budget: float | None = None,
    pods_out: CountOrShare | None = None,
) -> None:
    """Pods that were blocked get another try. After a failed gate, its evidence is set aside."""
    run = live_run(session, rollout_id)
    if run.row.aborting:
        raise InputError(f"{rollout_id} is being aborted. Make a new plan once it has ended.")
    if run.row.state is RolloutState.RUNNING and not (budget or pods_out):
        return
    gate_failed = run.row.pause_cause is PauseCause.GATE
    for pod in run.pods():
        if gate_failed:
            _accept(run, pod)
        if pod.step is PodStep.BLOCKED:
            _try_again(run, pod)
    if gate_failed:
        run.row.accepted_wave = run.row.wave
    run.policy.budget.p90 = budget or run.policy.budget.p90
    run.policy.limits.pods_out = pods_out or run.policy.limits.pods_out
    run.row.policy = run.policy.model_dump(mode="json")
    _set_running(run, "")
    _record(run, "resume", "resumed", operator, pods_out=pods_out and str(pods_out))


def abort(session: Session, rollout_id: str, operator: Operator) -> None:
    run = live_run(session, rollout_id)
    if not run.row.aborting:
        run.row.aborting = True
        _set_running(run, _by("aborted", operator))
        _record(run, "abort", "aborted", operator)


def live_run(session: Session, rollout_id: str) -> Run:
    run = Run(session, rollout_id)
    if run.row.state.ended:
        raise InputError(
            f"{rollout_id} has ended ({run.row.state}). To go on, run `rollout plan` again."
        )
    return run


def _accept(run: Run, pod: RolloutPodRow) -> None:
    """Only what is known now: a pod in flight can still fail a gate."""
    pod.alarm = None
    if pod.out_at is not None:
        time_out = run.clock.between(pod.out_at, pod.back_at or run.now)
        pod.lateness_accepted |= time_out > run.policy.budget.p90
        pod.accepted = pod.step not in IN_FLIGHT


def _try_again(run: Run, pod: RolloutPodRow) -> None:
    run.step(pod, PodStep.PENDING)
    pod.checked_at = pod.out_at = pod.back_at = None
    pod.accepted = pod.lateness_accepted = False
    pod.attempted_devices = pod.failed_devices = 0
    pod.staged, pod.usable_after, pod.progress = False, True, {}
    run.session.execute(delete(DeviceResultRow).filter_by(rollout=run.id, pod=pod.pod))


def _set_running(run: Run, reason: str) -> None:
    run.row.state, run.row.reason = RolloutState.RUNNING, reason
    run.row.pause_cause, run.row.trouble, run.row.settled = None, None, False
    run.row.stalled_since = None
    run.row.last_progress = run.row.wave_opened_at = run.row.steered_at = run.now


def _by(verb: str, operator: Operator) -> str:
    return f"{verb} by {operator.name}" + (f": {operator.reason}" if operator.reason else "")


def _record(run: Run, command: str, event: str, operator: Operator, **details: object) -> None:
    operator.did(run.session, command, run.id)
    run.log(event, by=operator.name, reason=_by(event, operator), **details)
