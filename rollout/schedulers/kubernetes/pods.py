"""Answer questions about one pod, or about the template that a controller makes pods from."""

from fnmatch import fnmatchcase

from rollout.schedulers.kubernetes.api import Object, annotations, instant

# Whole GPUs, MIG slices, and the shares that Volcano, HAMi and others hand out.
_GPU_RESOURCES = ("*/*gpu*", "nvidia.com/*", "*/vcuda-*")
# KAI and Run:ai give a pod part of a GPU by annotation, with no resource at all.
_GPU_ANNOTATIONS = ("gpu-fraction", "gpu-memory")
_NO_DEVICES = ("", "none", "void")


def node_of(pod: Object) -> str:
    return str(pod["spec"].get("nodeName", ""))


def path_of(pod: Object) -> str:
    return f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods/{pod['metadata']['name']}"


def is_terminating(item: Object) -> bool:
    """Return whether the object is being deleted."""
    return "deletionTimestamp" in item["metadata"]


def is_gpu_resource(name: str) -> bool:
    return any(fnmatchcase(name, glob) for glob in _GPU_RESOURCES)


def uses_gpus(pod: Object) -> bool:
    """Return whether a pod asks for GPUs. Any resource claim counts, since it may be for one."""
    spec = pod.get("spec") or {}
    containers = [*(spec.get("containers") or ()), *(spec.get("initContainers") or ())]
    return (
        bool(spec.get("resourceClaims"))
        or any(map(_has_gpus, containers))
        or any(annotations(pod).get(key, "0") != "0" for key in _GPU_ANNOTATIONS)
    )


def _has_gpus(container: Object) -> bool:
    limits = (container.get("resources") or {}).get("limits") or {}
    return any(str(n) != "0" and is_gpu_resource(name) for name, n in limits.items()) or any(
        each["name"] == "NVIDIA_VISIBLE_DEVICES" and each.get("value", "") not in _NO_DEVICES
        for each in container.get("env") or ()
    )


def started_at(pod: Object) -> float:
    """Return when a pod started, or when a container with GPUs last restarted in it."""
    status = pod.get("status", {})
    with_gpus = {each["name"] for each in pod["spec"].get("containers") or () if _has_gpus(each)}
    restarts = (
        instant(each.get("state", {}).get("running", {}).get("startedAt"))
        for each in status.get("containerStatuses") or ()
        if each["restartCount"] and each["name"] in with_gpus
    )
    return max([instant(status.get("startTime")), *restarts])


def can_complete(pod: Object) -> bool:
    """Return whether a pod is meant to finish, so that its controller may take exit 0 for that."""
    return bool(pod["spec"].get("restartPolicy", "Always") != "Always")
