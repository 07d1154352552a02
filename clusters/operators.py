"""Stand-ins for the operators that run gangs, which can't be installed here.

Each does what its operator's source does when a job is created, suspended or resumed, and when one
of its pods ends. They know nothing of rollout, and share no code with it.
"""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy

from clusters import wait_for
from clusters.gangs import KUEUE_WORKLOAD, QUEUE, VERSIONS, custom, gang, job_specs, owned_by, pod
from clusters.kubernetes import Kubernetes, Object, path_of

_LWS = "leaderworkerset.sigs.k8s.io/"
_BUILT_IN = {"Job": "batch/v1", "StatefulSet": "apps/v1", "Pod": "v1", "Node": "v1"}
_FINISHED = ("Complete", "Completed", "Succeeded", "Failed")


def install(cluster: Kubernetes) -> None:
    """Install the operators' kinds, and run their stand-ins for as long as the cluster runs."""
    for kind, version in VERSIONS.items():
        cluster.create(_definition(kind, version))
    # LeaderWorkerSet's webhook gives each leader the labels of its group.
    index = "object.metadata.labels['apps.kubernetes.io/pod-index']"
    cluster.mutate(
        "leaders",
        "pods",
        "CREATE",
        f"object.metadata.?labels[?'{_LWS}worker-index'].orValue('') == '0'",
        {
            f"/metadata/labels/{_LWS[:-1]}~1group-index": index,
            f"/metadata/labels/{_LWS[:-1]}~1group-key": "object.metadata.name",
        },
    )
    probe = pod("probe", 0)
    probe["metadata"]["labels"] = {f"{_LWS}worker-index": "0", "apps.kubernetes.io/pod-index": "0"}

    def is_installed() -> bool:
        with suppress(RuntimeError):
            for kind in VERSIONS:
                _Reading(cluster).all(kind)
            made = cluster.call("POST", "/api/v1/namespaces/default/pods?dryRun=All", probe)
            return f"{_LWS}group-key" in made["metadata"]["labels"]
        return False

    wait_for(is_installed, "the operators' kinds")
    cluster.custom_kinds = [f"{version}/{kind.lower()}s" for kind, version in VERSIONS.items()]
    cluster.controllers.append(lambda: _reconcile(_Reading(cluster)))


def _definition(kind: str, api_version: str) -> Object:
    group, version = api_version.split("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


class _Reading:
    """One pass's view of the cluster."""

    def __init__(self, cluster: Kubernetes) -> None:
        self.cluster = cluster
        self._lists: dict[str, list[Object]] = {}

    def all(self, kind: str) -> list[Object]:
        if kind not in self._lists:
            version = (VERSIONS | _BUILT_IN)[kind]
            path = f"/{'apis' if '/' in version else 'api'}/{version}/{kind.lower()}s"
            items = self.cluster.call("GET", path)["items"]
            self._lists[kind] = [item | {"apiVersion": version, "kind": kind} for item in items]
        return self._lists[kind]

    def children(self, owner: Object, kind: str) -> dict[str, Object]:
        return {
            item["metadata"]["name"]: item
            for item in self.all(kind)
            for reference in item["metadata"].get("ownerReferences", ())
            if reference["uid"] == owner["metadata"]["uid"]
        }

    def child(self, owner: Object, document: Object) -> Object:
        """Return the owner's child of this kind and name, creating it if it is missing."""
        found = self.children(owner, document["kind"]).get(document["metadata"]["name"])
        return found or self.cluster.create(owned_by(owner, document))

    def patch(self, item: Object, **fields: Object) -> None:
        self.cluster.call("PATCH", path_of(item), fields)

    def set_suspended(self, item: Object, suspend: bool) -> None:
        if bool(item["spec"].get("suspend")) != suspend:
            self.patch(item, spec={"suspend": suspend})

    def finish(self, item: Object, outcome: str) -> None:
        self.patch(item, status={"conditions": [{"type": outcome, "status": "True"}]})


def outcome(item: Object) -> str | None:
    """Return how a job has finished, if it has."""
    conditions = item.get("status", {}).get("conditions", ())
    return next(
        (c["type"] for c in conditions if c["type"] in _FINISHED and c["status"] == "True"), None
    )


def _is_going(item: Object) -> bool:
    return "deletionTimestamp" in item["metadata"]


def _job(name: str, spec: Object) -> Object:
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}


