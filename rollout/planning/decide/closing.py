"""Waits for jobs that can't be moved.

Their pods are closed to new work when `closing_time.py` says so, and are taken out when the job
ends. A pod that is still not free after `max_wait` is blocked, whether or not it was closed.
"""

import math

from rollout.model.states import PodStep
from rollout.model.values import format_duration
from rollout.planning.actions import Block, Close, RecordIdle, Reopen
from rollout.planning.decide.closing_places import ClosingPlaces
from rollout.planning.decide.closing_time import (
    LONG_RUNNING,
    LONGEST_IDLE,
    Outlook,
    gives_up_at,
    idle_gpus,
    outlook_of,
    waited_for,
)
from rollout.planning.decide.context import DecisionContext
from rollout.planning.decide.job_ends import JobEnds
from rollout.planning.decide.move_groups import MoveGroup, ends_in
from rollout.planning.state import PodView

# A closed pod is reopened if it needn't be closed for this long, as when its job's time limit is
# raised. For less, it would only lose its place under `limits.pods_closing`.
_WORTH_REOPENING = 24 * 3600.0


def keep_closed(context: DecisionContext, ends: JobEnds) -> None:
    """Keep each closed pod held, reopen it, or block it after `max_wait`.

    During a pause a pod stays closed only while its jobs run, since after that it would just idle.
    """
    index = context.index
    for pod in index.in_order(index.at[PodStep.CLOSING].values()):
        if pod.closed_at is None or pod.name in context.going_out | context.rechecking:
            continue
        group = index.group_on.get(pod.name)
        is_overdue = context.now >= pod.closed_at + context.policy.max_wait
        is_frozen = index.with_work[group].frozen if group else pod.frozen
        if context.state.aborting or is_frozen or (not context.admitting and not group):
            context.do(Reopen(pod.name))
        elif group and is_overdue and pod.name not in context.being_freed:
            _block(context, ends, pod)
        elif group and _idles_for_nothing(context, ends, pod, group):
            context.do(Reopen(pod.name))
        else:
            context.keep([pod])
            context.wake_at(pod.closed_at + context.policy.max_wait)
            if group:
                context.wait([pod], f"closed: {_waits_for(context, ends, pod)}")
            if (idle := idle_gpus(context, pod)) != pod.idle_gpus:
                context.do(RecordIdle(pod.name, idle))
            if idle:  # by then, a job that states no end is no longer worth idling for
                context.wake_at(pod.closed_at + LONG_RUNNING)


def _idles_for_nothing(
    context: DecisionContext, ends: JobEnds, pod: PodView, group: MoveGroup
) -> bool:
    if not (idle_gpus(context, pod) and waited_for(group, context.index.occupants[pod.name])):
        return False
    return outlook_of(context, ends, pod).close_in > _WORTH_REOPENING


def close_pods(context: DecisionContext, ends: JobEnds) -> None:
    """Close the due pods of jobs that can't be moved, within `limits.pods_closing`.

    A job's pods are closed together, and the job that ends soonest goes first.
    """
    groups: dict[str, dict[str, PodView]] = {}
    for group, progress in context.index.with_work.items():
        if progress.frozen:
            context.wait(progress.due, progress.frozen)
        for placed in () if progress.frozen else waited_for(group, group.members):
            groups.setdefault(placed.job.name, {}).update((pod.name, pod) for pod in placed.pods)
    if not groups:
        return
    places = ClosingPlaces(context, groups)
    ready = {
        pod.name: pod
        for pods in groups.values()
        for pod in pods.values()
        if pod.step is PodStep.READY and context.is_due(pod)
    }
    free_in = {}  # of the pods that should be closed now
    for pod in context.index.in_order(ready.values()):
        if _should_close(context, ends, pod, outlook := outlook_of(context, ends, pod)):
            free_in[pod.name] = outlook.free_in
    soonest = {
        job: max(free_in[name] for name in pods if name in free_in)
        for job, pods in groups.items()
        if not free_in.keys().isdisjoint(pods)
    }
    for job in sorted(soonest, key=lambda job: (soonest[job], job)):
        due = [pod for pod in groups[job].values() if pod.name in free_in]
        if not due or any(pod.name in context.leaves_blocked for pod in due):
            continue
        reason = _obstacle(context, list(groups[job].values()), due, soonest[job])
        if reason := reason or places.take(due):
            context.wait(due, reason)
            continue
        for pod in context.index.in_order(due):
            del free_in[pod.name]
            context.do(Close(pod.name))
            context.keep([pod])

    for group, progress in context.index.with_work.items():
        if group.immovable and group.is_shared:
            waiting = [pod for pod in progress.due if pod.step is PodStep.READY]
            context.wait(waiting, f"its jobs share another pod with one that {group.immovable}")


