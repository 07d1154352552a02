"""Make a decision and journal it in one transaction, before anything is sent to the scheduler."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from rollout.control.execution import admission, gate_results, notices, site_faults
from rollout.control.execution.journal import SupersededError
from rollout.control.execution.moves import forget_complaint, record_start, record_stop
from rollout.control.execution.planner_state import planner_state
from rollout.control.execution.site_faults import WorkerView
from rollout.control.execution.suspect_holds import hold_suspects
from rollout.control.execution.switch_decisions import SwitchDecisions
from rollout.control.operations.rollbacks import pods_to_undo, switches_to_undo
from rollout.control.operations.urgent import apply_requests
from rollout.control.plans.fleet import Fleet
from rollout.control.state import binding, restores, transitions, workers
from rollout.control.state.halts import pause_if_halted
from rollout.control.state.holds import NodesByLabel, record_holds, unhealthy_holds, unknown_holds
from rollout.control.state.rollout import RolloutRecord
from rollout.db.tables import FabricRow, MoveRow, PowerChangeRow, RolloutRow, SeenRow
from rollout.files.site import SchedulerSettings
from rollout.inventory.bans import ban_on
from rollout.model.jobs import ReplicaState, Snapshot, reserved_label
from rollout.model.states import (
    IN_FLIGHT,
    NOT_OUT_YET,
    HoldPurpose,
    Mode,
    PauseCause,
    Phase,
    PodStep,
    Purpose,
    RolloutState,
)
from rollout.planning import actions
from rollout.planning.audit import decision_log
from rollout.planning.decide.advance import stalled_since
from rollout.planning.decide.decide import decide
from rollout.planning.decide.rate_limits import power_change_ends
from rollout.planning.state import FleetState, PowerChange

_STARTING = (actions.StartReplica, actions.RecordPowerChange)
_ENDING = (actions.Pause, actions.Finish)
# A decision's `now` is when it asked the scheduler, which may be this long before it is made. Power
# changes are kept that much longer, so that such a decision still sees them.
_MAX_SNAPSHOT_AGE = timedelta(minutes=10)


@dataclass
class SchedulerCommands:
    """This lists what the scheduler must now be told. Each command is safe to repeat."""

    holder: str
    decided: list[actions.Action] = field(default_factory=list)
    hold: NodesByLabel = field(default_factory=lambda: defaultdict(list))
    close: list[tuple[list[str], str, float]] = field(default_factory=list)
    lift: NodesByLabel = field(default_factory=dict)  # nodes by pod
    stop: list[MoveRow] = field(default_factory=list)
    start: list[MoveRow] = field(default_factory=list)
    end: list[str] = field(default_factory=list)  # jobs
    replicas_moving: bool = False
    awaits_interruptions: bool = False
    hand_over: bool = False  # the rollout's rollback should now take over
    run_probes: bool = False
    wake_at: datetime | None = None
    unknown_holds: dict[str, str] = field(default_factory=dict)  # if any, read the scheduler again


@dataclass(frozen=True)
class Reading:
    """Holds the scheduler's state, and when and where it was asked for."""

    snapshot: Snapshot
    read_at: datetime
    scheduler: str
    unknown_before: dict[str, str]  # the unknown holds in the reading just before it


def begin_reconcile(
    session: Session, rollout_id: str, current: SchedulerSettings | None
) -> tuple[int, SchedulerSettings | None]:
    """Take a rollout's decisions over, and return the new epoch and the rollout's scheduler.

    An earlier attempt may still be running, with an old reading. The epoch fences it off.
    """
    rollout = RolloutRecord(session, rollout_id)
    row = rollout.row
    if not row.state.ended:
        binding.bind_on_first_decision(rollout, current)
        if row.stalled:
            rollout.log("revived", reason=row.stalled)
        if row.stalled or workers.is_overdue(row):
            site_faults.restart_deadlines(rollout)
    row.epoch, row.stalled = (row.epoch or 0) + 1, None
    row.due_at = rollout.now
    return row.epoch, binding.scheduler_of(row)


def fence(session: Session, rollout_id: str, epoch: int) -> None:
    """Raise SupersededError if a later attempt has taken the rollout's decisions over."""
    if session.scalar(select(RolloutRow.epoch).filter_by(id=rollout_id)) != epoch:
        raise SupersededError(f"{rollout_id} has been taken over since epoch {epoch}")


