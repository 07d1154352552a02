"""Choosing how to get each replica off its old pods.

A move takes two decisions. The first reserves the replica's pods and its destination. The second
finds them reserved, and stops it: so no queued job can slip in between.
"""

import math
from dataclasses import dataclass

from rollout.model.jobs import CHECKPOINT_SECONDS, ReplicaState
from rollout.model.platform import Platform
from rollout.model.states import PodStep
from rollout.model.text import count
from rollout.planning.actions import StopReplica
from rollout.planning.board import Board, Placed, is_old
from rollout.planning.state import MoveKind, PodView

_PREPARED = (PodStep.READY, PodStep.CLOSING)


@dataclass
class _Choice:
    kind: MoveKind
    leaving: list[PodView]  # it won't start on these again before they are upgraded
    destination: list[PodView]


def move_replicas(board: Board) -> None:
    candidates = [
        (due, placed)
        for placed in board.placed
        if not placed.immovable and (due := [pod for pod in placed.pods if board.is_due(pod)])
    ]
    # A move that has its reservations goes on; then earlier waves first.
    candidates.sort(key=lambda c: (not c[0][0].holding, min(pod.wave for pod in c[0])))
    for due, placed in candidates:
        choice = _obstacle(board, placed, due) or _choose(board, placed, due)
        reason = choice if isinstance(choice, str) else _begin(board, placed, choice)
        if reason:
            for pod in due:
                if pod.step in _PREPARED and len(board.occupants[pod.name]) == 1:
                    board.wait(pod, reason)


def _obstacle(board: Board, placed: Placed, due: list[PodView]) -> str | None:
    job, replica = placed.job, placed.replica
    if replica.state is not ReplicaState.RUNNING or (job.name, replica.name) in board.moving:
        return f"waits for {placed.name} to be running"
    if not board.may_stop(job, replica.name):
        return f"waits for another replica of {job.name} to be running again"
    if any(pod.step not in _PREPARED for pod in due):
        return f"waits for the other pods of {placed.name} to be checked"
    for pod in placed.pods:
        if pod.other_rollout:
            return f"waits for rollout {pod.other_rollout}, which has a pod of {placed.name}"
        if len(board.occupants[pod.name]) > 1:
            return f"waits for the other jobs on the pods of {placed.name} to end"
    if board.state.wave > 1 and any(is_old(pod) and not board.is_due(pod) for pod in placed.pods):
        return f"waits for the wave of {placed.name}'s other pods, so as to stop it only once"
    return None


def _choose(board: Board, placed: Placed, due: list[PodView]) -> _Choice | str:
    """The move that loses the fewest GPU-hours, or what it waits for."""
    pool = due[0].pool
    spares = board.spares[pool]
    unfit = [pod for pod in placed.pods if not pod.usable]
    leaving = unfit + [pod for pod in due if pod.usable]
    ready = [] if spares.owed else board.above_reserve(pool)
    if len(ready) >= len(leaving):
        return _Choice(MoveKind.SWAP, leaving, ready[: len(leaving)])

    # Waiting costs nothing, and a swap is the cheapest move there is.
    in_prospect = _spares_in_prospect(board, due[0])
    more_coming = f"waits for upgraded spares for {placed.name}"
    if in_prospect >= len(leaving):
        return more_coming
    if board.may_be_down(placed.job) and (
        placed.job.spare_replicas
        or _pause_is_cheaper(board.platform(due[0]), placed, len(leaving), in_prospect)
    ):
        return _stay_down(board, placed, due, leaving, ready, in_prospect)
    if in_prospect > len(ready):
        return more_coming
    # Each partial swap must free at least one pod that is due.
    if len(ready) >= len(unfit) and any(pod in due for pod in leaving[: len(ready)]):
        return _Choice(MoveKind.PARTIAL_SWAP, leaving[: len(ready)], ready)
    return (
        f"{placed.name} can't run with a pod out, and its fabric has no spare for it. "
        "Add one, lower training.spare_reserve or set training.allow_pause"
    )


def _stay_down(
    board: Board,
    placed: Placed,
    due: list[PodView],
    leaving: list[PodView],
    ready: list[PodView],
    in_prospect: int,
) -> _Choice | str:
    """Rotate or pause: it waits for its own pods, but spares must replace any that are unfit."""
    lost = len(leaving) - sum(pod.usable and pod.usable_after for pod in due)
    if lost > len(ready):
        if lost <= in_prospect:
            return f"waits for upgraded spares for {placed.name}"
        return (
            f"{placed.name} could not start again: {count(lost, 'pod')} of it would be short of "
            "trays, with no spare to stand in. Repair the trays or add spares"
        )
    if not board.spares[due[0].pool].owed and in_prospect > len(ready):
        return f"waits for upgraded spares to stand in for the slowest pods of {placed.name}"
    kind = MoveKind.ROTATE if placed.job.spare_replicas else MoveKind.PAUSE
    return _Choice(kind, leaving, ready[:lost])


def _spares_in_prospect(board: Board, pod: PodView) -> int:
    """How many upgraded spares its pool will have above the reserve, with no further move."""
    spares = board.spares[pod.pool]
    to_upgrade = sum(board.is_due(free) and free.usable_after for free in spares.free)
    upgraded = len(board.destinations(pod.pool)) + to_upgrade
    supply = min(upgraded, len(spares.free) - spares.reserve)
    return max(supply + spares.returning - spares.owed, 0)


def _pause_is_cheaper(platform: Platform, placed: Placed, pods: int, spares: int) -> bool:
    if not spares:
        return True
    times = platform.times
    outage = times.tray_write + times.aux_cycle + times.host_boot + times.verify
    restart = CHECKPOINT_SECONDS + placed.job.restart
    return outage + restart < math.ceil(pods / spares) * restart


def _begin(board: Board, placed: Placed, choice: _Choice) -> str | None:
    going_out = [pod for pod in choice.leaving if board.is_due(pod)]
    if choice.kind in (MoveKind.SWAP, MoveKind.PARTIAL_SWAP):
        # It doesn't wait for its old pods, so those beyond the limit can follow as spares.
        going_out = going_out[: max(board.out_limit - board.quarantined, 1)]
    if lacking := board.slots_lacking(len(going_out)):
        return lacking

    leaving = {pod.name for pod in choice.leaving}
    promised = [pod for pod in placed.pods if pod.name not in leaving] + choice.destination
    all_reserved = [board.keep(pod) for pod in placed.pods + choice.destination]
    board.moving.add((placed.job.name, placed.replica.name))
    board.spares[going_out[0].pool].owed += len(placed.pods) - len(promised)
    for pod in going_out:
        board.spend_slot(pod)
    if not all(all_reserved):
        return "waits for the scheduler to show our holds"

    board.do(
        StopReplica(
            placed.job.name,
            placed.replica.name,
            choice.kind,
            going_out[0].pool,
            origin=[pod.name for pod in placed.pods],
            promised=[pod.name for pod in promised],
        )
    )
    for pod in going_out:
        board.take_out(pod)
    return None
