"""Describe one replica on Kubernetes: its pods, its owners, and how it can be stopped."""

from dataclasses import dataclass, field
from functools import cached_property

from rollout.schedulers.kubernetes.api import Object, annotations, condition, instant, labels
from rollout.schedulers.kubernetes.batch import pods_wanted, survives_eviction
from rollout.schedulers.kubernetes.kinds import JOB, KUEUE_WORKLOAD, POD, SLINKY_NODE_SET, Kind
from rollout.schedulers.kubernetes.owners import ENDED, STOPPED, Owner, Owners
from rollout.schedulers.kubernetes.pods import can_complete, is_terminating, node_of, uses_gpus

# LeaderWorkerSet's labels and annotations on its pods begin with this.
LWS = "leaderworkerset.sigs.k8s.io/"

# Each names a node label, which the operator pins in its pods once their leader has a node.
_EXCLUSIVE = (f"{LWS}exclusive-topology", "alpha.jobset.sigs.k8s.io/exclusive-topology")
# This is Kubernetes's default for a pod, in seconds.
_DEFAULT_GRACE = 30


@dataclass(frozen=True)
class Part:
    """This is a pod or a pod template, with its owners from the nearest to the top."""

    pod: Object
    chain: list[Owner]

    @property
    def former_name(self) -> str:
        """Return the replica that the first release put a pod in: that of its nearest owner."""
        return str(self.chain[0]) if self.chain else ""


