"""Sort a cluster's pods into replicas, pods to evict, and pods to leave alone."""

from collections import defaultdict
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property

from rollout.clock import Clock
from rollout.model.jobs import ReplicaState, SchedulerContext
from rollout.model.terms import Terms
from rollout.schedulers.kubernetes.api import Object, annotations, instant, is_ready, labels, meets

MOVABLE = "rollout/movable"
STOPPED = "rollout/stopped"  # on a Job that we suspended, or a pod that we are evicting

_GPUS = ("*/gpu", "*/gpu.*", "nvidia.com/*")
# This is Kubernetes's default for a Job.
_DEFAULT_BACKOFF_LIMIT = 6


def controller_of(item: Object) -> Object:
    owners = item["metadata"].get("ownerReferences") or ()
    return next((owner for owner in owners if owner.get("controller")), {})


def node_of(pod: Object) -> str:
    return str(pod["spec"].get("nodeName", ""))


def path_of(item: Object) -> str:
    group, kind = ("apis/batch", "jobs") if "template" in item["spec"] else ("api", "pods")
    metadata = item["metadata"]
    return f"/{group}/v1/namespaces/{metadata['namespace']}/{kind}/{metadata['name']}"


def is_terminating(pod: Object) -> bool:
    """Return whether the object is being deleted."""
    return "deletionTimestamp" in pod["metadata"]


def uses_gpus(spec: Object) -> bool:
    """Return whether a pod asks for GPUs. Any resource claim counts, since it may be for one."""
    containers = [*spec["containers"], *(spec.get("initContainers") or ())]
    return bool(spec.get("resourceClaims")) or any(
        amount != "0" and any(fnmatchcase(resource, glob) for glob in _GPUS)
        for container in containers
        for resource, amount in (container.get("resources", {}).get("limits") or {}).items()
    )


def survives_eviction(job: Object) -> bool:
    """Return whether a Job would carry on, rather than fail, if all its pods were evicted."""
    spec, status = job["spec"], job.get("status", {})
    if rules := (spec.get("podFailurePolicy") or {}).get("rules"):
        kinds = [each["type"] for each in rules[0].get("onPodConditions") or ()]
        return rules[0]["action"] == "Ignore" and "DisruptionTarget" in kinds
    retries = spec.get("backoffLimit", _DEFAULT_BACKOFF_LIMIT) - status.get("failed", 0)
    return "backoffLimitPerIndex" not in spec and retries >= max(status.get("active", 0), 1)


