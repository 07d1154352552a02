"""Read and change our holds on Kubernetes nodes.

A hold is a taint and a cordon. The taint is what counts, since a cordon doesn't name its owner.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from http import HTTPStatus
from urllib.parse import quote

from rollout.model.jobs import holder_label, holder_of, is_our_label, reserved_label
from rollout.schedulers.base import SchedulerError
from rollout.schedulers.kubernetes.api import (
    MANAGER,
    Api,
    Object,
    RefusedError,
    annotations,
    condition,
    each,
    instant,
    is_ready,
    labels,
    meets,
)
from rollout.schedulers.kubernetes.kinds import NODE_MAINTENANCE
from rollout.schedulers.kubernetes.pods import is_gpu_resource

HOLD = "rollout/hold"  # a taint
CORDON = "rollout/cordon"  # an annotation: the cordon is ours
FOR = "rollout/for"  # a taint, a label and an annotation: it awaits one replica's pods
LABELS = "rollout/labels"  # an annotation: the labels that we set with our hold

_NODES = "/api/v1/nodes"
_CORDONED = "a cordon"
_HANDED_OVER = "until its NodeMaintenance ends"
_STATE = "node.kubernetes.io/"  # Kubernetes's taints for the state of a node begin with this
# These taints are nobody's hold. They give a node's state, or say how it is meant to be used.
_NEVER_HOLDS = (f"{_STATE}*", "nvidia.com/gpu", "kubernetes.io/arch", "rollout/*")
_RESERVED = ".reserved"
# A patch conflicts if anyone else has just changed the node. A few retries get past routine
# updates, and more would only prolong a fight with another controller.
_ATTEMPTS = 6


@dataclass(frozen=True)
class Awaited:
    """This names the replica that a node is being kept for."""

    job: str
    replica: str
    owner: str  # its workload's token, which its pods tolerate


class Node:
    """This wraps one Node object.

    The methods that end in `_patch` return a merge patch, or None if the node must be left alone.
    """

    def __init__(self, raw: Object, not_holds: list[str], maintenance: Mapping[str, str]) -> None:
        self.raw = raw
        self.name: str = raw["metadata"]["name"]
        self.taints: list[Object] = raw["spec"].get("taints") or []
        self.is_cordoned = bool(raw["spec"].get("unschedulable"))
        self.is_ready = is_ready(raw)
        self.notes = annotations(raw)
        self._not_holds = (*_NEVER_HOLDS, *not_holds)
        self._maintenance = maintenance.get(self.name)

    @property
    def path(self) -> str:
        return _path(self.name)

    @property
    def changed_at(self) -> float:
        """Return when it last became ready or stopped being so, or 0."""
        return instant(condition(self.raw, "Ready").get("lastTransitionTime"))

    @cached_property
    def unusable_because(self) -> str | None:
        """Say why a replica could not run here even if nobody held the node."""
        if not self.is_ready:
            return "it is not Ready"
        for key in (taint["key"] for taint in self.taints if taint["effect"] != "PreferNoSchedule"):
            if key.startswith(_STATE) and key != f"{_STATE}unschedulable":
                return f"it has the taint {key}"
        # A node that hands out its GPUs through DRA lists none here, not even 0.
        status = self.raw["status"]
        have = {k: n for k, n in (status.get("capacity") or {}).items() if is_gpu_resource(k)}
        free = {key: (status.get("allocatable") or {}).get(key, "0") for key in have}
        if set(free.values()) == {"0"}:
            return "it has no allocatable GPU"
        if short := [key for key in have if key.endswith("/gpu") and free[key] != have[key]]:
            return f"only {free[short[0]]} of its {have[short[0]]} GPUs are allocatable"
        return None

    @property
    def is_marked_faulty(self) -> bool:
        """Return whether it looks as if a health check has taken it out of service."""
        is_held = self.theirs and not self._maintenance
        return self.is_ready and bool(is_held or (self.unusable_because and not self.ours))

    @property
    def ours(self) -> str | None:
        """Return the label of the hold that any rollout has on the node."""
        for value in (taint.get("value", "") for taint in self.taints if taint["key"] == HOLD):
            holder = holder_label(value.removesuffix(_RESERVED))
            return reserved_label(holder) if value.endswith(_RESERVED) else holder
        return None

    @property
    def _is_our_cordon(self) -> bool:
        """Return whether we placed the cordon.

        Our annotation outlasts someone's uncordon, so `managedFields` must also show that we set
        it.
        """
        return CORDON in self.notes and all(
            entry["manager"] == MANAGER
            for entry in self.raw["metadata"].get("managedFields") or ()
            if "f:unschedulable" in entry.get("fieldsV1", {}).get("f:spec", ())
        )

    @cached_property
    def theirs(self) -> str | None:
        """Describe someone else's hold on the node, if there is one."""
        if self._maintenance:
            return self._maintenance
        if self.is_cordoned and not self._is_our_cordon:
            return _CORDONED
        for taint in self.taints:
            is_ignored = any(fnmatchcase(taint["key"], glob) for glob in self._not_holds)
            if taint["effect"] != "PreferNoSchedule" and not is_ignored:
                return f"the taint {taint['key']}"
        return None

    @property
    def label(self) -> str | None:
        return self.theirs or self.ours

    @property
    def awaits(self) -> Awaited | None:
        """Return the replica that the node is being kept for, if any."""
        try:
            return Awaited(*json.loads(self.notes[FOR]))
        except (KeyError, TypeError, ValueError):
            return None

    @property
    def keeps_others_off(self) -> bool:
        """Return whether only the pods of the replica that it awaits may enter it."""
        return any(taint["key"] == FOR for taint in self.taints)

    def suits(self, spec: Object) -> bool:
        """Return whether a pod's selector, affinity and tolerations would let it run here."""
        have = labels(self.raw)
        affinity = (spec.get("affinity") or {}).get("nodeAffinity") or {}
        required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution") or {}
        terms = required.get("nodeSelectorTerms") or [{}]
        permanent = [] if self.theirs else [t for t in self.taints if _is_permanent(t)]
        return (
            (spec.get("nodeSelector") or {}).items() <= have.items()
            and any(
                meets(have, term.get("matchExpressions"))
                and meets({"metadata.name": self.name}, term.get("matchFields"))
                for term in terms
            )
            and all(_is_tolerated(taint, spec.get("tolerations") or []) for taint in permanent)
        )

    def _without(self, *keys: str) -> list[Object]:
        return [taint for taint in self.taints if taint["key"] not in keys]

    @property
    def _our_labels(self) -> dict[str, str]:
        """Return the labels that we set with our hold."""
        try:
            return dict(json.loads(self.notes[LABELS]))
        except (KeyError, TypeError, ValueError):
            return {}

    def hold_patch(self, label: str, hold_labels: Mapping[str, str]) -> Object | None:
        """Make the patch that places or relabels our hold, unless another rollout has one.

        It adds those of `hold_labels` that the node doesn't have.
        """
        holder = holder_of(label)
        if not is_our_label(label) or holder_of(self.ours or label) != holder:
            return None
        spec: Object = {}
        notes: Object = {}
        if self.ours != label:
            value = holder.removeprefix(holder_label("")) + _RESERVED * (label != holder)
            spec["taints"] = [*self._without(HOLD), _taint(HOLD, value)]
        if not self.is_cordoned or self._is_our_cordon:
            spec["unschedulable"], notes[CORDON] = True, holder
        new = {key: value for key, value in hold_labels.items() if key not in labels(self.raw)}
        if new:
            notes[LABELS] = json.dumps(self._our_labels | new)
        return {"spec": spec, "metadata": {"annotations": notes, "labels": new}}

    def cordon_patch(self) -> Object | None:
        """Make the patch that puts back our cordon, or lifts one that we had left for others."""
        if self.ours:
            return None if self.is_cordoned else self.hold_patch(self.ours, {})
        is_due = self.notes.get(CORDON) == _HANDED_OVER and not self._maintenance
        return self._release() if is_due else None

    def release_patch(self, label: str) -> Object | None:
        """Make the patch that lifts the hold with exactly this label."""
        if label == self.theirs:  # a repair has been told to take it over
            if label == _CORDONED:
                return {"spec": {"unschedulable": None}}
            return {"spec": {"taints": self._without(label.removeprefix("the taint "))}}
        holder = holder_of(label)
        has_marks = CORDON in self.notes or LABELS in self.notes
        is_left_over = not self.ours and has_marks and self.notes.get(CORDON, holder) == holder
        return self._release() if self.ours == label or is_left_over else None

    def await_patch(self, awaited: Awaited | None, keeps_others_off: bool = True) -> Object:
        """Make the patch that keeps the node for one replica, or with None, stops keeping it."""
        if awaited is None:
            marks = {"annotations": {FOR: None}, "labels": {FOR: None}}
            return {"spec": {"taints": self._without(FOR)}, "metadata": marks}
        patch = self._release()
        note = json.dumps([awaited.job, awaited.replica, awaited.owner])
        patch["metadata"]["annotations"][FOR] = note
        if keeps_others_off:
            patch["spec"]["taints"] = [*self._without(HOLD, FOR), _taint(FOR, awaited.owner)]
            patch["metadata"]["labels"][FOR] = awaited.owner
        return patch

    def _release(self) -> Object:
        """Make the patch that removes our taint, our cordon and our labels."""
        spec: Object = {"taints": self._without(HOLD)}
        notes: Object = {CORDON: None, LABELS: None}
        if self._is_our_cordon and self.is_cordoned and self._maintenance:
            # That operator neither adds a cordon to a node that has one, nor lifts it afterwards.
            notes[CORDON] = _HANDED_OVER
        elif self._is_our_cordon:
            spec["unschedulable"] = None
        unchanged = dict(self._our_labels.items() & labels(self.raw).items())
        return {
            "spec": spec,
            "metadata": {"annotations": notes, "labels": dict.fromkeys(unchanged)},
        }


