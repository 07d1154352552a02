"""Reads a rollout's status. It uses only SQL, so it works while Temporal is down."""

from collections import Counter, defaultdict
from datetime import datetime

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from rollout.clock import Clock, utc_now
from rollout.control.execution.gate_inputs import gate_inputs_of
from rollout.control.state import workers
from rollout.control.state.restores import needs_recovery
from rollout.control.state.rollout import RolloutRecord, revision_of, rollbacks_of
from rollout.db import inbox
from rollout.db.tables import (
    IN_USE,
    DeviceResultRow,
    DeviceRow,
    MoveRow,
    OutputRow,
    PhaseResultRow,
    PlanRow,
    PodRow,
    RolloutPodRow,
    RolloutRow,
)
from rollout.model.documents.rollouts import CommandOutput, RolloutSummary
from rollout.model.errors import NotFound, suggest
from rollout.model.plan import Pace
from rollout.model.states import NOT_OUT_YET, Cause, PauseCause, PodStep, RolloutState, public_state
from rollout.model.status import GateStatus, PhaseStatus, PodStatus, Status
from rollout.planning.audit.cost import COST_EVENTS, lost_gpu_hours
from rollout.planning.forecast.progress_curve import PAUSE_EVENTS, pauses, seconds_left
from rollout.planning.gates.failures import nearest_rank
from rollout.queries.failed_devices import resolution
from rollout.queries.next_steps import NO_SERVER, next_steps
from rollout.queries.switches import switch_statuses, switches_by_state


def rollout_status(
    session: Session, rollout_id: str, with_phases: bool = True, has_no_server: bool = False
) -> Status:
    """Return a rollout's status as it is now: with any rollback of it, and any repairs since."""
    own = own_status(session, rollout_id, with_phases)
    return as_it_is_now(session, own, with_phases, has_no_server)


def as_it_is_now(session: Session, own: Status, with_phases: bool, has_no_server: bool) -> Status:
    """Return a copy of a rollout's `own_status`, with its rollbacks and later repairs added."""
    status = own.model_copy(update={"pods": dict(own.pods), "switches": dict(own.switches)})
    rollout_id, why = own.id, own.reason
    for row in rollbacks_of(session, rollout_id):
        rollback = own_status(session, row.id, with_phases)
        for name, pod in rollback.pods.items():
            was = status.pods.get(name, pod)
            if pod.state == "pending":
                if rollback.state.ended:
                    continue  # the rollback never reached this pod
                pod.failed_devices = was.failed_devices | pod.failed_devices
            stays = was.state == "quarantined" and pod.state in ("pending", "blocked", "skipped")
            status.pods[name] = pod.model_copy(
                update={"wave": was.wave, "state": was.state if stays else pod.state}
            )
        for name, switch in rollback.switches.items():
            if name in own.switches and switch.state not in ("pending", "staged"):
                status.switches[name] = switch.model_copy(update={"wave": own.switches[name].wave})
        status.reason = "; ".join(filter(None, (why, rollback.reason)))
        status.lost_gpu_hours = round(status.lost_gpu_hours + rollback.lost_gpu_hours, 1)
        until = (rollback.ended_at or utc_now()) - status.started_at
        status.hours = round(Clock(status.speed).to_simulated(until.total_seconds()) / 3600, 2)
        status.rollback, status.state, status.ended_at = row.id, rollback.state, rollback.ended_at
        status.pause_cause, status.settled = rollback.pause_cause, rollback.settled
        status.aborting, status.replicas_down = rollback.aborting, rollback.replicas_down
        status.hours_left = rollback.hours_left
        status.replicas_not_placed = rollback.replicas_not_placed
        status.stalled, status.site_fault = rollback.stalled, rollback.site_fault
    if status.state.ended:
        _credit_repairs(RolloutRecord(session, status.rollback or rollout_id), status)
    elif has_no_server:
        status.stalled, status.hours_left = NO_SERVER, None
    status.next = next_steps(session, status)
    return status


def _credit_repairs(rollout: RolloutRecord, status: Status) -> None:
    """Stop listing the devices and pods that have been repaired since the rollout ended."""
    session = rollout.session
    for name, pod in status.pods.items():
        if pod.state not in ("degraded", "quarantined", "rolled_back"):
            continue
        pod = status.pods[name] = pod.model_copy(deep=True)  # `own_status` has the original
        for device in list(pod.failed_devices):
            if since := resolution(rollout, session.get_one(DeviceRow, device)):
                pod.repaired[device] = since
                del pod.failed_devices[device]
                pod.causes.pop(device, None)
        if pod.state == "rolled_back" or pod.failed_devices:
            continue
        row = session.get_one(PodRow, name)
        if row.quarantined_by is None and (pod.repaired or pod.state == "quarantined"):
            pod.state = "upgraded" if status.bundle in row.layers else "skipped"
            pod.reason, pod.causes = "repaired after the rollout had ended", {}
    states = {*status.pods_by_state(), *(switch.state for switch in status.switches.values())}
    if status.state is RolloutState.PARTIAL and states == {"upgraded"}:
        status.reason += ", until repaired since"