@dataclass
class Workload:
    """A workload is one replica: all of a controller's pods, or a single pod of a ReplicaSet."""

    namespace: str
    kind: str
    name: str
    owner: str  # the uid of its controller
    notes: dict[str, str]
    scheduler_context: SchedulerContext
    batch: Object | None = None  # its Job
    pod_name: str = ""  # the pod's name, if it is one of a ReplicaSet's
    pods: list[Object] = field(default_factory=list)
    awaited_on: list[str] = field(default_factory=list)  # the nodes that are kept for it

    @property
    def replica(self) -> str:
        return "/".join(filter(None, (self.kind, self.name, self.pod_name)))

    @cached_property
    def _terms(self) -> Terms | str:
        """Return its terms for being moved, or the reason why it has none."""
        keys = ("group", "min_replicas", "restart")
        words = {key: self.notes.get(f"rollout/{key.replace('_', '-')}") for key in keys}
        own, problem = None, None
        try:
            own = Terms.of({key: value for key, value in words.items() if value})
        except ValueError as error:
            problem = f"has an annotation whose {error}"
        names = (f"{self.namespace}/{name}" for name in (self.replica, words["group"]) if name)
        if override := self.scheduler_context.terms_of(own, *names):
            return override
        if self.notes.get(MOVABLE, "").lower() != "true":
            return f"has no `{MOVABLE}` annotation"
        return own or problem or ""

    @property
    def terms(self) -> Terms | None:
        return self._terms if isinstance(self._terms, Terms) else None

    @cached_property
    def job(self) -> str:
        """Return its job's name. A stopped replica keeps that even if its annotations change."""
        here = f"{self.namespace}/"
        moved = (
            j for j, r in self.scheduler_context.moves if r == self.replica and j.startswith(here)
        )
        return next(moved, here + ((self.terms and self.terms.group) or self.replica))

    @property
    def is_moving(self) -> bool:
        return (self.job, self.replica) in self.scheduler_context.moves

    @property
    def bound(self) -> list[Object]:
        return [pod for pod in self.pods if node_of(pod)]

    @property
    def unbound(self) -> list[Object]:
        return [pod for pod in self.pods if not node_of(pod) and not is_terminating(pod)]

    @property
    def marked(self) -> list[Object]:
        """List the pods that we have marked for eviction, and that are still on a node."""
        return [pod for pod in self.bound if self.is_moving and STOPPED in annotations(pod)]

    @property
    def is_suspendable(self) -> bool:
        """Return whether we can suspend it.

        Kueue or a controller such as JobSet would undo that.
        """
        if self.batch is None:
            return False
        is_queued = any(key.startswith("kueue.x-k8s.io/") for key in labels(self.batch))
        return not is_queued and controller_of(self.batch).get("kind") in (None, "CronJob")

    @property
    def is_suspended(self) -> bool:
        return bool(
            self.batch and self.batch["spec"].get("suspend") and STOPPED in annotations(self.batch)
        )

    @property
    def is_all_placed(self) -> bool:
        """Return whether all its pods exist and have nodes.

        A Job makes its pods a few at a time.
        """
        wanted = 1
        if self.batch:
            spec, done = self.batch["spec"], self.batch.get("status", {}).get("succeeded", 0)
            wanted = min(spec["parallelism"], spec.get("completions", spec["parallelism"]) - done)
        return not self.unbound and len(self.bound) >= wanted

    def fixed_because(self, budgets: list[Object]) -> str | None:
        """Say why it can't be moved, in words that follow "a job which", or return None."""
        if isinstance(self._terms, str):
            return self._terms
        if self.kind == "Pod" and self.job not in self.scheduler_context.overrides:
            return "has no controller to start it again"
        if self.batch and not self.is_suspendable and not survives_eviction(self.batch):
            return "would fail if evicted, and can't be suspended since another controller runs it"
        for budget in budgets:
            covered = sum(_covers(budget, pod) for pod in self.bound)
            if covered > budget.get("status", {}).get("disruptionsAllowed", 0):
                return f"the disruption budget {budget['metadata']['name']} protects"
        return None

    def state(self, clock: Clock) -> ReplicaState:
        if self.marked or (
            self.bound and (self.is_suspended or all(map(is_terminating, self.bound)))
        ):
            return ReplicaState.STOPPING
        if self.is_suspended:
            return ReplicaState.STOPPED
        if self.awaited_on:
            return ReplicaState.STARTING
        if not self.bound or (
            self.is_moving
            and self.unbound
            and not self.scheduler_context.moves[self.job, self.replica].is_placed
        ):
            return ReplicaState.STOPPED
        if self.terms is None:
            return ReplicaState.RUNNING
        began = max(instant(pod.get("status", {}).get("startTime")) for pod in self.bound)
        is_up = self.is_all_placed and all(map(is_ready, self.bound))
        is_training = is_up and clock.since(began) >= self.terms.restart
        return ReplicaState.RUNNING if is_training else ReplicaState.STARTING

    @property
    def ends_at(self) -> float | None:
        batch = self.batch or {}
        limit = batch.get("spec", {}).get("activeDeadlineSeconds")
        began = instant(batch.get("status", {}).get("startTime"))
        return began + limit if limit and began else None


def _covers(budget: Object, pod: Object) -> bool:
    selector = budget["spec"].get("selector")
    return (
        selector is not None
        and budget["metadata"]["namespace"] == pod["metadata"]["namespace"]
        and (selector.get("matchLabels") or {}).items() <= labels(pod).items()
        and meets(labels(pod), selector.get("matchExpressions"))
    )


