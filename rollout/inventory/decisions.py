"""Making a decision and journalling it in one transaction, before the scheduler hears of it."""

import secrets
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.inventory.fleet import Fleet
from rollout.inventory.holds import NodesByLabel, note_holds, unsound_holds
from rollout.inventory.planner_state import planner_state
from rollout.inventory.platforms import stored_platforms
from rollout.inventory.run import Run
from rollout.inventory.tables import MoveRow
from rollout.model.jobs import ReplicaState, Snapshot
from rollout.model.states import (
    IN_FLIGHT,
    NOT_OUT_YET,
    HoldPurpose,
    PauseCause,
    PodStep,
    RolloutState,
)
from rollout.model.text import count
from rollout.planning import actions
from rollout.planning.cost import stop_details
from rollout.planning.decide import decide


@dataclass
class Orders:
    """What the scheduler must now be told. Each can be repeated safely."""

    holder: str
    decided: list[actions.Action] = field(default_factory=list)
    hold: NodesByLabel = field(default_factory=lambda: defaultdict(list))
    lift: NodesByLabel = field(default_factory=dict)  # nodes by pod
    stop: list[MoveRow] = field(default_factory=list)
    start: list[MoveRow] = field(default_factory=list)
    replicas_moving: bool = False
    wake_at: datetime | None = None


def make_decision(
    session: Session, rollout_id: str, snapshot: Snapshot, read_at: datetime, unfit: str | None
) -> Orders:
    """The planner's `now` is when the snapshot was asked for, so it can tell a stale one."""
    run = Run(session, rollout_id)
    orders = Orders(run.row.holder)
    if run.row.state.ended:
        return orders
    if unfit and run.row.state is RolloutState.RUNNING and not run.row.aborting:
        run.pause(PauseCause.STUCK, unfit)
    fleet = Fleet(session, snapshot, stored_platforms(session), run.row)
    pods = run.pods()
    state = planner_state(run, fleet, pods)
    decision = decide(state, run.policy, run.t(read_at))
    for action in decision.actions:
        _journal(run, fleet, action, orders)
    for pod in pods:
        if pod.step in NOT_OUT_YET:
            pod.reason = decision.waiting.get(pod.pod)
    # A tray that was left behind must never be free, even once someone else's hold on it has gone.
    for hold in unsound_holds(session, rollout_id):
        if hold.node not in snapshot.holds:
            orders.hold[hold.label].append(hold.node)

    moves = session.scalars(select(MoveRow).where(MoveRow.rollout == rollout_id)).all()
    stopped = {
        (job.name, replica.name)
        for job in snapshot.jobs
        for replica in job.replicas
        if replica.state is ReplicaState.STOPPED
    }
    for move in moves:
        move.seen_stopped |= (move.job, move.replica) in stopped
    only_retries = all(isinstance(action, actions.StartReplica) for action in decision.actions)
    run.row.settled = not decision.in_flight and only_retries
    failing = [
        f"{m.job}/{m.replica} can't be started: {m.start_failure}" for m in moves if m.start_failure
    ]
    troubles = dict.fromkeys(decision.reasons_to_pause + failing)
    run.row.trouble = "; ".join(t for t in troubles if t != run.row.reason) or None
    orders.start = [
        move
        for move in moves
        if move.destination and move.started_at is None and (move.job, move.replica) in stopped
    ]
    orders.replicas_moving = bool(moves)
    orders.decided = decision.actions
    orders.wake_at = None if decision.wake_at is None else run.instant(decision.wake_at)
    return orders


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
            for label, nodes in noted.items():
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
        case actions.Soak(until):
            run.row.soak_until = run.instant(until)
            run.log("soak", until=run.row.soak_until.isoformat())
        case actions.PassGate(wave, evidence):
            run.log("gate", wave=wave, verdict="pass", reason=evidence)
            run.row.wave = min(wave + 1, run.row.waves)
            run.row.wave_opened_at = run.now
        case actions.Pause(cause, reason):
            if cause is PauseCause.GATE:
                run.log("gate", wave=run.row.wave, verdict="fail", reason=reason)
            run.pause(cause, reason)
        case actions.Finish(state):
            _finish(run, state)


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
        stop_op=_operation(run),
        stopped_at=run.now,
    )
    run.session.add(move)
    job = next(job for job in fleet.jobs if job.name == stop.job)
    details = stop_details(job, len(stop.origin), fleet.platforms[stop.pool[1]])
    run.log("replica_stop", job=stop.job, replica=stop.replica, move=stop.kind, **details)
    return move


def _start(run: Run, fleet: Fleet, move: MoveRow, pods: list[str]) -> None:
    trays = fleet.platforms[fleet.pods[pods[0]].pool[1]].trays_needed
    move.destination = pods
    move.nodes = [node for pod in pods for node in fleet.nodes[pod].fit[:trays]]
    move.start_op, move.started_at = _operation(run), None


def _finish(run: Run, state: RolloutState) -> None:
    if state is RolloutState.PARTIAL:
        short = sum(pod.step is not PodStep.UPGRADED for pod in run.pods())
        run.row.reason = f"{count(short, 'pod')} not wholly upgraded"
    elif state is RolloutState.ABORTED:
        # It may have paused since, for a replica that could not be started.
        run.row.reason = run.events("aborted")[-1]["reason"]
    run.row.state, run.row.ended_at = state, run.now
    run.log("ended", state=state)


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


def note_trouble(session: Session, rollout_id: str, trouble: str) -> None:
    """For when no decision could be made or carried out."""
    run = Run(session, rollout_id)
    run.row.trouble = trouble
    moving = session.scalar(select(MoveRow.id).where(MoveRow.rollout == rollout_id))
    run.row.settled = moving is None and not any(pod.step in IN_FLIGHT for pod in run.pods())
