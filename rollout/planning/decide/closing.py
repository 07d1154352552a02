"""The wait: pods of a job that can't be moved take no new work, and go out when it ends."""

from rollout.model.states import PodStep
from rollout.model.values import format_duration
from rollout.planning.actions import Block, Close, NoteIdle, Reopen
from rollout.planning.decide.context import Board
from rollout.planning.decide.move_groups import Party, Placed, ends_in
from rollout.planning.state import PodView

_LONGEST_IDLE = 2 * 3600.0


def keep_closed(board: Board) -> None:
    """Pods stay closed through a pause only while their jobs run: then they would just idle."""
    census = board.census
    for pod in census.in_order(census.at[PodStep.CLOSING].values()):
        if pod.closed_at is None or pod.name in board.going_out:
            continue
        party = census.party_on.get(pod.name)
        if board.state.aborting or (board.paused and not party):
            board.do(Reopen(pod.name))
        elif party and board.now >= pod.closed_at + board.policy.max_wait:
            waited = format_duration(board.policy.max_wait)
            reason = f"{_waits_for(board, pod, party)}; max_wait ({waited}) has passed"
            board.do(Block(pod.name, reason))
        else:
            board.keep([pod])
            board.wake_at(pod.closed_at + board.policy.max_wait)
            if party:
                board.wait([pod], f"closed: {_waits_for(board, pod, party)}")
            if (idle := _idle_gpus(board, pod)) != pod.idle_gpus:
                board.do(NoteIdle(pod.name, idle))


def close_pods(board: Board) -> None:
    """A job's pods are closed together, and those that will be free soonest first."""
    groups: dict[str, dict[str, PodView]] = {}
    for party in board.census.with_work:
        for placed in _waited_for(party, party.members):
            groups.setdefault(placed.job.name, {}).update((pod.name, pod) for pod in placed.pods)
    if not groups:
        return
    setting = board.policy.limits.pods_closing
    limit = setting.of(len(board.state.pods))
    if setting.is_share:
        limit = max([limit, *map(len, groups.values())])

    free_in = {name: _free_in(board, name) for pods in groups.values() for name in pods}
    closing = board.count(PodStep.CLOSING)
    closed_now: set[str] = set()
    for job in sorted(groups, key=lambda job: (max(map(free_in.__getitem__, groups[job])), job)):
        due = [
            pod
            for pod in groups[job].values()
            if board.is_due(pod) and pod.step is not PodStep.CLOSING and pod.name not in closed_now
        ]
        if other := next((pod.other_rollout for pod in due if pod.other_rollout), None):
            reason = f"waits for rollout {other}"
        elif any(pod.step is not PodStep.READY for pod in due):
            reason = "waits for its job's other pods to be checked or staged"
        elif due and (untimely := _untimely(board, due, max(free_in[pod.name] for pod in due))):
            reason = untimely
        elif len(due) > limit:
            reason = f"{len(due)} pods must be closed together, but limits.pods_closing is {limit}"
        elif closing + len(due) > limit:
            reason = f"waits its turn to be closed (limits.pods_closing is {limit})"
        else:
            closing += len(due)
            for pod in board.census.in_order(due):
                closed_now.add(pod.name)
                board.do(Close(pod.name))
                board.keep([pod])
            continue
        board.wait([pod for pod in due if pod.step is PodStep.READY], reason)

    for party, standing in board.census.with_work.items():
        if party.immovable and party.is_shared:
            ready = [pod for pod in standing.due if pod.step is PodStep.READY]
            board.wait(ready, f"its jobs share another pod with one that {party.immovable}")


def _untimely(board: Board, pods: list[PodView], free_in: float) -> str | None:
    """Why closing them now would only idle GPUs. Those that have waited in vain are blocked."""
    state, max_wait = board.state, board.policy.max_wait
    waited, takes = board.now - state.wave_opened_at, state.times[pods[0].pool[1]].p90
    if not board.pacing.ever_fits(takes):
        return board.pacing.window(takes)
    if state.wave == state.waves and waited >= max_wait and free_in > max_wait:
        reason = _waits_for(board, pods[0], board.census.party_on[pods[0].name])
        for pod in pods:
            if not any(isinstance(a, Block) and a.pod == pod.name for a in board.decision.actions):
                board.do(
                    Block(pod.name, f"{reason}; max_wait ({format_duration(max_wait)}) has passed")
                )
        return reason
    # After half of max_wait, idling is better than never finding a job that ends in a window.
    may_wait = waited < max_wait / 2 and free_in < max_wait
    if may_wait and (board.pacing.delay(takes, free_in) or 0) > _LONGEST_IDLE:
        board.pacing.look_again_in(max_wait / 2 - waited)
        return "is not closed yet, since its job ends long before a window opens (windows)"
    return None


def _waited_for(party: Party, among: list[Placed]) -> list[Placed]:
    """Once these have ended, the rest of the party can be moved."""
    if not party.immovable:
        return []
    if any(placed.immovable for placed in party.members):
        return [placed for placed in among if placed.immovable]
    return among


def _free_in(board: Board, pod: str) -> float:
    waited_for = _waited_for(board.census.party_on[pod], board.census.occupants[pod])
    return max(ends_in(placed.job) for placed in waited_for)


def _waits_for(board: Board, pod: PodView, party: Party) -> str:
    here = board.census.occupants[pod.name]
    waited_for = _waited_for(party, here) or _waited_for(party, party.members)
    if not waited_for:
        return f"waits for {party.name} to be moved"
    last = max(waited_for, key=lambda placed: (ends_in(placed.job), placed.name))
    return f"waits for the end of {last.job.name}, which {last.immovable or party.immovable}"


def _idle_gpus(board: Board, pod: PodView) -> int:
    whole = board.platform(pod).gpus_needed
    busy = sum(
        whole if placed.replica.gpus is None else placed.replica.gpus // len(placed.pods)
        for placed in board.census.occupants.get(pod.name, ())
    )
    return max(whole - busy, 0)
