"""List the kinds of object that we read to find a pod's job, and how each one is suspended."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Kind:
    group: str
    name: str
    versions: tuple[str, ...] = ()  # by default, any that the cluster serves
    switch: tuple[str, ...] = ()  # the field under `spec` that suspends it
    suspended: bool = True  # that field's value when it is suspended
    metadata_only: bool = False  # there are many, and we need no more of them

    @property
    def plural(self) -> str:
        return f"{self.name.lower()}s"

    def __str__(self) -> str:
        """Name the resource as kubectl and RBAC do."""
        return f"{self.plural}.{self.group}" if self.group else self.plural


_RUN_POLICY = ("runPolicy", "suspend")
_KUBEFLOW = "kubeflow.org"

POD = Kind("", "Pod")
JOB = Kind("batch", "Job", switch=("suspend",))
CRON_JOB = Kind("batch", "CronJob", metadata_only=True)
STATEFUL_SET = Kind("apps", "StatefulSet")
REPLICA_SET = Kind("apps", "ReplicaSet", metadata_only=True)
DEPLOYMENT = Kind("apps", "Deployment", metadata_only=True)
LEADER_WORKER_SET = Kind("leaderworkerset.x-k8s.io", "LeaderWorkerSet", metadata_only=True)
NOTEBOOK = Kind(_KUBEFLOW, "Notebook", ("v1", "v1beta1"), metadata_only=True)
KUEUE_WORKLOAD = Kind("kueue.x-k8s.io", "Workload", switch=("active",), suspended=False)
NODE_MAINTENANCE = Kind("maintenance.nvidia.com", "NodeMaintenance")
SLINKY_NODE_SET = Kind("slinky.slurm.net", "NodeSet")

# These are always read, because one that we have suspended has no pod to lead us to it.
SUSPENDABLE = (
    JOB,
    KUEUE_WORKLOAD,
    Kind("jobset.x-k8s.io", "JobSet", switch=("suspend",)),
    Kind("trainer.kubeflow.org", "TrainJob", switch=("suspend",)),
    Kind(_KUBEFLOW, "MPIJob", ("v2beta1", "v1"), _RUN_POLICY),
    *(
        Kind(_KUBEFLOW, name, ("v1",), _RUN_POLICY)
        for name in ("PyTorchJob", "TFJob", "XGBoostJob", "PaddleJob", "JAXJob")
    ),
)
# These matter only while they have pods.
OTHER_OWNERS = (CRON_JOB, STATEFUL_SET, REPLICA_SET, DEPLOYMENT, LEADER_WORKER_SET, NOTEBOOK)

_KNOWN = {(kind.group, kind.name): kind for kind in (POD, *SUSPENDABLE, *OTHER_OWNERS)}


def kind_of(api_version: str, name: str) -> Kind:
    """Return the kind that an owner reference names. Volcano's Job is not Kubernetes's."""
    group = api_version.rpartition("/")[0]
    return _KNOWN.get((group, name)) or Kind(group, name)
