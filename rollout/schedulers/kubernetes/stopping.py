"""Stop a workload, for a move or for good. Its pods always get SIGTERM and their grace period."""

from dataclasses import replace
from http import HTTPStatus

from rollout.clock import utc_now
from rollout.schedulers.base import SchedulerError
from rollout.schedulers.kubernetes.api import Api, Object, annotations, each
from rollout.schedulers.kubernetes.kinds import NOTEBOOK, REPLICA_SET, STATEFUL_SET
from rollout.schedulers.kubernetes.notices import post_event
from rollout.schedulers.kubernetes.owners import ENDED, STOPPED, Owner
from rollout.schedulers.kubernetes.pods import can_complete, is_terminating, path_of
from rollout.schedulers.kubernetes.workloads import Workload

# The pod has gone (404) or been replaced (409).
_GONE = (404, 409)
# A disruption budget forbids the eviction for now (429), or two budgets cover the pod (500).
_DEFERRED = (429, 500)
# This is what the Stop button of Kubeflow's dashboard sets.
_NOTEBOOK_STOPPED = "kubeflow-resource-stopped"


async def evict(api: Api, pod: Object, may_defer: bool = True) -> None:
    metadata = pod["metadata"]
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": metadata["name"], "namespace": metadata["namespace"]},
        "deleteOptions": {"preconditions": {"uid": metadata["uid"]}},
    }
    ignore = _GONE + _DEFERRED * may_defer
    await api.call("POST", f"{path_of(pod)}/eviction", ignore, json=eviction)


async def _suspend(api: Api, owner: Owner, notes: Object) -> None:
    stored = await api.patch(owner.path, owner.suspend_patch(True, notes))
    # The API server silently drops a field that an older operator's CRD lacks.
    if not replace(owner, item=stored).is_suspended:
        field = ".".join(("spec", *owner.kind.switch))
        raise SchedulerError(f"{owner} can't be suspended, since Kubernetes drops its `{field}`")


async def stop(api: Api, workload: Workload, op: str) -> None:
    """Suspend a workload, or else evict its pods, and mark it with the operation."""
    if workload.switch and not workload.marked:
        await _suspend(api, workload.switch, {STOPPED: op, ENDED: None})
        return
    mark = {"metadata": {"annotations": {STOPPED: op}}}
    await each(lambda pod: api.patch(path_of(pod), mark, [HTTPStatus.NOT_FOUND]), workload.bound)
    await each(lambda pod: evict(api, pod), workload.bound)


def describe_move(workload: Workload) -> str:
    """Say what a move does, in words that follow "A rollout"."""
    giving = f"giving its Pods {workload.grace}s"
    if workload.switch is None:
        return f"evicts {workload.replica}, {giving}, and its controller starts it elsewhere"
    if workload.queued:
        return f"deactivates Kueue's {workload.queued}, {giving}, and queues it again"
    return f"suspends {workload.switch}, {giving}, and resumes it elsewhere"


def stale_marks_patch(workload: Workload) -> tuple[str, Object] | None:
    """Return the path and patch that clear our marks from an owner that someone has resumed.

    Left there, they would make its owner's next suspension look like ours.
    """
    switch = workload.switch
    if not switch or switch.is_suspended or not {STOPPED, ENDED} & annotations(switch.item).keys():
        return None
    version = switch.item["metadata"]["resourceVersion"]
    marks = {"resourceVersion": version, "annotations": {STOPPED: None, ENDED: None}}
    return switch.path, {"metadata": marks}


def cannot_end_because(workload: Workload) -> str | None:
    """Say why a workload can't be ended for good, in words that follow "a job which"."""
    head, top = workload.head, workload.chain[-1]
    if workload.unreadable:
        return f"needs {workload.unreadable}, which rollout may not list"
    if workload.switch or workload.is_bare or head.kind == REPLICA_SET or top.kind == NOTEBOOK:
        return None
    if top.kind == STATEFUL_SET:
        policy = top.item.get("spec", {}).get("persistentVolumeClaimRetentionPolicy") or {}
        return "would lose its volumes" if policy.get("whenScaled") == "Delete" else None
    return None if any(map(can_complete, workload.pods)) else "its controller would start again"


async def end(api: Api, workload: Workload) -> None:
    """End a workload for good. Its owner stays, with a note of how to run it again."""
    now, top = f"{utc_now():%Y-%m-%dT%H:%M:%SZ}", workload.chain[-1]
    why = f"rollout ended this at {now}, because its nodes needed new firmware."
    pods = [pod for pod in workload.pods if not is_terminating(pod)]
    if workload.switch:
        if workload.is_withdrawn:
            return
        await _suspend(api, workload.switch, {STOPPED: None, ENDED: f"{why} You may resume it."})
    elif not pods:
        return
    elif top.kind == NOTEBOOK:
        if _NOTEBOOK_STOPPED in annotations(top.item):
            return
        await api.patch(top.path, {"metadata": {"annotations": {_NOTEBOOK_STOPPED: now}}})
    elif top.kind == STATEFUL_SET and top.item:
        if not (replicas := top.item["spec"]["replicas"]):
            return
        notes = {ENDED: f"{why} You may scale it back to {replicas}."}
        await api.patch(top.path, {"metadata": {"annotations": notes}, "spec": {"replicas": 0}})
    else:
        # A Job would only replace a pod that we evicted.
        running = [job for job in workload.jobs if not job.is_suspended]
        await each(lambda job: _suspend(api, job, {ENDED: why}), running)
        others = [p.pod for p in workload.parts if not set(p.chain) & set(workload.jobs)]
        await each(lambda pod: evict(api, pod, may_defer=False), [p for p in others if p in pods])
    await post_event(api, workload, "Ended", why)
