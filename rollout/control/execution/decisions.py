"""Making a decision and journalling it in one transaction, before the scheduler hears of it."""

import math
import secrets
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.control.execution import gate_results
from rollout.control.execution.planner_state import planner_state
from rollout.control.operations.rollbacks import pods_to_undo
from rollout.control.plans.fleet import Fleet
from rollout.control.state.halts import stand_still
from rollout.control.state.holds import NodesByLabel, note_holds, unsound_holds
from rollout.control.state.rollout import Run
from rollout.db.tables import FabricRow, MoveRow, SeenRow, SwingRow
from rollout.inventory.bans import ban_on
from rollout.inventory.platforms import stored_platforms
from rollout.model.jobs import ReplicaState, Snapshot
from rollout.model.states import (
    IN_FLIGHT,
    NOT_OUT_YET,
    HoldPurpose,
    Mode,
    PauseCause,
    PodStep,
    RolloutState,
)
from rollout.planning import actions
from rollout.planning.audit import decision_log
from rollout.planning.audit.cost import stop_details
from rollout.planning.decide.advance import stalled_since
from rollout.planning.decide.decide import decide
from rollout.planning.decide.rate_limits import swing_ends
from rollout.planning.state import FleetState, Swing

_STARTING = (actions.StartReplica, actions.NoteSwing)
_ENDING = (actions.Pause, actions.Finish)
# A decision's `now` is when it asked the scheduler, which may be this long before it is made.
_STALE_LOOK = timedelta(minutes=10)


@dataclass
class Orders:
    """What the scheduler must now be told. Each can be repeated safely."""

    holder: str
    decided: list[actions.Action] = field(default_factory=list)
    hold: NodesByLabel = field(default_factory=lambda: defaultdict(list))
    close: list[tuple[list[str], str, float]] = field(default_factory=list)
    lift: NodesByLabel = field(default_factory=dict)  # nodes by pod
    stop: list[MoveRow] = field(default_factory=list)
    start: list[MoveRow] = field(default_factory=list)
    replicas_moving: bool = False
    hand_over: bool = False  # to its rollback
    run_probes: bool = False
    wake_at: datetime | None = None


def make_decision(
    session: Session, rollout_id: str, snapshot: Snapshot, read_at: datetime, unfit: str | None
) -> Orders:
    """The planner's `now` is when the snapshot was asked for, so it can tell a stale one."""
    run = Run(session, rollout_id)
    orders = Orders(run.row.holder)
    if run.row.state.ended:
        return orders
    halted = stand_still(run)
    if not (unfit or run.row.has_failed or run.row.mode is Mode.VERIFY):
        unfit = ban_on(session, [run.row.bundle])
    if unfit and run.row.state is RolloutState.RUNNING and not run.row.aborting:
        run.pause(PauseCause.STUCK, unfit)
    fleet = Fleet(session, snapshot, stored_platforms(session), run.row)
    pods = run.pods()
    state = planner_state(run, fleet, pods)
    decision = decide(state, run.policy, run.t(read_at))
    _note_what_was_seen(run, state, read_at)
    is_to_hand_over = run.row.rolling_back and not decision.in_flight and bool(pods_to_undo(run))
    if is_to_hand_over:  # a replica that is short of pods is for the rollback to start
        decision.actions = [a for a in decision.actions if not isinstance(a, _ENDING)]
        orders.hand_over = all(isinstance(a, _STARTING) for a in decision.actions)
    if decision.inconclusive:
        gate_results.note_inconclusive(run, decision.inconclusive)
    for action in decision.actions:
        if told := decision_log.choice(state, action):
            lifts = isinstance(action, actions.Unreserve)
            nodes = {"nodes": fleet.nodes[told[1]["pod"]].reserved} if lifts else {}
            run.log(told[0], **told[1], **nodes)
        _journal(run, fleet, action, orders)
    if decision.failure:
        gate_results.fail(run, decision.failure)
    for pod in pods:
        if pod.step in NOT_OUT_YET:
            pod.reason = decision.waiting.get(pod.pod)
    # A tray that was left behind must never be free, even once someone else's hold on it has gone.
    for hold in unsound_holds(session, rollout_id):
        if hold.node not in snapshot.holds:
            orders.hold[hold.label].append(hold.node)

    moves = session.scalars(select(MoveRow).where(MoveRow.rollout == rollout_id)).all()
    states = {(job.name, r.name): r.state for job in snapshot.jobs for r in job.replicas}
    for move in moves:
        move.seen_stopped |= states.get((move.job, move.replica)) is ReplicaState.STOPPED
    stalled = stalled_since(decision, state.stalled_since, run.t(read_at))
    run.row.stalled_since = None if stalled is None else run.instant(stalled)
    only_retries = all(isinstance(action, _STARTING) for action in decision.actions)
    is_quiet = not (decision.in_flight or is_to_hand_over)
    run.row.settled = only_retries and (is_quiet or bool(halted))
    failing = [
        f"{m.job}/{m.replica} can't be started: {m.start_failure}" for m in moves if m.start_failure
    ]
    troubles = dict.fromkeys(
        filter(None, [halted, *decision.reasons_to_pause, *failing, decision.stalled])
    )
    run.row.trouble = "; ".join(t for t in troubles if t not in run.row.reason) or None
    orders.start = [
        move
        for move in moves
        if move.destination and move.started_at is None  # it may be half done
        if states.get((move.job, move.replica)) in (ReplicaState.STOPPED, ReplicaState.STARTING)
    ]
    orders.replicas_moving = bool(moves)
    orders.decided, orders.run_probes = decision.actions, decision.wants_probes
    orders.wake_at = None if decision.wake_at is None else run.instant(decision.wake_at)
    return orders


