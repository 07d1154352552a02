"""Resume a workload, and steer its pods to the nodes that are kept for it."""

from http import HTTPStatus

from rollout.schedulers.kubernetes.api import Api, Object, each
from rollout.schedulers.kubernetes.nodes import FOR
from rollout.schedulers.kubernetes.owners import STOPPED, Owner
from rollout.schedulers.kubernetes.pods import path_of
from rollout.schedulers.kubernetes.workloads import Workload

# If the server or a webhook won't let us change a template, its pods are admitted one by one.
_REFUSED = (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)


def _toleration(workload: Workload) -> Object:
    return {"key": FOR, "operator": "Equal", "value": workload.token, "effect": "NoSchedule"}


def to_admit(workload: Workload) -> list[Object]:
    """List the pending pods that can't yet enter the nodes that are kept for their workload."""
    return [
        pod
        for pod in workload.unbound
        if _toleration(workload) not in (pod["spec"].get("tolerations") or ())
    ]


async def admit(api: Api, workload: Workload, pod: Object) -> None:
    """Give a pod the toleration. That is the only placement setting that a pod can gain."""
    tolerations = [*(pod["spec"].get("tolerations") or ()), _toleration(workload)]
    await api.patch(path_of(pod), {"spec": {"tolerations": tolerations}}, [HTTPStatus.NOT_FOUND])


async def resume(api: Api, workload: Workload, switch: Owner) -> None:
    """Resume a workload that we suspended.

    One under Kueue is not steered, because Kueue replaces a Workload whose template has changed.
    """
    if not workload.queued:
        await each(lambda job: _steer_job(api, workload, job), workload.jobs)
        for (key, role), spec in switch.roles.items():
            if steered := _steered(workload, spec["template"]):
                await api.patch(switch.path, {"spec": {key: {role: steered}}}, _REFUSED)
    await api.patch(switch.path, switch.suspend_patch(False, {STOPPED: None}))


async def _steer_job(api: Api, workload: Workload, job: Owner) -> None:
    if job.is_suspended and (steered := _steered(workload, job.item["spec"]["template"])):
        # Only a Job that seems never to have started may be steered.
        ignore = (*_REFUSED, HTTPStatus.NOT_FOUND)
        await api.patch(f"{job.path}/status", {"status": {"startTime": None}}, ignore)
        await api.patch(job.path, {"spec": steered}, ignore)


def _steered(workload: Workload, template: Object) -> Object | None:
    """Make the patch that steers a pod template, or return None if it has been steered."""
    spec = template["spec"]
    tolerations = spec.get("tolerations") or []
    if _toleration(workload) in tolerations:
        return None
    # A preference does no harm once the nodes have lost the label; a requirement would.
    key = "preferredDuringSchedulingIgnoredDuringExecution"
    preferred = ((spec.get("affinity") or {}).get("nodeAffinity") or {}).get(key) or []
    ours = [{"key": FOR, "operator": "In", "values": [workload.token]}]
    preferred = [*preferred, {"weight": 100, "preference": {"matchExpressions": ours}}]
    steered = {
        "tolerations": [*tolerations, _toleration(workload)],
        "affinity": {"nodeAffinity": {key: preferred}},
    }
    return {"template": {"spec": steered}}
