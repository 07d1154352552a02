"""Documents for the jobs that Kubernetes's operators run, as their users write them."""

from clusters.kubernetes import Object, workload

QUEUE = "kueue.x-k8s.io/queue-name"
KUEUE_WORKLOAD = "kueue.x-k8s.io/workload"

# The version of each kind that `clusters/operators.py` installs.
VERSIONS = {
    "JobSet": "jobset.x-k8s.io/v1alpha2",
    "TrainJob": "trainer.kubeflow.org/v1alpha1",
    "PyTorchJob": "kubeflow.org/v1",
    "TFJob": "kubeflow.org/v1",
    "MPIJob": "kubeflow.org/v2beta1",
    "Notebook": "kubeflow.org/v1",
    "LeaderWorkerSet": "leaderworkerset.x-k8s.io/v1",
    "Workload": "kueue.x-k8s.io/v1beta2",
    "NodeMaintenance": "maintenance.nvidia.com/v1alpha1",
    "NodeSet": "slinky.slurm.net/v1beta1",
    "RayJob": "ray.io/v1",
}
_ROLES = {
    "PyTorchJob": ("pytorchReplicaSpecs", "Master"),
    "TFJob": ("tfReplicaSpecs", "Chief"),
    "MPIJob": ("mpiReplicaSpecs", "Launcher"),
}


def custom(kind: str, name: str, **spec: object) -> Object:
    return {"apiVersion": VERSIONS[kind], "kind": kind, "metadata": {"name": name}, "spec": spec}


def gang(kind: str, name: str, workers: int, notes: Object | None = None) -> Object:
    """A job with a leader that has no GPU, and workers that have 4. `notes` go on its top owner."""
    runs_for_ever = kind == "LeaderWorkerSet"
    leader, worker = (
        workload("StatefulSet" if runs_for_ever else "Job", name, pods, gpus)["spec"]
        for pods, gpus in ((1, 0), (workers, 4))
    )
    jobs = [
        {"name": role, "template": {"spec": spec}}
        for role, spec in (("leader", leader), ("worker", worker))
    ]
    spec: Object
    if kind == "Job":
        return workload(kind, name, workers, 4) | {"metadata": {"name": name, "annotations": notes}}
    if kind == "JobSet":
        spec = {"replicatedJobs": jobs}
    elif kind == "TrainJob":
        spec = {"runtimeRef": {"name": "torch"}, "trainer": {"numNodes": workers}}
    elif runs_for_ever:
        templates = {"leaderTemplate": leader["template"], "workerTemplate": worker["template"]}
        spec = {"replicas": 1, "leaderWorkerTemplate": templates | {"size": workers + 1}}
    else:
        key, first = _ROLES[kind]
        spec = {
            key: {
                first: {"replicas": 1, "template": leader["template"]},
                "Worker": {"replicas": workers, "template": worker["template"]},
            }
        }
    document = custom(kind, name, **spec)
    document["metadata"]["annotations"] = notes
    return document


def job_specs(item: Object) -> list[Object]:
    """List the Job specs in a Job or a JobSet."""
    jobs = item["spec"].get("replicatedJobs")
    return [job["template"]["spec"] for job in jobs] if jobs else [item["spec"]]


def queued(document: Object, queue: str = "main") -> Object:
    """Put a Job or JobSet in a Kueue queue, suspended and gated as Kueue would have it."""
    document["metadata"]["labels"] = {QUEUE: queue}
    document["spec"]["suspend"] = True
    for template in (spec["template"] for spec in job_specs(document)):
        name = f"{document['kind'].lower()}-{document['metadata']['name']}"
        template["metadata"]["annotations"] = {KUEUE_WORKLOAD: name}
        template["spec"]["schedulingGates"] = [{"name": "kueue.x-k8s.io/topology"}]
    return document


def owned_by(owner: Object, document: Object) -> Object:
    reference = {key: owner[key] for key in ("apiVersion", "kind")} | {
        "name": owner["metadata"]["name"],
        "uid": owner["metadata"]["uid"],
        "controller": True,
        "blockOwnerDeletion": True,
    }
    return document | {"metadata": document["metadata"] | {"ownerReferences": [reference]}}


def pod(name: str, gpus: int, notes: Object | None = None, **spec: object) -> Object:
    """A pod with no controller."""
    template = workload("Deployment", name, 1, gpus, notes)["spec"]["template"]
    metadata = template["metadata"] | {"name": name}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata,
        "spec": template["spec"] | spec,
    }