def _job_set(now: _Reading, item: Object) -> None:
    """Its Jobs follow its `suspend`. With no failure policy, one failed Job fails the set."""
    suspend, outcomes = bool(item["spec"].get("suspend")), set()
    for each in item["spec"]["replicatedJobs"]:
        name = f"{item['metadata']['name']}-{each['name']}-0"
        job = now.child(item, _job(name, each["template"]["spec"] | {"suspend": suspend}))
        outcomes.add(outcome(job))
        if not outcome(job):
            now.set_suspended(job, suspend)
    if "Failed" in outcomes or outcomes == {"Complete"}:
        now.finish(item, "Failed" if "Failed" in outcomes else "Completed")


def _train_job(now: _Reading, item: Object) -> None:
    """It makes a JobSet from its runtime, which follows its `suspend`."""
    runtime = gang("JobSet", item["metadata"]["name"], item["spec"]["trainer"]["numNodes"])
    runtime["spec"]["suspend"] = suspend = bool(item["spec"].get("suspend"))
    job_set = now.child(item, runtime)
    now.set_suspended(job_set, suspend)
    if ended := outcome(job_set):
        now.finish(item, "Complete" if ended == "Completed" else ended)


def _kubeflow_job(now: _Reading, item: Object) -> None:
    """It deletes its pods while it is suspended. Otherwise the end of a pod can finish it."""
    suspend = bool(item["spec"].get("runPolicy", {}).get("suspend"))
    (roles,) = (specs for key, specs in item["spec"].items() if key.endswith("ReplicaSpecs"))
    for role, spec in roles.items():
        name, template = f"{item['metadata']['name']}-{role.lower()}", spec["template"]
        if role == "Launcher":  # MPIJob's is a Job
            launcher = now.child(item, _job(name, {"template": template, "suspend": suspend}))
            now.set_suspended(launcher, suspend)
            if ended := outcome(launcher):
                now.finish(item, "Succeeded" if ended == "Complete" else ended)
            continue
        for index in range(0 if suspend else spec["replicas"]):
            metadata = template["metadata"] | {"name": f"{name}-{index}"}
            made = now.child(
                item, template | {"apiVersion": "v1", "kind": "Pod", "metadata": metadata}
            )
            phase = made["status"]["phase"]
            if phase == "Failed" or (phase == "Succeeded" and role != "Worker"):
                now.finish(item, phase)
    for each in now.children(item, "Pod").values() if suspend else ():
        if not _is_going(each):
            now.cluster.call("DELETE", path_of(each))


def _stateful_set(name: str, template: Object, marks: Object, **spec: object) -> Object:
    template = deepcopy(template)
    template["metadata"]["labels"] |= marks
    fixed = {"selector": {"matchLabels": marks}, "podManagementPolicy": "Parallel"}
    return {
        "apiVersion": "apps/v1",
        "kind": "StatefulSet",
        "metadata": {"name": name},
        "spec": spec | fixed | {"template": template},
    }


def _leader_worker_set(now: _Reading, item: Object) -> None:
    """Each leader owns its workers' StatefulSet, and is deleted when one of its workers is."""
    name, group = item["metadata"]["name"], deepcopy(item["spec"]["leaderWorkerTemplate"])
    for key in ("leaderTemplate", "workerTemplate"):
        group[key]["metadata"].setdefault("annotations", {})[f"{_LWS}size"] = str(group["size"])
    marks = {f"{_LWS}name": name, f"{_LWS}worker-index": "0"}
    leaders = _stateful_set(name, group["leaderTemplate"], marks, replicas=item["spec"]["replicas"])
    for leader_name, leader in now.children(now.child(item, leaders), "Pod").items():
        if _is_going(leader):
            continue
        keys = (f"{_LWS}{key}" for key in ("name", "group-index", "group-key"))
        marks = {key: leader["metadata"]["labels"][key] for key in keys}
        size = {"replicas": group["size"] - 1, "ordinals": {"start": 1}}
        workers = now.child(
            leader, _stateful_set(leader_name, group["workerTemplate"], marks, **size)
        )
        if any(map(_is_going, now.children(workers, "Pod").values())):
            same = {"uid": leader["metadata"]["uid"]}
            options = {"propagationPolicy": "Foreground", "preconditions": same}
            now.cluster.call("DELETE", path_of(leader), options)