def _note_what_was_seen(run: Run, state: FleetState, read_at: datetime) -> None:
    seen = run.session.get(SeenRow, run.id) or SeenRow(rollout=run.id, fleet={})
    now = decision_log.look(state)
    for name, details in decision_log.changes(
        seen.fleet, now, run.maybe_t(run.row.looked_at) or 0.0
    ):
        run.log(name, **details)
    if run.row.looked_at is None or run.row.is_blind:
        run.log("scheduler_read")
    seen.fleet, run.row.looked_at, run.row.is_blind = now, read_at, False
    run.session.add(seen)


def _journal(run: Run, fleet: Fleet, action: actions.Action, orders: Orders) -> None:
    match action:
        case actions.Prepare(name):
            run.step(run.pod(name), PodStep.PREPARING)
            run.pod(name).checked_at = run.now
        case actions.Close(name):
            run.step(run.pod(name), PodStep.CLOSING)
            run.pod(name).closed_at = run.now
            run.log("pod_closed", pod=name)
        case actions.Reopen(name):
            run.step(run.pod(name), PodStep.READY)
            run.log("pod_reopened", pod=name)
        case actions.NoteIdle(name, gpus):
            run.note_idle(run.pod(name), gpus)
        case actions.Block(name, reason):
            run.step(run.pod(name), PodStep.BLOCKED, reason)
            run.log("pod_blocked", pod=name, reason=reason)
        case actions.TakeOut(name):
            run.step(run.pod(name), PodStep.OUT)
            run.pod(name).out_at = run.now
            run.log("pod_out", pod=name)
        case actions.Patch(name):
            run.step(run.pod(name), PodStep.PATCHING)
            run.pod(name).out_at = run.now
            run.log("pod_patching", pod=name)
        case actions.Reserve(name):
            noted = note_holds(run, name, fleet.nodes[name].reservable, HoldPurpose.RESERVED)
            free_in = fleet.free_in.get(name, math.inf)
            for label, nodes in noted.items():
                if (
                    free_in < math.inf
                    and fleet.pods[name].step
                    and run.pod(name).step is PodStep.CLOSING
                ):
                    orders.close.append((nodes, label, free_in))
                else:
                    orders.hold[label] += nodes
        case actions.Unreserve(name):
            orders.lift[name] = fleet.nodes[name].reserved
        case actions.StopReplica():
            orders.stop.append(_stop(run, fleet, action))
        case actions.RepeatStop(move):
            orders.stop.append(run.session.get_one(MoveRow, move))
        case actions.StartReplica(move, pods):
            _start(run, fleet, run.session.get_one(MoveRow, move), pods)
        case actions.EndMove(move, running):
            row = run.session.get_one(MoveRow, move)
            run.log(
                "replica_running" if running else "replica_gone", job=row.job, replica=row.replica
            )
            run.session.delete(row)
            run.row.last_progress = run.now
        case actions.NoteSwing(fabric, megawatts):
            _note_swing(run, Swing(fabric, run.t(run.now), megawatts))
        case actions.BookUploads(fabric, until):
            run.session.get_one(FabricRow, fabric).uploads_booked_until = run.instant(until)
        case actions.NoteLoaded(name):
            run.pod(name).was_loaded = True
        case actions.Soak(until):
            run.row.soak_until = run.instant(until)
            run.log("soak", wave=run.row.wave, until=run.row.soak_until.isoformat())
        case actions.PassGate():
            gate_results.pass_gate(run, action)
        case actions.Pause(cause, reason):
            gate_results.stop(run, cause, reason)
        case actions.Finish(state):
            gate_results.finish(run, state)


