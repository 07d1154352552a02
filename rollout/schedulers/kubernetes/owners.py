"""Read the objects that own pods, and follow a pod's owners to the top."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus

from rollout.schedulers.kubernetes.api import Api, Object, RefusedError, annotations, each, labels
from rollout.schedulers.kubernetes.kinds import (
    JOB,
    KUEUE_WORKLOAD,
    LEADER_WORKER_SET,
    OTHER_OWNERS,
    POD,
    SUSPENDABLE,
    Kind,
    kind_of,
)
from rollout.schedulers.kubernetes.pods import is_terminating, path_of

STOPPED = "rollout/stopped"  # on an owner that we suspended, or a pod that we are evicting
ENDED = "rollout/ended"  # on an owner that we have left suspended for good
POD_GROUP = "kueue.x-k8s.io/pod-group-name"  # a label, which also names the group's Workload

_FINISHED = ("Complete", "Completed", "Succeeded", "Failed", "Finished")
# Real chains have four owners at most. This stops one that loops.
_LONGEST_CHAIN = 10


@dataclass(frozen=True, eq=False)
class Owner:
    """This is an object that owns pods. `item` is empty if we know only a reference to it."""

    kind: Kind
    name: str
    uid: str
    item: Object = field(default_factory=dict)
    path: str = ""

    @classmethod
    def of_pod(cls, pod: Object) -> "Owner":
        return cls(POD, pod["metadata"]["name"], pod["metadata"]["uid"], pod, path_of(pod))

    def __str__(self) -> str:
        return f"{self.kind.name}/{self.name}"

    @property
    def is_live(self) -> bool:
        """Return whether it has neither finished nor been deleted, as far as we can see."""
        conditions = (self.item.get("status") or {}).get("conditions") or ()
        return not (self.item and is_terminating(self.item)) and not any(
            each["type"] in _FINISHED and each["status"] == "True" for each in conditions
        )

    @property
    def is_suspended(self) -> bool:
        value = self.item.get("spec")
        for key in self.kind.switch:
            value = (value or {}).get(key)
        return value is self.kind.suspended

    def suspend_patch(self, suspend: bool, notes: Object) -> Object:
        """Make the patch that suspends or resumes it, and sets these annotations in one step."""
        value: object = suspend == self.kind.suspended
        for key in reversed(self.kind.switch):
            value = {key: value}
        return {"metadata": {"uid": self.uid, "annotations": notes}, "spec": value}

    @property
    def roles(self) -> dict[tuple[str, str], Object]:
        """Return the replica specs of one of Kubeflow's v1 kinds, by their field and role."""
        return {
            (key, role): spec
            for key, specs in self.item.get("spec", {}).items()
            if key.endswith("ReplicaSpecs")
            for role, spec in specs.items()
        }


def controller_of(item: Object) -> Object:
    owners = item.get("metadata", {}).get("ownerReferences") or ()
    return next((owner for owner in owners if owner.get("controller")), {})


class Owners:
    """This holds one reading of the owners in a cluster."""

    def __init__(self, pods: list[Object]) -> None:
        self.forbidden: set[Kind] = set()  # which our role may not list
        self._pods = {pod["metadata"]["uid"]: pod for pod in pods}
        self._by_uid: dict[str, Owner] = {}
        self._queued: dict[str, Owner] = {}  # Kueue's, by namespace/name and by each owner's uid

    @classmethod
    async def read(
        cls, api: Api, served: dict[str, list[str]], pods: list[Object], selector: str
    ) -> "Owners":
        """Read the kinds that can be suspended, and any other that owns something."""
        owners = cls(pods)
        read = partial(owners._list, api, served, selector)
        # A LeaderWorkerSet's pods are known by their labels, even if no reference leads to it.
        wanted, items = {*SUSPENDABLE, LEADER_WORKER_SET}, pods
        unread = set(OTHER_OWNERS) - wanted
        while wanted:
            found = [owner for some in await each(read, wanted) for owner in some]
            owners._by_uid |= {owner.uid: owner for owner in found}
            references = filter(None, map(controller_of, [*items, *(o.item for o in found)]))
            wanted = unread & {kind_of(to["apiVersion"], to["kind"]) for to in references}
            unread, items = unread - wanted, []
        for queued in owners.live([KUEUE_WORKLOAD]):
            metadata = queued.item["metadata"]
            uids = [to["uid"] for to in metadata.get("ownerReferences") or ()]
            for key in (f"{metadata['namespace']}/{queued.name}", *uids):
                owners._queued[key] = queued
        return owners

    async def _list(
        self, api: Api, served: dict[str, list[str]], selector: str, kind: Kind
    ) -> list[Owner]:
        try:
            base, items = await api.list_kind(kind, served, fieldSelector=selector)
        except RefusedError as error:
            if error.status != HTTPStatus.FORBIDDEN or kind == JOB:
                raise
            self.forbidden.add(kind)
            return []
        found = []
        for item in items:
            metadata = item["metadata"]
            path = f"{base}/namespaces/{metadata['namespace']}/{kind.plural}/{metadata['name']}"
            found.append(Owner(kind, metadata["name"], metadata["uid"], item, path))
        return found

    def live(self, kinds: Iterable[Kind]) -> list[Owner]:
        wanted = set(kinds)
        return [owner for owner in self._by_uid.values() if owner.kind in wanted and owner.is_live]

    def _named(self, reference: Object) -> Owner:
        uid = reference["uid"]
        if uid in self._pods:
            return Owner.of_pod(self._pods[uid])
        kind = kind_of(reference["apiVersion"], reference["kind"])
        return self._by_uid.get(uid) or Owner(kind, reference["name"], uid)

    def chain(self, item: Object) -> list[Owner]:
        """List an object's controller, that one's controller, and so on to the top."""
        chain: list[Owner] = []
        while (reference := controller_of(item)) and len(chain) < _LONGEST_CHAIN:
            chain.append(self._named(reference))
            item = chain[-1].item
        return chain

    def queued_by_name(self, pod: Object) -> Owner | None:
        """Return the Kueue Workload that a pod names."""
        name = annotations(pod).get("kueue.x-k8s.io/workload") or labels(pod).get(POD_GROUP)
        return self._queued.get(f"{pod['metadata']['namespace']}/{name}") if name else None

    def queued_for(self, uids: Iterable[str]) -> Owner | None:
        """Return the Kueue Workload that one of these objects owns."""
        return next(filter(None, map(self._queued.get, uids)), None)

    def job_behind(self, queued: Owner) -> Owner | None:
        """Return the object that a Kueue Workload stands for, unless that is only pods."""
        references = queued.item["metadata"].get("ownerReferences") or ()
        return next((self._named(to) for to in references if to["kind"] != POD.name), None)