def make_decision(
    session: Session, rollout_id: str, reading: Reading, worker: WorkerView
) -> SchedulerCommands:
    """Run the planner once, journal its actions, and return the commands for the scheduler.

    The planner's `now` is when the snapshot was requested, so that it can recognize a stale one.
    """
    apply_requests(session)
    rollout, snapshot, read_at = (
        RolloutRecord(session, rollout_id),
        reading.snapshot,
        reading.read_at,
    )
    commands = SchedulerCommands(rollout.row.holder)
    if rollout.row.state.ended or not _can_trust_the_database(rollout, reading, commands):
        return commands
    halted = pause_if_halted(rollout)
    if not halted:
        site_faults.pause_for_settings(rollout, worker)
    _pause_if_banned(rollout)
    pods = rollout.pods(with_progress=False)
    site_faults.block_changed_pods(rollout, pods)
    admission.follow_directives(rollout, pods)
    switches = SwitchDecisions(rollout, pods)
    if not halted:
        site_faults.retry_refused_logins(rollout, pods, worker.logins)
    fleet = Fleet(session, snapshot, binding.profiles_of(session, rollout_id), rollout.row)
    if not halted and hold_suspects(rollout, fleet, pods):
        fleet = Fleet(session, snapshot, fleet.platforms, rollout.row)
    outage = site_faults.find_outage(rollout, fleet, pods)
    site_faults.set_site_fault(rollout, outage or workers.unserved(session, switches.fabrics))
    admission.mark_waits(rollout, fleet, pods, snapshot)
    notices.read_back(rollout, fleet.jobs)
    state = planner_state(rollout, fleet, pods)
    switches.add_to(state)
    decision = decide(state, rollout.policy, rollout.t(read_at))
    _record_seen(rollout, state, reading)
    should_hand_over = (
        rollout.row.rolling_back
        and not decision.in_flight
        and bool(pods_to_undo(rollout) or switches_to_undo(rollout))
    )
    if should_hand_over:  # the rollback will start any replica that is short of pods
        decision.actions = [a for a in decision.actions if not isinstance(a, _ENDING)]
        commands.hand_over = all(isinstance(a, _STARTING) for a in decision.actions)
    gate_results.record_inconclusive(rollout, decision)
    for action in decision.actions:
        if logged := decision_log.choice(state, action):
            lifts = isinstance(action, actions.Unreserve)
            nodes = {"nodes": fleet.nodes[logged[1]["pod"]].reserved} if lifts else {}
            rollout.log(logged[0], **logged[1], **nodes)
        _journal(rollout, fleet, action, commands)
        switches.journal(action)
    switches.follow(decision)
    if decision.failure:
        gate_results.fail(rollout, decision.failure)
    for pod in pods:
        if pod.step in NOT_OUT_YET:
            pod.reason = decision.waiting.get(pod.pod)
    # A tray that was left behind must never be free, even once someone else's hold on it has gone.
    # The exception is a pod whose release is relabelling the trays that have now been verified.
    releasing = {pod.pod for pod in pods if pod.phase is Phase.RELEASE}
    for hold in unhealthy_holds(session, rollout_id):
        is_free = snapshot.holds.get(hold.node) in (None, reserved_label(hold.label))
        if is_free and hold.pod not in releasing:
            commands.hold[hold.label].append(hold.node)

    moves = session.scalars(select(MoveRow).where(MoveRow.rollout == rollout_id)).all()
    states = {(job.name, r.name): r.state for job in snapshot.jobs for r in job.replicas}
    whys = {(job.name, r.name): r.waits_because for job in snapshot.jobs for r in job.replicas}
    for move in moves:
        move.waits_because = whys.get((move.job, move.replica)) if move.started_at else None
        move.seen_stopped |= states.get((move.job, move.replica)) is ReplicaState.STOPPED
    stalled = stalled_since(decision, state.stalled_since, rollout.t(read_at))
    rollout.row.stalled_since = None if stalled is None else rollout.instant(stalled)
    only_retries = all(isinstance(action, _STARTING) for action in decision.actions)
    # Pods that are waiting out a site fault won't finish, so a pause need not wait for them.
    waits = [bool(pod.site_fault) for pod in pods if pod.step in IN_FLIGHT]
    is_quiet = not (decision.in_flight or should_hand_over) or (bool(waits) and all(waits))
    transitions.set_settled(rollout, only_retries and (is_quiet or bool(halted)))
    failing = [
        f"{m.job}/{m.replica} can't be started: {m.start_failure}" for m in moves if m.start_failure
    ]
    problems = dict.fromkeys(
        filter(None, [halted, *decision.reasons_to_pause, *failing, decision.stalled])
    )
    rollout.row.trouble = "; ".join(t for t in problems if t not in rollout.row.reason) or None
    commands.start = [
        move
        for move in moves
        if move.destination and move.started_at is None  # an earlier start may be half done
        if states.get((move.job, move.replica)) in (ReplicaState.STOPPED, ReplicaState.STARTING)
    ]
    commands.replicas_moving = bool(moves)
    commands.awaits_interruptions = decision.awaits_interruptions
    commands.decided, commands.run_probes = decision.actions, decision.wants_probes
    commands.wake_at = None if decision.wake_at is None else rollout.instant(decision.wake_at)
    return commands