def own_status(session: Session, rollout_id: str, with_phases: bool = True) -> Status:
    """Return a rollout's status, leaving out any rollback of it.

    Reading each pod's past phases is half of the work, and only JSON and reports show them. Pass
    `with_phases=False` to skip them.
    """
    rollout = RolloutRecord(session, rollout_id)
    row = rollout.row
    elapsed = rollout.t(row.ended_at or rollout.now)
    rows = rollout.pods()
    pods = pod_statuses(rollout, rows, with_phases)
    plan = session.get_one(PlanRow, row.id).document
    forecast = plan["forecast"]
    unchecked = (note for pod in rows for note in pod.progress.get("unchecked", ()))
    finished = [pod.minutes or 0.0 for pod in pods.values() if pod.is_timed]
    gate_inputs = gate_inputs_of(rollout)
    moves = session.scalars(select(MoveRow).where(MoveRow.rollout == rollout_id)).all()
    stalled, notes = workers.why_stalled(session, row), [row.reason, row.trouble]
    # A halt or a pause that is still in the inbox already holds.
    asked = [
        request.operator.describe({"halt": "halted", "pause": "paused"}[request.command])
        for request in inbox.pending(session)
        if request.command == "halt" or request.subject in (row.id, row.undoes)
    ]
    is_asked_to_stop = bool(asked) and not row.state.ended
    if not row.state.ended:
        notes += [row.site_fault, needs_recovery(session), workers.settings_problem(session)]
        notes += asked
    is_stuck = stalled or row.site_fault or row.stalled_since or row.pause_cause is PauseCause.STUCK
    return Status(
        id=row.id,
        bundle=row.bundle,
        state=RolloutState.PAUSED if is_asked_to_stop else row.state,
        reason="; ".join(dict.fromkeys(filter(None, notes))),
        stalled=stalled,
        site_fault=row.site_fault,
        pause_cause=row.pause_cause,
        purpose=row.purpose,
        gates=_gates(rollout),
        canary=gate_inputs.comparison,
        probes=gate_inputs.probes,
        settled=row.settled,
        aborting=row.aborting,
        revision=revision_of(session, rollout_id),
        wave=row.wave,
        waves=row.waves,
        speed=row.speed,
        started_at=row.started_at,
        started_by=row.started_by,
        ended_at=row.ended_at,
        hours=round(elapsed / 3600, 2),
        hours_left=None
        if row.state.ended or row.aborting or is_stuck
        else _hours_left(rollout, rows),
        forecast_lost_gpu_hours=forecast["lost_gpu_hours"],
        pod_p90_minutes=nearest_rank(finished, 90) if finished else None,
        budget_minutes=rollout.policy.budget.p90 / 60,
        lost_gpu_hours=round(lost_gpu_hours(rollout.events(*COST_EVENTS), elapsed), 1),
        replicas_down=[f"{move.job}/{move.replica}" for move in moves],
        replicas_not_placed={
            f"{m.job}/{m.replica}": m.waits_because for m in moves if m.waits_because
        },
        unchecked=list(dict.fromkeys([*plan.get("unchecked", ()), *unchecked])),
        pods=dict(sorted(pods.items())),
        switches=switch_statuses(rollout),
    )


def _hours_left(rollout: RolloutRecord, pods: list[RolloutPodRow]) -> float | None:
    """Estimate the hours left from the forecast's progress curve, not counting pauses."""
    draw = rollout.session.scalar(select(PlanRow.draw).where(PlanRow.id == rollout.id))
    if not (draw and (pods or rollout.row.spine_waves)):
        return None
    now = rollout.t(rollout.now)
    paused = pauses(rollout.events(*PAUSE_EVENTS), now)

    def running_since(t: float) -> float:
        return now - t - sum(max(end - max(start, t), 0) for start, end in paused)

    done = sum(pod.step not in NOT_OUT_YET | {PodStep.OUT, PodStep.PATCHING} for pod in pods)
    last = max((rollout.t(pod.back_at) for pod in pods if pod.back_at), default=0.0)
    pace = Pace(**draw["pace"])
    left = seconds_left(pace, done / (len(pods) or 1), running_since(0), running_since(last))
    return round(left / 3600, 2)


def _gates(rollout: RolloutRecord) -> list[GateStatus]:
    gates = [GateStatus.model_validate(event) for event in rollout.events("gate")]
    if rollout.row.inconclusive:
        gates[-1].reason = rollout.row.inconclusive
    return gates