def _note_swing(run: Run, swing: Swing) -> None:
    ends = swing_ends(swing, run.policy.limits.power_mw_per_minute or swing.megawatts)
    run.session.execute(delete(SwingRow).where(SwingRow.matters_until < run.now - _STALE_LOOK))
    run.session.add(
        SwingRow(
            fabric=swing.fabric,
            at=run.now,
            megawatts=swing.megawatts,
            matters_until=run.instant(ends),
        )
    )


def _operation(run: Run) -> str:
    return f"{run.id}-{secrets.token_hex(6)}"


def _stop(run: Run, fleet: Fleet, stop: actions.StopReplica) -> MoveRow:
    move = MoveRow(
        rollout=run.id,
        job=stop.job,
        replica=stop.replica,
        kind=stop.kind,
        origin=stop.origin,
        promised=stop.promised,
        trays=stop.trays,
        stop_op=_operation(run),
        stopped_at=run.now,
    )
    run.session.add(move)
    job = next(job for job in fleet.jobs if job.name == stop.job)
    run.log("replica_stop", **stop_details(stop, job, fleet.platforms[stop.pool[1]]))
    return move


def _start(run: Run, fleet: Fleet, move: MoveRow, pods: list[str]) -> None:
    trays = move.trays or fleet.platforms[fleet.pods[pods[0]].pool[1]].trays_needed
    taken: set[str] = set()
    if move.trays:
        taken.update(node for job in fleet.jobs for r in job.replicas for node in r.nodes)
        others = run.session.scalars(select(MoveRow.nodes).where(MoveRow.id != move.id))
        taken.update(node for nodes in others for node in nodes)
    free = ([node for node in fleet.nodes[pod].fit if node not in taken] for pod in pods)
    move.destination, move.nodes = pods, [node for nodes in free for node in nodes[:trays]]
    move.start_op, move.started_at = _operation(run), None


def stop_acknowledged(session: Session, move_id: int) -> None:
    session.get_one(MoveRow, move_id).stop_acknowledged = True


def start_acknowledged(session: Session, move_id: int) -> None:
    move = session.get_one(MoveRow, move_id)
    run = Run(session, move.rollout)
    move.started_at = run.row.last_progress = run.now
    move.start_failure = move.failing_since = None
    run.log("replica_start", job=move.job, replica=move.replica, pods=move.destination)


def start_failed(session: Session, move_id: int, failure: str, refused: bool) -> None:
    """After a refusal the next decision picks pods again. Otherwise this start is repeated."""
    move = session.get_one(MoveRow, move_id)
    move.start_failure, move.failing_since = failure, move.failing_since or utc_now()
    if refused:
        move.destination, move.nodes = [], []


def note_blindness(session: Session, rollout_id: str) -> None:
    run = Run(session, rollout_id)
    if not run.row.is_blind:
        run.row.is_blind = True
        run.log("scheduler_unreadable")


def note_trouble(session: Session, rollout_id: str, trouble: str) -> None:
    """For when no decision could be made or carried out."""
    run = Run(session, rollout_id)
    run.row.trouble = trouble
    moving = session.scalar(select(MoveRow.id).where(MoveRow.rollout == rollout_id))
    run.row.settled = moving is None and not any(pod.step in IN_FLIGHT for pod in run.pods())


def note_no_way_back(session: Session, rollout_id: str, why: str) -> None:
    run = Run(session, rollout_id)
    if run.row.state is RolloutState.RUNNING:
        run.pause(PauseCause.STUCK, why)
    run.row.settled = True
