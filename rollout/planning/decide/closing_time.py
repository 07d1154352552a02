"""Chooses when to close a pod whose jobs can't be moved.

Closing early idles the GPUs that those jobs don't use. Closing late lets the queue start a job that
outlasts them. So a pod is closed late at first, and earlier the longer a busy queue has kept it.
"""

import math
from dataclasses import dataclass

from rollout.planning.decide.context import DecisionContext
from rollout.planning.decide.job_ends import JobEnds
from rollout.planning.decide.move_groups import MoveGroup, Placed, ends_in
from rollout.planning.state import PodView

# Closing a pod should cost no more than the whole pod idling for this long.
LONGEST_IDLE = 2 * 3600.0
# The same for a pod that is in demand, where the queue would probably start a longer job.
_LONGEST_IDLE_WHEN_BUSY = 18 * 3600.0
# A job that states no end and has run for this long is taken to have none.
LONG_RUNNING = 24 * 3600.0


@dataclass(frozen=True, slots=True)
class Outlook:
    """Says when a pod will be free and when to close it, in seconds from now."""

    free_in: float
    close_in: float  # infinite if it should stay open for as long as these jobs run
    is_in_sight: bool  # it will be free before we give up on it


def outlook_of(context: DecisionContext, ends: JobEnds, pod: PodView) -> Outlook:
    """Return the outlook for a pod that has a job to wait for."""
    occupants = context.index.occupants[pod.name]
    in_the_way = waited_for(context.index.group_on[pod.name], occupants)
    free_in = max(ends.expected(placed.job) for placed in in_the_way)
    whole, idle = context.platform(pod).gpus_needed, idle_gpus(context, pod)
    # How long the queue has been starting jobs that outlast the ones we were waiting for.
    overtaken_for = _overtaken_for(context, ends, pod, in_the_way)
    is_busy = 2 * idle <= whole
    is_kept_busy = overtaken_for > 0 and (is_busy or pod.closed_at is not None)

    max_wait = context.policy.max_wait
    if is_kept_busy or pod.closed_at is not None:
        patience = max_wait
    else:  # a job that came later gets some more time, but a chain of them must not get for ever
        left = gives_up_at(context, pod) + (max_wait if overtaken_for else 0) - context.now
        patience = min(max(left, 0), max_wait)
    if free_in <= patience:
        usual = _LONGEST_IDLE_WHEN_BUSY if is_busy or overtaken_for else LONGEST_IDLE
        allowance = whole * max(usual, overtaken_for if is_kept_busy else 0)
        stays = [(min(ends_in(p.job), free_in), _gpus(p, whole)) for p in occupants]
        return Outlook(free_in, _affordable_in(stays, free_in, whole, allowance), True)
    # Where no job states its end, only closing can ever take a pod from a busy queue.
    is_new = context.now < (pod.wanted_at or 0) + overtaken_for + LONG_RUNNING
    is_worth_trying = free_in == math.inf and (is_new or (len(occupants) == 1 and not idle))
    return Outlook(free_in, 0 if is_kept_busy and is_worth_trying else math.inf, False)


def gives_up_at(context: DecisionContext, pod: PodView) -> float:
    """Return when a pod that is left open has waited for `max_wait`."""
    wanted_at = context.now if pod.wanted_at is None else pod.wanted_at
    return max(wanted_at, context.state.wave_opened_at) + context.policy.max_wait


def _overtaken_for(
    context: DecisionContext, ends: JobEnds, pod: PodView, in_the_way: list[Placed]
) -> float:
    """Return how long after we first wanted a pod its last job came, or 0 if it was there."""
    if pod.wanted_at is None:
        return 0.0
    wanted, since = context.state.wanted, pod.wanted_at

    def came_after(placed: Placed) -> float:
        if placed.job.name in wanted:
            return wanted[placed.job.name].since - since
        return context.now - since if placed.has_owner_to_tell else 0.0

    last = max(in_the_way, key=lambda placed: (ends.soonest(placed.job), -came_after(placed)))
    return max(came_after(last), 0.0)


def _affordable_in(
    stays: list[tuple[float, int]], free_in: float, whole: int, allowance: float
) -> float:
    """Return how long until closing a pod would idle no more than `allowance` GPU-seconds.

    `stays` gives each job's time left and its GPUs. This works back from the moment it is free.
    """
    time, busy = free_in, 0
    for leaves_in, gpus in [*sorted(stays, reverse=True), (0.0, 0)]:
        idle = max(whole - busy, 0)
        if idle * (time - leaves_in) > allowance:
            return time - allowance / idle
        allowance -= idle * (time - leaves_in)
        time, busy = leaves_in, busy + gpus
    return 0.0


def waited_for(group: MoveGroup, among: list[Placed]) -> list[Placed]:
    """Return the replicas in `among` that must end before the rest of the group can move."""
    if not group.immovable:
        return []
    if any(placed.immovable for placed in group.members):
        return [placed for placed in among if placed.immovable]
    return among


def idle_gpus(context: DecisionContext, pod: PodView) -> int:
    whole = context.platform(pod).gpus_needed
    return max(whole - sum(_gpus(p, whole) for p in context.index.occupants.get(pod.name, ())), 0)


def _gpus(placed: Placed, whole: int) -> int:
    """Return the GPUs that a replica uses in each of its pods."""
    return whole if placed.replica.gpus is None else placed.replica.gpus // len(placed.pods)
