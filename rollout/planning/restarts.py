"""Rule 8: a replica that we stopped is always started again, whatever else is going on."""

from rollout.model.jobs import Job, Replica, ReplicaState
from rollout.model.states import PauseCause, PodStep
from rollout.model.text import count
from rollout.model.values import format_duration
from rollout.planning.actions import EndMove, RepeatStop, StartReplica
from rollout.planning.board import Board
from rollout.planning.state import Move, PodView

# A scheduler may take this long to show that nodes are back, or that a job has gone.
SETTLE_SECONDS = 120.0
# Beyond the job's own restart time, before we ask an operator to look.
_START_GRACE = 1800.0


def restart_replicas(board: Board) -> None:
    promised = {move.id: _withhold_promised(board, move) for move in board.state.moves}
    for move in board.state.moves:
        job = board.jobs.get(move.job)
        replica = next((r for r in job.replicas if r.name == move.replica), None) if job else None
        if job is None or replica is None:
            board.do(EndMove(move.id, running=False))
        elif replica.state is ReplicaState.STOPPED:
            _start_again(board, move, promised[move.id])
        elif move.seen_stopped or move.destination:
            _await_start(board, move, job, replica)
        else:
            _await_stop(board, move, job, replica, promised[move.id])


def _start_again(board: Board, move: Move, promised: list[PodView]) -> None:
    if move.started_at is not None and board.now < move.started_at + SETTLE_SECONDS:
        board.decision.in_flight = True  # the scheduler may not show the start yet
        board.wake_at(move.started_at + SETTLE_SECONDS)
        return
    is_being_sent = move.destination and move.started_at is None
    if is_being_sent or _find_pods(board, move, promised):
        since = board.now if move.failing_since is None else move.failing_since
        complaint = f"{move.job}/{move.replica} can't be started: {move.start_failure}"
        _wait_until(board, since + _START_GRACE, complaint)


def _withhold_promised(board: Board, move: Move) -> list[PodView]:
    """Keep a move's pods from everyone else, and return those that are still fit for it."""
    if move.started_at is not None:
        return []
    fit = []
    for name in move.destination or move.promised:
        pod = board.state.pods[name]
        occupants = board.occupants.get(name, ())
        alone = all((p.job.name, p.replica.name) == (move.job, move.replica) for p in occupants)
        if pod.usable and alone:
            board.keep(pod)
            fit.append(pod)
    return fit


def _await_stop(board: Board, move: Move, job: Job, replica: Replica, fit: list[PodView]) -> None:
    running = replica.state is ReplicaState.RUNNING
    if replica.state is not ReplicaState.STOPPING and set(replica.pods).isdisjoint(move.origin):
        board.do(EndMove(move.id, running=False))  # someone else has started it elsewhere
        return
    origin = [board.state.pods[name] for name in move.origin]
    draining = any(pod.step is PodStep.OUT for pod in origin)
    if running and not move.stop_acknowledged:
        destination_stands = board.may_be_down(job) or len(fit) == len(move.origin)
        if not draining:
            board.do(EndMove(move.id, running=False))
            return
        if board.may_stop(job, move.replica) and destination_stands:
            board.do(RepeatStop(move.id))
    deadline = board.platform(origin[0]).deadlines.drain
    if running and not draining and board.state.steered_at > move.stopped_at + deadline:
        board.do(EndMove(move.id, running=False))  # the operator knows, and has moved on
        return
    board.spares[move.pool].owed += len(move.origin) - len(fit)
    for pod in origin:
        if pod.step is not PodStep.OUT:
            board.keep(pod)
    _wait_until(
        board,
        move.stopped_at + deadline,
        f"{job.name}/{move.replica} was asked to stop over {format_duration(deadline)} ago and "
        "has not. It will be started again when it does.",
    )


def _await_start(board: Board, move: Move, job: Job, replica: Replica) -> None:
    """Whoever started it."""
    started = move.stopped_at if move.started_at is None else move.started_at
    patience = job.restart + _START_GRACE
    if replica.state is ReplicaState.RUNNING or board.state.steered_at > started + patience:
        board.do(EndMove(move.id, running=replica.state is ReplicaState.RUNNING))
        return
    _wait_until(
        board,
        started + patience,
        f"{job.name}/{move.replica} was started over {format_duration(patience)} ago and is "
        "not running yet. Look at it in the scheduler.",
    )


def _wait_until(board: Board, deadline: float, complaint: str) -> None:
    if board.now < deadline:
        board.decision.in_flight = True
        board.wake_at(deadline)
    else:
        board.pause(PauseCause.STUCK, complaint)


def _find_pods(board: Board, move: Move, promised: list[PodView]) -> bool:
    """True if there are enough, and it is started on them."""
    size = len(move.origin)
    spares = board.spares[move.pool]
    pods = (promised + board.destinations(move.pool))[:size]
    coming = max(spares.returning - spares.owed, 0)
    if len(pods) + coming < size:
        # Nothing on its way can fill the gap. An old pod means a second stop, but that is better.
        taken = {pod.name for pod in pods}
        pods += [pod for pod in spares.free if pod.name not in taken][: size - len(pods)]

    if len(pods) == size:
        for pod in pods:
            board.kept.add(pod.name)
            board.withdraw(pod)
        board.do(StartReplica(move.id, [pod.name for pod in pods]))
        return True

    # The reserve stays unheld until the moment that it completes the replica.
    for pod in pods:
        if pod.holding or spares.above_reserve:
            board.keep(pod)
    spares.owed += size - sum(pod.name in board.kept for pod in pods)
    if spares.returning:
        board.decision.in_flight = True
        return False
    _wait_until(
        board,
        max(board.state.last_progress, move.stopped_at) + SETTLE_SECONDS,
        f"{move.job}/{move.replica} is stopped and is {count(size - len(pods), 'sound pod')} "
        f"short of the {size} that it needs ({move.pool[1]} in {move.pool[0]}). "
        "It will be started as soon as there are enough.",
    )
    return False
