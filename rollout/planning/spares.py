"""Pods with no job on them: upgrading them, and keeping them for the replicas that need them."""

from collections import Counter

from rollout.model.states import PodStep
from rollout.planning.actions import Unreserve
from rollout.planning.board import Board, is_old
from rollout.planning.state import PodView, Pool


def take_idle_pods(board: Board) -> None:
    idle = [
        pod
        for pod in board.ours
        if pod.step in (PodStep.READY, PodStep.CLOSING)
        and board.is_due(pod)
        and pod.name not in board.occupants
    ]
    # Pods that we hold are idle on our account, so they go first.
    for pod in sorted(idle, key=lambda pod: not pod.holding):
        if reason := _obstacle(board, pod):
            board.wait(pod, reason)
            continue
        board.spend_slot(pod)
        if board.keep(pod):
            board.take_out(pod)
        else:
            board.wait(pod, "waits for the scheduler to show our holds")


def _obstacle(board: Board, pod: PodView) -> str | None:
    if pod.other_rollout:
        return f"waits for rollout {pod.other_rollout}"
    if pod.name in board.kept:
        return "is kept for a stopped replica"
    if not pod.quarantined and (lacking := board.slots_lacking(1)):
        return lacking
    spares = board.spares[pod.pool]
    is_in_reserve = not pod.holding and not spares.above_reserve
    if is_in_reserve and any(pod is free for free in spares.free):
        spares.old_spare_waits = True
        return f"is in its fabric's reserve of {spares.reserve} (training.spare_reserve)"
    return None


def keep_spares(board: Board) -> None:
    """Keep spares from queued jobs while a replica has a use for them, but never the reserve."""
    wanted: Counter[Pool] = Counter()
    for placed in board.placed:
        if not placed.immovable:
            wanted[placed.pods[0].pool] += sum(
                is_old(pod) and pod.name not in board.kept for pod in placed.pods
            )
    for pool, pods in wanted.items():
        spares = board.spares[pool]
        # An old spare in the reserve can go out only once another has been released in its place.
        room = len(spares.free) - spares.reserve - spares.old_spare_waits
        allowance = spares.above_reserve
        vacated = [pod for pod in spares.free if pod.holding and board.is_due(pod)]
        for pod in (board.destinations(pool) + vacated)[: max(min(pods, room), 0)]:
            if pod.holding or (pod.upgraded and allowance):
                allowance -= not pod.holding
                board.keep(pod)


def lift_unneeded_holds(board: Board) -> None:
    for pod in board.state.pods.values():
        if pod.holding and pod.name not in board.kept and pod.step is not PodStep.OUT:
            board.do(Unreserve(pod.name))
