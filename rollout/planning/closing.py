"""The wait: pods of a job that can't be moved take no new work, and go out when it ends."""

import math

from rollout.model.jobs import Job
from rollout.model.states import PodStep
from rollout.model.values import format_duration
from rollout.planning.actions import Block, Close, NoteIdle, Reopen
from rollout.planning.board import Board, Placed
from rollout.planning.state import PodView


def keep_closed(board: Board) -> None:
    """Pods stay closed through a pause only while their jobs run: then they would just idle."""
    for pod in board.ours:
        if pod.step is not PodStep.CLOSING or pod.closed_at is None:
            continue
        occupants = board.occupants.get(pod.name)
        if board.state.aborting or (board.paused and not occupants):
            board.do(Reopen(pod.name))
        elif pod.name in board.going_out:
            continue
        elif board.now >= pod.closed_at + board.policy.max_wait and occupants:
            waited = format_duration(board.policy.max_wait)
            board.do(Block(pod.name, f"{_waits_for(occupants)}; max_wait ({waited}) has passed"))
        else:
            board.keep(pod)
            board.wake_at(pod.closed_at + board.policy.max_wait)
            if occupants:
                board.wait(pod, f"closed: {_waits_for(occupants)}")
            if (idle := _idle_gpus(board, pod)) != pod.idle_gpus:
                board.do(NoteIdle(pod.name, idle))


def close_pods(board: Board) -> None:
    """A job's pods are closed together, and those that free soonest first."""
    groups: dict[str, dict[str, PodView]] = {}
    for placed in board.placed:
        for pod in placed.pods:
            if placed.immovable or len(board.occupants[pod.name]) > 1:
                groups.setdefault(placed.job.name, {})[pod.name] = pod
    setting = board.policy.limits.pods_closing
    limit = setting.of(len(board.state.pods))
    if setting.is_share:
        limit = max([limit, *map(len, groups.values())])

    closing = board.steps[PodStep.CLOSING]
    closed_now: set[str] = set()
    for job in sorted(groups, key=lambda name: ends_in(board.jobs[name])):
        due = [
            pod
            for pod in groups[job].values()
            if board.is_due(pod) and pod.step is not PodStep.CLOSING and pod.name not in closed_now
        ]
        other = next((pod.other_rollout for pod in due if pod.other_rollout), None)
        if other:
            reason = f"waits for rollout {other}"
        elif any(pod.step is not PodStep.READY for pod in due):
            reason = f"waits for the other pods of {job} to be checked"
        elif closing + len(due) > limit:
            reason = f"waits to be closed for {job} (limits.pods_closing is {limit})"
        else:
            closing += len(due)
            for pod in due:
                closed_now.add(pod.name)
                board.do(Close(pod.name))
                board.keep(pod)
            continue
        for pod in due:
            if pod.step is PodStep.READY:
                board.wait(pod, reason)


def ends_in(job: Job) -> float:
    return math.inf if job.ends_in is None else job.ends_in


def _waits_for(occupants: list[Placed]) -> str:
    last = max(occupants, key=lambda placed: (placed.immovable is not None, ends_in(placed.job)))
    why = f", which {last.immovable}" if last.immovable else ""
    return f"waits for the end of {last.job.name}{why}"


def _idle_gpus(board: Board, pod: PodView) -> int:
    whole = board.platform(pod).gpus_needed
    busy = sum(
        whole if placed.replica.gpus is None else placed.replica.gpus // len(placed.pods)
        for placed in board.occupants.get(pod.name, ())
    )
    return max(whole - busy, 0)
