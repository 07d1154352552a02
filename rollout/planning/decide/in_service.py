"""Schedules work on pods that keep training: checks, staging, and upgrades with no drain."""

from collections.abc import Iterable
from itertools import dropwhile

from rollout.model.states import PodStep
from rollout.planning.actions import Patch, Prepare
from rollout.planning.decide.context import DecisionContext
from rollout.planning.state import PodView

# Checks only read, so no policy limits them. This bounds how many workflows run at once.
MOST_CHECKS_AT_ONCE = 100


def prepare_pods(context: DecisionContext) -> None:
    """Start checking and staging pending pods, in the order that the plan will need them."""
    staging = context.policy.stage_while_running and not context.state.in_place
    if staging:
        limit = context.policy.limits.pods_staging.of(context.state.fleet_size)
        queued = f"waits to be staged (limits.pods_staging is {limit})"
    else:
        limit, queued = MOST_CHECKS_AT_ONCE, "waits to be checked"
    room = limit - context.count(PodStep.PREPARING)
    # The "one claim" rule: later waves are staged only once the first gate has passed.
    looks_ahead = staging and context.state.wave > 1
    pending = context.index.at[PodStep.PENDING].values()
    busy_fabrics: dict[str, str] = {}
    for pod in pending:
        if not looks_ahead and pod.wave > context.state.wave:
            return
        fabric = pod.pool[0]
        if room <= 0:
            context.wait(filter(context.is_due, _from(pod, pending)), queued)
            return
        if reason := _obstacle(pod):
            context.wait([pod], reason)
        elif staging and (reason := busy_fabrics.get(fabric) or context.pacing.uploads(fabric)):
            busy_fabrics[fabric] = reason
            context.wait([pod], reason)
        else:
            room -= 1
            if staging:
                context.pacing.book_uploads(pod, staging=True)
            context.do(Prepare(pod.name))


def _obstacle(pod: PodView) -> str | None:
    if pod.other_rollout:
        return f"waits for rollout {pod.other_rollout}"
    return pod.frozen or (pod.job_on_tray and f"waits for {pod.job_on_tray} to leave its tray")


def _from(first: PodView, pods: Iterable[PodView]) -> Iterable[PodView]:
    return dropwhile(lambda pod: pod is not first, pods)


def patch_pods(context: DecisionContext) -> None:
    """Start upgrading ready pods while they stay in service.

    Like staging, this writes under running jobs, so `limits.pods_staging` applies.
    """
    limit = context.policy.limits.pods_staging.of(context.state.fleet_size)
    room, pacing = limit - context.count(PodStep.PATCHING), context.pacing
    due = context.index.in_order(filter(context.is_due, context.index.at[PodStep.READY].values()))
    for pod in due:
        if room <= 0:
            context.wait(_from(pod, due), f"waits its turn (limits.pods_staging is {limit})")
            return
        takes = context.state.times[pod.pool[1]].p90 + pacing.upload_time(pod, 1)
        if reason := _obstacle(pod) or pacing.window(takes) or pacing.uploads(pod.pool[0]):
            context.wait([pod], reason)
        else:
            room -= 1
            pacing.book_uploads(pod, staging=False)
            context.do(Patch(pod.name))