def _can_trust_the_database(
    rollout: RolloutRecord, reading: Reading, commands: SchedulerCommands
) -> bool:
    """Return False if the database is out of date, or if this reading suggests that it is."""
    unknown = unknown_holds(rollout.session, reading.snapshot, reading.read_at)
    if confirmed := dict(unknown.items() & reading.unknown_before.items()):
        restores.record_restore(rollout.session, restores.behind_scheduler(confirmed))
    if restores.needs_recovery(rollout.session):
        return False
    commands.unknown_holds = unknown
    return not unknown


def _pause_if_banned(rollout: RolloutRecord) -> None:
    row = rollout.row
    is_admitting = row.state is RolloutState.RUNNING and not (row.aborting or row.has_failed)
    if (
        is_admitting
        and row.mode is not Mode.VERIFY
        and row.purpose is not Purpose.RECOVERY
        and (ban := ban_on(rollout.session, [row.bundle]))
    ):
        transitions.pause(rollout, PauseCause.STUCK, ban)


def _record_seen(rollout: RolloutRecord, state: FleetState, reading: Reading) -> None:
    """Log what has changed in the fleet since the last decision, for the audit."""
    seen = rollout.session.get(SeenRow, rollout.id) or SeenRow(rollout=rollout.id, fleet={})
    now = decision_log.observe(state) | {"scheduler_seen": {"scheduler": reading.scheduler}}
    for name, details in decision_log.changes(
        seen.fleet, now, rollout.maybe_t(rollout.row.looked_at) or 0.0
    ):
        rollout.log(name, **details)
    transitions.set_scheduler_readable(rollout, True)
    seen.fleet, rollout.row.looked_at = now, reading.read_at
    rollout.session.add(seen)