@dataclass(eq=False)
class Workload:
    """A workload is one replica: the pods that stop and start together."""

    namespace: str
    head: Owner  # the object that it is named after
    owners: Owners
    member: str = ""  # if its head has other replicas too: its pod's name, or its group's index
    token: str = ""  # what its pods tolerate, to enter the nodes that are kept for it
    is_whole: bool = True  # False: it is a piece of a gang, which the first release began to move
    moving_as: str | None = None  # the job's name in our move of it, if there is one
    parts: list[Part] = field(default_factory=list)  # its pods
    templates: list[Part] = field(default_factory=list)
    jobs: list[Owner] = field(default_factory=list)  # its unfinished Jobs
    awaited_on: list[str] = field(default_factory=list)  # the nodes that are kept for it

    @property
    def replica(self) -> str:
        return "/".join(filter(None, (str(self.head), self.member)))

    @property
    def is_moving(self) -> bool:
        return self.moving_as is not None

    @cached_property
    def chain(self) -> list[Owner]:
        """List its head, and the owners above that."""
        return [self.head, *self.owners.chain(self.head.item)]

    @property
    def pods(self) -> list[Object]:
        return [part.pod for part in self.parts]

    @cached_property
    def gpu_parts(self) -> list[Part]:
        """List its pods that use GPUs, or failing that, its templates that do."""
        return [part for part in self.parts if uses_gpus(part.pod)] or [
            part for part in self.templates if uses_gpus(part.pod)
        ]

    @property
    def main_parts(self) -> list[Part]:
        """List the parts that do its work, leaving out a launcher or a leader that has no GPU."""
        return self.gpu_parts or self.parts or self.templates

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

    @cached_property
    def queued(self) -> Owner | None:
        """Return its Kueue Workload, if it has one."""
        named = next(filter(None, map(self.owners.queued_by_name, self.pods)), None)
        own = [] if self.member else [owner.uid for owner in self.chain]
        return named or self.owners.queued_for([*own, *(p["metadata"]["uid"] for p in self.pods)])

    @cached_property
    def unreadable(self) -> Kind | None:
        """Return a kind of object that it depends on, and that our role may not list."""
        if not (self.is_whole and self.owners.forbidden):
            return None
        kinds = [owner.kind for owner in self.chain]
        if any(key.startswith("kueue.x-k8s.io/") for o in self.chain for key in labels(o.item)):
            kinds.append(KUEUE_WORKLOAD)
        kinds += [owner.kind for part in self.parts for owner in part.chain]
        return next((kind for kind in kinds if kind in self.owners.forbidden), None)

    @cached_property
    def switch(self) -> Owner | None:
        """Return the object to suspend in order to stop it, if there is one.

        Anything lower would be resumed by its own controller, or by Kueue.
        """
        if self.unreadable or not self.is_whole:
            return None
        if self.queued:
            return self.queued if self.owners.job_behind(self.queued) else None
        return self.head if self.head.kind.switch and self.head.item else None

    @property
    def is_suspended(self) -> bool:
        return bool(self.switch and self.switch.is_suspended)

    @property
    def stop_op(self) -> str | None:
        """Return the operation by which we suspended it, if it is still suspended."""
        switch = self.switch
        return annotations(switch.item).get(STOPPED) if switch and switch.is_suspended else None

    @property
    def is_withdrawn(self) -> bool:
        """Return whether it is suspended, and is not ours to resume."""
        return self.is_suspended and self.stop_op is None

    @property
    def is_stopping(self) -> bool:
        is_going = self.is_suspended or all(map(is_terminating, self.bound))
        return bool(self.marked or (self.bound and is_going))

    @property
    def is_ended(self) -> bool:
        return bool(self.switch and self.is_withdrawn and ENDED in annotations(self.switch.item))

    @property
    def is_slurm_node(self) -> bool:
        return self.head.kind == SLINKY_NODE_SET

    @property
    def is_bare(self) -> bool:
        """Return whether nothing would replace its pods."""
        return self.head.kind in (POD, KUEUE_WORKLOAD)

    @property
    def cannot_restart_because(self) -> str | None:
        """Say why it would not run again after a stop, in words that follow "a job which"."""
        if self.is_bare:
            return "has no controller to start it again"
        if self.switch or self.unreadable:
            return None
        if not self.is_whole:
            fails = (
                self.head.kind == JOB and self.head.item and not survives_eviction(self.head.item)
            )
            return "would fail if evicted" if fails else None
        if any(map(can_complete, self.pods)):
            return "can't be suspended, and would complete or fail if its Pods were evicted"
        return None

    @property
    def size(self) -> int | None:
        """Return how many pods it runs at once, if its owners say."""
        if roles := self.head.roles:
            done = (self.head.item.get("status") or {}).get("replicaStatuses") or {}
            return sum(
                spec.get("replicas", 1) - (done.get(role) or {}).get("succeeded", 0)
                for (_, role), spec in roles.items()
            )
        if self.jobs:
            return sum(pods_wanted(job.item) for job in self.jobs)
        sizes = (annotations(pod).get(f"{LWS}size", "") for pod in self.pods if self.member)
        return next((int(size) for size in sizes if size.isdecimal()), None)

    @property
    def is_all_placed(self) -> bool:
        """Return whether all its pods exist and have nodes. Controllers make a few at a time."""
        return not self.unbound and len(self.bound) >= max(self.size or 0, 1)

    @property
    def grace(self) -> int:
        """Return the seconds that its pods have between SIGTERM and SIGKILL."""
        specs = [part.pod.get("spec") or {} for part in self.main_parts] or [{}]
        return int(min(s.get("terminationGracePeriodSeconds", _DEFAULT_GRACE) for s in specs))

    @property
    def ends_at(self) -> float | None:
        spec = self.head.item.get("spec") or {}
        limit = (spec.get("runPolicy") or spec).get("activeDeadlineSeconds")
        began = instant((self.head.item.get("status") or {}).get("startTime"))
        return began + limit if limit and began else None

    @property
    def placement(self) -> list[Object]:
        """List what its working pods would ask of a node, if they were made again.

        That leaves out what Kueue or an operator wrote to pin them to their present nodes.
        """
        pods = [part.pod for part in self.main_parts]
        tolerations = pods[0]["spec"].get("tolerations")
        if self.queued:
            every = [each["template"] for each in self.queued.item["spec"]["podSets"]]
            pods = list(filter(uses_gpus, every)) or every
        asked: list[Object] = []
        for pod in pods:
            spec, pinned = pod["spec"], [annotations(pod).get(key) for key in _EXCLUSIVE]
            selector = spec.get("nodeSelector") or {}
            one = {
                "nodeSelector": {k: v for k, v in selector.items() if k not in pinned},
                "affinity": {"nodeAffinity": (spec.get("affinity") or {}).get("nodeAffinity")},
                # A Kueue flavor adds the tolerations that its nodes need.
                "tolerations": tolerations if self.queued else spec.get("tolerations"),
            }
            asked += [one] * (one not in asked)
        return asked

    @property
    def waits_because(self) -> str | None:
        """Return Kueue's or the scheduler's reason for not placing it."""
        quota = [condition(self.queued.item, "QuotaReserved")] if self.queued else []
        for found in (*quota, *(condition(pod, "PodScheduled") for pod in self.unbound)):
            if found.get("status") == "False" and (
                why := found.get("message", found.get("reason"))
            ):
                return str(why)
        return None
