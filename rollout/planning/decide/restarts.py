"""Starts every replica that we stopped, whatever else happens (the "always restart" rule)."""

from rollout.model.jobs import Job, Replica, ReplicaState
from rollout.model.states import NOT_OUT_YET, PauseCause, PodStep
from rollout.model.text import count
from rollout.model.values import format_duration
from rollout.planning.actions import EndMove, RepeatStop, StartReplica
from rollout.planning.decide.context import DecisionContext
from rollout.planning.decide.move_groups import megawatts, trays_taken
from rollout.planning.state import Move, MoveKind, PodView

# A scheduler may take this long to show that nodes are back, or that a job has gone.
SETTLE_SECONDS = 120.0
# How long a start may be overdue before we pause for an operator. Shorter would pause for starts
# that are only slow, and longer would leave a stuck replica unnoticed.
_START_GRACE = 1800.0


def restart_replicas(context: DecisionContext) -> None:
    """Advance each move: wait for its stop, start the replica, or wait for it to run."""
    promised = {move.id: _withhold_promised(context, move) for move in context.state.moves}
    for move in context.state.moves:
        job = context.index.jobs.get(move.job)
        replica = next((r for r in job.replicas if r.name == move.replica), None) if job else None
        if job is None or replica is None:
            context.do(EndMove(move.id, running=False))
        elif replica.state is ReplicaState.STOPPED:
            _start_again(context, move, promised[move.id])
        elif move.seen_stopped or move.destination:
            _await_start(context, move, job, replica)
        else:
            _await_stop(context, move, job, replica, promised[move.id])


def _start_again(context: DecisionContext, move: Move, promised: list[PodView]) -> None:
    if move.started_at is not None and context.now < move.started_at + SETTLE_SECONDS:
        context.decision.in_flight = True  # the scheduler may not show the start yet
        context.wake_at(move.started_at + SETTLE_SECONDS)
        return
    is_being_sent = move.destination and move.started_at is None
    if is_being_sent or _find_pods(context, move, promised):
        since = context.now if move.failing_since is None else move.failing_since
        complaint = f"{move.job}/{move.replica} can't be started: {move.start_failure}"
        _wait_until(context, since + _START_GRACE, complaint)


def _withhold_promised(context: DecisionContext, move: Move) -> list[PodView]:
    """Keep a move's pods from everyone else, and return those that it can still use."""
    if move.started_at is not None:
        return []
    pods = map(context.state.pods.__getitem__, move.destination or move.promised)
    fit = [pod for pod in pods if pod.usable and _has_room(context, move, pod)]
    context.keep(fit)
    _claim_trays(context, move, fit)
    return fit


def _has_room(context: DecisionContext, move: Move, pod: PodView) -> bool:
    others = context.index.occupants.get(pod.name, [])
    if others:
        others = [p for p in others if (p.job.name, p.replica.name) != (move.job, move.replica)]
    if move.trays is None:
        return not others and pod.name not in context.trays_claimed
    platform = context.platform(pod)
    # A replica may still be running on the trays that it has claimed. Count those once.
    others = [
        p for p in others if (p.job.name, p.replica.name, pod.name) not in context.tray_claims
    ]
    taken = trays_taken(others, platform) + context.trays_claimed[pod.name]
    return taken + move.trays <= platform.compute_trays - pod.trays_lost


def _claim_trays(context: DecisionContext, move: Move, pods: list[PodView]) -> None:
    """Set aside trays in these pods for a replica that shares its pods."""
    for pod in pods if move.trays else ():
        if (move.job, move.replica, pod.name) not in context.tray_claims:
            context.tray_claims.add((move.job, move.replica, pod.name))
            context.trays_claimed[pod.name] += move.trays or 0


def _await_stop(
    context: DecisionContext, move: Move, job: Job, replica: Replica, fit: list[PodView]
) -> None:
    running = replica.state is not ReplicaState.STOPPING  # or starting, if it is a free stop
    if running and set(replica.pods).isdisjoint(move.origin):
        context.do(EndMove(move.id, running=False))  # someone else has started it elsewhere
        return
    origin = [context.state.pods[name] for name in move.origin]
    draining = any(pod.step is PodStep.OUT for pod in origin)
    if running and not move.stop_acknowledged:
        destination_stands = context.may_be_down(job) or len(fit) == len(move.origin)
        if not draining:
            context.do(EndMove(move.id, running=False))
            return
        may_stop = move.kind is MoveKind.PAUSE or context.may_stop(job, {move.replica})
        if may_stop and destination_stands:
            context.do(RepeatStop(move.id))
    deadline = context.platform(origin[0]).deadlines.drain
    if running and not draining and context.state.steered_at > move.stopped_at + deadline:
        context.do(EndMove(move.id, running=False))  # the operator knows, and has moved on
        return
    context.spares(move.pool).shortfalls[move.origin[0]] = len(move.origin) - len(fit)
    context.keep([pod for pod in origin if pod.step is not PodStep.OUT])
    _wait_until(
        context,
        move.stopped_at + deadline,
        f"{job.name}/{move.replica} was asked to stop over {format_duration(deadline)} ago and "
        "has not. It will be started again when it does.",
    )


