"""Waits for jobs that can't be moved.

Their pods are closed to new work, and are taken out when the job ends.
"""

from rollout.model.states import PodStep
from rollout.model.values import format_duration
from rollout.planning.actions import Block, Close, RecordIdle, Reopen
from rollout.planning.decide.context import DecisionContext
from rollout.planning.decide.move_groups import MoveGroup, Placed, ends_in
from rollout.planning.state import PodView

# The longest that a closed pod should idle before a window opens. Closing earlier wastes GPUs, and
# closing later risks that another long job lands on the pod.
_LONGEST_IDLE = 2 * 3600.0


def keep_closed(context: DecisionContext) -> None:
    """Keep each closed pod held, reopen it, or block it after `max_wait`.

    During a pause a pod stays closed only while its jobs run, since after that it would just idle.
    """
    index = context.index
    for pod in index.in_order(index.at[PodStep.CLOSING].values()):
        if pod.closed_at is None or pod.name in context.going_out:
            continue
        group = index.group_on.get(pod.name)
        if context.state.aborting or (not context.admitting and not group):
            context.do(Reopen(pod.name))
        elif group and context.now >= pod.closed_at + context.policy.max_wait:
            waited = format_duration(context.policy.max_wait)
            reason = f"{_waits_for(context, pod, group)}; max_wait ({waited}) has passed"
            context.do(Block(pod.name, reason))
        else:
            context.keep([pod])
            context.wake_at(pod.closed_at + context.policy.max_wait)
            if group:
                context.wait([pod], f"closed: {_waits_for(context, pod, group)}")
            if (idle := _idle_gpus(context, pod)) != pod.idle_gpus:
                context.do(RecordIdle(pod.name, idle))


def close_pods(context: DecisionContext) -> None:
    """Close the due pods of jobs that can't be moved, within `limits.pods_closing`.

    A job's pods are closed together, and the job that ends soonest goes first.
    """
    groups: dict[str, dict[str, PodView]] = {}
    for group in context.index.with_work:
        for placed in _waited_for(group, group.members):
            groups.setdefault(placed.job.name, {}).update((pod.name, pod) for pod in placed.pods)
    if not groups:
        return
    setting = context.policy.limits.pods_closing
    limit = setting.of(len(context.state.pods))
    if setting.is_share:
        limit = max([limit, *map(len, groups.values())])

    free_in = {name: _free_in(context, name) for pods in groups.values() for name in pods}
    closing = context.count(PodStep.CLOSING)
    closed_now: set[str] = set()
    for job in sorted(groups, key=lambda job: (max(map(free_in.__getitem__, groups[job])), job)):
        due = [
            pod
            for pod in groups[job].values()
            if context.is_due(pod)
            and pod.step is not PodStep.CLOSING
            and pod.name not in closed_now
        ]
        if other := next((pod.other_rollout for pod in due if pod.other_rollout), None):
            reason = f"waits for rollout {other}"
        elif any(pod.step is not PodStep.READY for pod in due):
            reason = "waits for its job's other pods to be checked or staged"
        elif due and (
            too_early := _too_early_to_close(context, due, max(free_in[pod.name] for pod in due))
        ):
            reason = too_early
        elif len(due) > limit:
            reason = f"{len(due)} pods must be closed together, but limits.pods_closing is {limit}"
        elif closing + len(due) > limit:
            reason = f"waits its turn to be closed (limits.pods_closing is {limit})"
        else:
            closing += len(due)
            for pod in context.index.in_order(due):
                closed_now.add(pod.name)
                context.do(Close(pod.name))
                context.keep([pod])
            continue
        context.wait([pod for pod in due if pod.step is PodStep.READY], reason)

    for group, progress in context.index.with_work.items():
        if group.immovable and group.is_shared:
            ready = [pod for pod in progress.due if pod.step is PodStep.READY]
            context.wait(ready, f"its jobs share another pod with one that {group.immovable}")


def _too_early_to_close(
    context: DecisionContext, pods: list[PodView], free_in: float
) -> str | None:
    """Return why closing these pods now would only idle GPUs, or None.

    In the last wave, it also blocks pods that have waited for `max_wait` and won't be free within
    another.
    """
    state, max_wait = context.state, context.policy.max_wait
    waited, takes = context.now - state.wave_opened_at, state.times[pods[0].pool[1]].p90
    if not context.pacing.ever_fits(takes):
        return context.pacing.window(takes)
    if state.wave == state.waves and waited >= max_wait and free_in > max_wait:
        reason = _waits_for(context, pods[0], context.index.group_on[pods[0].name])
        for pod in pods:
            if not any(
                isinstance(a, Block) and a.pod == pod.name for a in context.decision.actions
            ):
                context.do(
                    Block(pod.name, f"{reason}; max_wait ({format_duration(max_wait)}) has passed")
                )
        return reason
    # After half of max_wait, idling is better than never finding a job that ends in a window.
    may_wait = waited < max_wait / 2 and free_in < max_wait
    if may_wait and (context.pacing.delay(takes, free_in) or 0) > _LONGEST_IDLE:
        context.pacing.look_again_in(max_wait / 2 - waited)
        return "is not closed yet, since its job ends long before a window opens (windows)"
    return None


def _waited_for(group: MoveGroup, among: list[Placed]) -> list[Placed]:
    """Return the replicas in `among` that must end before the rest of the group can move."""
    if not group.immovable:
        return []
    if any(placed.immovable for placed in group.members):
        return [placed for placed in among if placed.immovable]
    return among


def _free_in(context: DecisionContext, pod: str) -> float:
    waited_for = _waited_for(context.index.group_on[pod], context.index.occupants[pod])
    return max(ends_in(placed.job) for placed in waited_for)


def _waits_for(context: DecisionContext, pod: PodView, group: MoveGroup) -> str:
    here = context.index.occupants[pod.name]
    waited_for = _waited_for(group, here) or _waited_for(group, group.members)
    if not waited_for:
        return f"waits for {group.name} to be moved"
    last = max(waited_for, key=lambda placed: (ends_in(placed.job), placed.name))
    return f"waits for the end of {last.job.name}, which {last.immovable or group.immovable}"


def _idle_gpus(context: DecisionContext, pod: PodView) -> int:
    whole = context.platform(pod).gpus_needed
    busy = sum(
        whole if placed.replica.gpus is None else placed.replica.gpus // len(placed.pods)
        for placed in context.index.occupants.get(pod.name, ())
    )
    return max(whole - busy, 0)
