"""Decides which jobs' owners are told that the rollout wants their nodes."""

from rollout.planning.actions import ReleaseJob, WantJob, WantPod
from rollout.planning.decide.context import DecisionContext
from rollout.planning.decide.move_groups import PREPARED
from rollout.planning.state import PodView


def tell_owners(context: DecisionContext) -> None:
    """Want each job that can't be moved off a due pod, and release the ones no longer in the way.

    A pause changes neither, but a freeze releases the job. It is wanted afresh if its
    `end_after` changes, because its owner must have the whole of that time after hearing of it.
    """
    state, index = context.state, context.index
    due = [pod for group, its in index.with_work.items() if group.immovable for pod in its.due]
    due = [pod for pod in due if not index.with_work[index.group_on[pod.name]].frozen]
    in_the_way: dict[str, list[PodView]] = {}
    for pod in () if state.aborting else due:
        for job in {p.job.name for p in index.occupants[pod.name] if p.has_owner_to_tell}:
            in_the_way.setdefault(job, []).append(pod)
    for name in sorted(state.wanted.keys() - in_the_way.keys()):
        context.do(ReleaseJob(name))
    if not context.admitting:
        return

    too_soon = {pod.name for pod in due if pod.step not in PREPARED}
    for name, pods in sorted(in_the_way.items()):
        wanted = state.wanted.get(name)
        if wanted is None and any(pod.step not in PREPARED for pod in pods):
            too_soon.update(pod.name for pod in pods)  # a check may find that they need nothing
        elif wanted is None or wanted.end_after != index.jobs[name].end_after:
            context.do(WantJob(name, [pod.name for pod in index.in_order(pods)]))
    for pod in index.in_order(p for p in due if p.wanted_at is None and p.name not in too_soon):
        context.do(WantPod(pod.name))