def _notebook(now: _Reading, item: Object) -> None:
    """It has one pod unless it is stopped. A change to its annotations restarts that pod."""
    name, notes = item["metadata"]["name"], item["metadata"].get("annotations", {})
    template = item["spec"]["template"] | {
        "metadata": {"labels": {"app": name}, "annotations": notes}
    }
    replicas = int("kubeflow-resource-stopped" not in notes)
    wanted = _stateful_set(name, template, {"statefulset": name}, replicas=replicas)
    now.patch(now.child(item, wanted), spec=wanted["spec"])


def _kueue(now: _Reading, item: Object) -> None:
    """A queued job runs only while its Workload is active and admitted.

    As with topology-aware scheduling, Kueue picks nodes with no taint, and pins each pod to one.
    """
    if not (queue := item["metadata"].get("labels", {}).get(QUEUE)):
        return
    sets = [{"count": s["parallelism"], "template": s["template"]} for s in job_specs(item)]
    name = f"{item['kind'].lower()}-{item['metadata']['name']}"
    queued = now.child(item, custom("Workload", name, queueName=queue, active=True, podSets=sets))
    nodes = queued.get("status", {}).get("admission", {}).get("nodes")
    pods = [
        p
        for p in now.all("Pod")
        if p["metadata"].get("annotations", {}).get(KUEUE_WORKLOAD) == name
    ]
    is_active, evicted = queued["spec"]["active"], {"type": "Evicted", "status": "True"}
    conditions = queued.get("status", {}).get("conditions", [])
    # An eviction lasts until the pods have gone, even if the Workload is made active again.
    may_run = nodes and is_active and evicted not in conditions
    now.set_suspended(item, not may_run)
    if may_run:
        _pin(now, pods, nodes)
    elif not nodes:
        if is_active:
            _admit(now, queued, sum(each["count"] for each in sets if _has_gpus(each["template"])))
    elif not pods:
        now.patch(queued, status={"admission": None, "conditions": None})
    elif evicted not in conditions:
        now.patch(queued, status={"conditions": [*conditions, evicted]})


def _has_gpus(item: Object) -> bool:
    return bool(item["spec"]["containers"][0]["resources"])


def _admit(now: _Reading, queued: Object, wanted: int) -> None:
    busy = {each["spec"].get("nodeName") for each in now.all("Pod") if _has_gpus(each)}
    free = sorted({node["metadata"]["name"] for node in now.all("Node") if not node["spec"]} - busy)
    fits = len(free) >= wanted
    message = "Quota reserved" if fits else f"the topology fits {len(free)} of {wanted} pods"
    conditions = [{"type": "QuotaReserved", "status": str(fits), "message": message}]
    admission = {"nodes": free[:wanted]} if fits else None
    now.patch(queued, status={"conditions": conditions, "admission": admission})


def _pin(now: _Reading, pods: list[Object], nodes: list[str]) -> None:
    key = "kubernetes.io/hostname"
    taken = {each["spec"].get("nodeSelector", {}).get(key) for each in pods if _has_gpus(each)}
    free = [node for node in nodes if node not in taken]
    for each in pods:
        if each["spec"].get("schedulingGates") and (free or not _has_gpus(each)):
            node = free.pop(0) if _has_gpus(each) else nodes[0]
            now.patch(each, spec={"schedulingGates": None, "nodeSelector": {key: node}})


_OPERATORS: list[tuple[str, Callable[[_Reading, Object], None]]] = [
    ("TrainJob", _train_job),
    ("JobSet", _job_set),
    ("PyTorchJob", _kubeflow_job),
    ("TFJob", _kubeflow_job),
    ("MPIJob", _kubeflow_job),
    ("LeaderWorkerSet", _leader_worker_set),
    ("Notebook", _notebook),
    ("Job", _kueue),
    ("JobSet", _kueue),
]


def _reconcile(now: _Reading) -> None:
    for kind, reconcile in _OPERATORS:
        for item in now.all(kind):
            with suppress(RuntimeError):  # something has changed meanwhile; the next pass sees it
                if not (outcome(item) or _is_going(item)):
                    reconcile(now, item)
