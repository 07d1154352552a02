"""Ends the jobs that can't be moved, where a rule's `end_after` or their owner allows it.

An ended job doesn't come back, so it is ended only when its pods are closed, have just answered,
and can go out as soon as it has left.
"""

from collections import defaultdict

from rollout.model.states import PodStep
from rollout.planning.actions import EndJob
from rollout.planning.decide.context import SHOWING_HOLDS, DecisionContext
from rollout.planning.decide.job_ends import END_AGAIN_AFTER, Ending, JobEnds
from rollout.planning.decide.moves import recheck
from rollout.planning.state import PodView


def end_jobs(context: DecisionContext, ends: JobEnds) -> None:
    """End each job whose time has come, and record why the others wait."""
    jobs = (context.index.jobs.get(name) for name in sorted(context.state.wanted))
    endings = {id(e): e for job in jobs if job and (e := ends.ending(job)) and e.jobs}
    # Those that are already being ended keep their places under `limits.pods_out`.
    for ending in sorted(endings.values(), key=lambda e: not any(map(ends.is_being_ended, e.jobs))):
        groups = (context.index.group_on[pod.name] for pod in ending.pods)
        if ending.obstacle or any(pod.frozen for group in groups for pod in group.pods):
            continue
        if _leaf_is_kept_busy(context, ending):
            continue
        if any(pod.name in context.leaves_blocked for pod in ending.pods):
            continue  # the next decision shows whether they are still wanted
        if ending.due_in > 0:
            context.wake_at(context.now + ending.due_in + 1)
        elif leaving := [job for job in ending.jobs if ends.is_being_ended(job)]:
            asked_at = context.state.wanted[leaving[0].name].end_requested_at or 0.0
            context.wake_at(asked_at + END_AGAIN_AFTER)
            _spend_slots(context, ending)
        elif all(ends.deadline_in(job) == 0 for job in ending.jobs) and (
            reason := _end(context, ending)
        ):
            context.wait(ending.pods, f"{reason}, before {ending.jobs[0].name} is ended")


def _leaf_is_kept_busy(context: DecisionContext, ending: Ending) -> bool:
    """Return whether a job that may not be ended is on a pod that these must go out with."""
    peers = {name for pod in ending.pods for name in pod.peers}
    staying = (p for name in peers for p in context.index.occupants.get(name, ()) if p.immovable)
    return any(p.job.end_after is None and not p.job.ready_to_end for p in staying)


def _end(context: DecisionContext, ending: Ending) -> str | None:
    """End these jobs, or return what their pods wait for. `close_pods` explains the open ones."""
    pods = ending.pods
    # A check leaves a pod ready, and `close_pods` then closes it again.
    if checking := [pod for pod in pods if pod.step is PodStep.RECHECKING]:
        _spend_slots(context, ending)
        return _keep_while_checked(context, checking)
    if any(pod.step is not PodStep.CLOSING for pod in pods):
        return None
    load = _load(context, ending)
    if reason := context.slots_lacking(_slots(context, ending)) or _too_soon(context, load):
        return reason
    _spend_slots(context, ending)
    if not all(pod.reserved for pod in pods):
        return SHOWING_HOLDS
    if recheck(context, pods):
        return _keep_while_checked(context, pods)
    for fabric, megawatts in load.items():
        context.pacing.record_power_change(fabric, megawatts)
    for job in ending.jobs:
        its = {pod for replica in job.replicas for pod in replica.pods}
        context.do(EndJob(job.name, [pod.name for pod in pods if pod.name in its]))
    context.being_freed.update(pod.name for pod in pods)
    return None


def _keep_while_checked(context: DecisionContext, pods: list[PodView]) -> str:
    for pod in pods:
        context.keep([pod])
        context.rechecking.add(pod.name)
    return "waits for its devices to be checked once more"


def _slots(context: DecisionContext, ending: Ending) -> int:
    """Return how many pods must be able to go out. Any beyond the limit stay closed, and follow."""
    return min(len(ending.pods), context.usable_slots)


def _spend_slots(context: DecisionContext, ending: Ending) -> None:
    context.pods_out += _slots(context, ending)


def _load(context: DecisionContext, ending: Ending) -> dict[str, float]:
    """Return the megawatts that the jobs draw, by fabric."""
    load: dict[str, float] = defaultdict(float)
    for job in ending.jobs:
        for replica in job.replicas:
            if placed := context.index.placed.get((job.name, replica.name)):
                load[placed.pods[0].pool[0]] += placed.megawatts(context.platform(placed.pods[0]))
    return load


def _too_soon(context: DecisionContext, load: dict[str, float]) -> str | None:
    pacing = context.pacing
    reasons = (pacing.uploads(fabric) or pacing.ramp(fabric, mw) for fabric, mw in load.items())
    return next(filter(None, reasons), None)