def pod_statuses(
    rollout: RolloutRecord, rows: list[RolloutPodRow], with_phases: bool = True
) -> dict[str, PodStatus]:
    def minutes(start: datetime | None, end: datetime | None) -> float | None:
        return round(rollout.clock.between(start, end) / 60, 1) if start and end else None

    failed: dict[str, dict[str, str]] = defaultdict(dict)
    causes: dict[str, dict[str, Cause]] = defaultdict(dict)
    off: dict[str, list[str]] = defaultdict(list)
    is_off = select(DeviceRow.pod, DeviceRow.name).where(DeviceRow.powered_off_by.is_not(None))
    for pod, name in rollout.session.execute(is_off.where(IN_USE).order_by(DeviceRow.name)):
        off[pod].append(name)
    earlier: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for row in rows:
        if faults := row.progress.get("earlier_faults"):
            earlier[row.pod][row.pod] = faults
        if row.cause and row.step in (PodStep.QUARANTINED, PodStep.BLOCKED):
            causes[row.pod][row.pod] = row.cause
    error, faults = DeviceResultRow.error, DeviceResultRow.earlier_faults
    notable = select(
        DeviceResultRow.pod, DeviceResultRow.device, DeviceResultRow.cause, error, faults
    ).where(DeviceResultRow.rollout == rollout.id, error.is_not(None) | faults.is_not(None))
    for device in rollout.session.execute(notable):
        if device.error:
            failed[device.pod][device.device] = device.error
        if device.error and device.cause:
            causes[device.pod][device.device] = device.cause
        if device.earlier_faults:
            earlier[device.pod][device.device] = device.earlier_faults.split("\n")
    phases: dict[str, list[PhaseStatus]] = defaultdict(list)
    done = PhaseResultRow
    results = select(done.pod, done.phase, done.started_at, done.ended_at, done.summary)
    results = results.where(done.rollout == rollout.id).order_by(done.id)
    past = rollout.session.connection().execute(results).all() if with_phases else ()
    for pod, phase, began, ended, summary in past:
        phases[pod].append(PhaseStatus(phase=phase, minutes=minutes(began, ended), summary=summary))
    return {
        row.pod: PodStatus(
            state=public_state(row.step, row.staged, rollout.row.purpose),
            wave=row.wave,
            phase=row.phase,
            reason=row.site_fault or row.reason,
            causes=causes[row.pod],
            powered_off=off[row.pod],
            minutes=minutes(row.out_at, row.back_at or rollout.now),
            is_timed=bool(row.out_at and row.back_at) and row.step is not PodStep.BLOCKED,
            minutes_since_check=minutes(row.checked_at, row.back_at),
            failed_devices=failed[row.pod],
            earlier_faults=earlier[row.pod],
            phases=phases[row.pod],
        )
        for row in rows
    }


def pods_by_state(session: Session, rollout_id: str) -> Counter[str]:
    columns = (RolloutPodRow.step, RolloutPodRow.staged)
    query = select(*columns, func.count()).where(RolloutPodRow.rollout == rollout_id)
    purpose = session.get_one(RolloutRow, rollout_id).purpose
    states: Counter[str] = Counter()
    for step, staged, pods in session.execute(query.group_by(*columns)):
        states[public_state(step, staged, purpose)] += pods
    return states


def summary_of(session: Session, row: RolloutRow) -> RolloutSummary:
    return RolloutSummary(
        id=row.id,
        bundle=row.bundle,
        state=[row, *rollbacks_of(session, row.id)][-1].state,
        purpose=row.purpose,
        reason=row.reason,
        wave=row.wave,
        waves=row.waves,
        pods=dict(pods_by_state(session, row.id)),
        switches=dict(switches_by_state(session, row)),
        started_at=row.started_at,
        started_by=row.started_by,
        stalled=workers.why_stalled(session, row),
    )


def list_rollouts(session: Session) -> list[RolloutSummary]:
    rows = session.scalars(select(RolloutRow).order_by(RolloutRow.started_at)).all()
    return [summary_of(session, row) for row in rows]


def refuse_unless_in(rollout: RolloutRecord, pod: str | None) -> None:
    if pod is not None and not rollout.session.get(RolloutPodRow, (rollout.id, pod)):
        pods = [row.pod for row in rollout.pods()]
        raise NotFound(f"--pod {pod}: {rollout.id} has no such pod. {suggest(pod, pods)}")


def command_outputs(session: Session, rollout_id: str, pod: str | None) -> list[CommandOutput]:
    refuse_unless_in(RolloutRecord(session, rollout_id), pod)
    query = select(OutputRow).filter_by(rollout=rollout_id, **({"pod": pod} if pod else {}))
    return [
        CommandOutput.model_validate(row, from_attributes=True)
        for row in session.scalars(query.order_by(OutputRow.id))
    ]