class Workloads:
    """This sorts every pod in the cluster into a workload, or marks it as evictable."""

    def __init__(
        self,
        pods: list[Object],
        jobs: list[Object],
        namespaces: list[Object],
        scheduler_context: SchedulerContext,
    ) -> None:
        self.all: dict[tuple[str, str], Workload] = {}
        self.evictable: dict[str, list[Object]] = defaultdict(list)  # by node
        self.unbound: dict[str, list[Object]] = defaultdict(list)  # by their controller's uid
        self._context = scheduler_context
        self._notes = {each["metadata"]["name"]: annotations(each) for each in namespaces}
        self._jobs = {job["metadata"]["uid"]: job for job in jobs}
        self._with_gpus = {self._root(pod) for pod in pods if uses_gpus(pod["spec"])}
        for pod in pods:
            self._sort(pod)
        for job in jobs:
            is_live = not any(
                each["type"] in ("Complete", "Failed") and each["status"] == "True"
                for each in job.get("status", {}).get("conditions") or ()
            )
            if is_live and not is_terminating(job):
                owner = {"kind": "Job", **job["metadata"]}
                workload = self._workload(
                    job["metadata"]["namespace"], owner, job["spec"]["template"]
                )
                if (
                    workload.is_moving
                    or workload.is_suspended
                    or (workload.terms and workload.terms.group)
                ):
                    self.all.setdefault((workload.namespace, workload.replica), workload)

    def _root(self, pod: Object) -> str | None:
        """Return the uid of a pod's owner, or for a Job's pod, of the Job's owner if it has one.

        This keeps a launcher or a head node with the GPU pods that share its owner.
        """
        uid = controller_of(pod).get("uid")
        return controller_of(self._jobs[uid]).get("uid", uid) if uid in self._jobs else uid

    def _sort(self, pod: Object) -> None:
        owner, metadata = controller_of(pod), pod["metadata"]
        is_mirror = "kubernetes.io/config.mirror" in annotations(pod)
        if owner.get("kind") in ("DaemonSet", "Node") or is_mirror:
            return
        job = self._jobs.get(owner.get("uid"))
        if not node_of(pod) and not is_terminating(pod):
            self.unbound[owner.get("uid", "")].append(pod)
        # If we can't see a pod's Job, evicting the pod might fail that Job.
        comes_back = survives_eviction(job) if job else owner and owner["kind"] != "Job"
        if comes_back and self._root(pod) not in self._with_gpus:
            # One that tolerates everything would only come back, as a DaemonSet's does.
            if {"operator": "Exists"} not in (pod["spec"].get("tolerations") or ()):
                self.evictable[node_of(pod)].append(pod)
            return
        workload = self._workload(metadata["namespace"], owner or {"kind": "Pod", **metadata}, pod)
        whole = self.all.setdefault((workload.namespace, workload.replica), workload)
        whole.pods.append(pod)
        if workload.notes.get(MOVABLE, "").lower() != "true":
            whole.notes.pop(MOVABLE, None)

    def _workload(self, namespace: str, owner: Object, pod: Object) -> Workload:
        job = self._jobs.get(owner["uid"])
        notes = self._notes.get(namespace, {}) | annotations(job or {}) | annotations(pod)
        pod_name = pod["metadata"]["name"] if owner["kind"] == "ReplicaSet" else ""
        return Workload(
            namespace,
            owner["kind"],
            owner["name"],
            owner["uid"],
            notes,
            self._context,
            job,
            pod_name,
        )

    def find(self, job: str, replica: str) -> Workload:
        """Return a replica's workload.

        If it has no pod left, one is built from its controller's pods that are waiting for a node.
        """
        namespace = job.partition("/")[0]
        if (namespace, replica) in self.all:
            return self.all[namespace, replica]
        kind, name, *pod_name = replica.split("/")
        gone = Workload(namespace, kind, name, "", {}, self._context, pod_name="".join(pod_name))
        for other in self.all.values():
            if (other.namespace, other.kind, other.name) == (namespace, kind, name):
                gone.owner, gone.notes, gone.pods = (
                    other.owner,
                    other.notes,
                    self.unbound[other.owner],
                )
        return gone
