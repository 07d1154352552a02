"""Pods with no job on them: upgrading them, and keeping them for the replicas that need them."""

from itertools import islice

from rollout.model.states import PodStep
from rollout.planning.actions import Unreserve
from rollout.planning.decide.context import SHOWING_HOLDS, Board
from rollout.planning.state import PodView, Pool


def take_idle_pods(board: Board) -> None:
    census, wave = board.census, board.state.wave
    idle = census.in_order(pod for pod in census.vacant.values() if pod.wave <= wave)
    # Pods that we hold are idle on our account, so they go first.
    idle.sort(key=lambda pod: not pod.holding)
    closed_to_more: dict[Pool, str] = {}
    for index, pod in enumerate(idle):
        if reason := _obstacle(board, pod):
            board.wait([pod], reason)
        elif not pod.quarantined and (reason := board.slots_lacking(1)):
            if not census.quarantined:
                board.wait(islice(idle, index, None), reason)
                return
            board.wait([pod], reason)
        elif reason := closed_to_more.get(pod.pool) or _too_soon(board, pod):
            closed_to_more[pod.pool] = reason
            board.wait([pod], reason)
        elif reason := _in_reserve(board, pod):
            board.wait([pod], reason)
        else:
            board.spend_slot(pod)
            shown = board.keep([pod])
            board.pacing.swing(pod.pool[0], board.platform(pod).megawatts, for_real=shown)
            if shown:
                board.take_out(pod)
            else:
                board.wait([pod], SHOWING_HOLDS)


def _obstacle(board: Board, pod: PodView) -> str | None:
    if pod.other_rollout:
        return f"waits for rollout {pod.other_rollout}"
    return "is kept for a stopped replica" if pod.name in board.kept else None


def _too_soon(board: Board, pod: PodView) -> str | None:
    pacing, fabric = board.pacing, pod.pool[0]
    return (
        pacing.window(board.state.times[pod.pool[1]].p90 + pacing.upload_time(pod, 1))
        or pacing.uploads(fabric)
        or pacing.ramp(fabric, board.platform(pod).megawatts)
    )


def _in_reserve(board: Board, pod: PodView) -> str | None:
    spares = board.spares(pod.pool)
    if pod.holding or spares.above_reserve or pod not in spares:
        return None
    spares.old_spare_waits = True
    return f"is in its fabric's reserve of {spares.reserve} (training.spare_reserve)"


def keep_spares(board: Board) -> None:
    """Keep spares from queued jobs while a replica has a use for them, but never the reserve."""
    for pool, census in board.census.pools.items():
        if not census.backlog or not (census.settled or census.unsettled):
            continue
        spares = board.spares(pool)
        # An old spare in the reserve can go out only once another has been released in its place.
        room = len(spares) - spares.reserve - spares.old_spare_waits
        if room <= 0:
            continue
        allowance = spares.above_reserve
        vacated = [pod for pod in spares.unsettled.values() if pod.holding and board.is_due(pod)]
        candidates = spares.destinations() + board.census.in_order(vacated)
        kept = []
        for pod in candidates[: max(min(spares.backlog, room), 0)]:
            if pod.holding or (pod.upgraded and allowance):
                allowance -= not pod.holding
                kept.append(pod)
        board.keep(kept)


def lift_unneeded_holds(board: Board) -> None:
    holding = board.census.holding
    for pod in board.census.in_order(holding[name] for name in holding.keys() - board.kept):
        if pod.step is not PodStep.OUT:
            board.do(Unreserve(pod.name))