def _should_close(context: DecisionContext, ends: JobEnds, pod: PodView, outlook: Outlook) -> bool:
    """Return whether it is time to close a pod. If not, leave it open or block it."""
    if not outlook.is_in_sight:
        if context.now >= gives_up_at(context, pod):
            _block(context, ends, pod)
            return False
        context.wake_at(gives_up_at(context, pod))
    if outlook.close_in < 1:
        return True
    context.waits_for_jobs |= pod.wanted_at is not None
    if outlook.close_in < math.inf:
        context.wake_at(context.now + outlook.close_in)
    if context.explains:
        why = "until its jobs are near their end" if outlook.is_in_sight else "with no end in sight"
        context.wait([pod], f"left open {why}: {_waits_for(context, ends, pod)}")
    return False


def _obstacle(
    context: DecisionContext, its_pods: list[PodView], due: list[PodView], free_in: float
) -> str | None:
    """Return why these pods of a job can't be closed yet, or would only idle until a window."""
    not_closed = [p for p in its_pods if context.is_due(p) and p.step is not PodStep.CLOSING]
    if other := next((pod.other_rollout for pod in not_closed if pod.other_rollout), None):
        return f"waits for rollout {other}"
    if any(p.step is not PodStep.READY and p.name not in context.rechecking for p in not_closed):
        return "waits for its job's other pods to be checked or staged"
    state, max_wait = context.state, context.policy.max_wait
    if not context.are_prepared(state.pods[name] for pod in due for name in pod.peers):
        return "waits for its leaf's other pods to be checked or staged"
    waited, takes = context.now - state.wave_opened_at, state.times[due[0].pool[1]].p90
    if not context.pacing.ever_fits(takes):
        return context.pacing.window(takes)
    # After half of max_wait, idling is better than never finding a job that ends in a window.
    may_wait = waited < max_wait / 2 and free_in < max_wait
    if may_wait and (context.pacing.delay(takes, free_in) or 0) > LONGEST_IDLE:
        context.pacing.look_again_in(max_wait / 2 - waited)
        return "is not closed yet, since its job ends long before a window opens (windows)"
    return None


def _block(context: DecisionContext, ends: JobEnds, pod: PodView) -> None:
    waited = format_duration(context.policy.max_wait)
    context.do(Block(pod.name, f"{_waits_for(context, ends, pod)}; max_wait ({waited}) has passed"))


def _waits_for(context: DecisionContext, ends: JobEnds, pod: PodView) -> str:
    group, here = context.index.group_on[pod.name], context.index.occupants[pod.name]
    in_the_way = waited_for(group, here) or waited_for(group, group.members)
    if not in_the_way:
        return f"waits for {group.name} to be moved"
    last = max(in_the_way, key=lambda p: (ends.soonest(p.job), ends_in(p.job), p.name))
    reason = f"waits for the end of {last.job.name}, which {last.immovable or group.immovable}"
    return "; ".join(filter(None, (reason, ends.describe(last.job))))