def _await_start(context: DecisionContext, move: Move, job: Job, replica: Replica) -> None:
    """End the move once the replica runs, whoever started it, or pause if it is overdue."""
    started = move.stopped_at if move.started_at is None else move.started_at
    patience = job.restart + _START_GRACE
    if replica.state is ReplicaState.RUNNING or context.state.steered_at > started + patience:
        context.do(EndMove(move.id, running=replica.state is ReplicaState.RUNNING))
        return
    why = f" ({replica.waits_because})" if replica.waits_because else ""
    _wait_until(
        context,
        started + patience,
        f"{job.name}/{move.replica} was started over {format_duration(patience)} ago and is "
        f"not running yet{why}. Look at it in the scheduler.",
    )


def _wait_until(context: DecisionContext, deadline: float, complaint: str) -> None:
    """Keep waiting until `deadline`, and then pause with `complaint` as the reason."""
    if context.now < deadline:
        context.decision.in_flight = True
        context.wake_at(deadline)
    else:
        context.pause(PauseCause.STUCK, complaint)


def _find_pods(context: DecisionContext, move: Move, promised: list[PodView]) -> bool:
    """Start a stopped replica and return True, if there are enough pods for it.

    Otherwise keep those that there are.
    """
    size, spares = len(move.origin), context.spares(move.pool)
    coming = max(spares.returning - spares.shortfall + spares.shortfalls.get(move.origin[0], 0), 0)
    offered = _shared_with_others(context, move) + spares.destinations()
    # Replicas that share are sure to fit only as they were before.
    if coming and (not context.state.tactics.stand_ins or _awaits_shared_pod(context, move)):
        offered = [pod for pod in offered if pod.name in move.origin]
    elif move.trays:
        offered.sort(key=lambda pod: pod.name not in move.origin)
    pods = _fill(context, move, promised, offered)
    if len(pods) + coming < size:
        # Nothing on its way can fill the gap. An old pod means a second stop, but that is better.
        pods = _fill(context, move, pods, context.index.in_order(spares.unsettled.values()))

    waits_for_ramp = len(pods) == size and not _claim_ramp(context, move, pods[0])
    if len(pods) == size and not waits_for_ramp:
        _claim_trays(context, move, pods)
        for pod in pods:
            context.kept.add(pod.name)
            spares.withdraw(pod)
        context.do(StartReplica(move.id, [pod.name for pod in pods]))
        return True

    # The reserve stays unheld until the moment that it completes the replica.
    context.keep([pod for pod in pods if pod.holding])
    context.keep([pod for pod in pods if pod in spares][: spares.above_reserve])
    kept = [pod for pod in pods if pod.name in context.kept]
    _claim_trays(context, move, kept)
    spares.shortfalls[move.origin[0]] = size - len(kept)
    being_fixed = context.admitting and any(
        pod.pool == move.pool and context.is_due(pod) for pod in context.index.quarantined.values()
    )
    if spares.returning or waits_for_ramp or being_fixed:
        context.decision.in_flight = True
        return False
    _wait_until(
        context,
        max(context.state.last_progress, move.stopped_at) + SETTLE_SECONDS,
        f"{move.job}/{move.replica} is stopped and is {count(size - len(pods), 'healthy pod')} "
        f"short of the {size} that it needs ({move.pool[1]} in {move.pool[0]}). "
        "It will be started as soon as there are enough.",
    )
    return False


def _fill(
    context: DecisionContext, move: Move, pods: list[PodView], offered: list[PodView]
) -> list[PodView]:
    if move.trays is not None:
        names = {pod.name for pod in pods}
        distinct = {pod.name: pod for pod in offered if pod.name not in names}.values()
        offered = [pod for pod in distinct if _has_room(context, move, pod)]
    return (pods + offered)[: len(move.origin)]


def _shared_with_others(context: DecisionContext, move: Move) -> list[PodView]:
    """Return the pods that other replicas share, which are tried before a whole spare."""
    if move.trays is None:
        return []
    pods = [context.state.pods[name] for name in context.trays_claimed]
    pods += [pod for placed in context.index.placed.values() if placed.trays for pod in placed.pods]
    fit = [p for p in pods if p.pool == move.pool and p.usable and p.step not in NOT_OUT_YET]
    return sorted(context.index.in_order(fit), key=lambda pod: not pod.holding)


def _awaits_shared_pod(context: DecisionContext, move: Move) -> bool:
    returning = context.index.pools[move.pool].returning
    return move.trays is not None and any(name in returning for name in move.origin)


def _claim_ramp(context: DecisionContext, move: Move, pod: PodView) -> bool:
    load = megawatts(context.platform(pod), len(move.origin), move.trays)
    if context.pacing.ramp(move.pool[0], load):
        return False
    context.pacing.record_power_change(move.pool[0], load)
    return True