def _journal(
    rollout: RolloutRecord, fleet: Fleet, action: actions.Action, commands: SchedulerCommands
) -> None:
    """Record one action in SQL, and add to `commands` whatever the scheduler must do for it."""
    match action:
        case actions.Prepare(name):
            rollout.step(rollout.pod(name), PodStep.PREPARING)
            rollout.pod(name).checked_at = rollout.now
        case actions.Recheck(name):
            rollout.step(rollout.pod(name), PodStep.RECHECKING)
            rollout.pod(name).recheck_began_at, rollout.pod(name).rechecked_at = rollout.now, None
        case actions.Close(name):
            rollout.step(rollout.pod(name), PodStep.CLOSING)
            rollout.pod(name).closed_at = rollout.now
            rollout.log("pod_closed", pod=name)
        case actions.Reopen(name):
            rollout.step(rollout.pod(name), PodStep.READY)
            rollout.log("pod_reopened", pod=name)
        case actions.RecordIdle(name, gpus):
            rollout.record_idle(rollout.pod(name), gpus)
        case actions.WantPod(name):
            rollout.pod(name).wanted_at = rollout.now
        case actions.WantJob(name, pods):
            notices.want(rollout, fleet.job(name), pods)
        case actions.ReleaseJob(name):
            notices.release(rollout, name)
        case actions.EndJob(name, pods):
            notices.record_ending(rollout, fleet.job(name), pods)
            commands.end.append(name)
        case actions.Block(name, reason):
            rollout.step(rollout.pod(name), PodStep.BLOCKED, reason)
            rollout.log("pod_blocked", pod=name, reason=reason)
        case actions.TakeOut(name):
            rollout.step(rollout.pod(name), PodStep.OUT)
            rollout.pod(name).out_at, rollout.pod(name).firmware_seconds = rollout.now, 0.0
            rollout.log("pod_out", pod=name)
        case actions.Patch(name):
            rollout.step(rollout.pod(name), PodStep.PATCHING)
            rollout.pod(name).out_at, rollout.pod(name).firmware_seconds = rollout.now, 0.0
            rollout.log("pod_patching", pod=name)
        case actions.Reserve(name):
            recorded = record_holds(
                rollout, name, fleet.nodes[name].reservable, HoldPurpose.RESERVED
            )
            free_in = fleet.free_in.get(name, math.inf)
            for label, nodes in recorded.items():
                if (
                    free_in < math.inf
                    and fleet.pods[name].step
                    and rollout.pod(name).step is PodStep.CLOSING
                ):
                    commands.close.append((nodes, label, free_in))
                else:
                    commands.hold[label] += nodes
        case actions.Unreserve(name):
            commands.lift[name] = fleet.nodes[name].reserved
        case actions.StopReplica():
            commands.stop.append(record_stop(rollout, fleet, action))
        case actions.RepeatStop(move):
            commands.stop.append(rollout.session.get_one(MoveRow, move))
        case actions.StartReplica(move, pods):
            record_start(rollout, fleet, rollout.session.get_one(MoveRow, move), pods)
        case actions.EndMove(move, running):
            row = rollout.session.get_one(MoveRow, move)
            rollout.log(
                "replica_running" if running else "replica_gone", job=row.job, replica=row.replica
            )
            forget_complaint(rollout, row, "runs again" if running else "has gone")
            rollout.session.delete(row)
            rollout.row.last_progress = rollout.now
        case actions.RecordPowerChange(fabric, megawatts):
            _record_power_change(rollout, PowerChange(fabric, rollout.t(rollout.now), megawatts))
        case actions.BookUploads(fabric, until):
            rollout.session.get_one(FabricRow, fabric).uploads_booked_until = rollout.instant(until)
        case actions.RecordLoaded(name):
            rollout.pod(name).was_loaded = True
        case actions.Soak(until):
            rollout.row.soak_until = rollout.instant(until)
            rollout.log("soak", wave=rollout.row.wave, until=rollout.row.soak_until.isoformat())
        case actions.PassGate():
            gate_results.pass_gate(rollout, action)
        case actions.Pause():
            gate_results.stop(rollout, action)
        case actions.Finish(state):
            gate_results.finish(rollout, state)


def _record_power_change(rollout: RolloutRecord, change: PowerChange) -> None:
    ends = power_change_ends(change, rollout.policy.limits.power_mw_per_minute or change.megawatts)
    rollout.session.execute(
        delete(PowerChangeRow).where(PowerChangeRow.matters_until < rollout.now - _MAX_SNAPSHOT_AGE)
    )
    rollout.session.add(
        PowerChangeRow(
            fabric=change.fabric,
            at=rollout.now,
            megawatts=change.megawatts,
            matters_until=rollout.instant(ends),
        )
    )


def record_scheduler_unreadable(session: Session, rollout_id: str, why: str) -> None:
    apply_requests(session)
    rollout = RolloutRecord(session, rollout_id)
    if not rollout.row.state.ended:
        transitions.set_scheduler_readable(rollout, False)
        site_faults.set_site_fault(rollout, why)


def record_trouble(session: Session, rollout_id: str, trouble: str) -> None:
    """Record why no decision could be made or carried out, so that `status` can show it."""
    rollout = RolloutRecord(session, rollout_id)
    rollout.row.trouble = trouble
    moving = session.scalar(select(MoveRow.id).where(MoveRow.rollout == rollout_id))
    is_in_flight = moving is not None or any(pod.step in IN_FLIGHT for pod in rollout.pods())
    transitions.set_settled(rollout, not is_in_flight)


def record_rollback_impossible(session: Session, rollout_id: str, why: str) -> None:
    """Pause a rollout whose rollback can't be planned or started."""
    rollout = RolloutRecord(session, rollout_id)
    if rollout.row.state is RolloutState.RUNNING:
        transitions.pause(rollout, PauseCause.STUCK, why)
    transitions.set_settled(rollout, True)
