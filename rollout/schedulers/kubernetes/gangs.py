"""Sort a cluster's pods into replicas, pods to evict, and pods to leave alone."""

from collections import defaultdict
from functools import cache

from rollout.schedulers.kubernetes.api import Object, annotations, labels
from rollout.schedulers.kubernetes.batch import survives_eviction
from rollout.schedulers.kubernetes.kinds import (
    CRON_JOB,
    JOB,
    KUEUE_WORKLOAD,
    LEADER_WORKER_SET,
    POD,
    REPLICA_SET,
    STATEFUL_SET,
    SUSPENDABLE,
    Kind,
)
from rollout.schedulers.kubernetes.owners import POD_GROUP, Owner, Owners, controller_of
from rollout.schedulers.kubernetes.permission import Permission, Policy
from rollout.schedulers.kubernetes.pods import node_of, uses_gpus
from rollout.schedulers.kubernetes.workloads import LWS, Part, Workload


class Workloads:
    """This sorts every pod in the cluster into a workload, or marks it as evictable.

    `all` also has the workloads that can be suspended and have no pods at present.
    """

    def __init__(self, pods: list[Object], owners: Owners, policy: Policy) -> None:
        self.all: dict[tuple[str, str], Workload] = {}
        self.evictable: dict[str, list[Object]] = defaultdict(list)  # by node
        self.permission = cache(lambda workload: Permission(workload, policy))
        self._owners = owners
        self._moves = {(job.partition("/")[0], replica): job for job, replica in policy.moves}
        for pod in pods:
            is_mirror = "kubernetes.io/config.mirror" in annotations(pod)
            if not is_mirror and controller_of(pod).get("kind") not in ("DaemonSet", "Node"):
                part = Part(pod, owners.chain(pod))
                self._workload_of(part).parts.append(part)
        pods_of_all = (part.pod for workload in self.all.values() for part in workload.parts)
        self.has_pods_without_gpus = not all(map(uses_gpus, pods_of_all))
        for owner in owners.live(SUSPENDABLE):
            self._add_owner(owner)
        for key, workload in list(self.all.items()):
            if not (workload.is_moving or workload.gpu_parts) and self._shed(workload):
                del self.all[key]

    def _named(self, namespace: str, head: Owner, member: str = "", token: str = "") -> Workload:
        new = Workload(namespace, head, self._owners, member, token or head.uid)
        new.moving_as = self._moves.get((namespace, new.replica))
        return self.all.setdefault((namespace, new.replica), new)

    def _workload_of(self, part: Part) -> Workload:
        """Return the workload that a pod belongs to."""
        pod, chain = part.pod, part.chain
        namespace, marks = pod["metadata"]["namespace"], labels(pod)
        is_in_group = f"{LWS}name" in marks and f"{LWS}group-index" in marks
        if piece := self._piece_in_motion(namespace, chain, is_in_group):
            return piece
        if is_in_group:
            seen = (owner for owner in chain if owner.kind == LEADER_WORKER_SET)
            head = next(seen, Owner(LEADER_WORKER_SET, marks[f"{LWS}name"], ""))
            index, key = marks[f"{LWS}group-index"], marks.get(f"{LWS}group-key", "")
            workload = self._named(namespace, head, index, key)
            workload.head = head if head.item else workload.head
            return workload
        # A pod that owns others, such as Spark's driver, takes them with it when it goes.
        for at, owner in reversed(list(enumerate(chain))):
            if owner.kind == POD and owner.item:
                return self._workload_of(Part(owner.item, chain[at + 1 :]))
        if not chain:
            if group := marks.get(POD_GROUP):
                queued = self._owners.queued_by_name(pod)
                return self._named(namespace, queued or Owner(KUEUE_WORKLOAD, group, ""))
            return self._named(namespace, Owner.of_pod(pod))
        if chain[0].kind == REPLICA_SET:
            return self._named(namespace, chain[0], pod["metadata"]["name"])
        head = _head_of(chain)
        # We read no RayCluster, for example, but its pods' Workload leads to the RayJob above it.
        queued = (
            None if head.item or head.kind == STATEFUL_SET else self._owners.queued_by_name(pod)
        )
        return self._named(namespace, (queued and self._owners.job_behind(queued)) or head)

    def _piece_in_motion(
        self, namespace: str, chain: list[Owner], is_in_group: bool = False
    ) -> Workload | None:
        """Return the piece of a gang that the first release began to move as a job of its own."""
        if not chain or (namespace, str(chain[0])) not in self._moves:
            return None
        if _head_of(chain) is chain[0] and not is_in_group:
            return None
        workload = self._named(namespace, chain[0])
        workload.is_whole = False
        return workload

    def _add_owner(self, owner: Owner) -> None:
        """Add an object that can be suspended to its workload, which may have no pods."""
        namespace = owner.item["metadata"]["namespace"]
        if owner.kind == KUEUE_WORKLOAD:
            behind = self._owners.job_behind(owner)
            if behind is None or behind.kind == LEADER_WORKER_SET:
                return
            owner = behind
        chain = [owner, *self._owners.chain(owner.item)]
        if not _head_of(chain).is_live or any(each.kind == POD for each in chain):
            return
        workload = self._piece_in_motion(namespace, chain) or self._named(
            namespace, _head_of(chain)
        )
        if owner.kind == JOB and owner.item and owner not in workload.jobs:
            workload.jobs.append(owner)
            workload.templates.append(Part(owner.item["spec"]["template"], chain))
        workload.templates += [Part(spec["template"], chain) for spec in owner.roles.values()]

    def _shed(self, workload: Workload) -> bool:
        """Mark the pods of a workload with no GPUs as evictable, if they would come back.

        Return whether that took all of its pods.
        """
        had, kept = len(workload.parts), []
        for part in workload.parts:
            comes_back = _comes_back(part) and not workload.is_slurm_node
            # One that tolerates everything would only come back, as a DaemonSet's does.
            if comes_back and {"operator": "Exists"} in (part.pod["spec"].get("tolerations") or ()):
                continue
            if comes_back and not self.permission(workload).refuses_eviction:
                self.evictable[node_of(part.pod)].append(part.pod)
            else:
                kept.append(part)
        workload.parts = kept
        return had > 0 and not kept

    def of_job(self, job: str) -> list[Workload]:
        namespace = job.partition("/")[0]
        nearby = (each for each in self.all.values() if each.namespace == namespace)
        return [workload for workload in nearby if self.permission(workload).job == job]

    def find(self, job: str, replica: str) -> Workload:
        """Return a replica's workload, which has no `token` if it has gone.

        A ReplicaSet's pod that we evicted is stood in for by those that are waiting for a node.
        """
        namespace = job.partition("/")[0]
        if (namespace, replica) in self.all:
            return self.all[namespace, replica]
        kind, name, *member = replica.split("/")
        hidden = (k for k in self._owners.forbidden if k.name == kind and k.switch)
        head = Owner(next(hidden, Kind("", kind)), name, "")
        gone = Workload(namespace, head, self._owners, "".join(member))
        gone.moving_as = self._moves.get((namespace, replica))
        for other in self.all.values() if kind == REPLICA_SET.name else ():
            if (other.namespace, str(other.head)) == (namespace, str(head)):
                gone.head, gone.token = other.head, other.token
                gone.parts += [part for part in other.parts if part.pod in other.unbound]
        return gone


def _head_of(chain: list[Owner]) -> Owner:
    """Return the owner whose pods stop and start together.

    That is the top one, except that a CronJob's Jobs are separate, and so are the StatefulSets and
    ReplicaSets of an operator.
    """
    if chain[0].kind in (STATEFUL_SET, REPLICA_SET):
        return chain[0]
    return next((owner for owner in reversed(chain) if owner.kind != CRON_JOB), chain[0])


def _comes_back(part: Part) -> bool:
    """Return whether a pod's controller would replace it after an eviction, and carry on."""
    if not part.chain:
        return False
    owner = part.chain[0]
    if owner.kind == JOB:
        # If we can't see a pod's Job, evicting the pod might fail that Job.
        return bool(owner.item) and survives_eviction(owner.item)
    return not owner.kind.switch and owner.kind.name != JOB.name