def _taint(key: str, value: str) -> Object:
    return {"key": key, "value": value, "effect": "NoSchedule"}


def _is_permanent(taint: Object) -> bool:
    is_transient = taint["key"].startswith((_STATE, "rollout/"))
    return not is_transient and taint["effect"] != "PreferNoSchedule"


def _is_tolerated(taint: Object, tolerations: list[Object]) -> bool:
    return any(
        each.get("key", taint["key"]) == taint["key"]
        and each.get("effect", taint["effect"]) == taint["effect"]
        and (each.get("operator") == "Exists" or each.get("value") == taint.get("value"))
        for each in tolerations
    )


class Nodes:
    """This reads and changes a cluster's nodes."""

    def __init__(self, api: Api, not_holds: list[str]) -> None:
        self._api, self._not_holds = api, not_holds

    async def read(
        self, served: dict[str, list[str]], names: Sequence[str] | None = None
    ) -> list[Node]:
        """Read every node, or those with these names that exist."""
        wanted = await self._maintenance(served)
        found = await (self._api.items(_NODES) if names is None else each(self._get, names))
        return [Node(raw, self._not_holds, wanted) for raw in found if raw]

    async def _get(self, name: str) -> Object:
        return await self._api.call(
            "GET", _path(name), [HTTPStatus.NOT_FOUND, HTTPStatus.BAD_REQUEST]
        )

    async def _maintenance(self, served: dict[str, list[str]]) -> dict[str, str]:
        """Describe by node the requests to NVIDIA's maintenance operator, if we may list them."""
        try:
            _, items = await self._api.list_kind(NODE_MAINTENANCE, served)
        except RefusedError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            return {}
        return {
            item["spec"]["nodeName"]: f"{NODE_MAINTENANCE.name} {item['metadata']['name']}"
            for item in items
        }

    async def change(self, names: Sequence[str], change: Callable[[Node], Object | None]) -> None:
        """Apply the patch that `change` makes for each node."""
        if names:
            wanted = await self._maintenance(await self._api.served())
            await each(lambda name: self._change(name, wanted, change), names)

    async def _change(
        self, name: str, wanted: dict[str, str], change: Callable[[Node], Object | None]
    ) -> None:
        """Patch a node until what Kubernetes has stored needs no more change.

        A patch applies only to the version that was read. One that is accepted may still have been
        altered by an admission webhook.
        """
        path, raw = _path(name), None
        for attempts_left in range(_ATTEMPTS, -1, -1):
            raw = raw or await self._get(name)
            patch = change(Node(raw, self._not_holds, wanted)) if raw else None
            if patch is None or _is_applied(raw, patch):
                return
            if attempts_left:
                version = raw["metadata"]["resourceVersion"]
                patch.setdefault("metadata", {})["resourceVersion"] = version
                raw = await self._api.patch(path, patch, [HTTPStatus.CONFLICT])
        raise SchedulerError(
            f"the node {name} can't be updated, since something else keeps changing it"
        )


def _path(name: str) -> str:
    return f"{_NODES}/{quote(name, safe='')}"


def _is_applied(have: Object, patch: Object) -> bool:
    """Return whether a merge patch would change nothing."""
    return all(
        _is_applied(have.get(key) or {}, value)
        if isinstance(value, dict)
        else have.get(key) == (None if value == [] else value)
        for key, value in patch.items()
    )
