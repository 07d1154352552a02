"""Read and change our holds on Kubernetes nodes.

A hold is a taint and a cordon. The taint is what counts, since a cordon doesn't name its owner.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from http import HTTPStatus
from urllib.parse import quote

from rollout.model.jobs import holder_label, holder_of, is_our_label, reserved_label
from rollout.schedulers.base import SchedulerError
from rollout.schedulers.kubernetes.api import (
    MANAGER,
    Api,
    Object,
    annotations,
    is_ready,
    labels,
    meets,
)

HOLD = "rollout/hold"  # a taint
CORDON = "rollout/cordon"  # an annotation: the cordon is ours
FOR = "rollout/for"  # a taint, a label and an annotation: it awaits one replica's pods

_CORDONED = "a cordon"
# These taints are nobody's hold. They give a node's state, or say how it is meant to be used.
_NEVER_HOLDS = ("node.kubernetes.io/*", "nvidia.com/gpu", "kubernetes.io/arch", "rollout/*")
_RESERVED = ".reserved"
# A patch conflicts if anyone else has just changed the node. A few retries get past routine
# updates, and more would only prolong a fight with another controller.
_ATTEMPTS = 6


@dataclass(frozen=True)
class Awaited:
    """This names the replica that a node is being kept for."""

    job: str
    replica: str
    owner: str  # the uid of its controller, which its pods tolerate


class Node:
    """This wraps one Node object.

    `hold_patch`, `release_patch` and `await_patch` return a merge patch, or None if there is
    nothing to change.
    """

    def __init__(self, raw: Object, not_holds: list[str]) -> None:
        self.raw = raw
        self.name: str = raw["metadata"]["name"]
        self.taints: list[Object] = raw["spec"].get("taints") or []
        self.is_cordoned = bool(raw["spec"].get("unschedulable"))
        self.is_ready = is_ready(raw)
        self.notes = annotations(raw)
        self._not_holds = (*_NEVER_HOLDS, *not_holds)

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

    @property
    def theirs(self) -> str | None:
        """Describe someone else's cordon or taint on the node, if there is one."""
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

    def hold_patch(self, label: str) -> Object | None:
        """Make the patch that places or relabels our hold, unless another rollout has one."""
        holder = holder_of(label)
        if not is_our_label(label) or holder_of(self.ours or label) != holder:
            return None
        if self.ours == label and self.is_cordoned:
            return None
        value = holder.removeprefix(holder_label("")) + _RESERVED * (label != holder)
        patch: Object = {"spec": {"taints": [*self._without(HOLD), _taint(HOLD, value)]}}
        if not self.is_cordoned or self._is_our_cordon:
            patch["spec"]["unschedulable"] = True
            patch["metadata"] = {"annotations": {CORDON: holder}}
        return patch

    def release_patch(self, label: str) -> Object | None:
        """Make the patch that lifts the hold with exactly this label."""
        if label == self.theirs:  # a repair has been told to take it over
            key = label.removeprefix("the taint ")
            return {
                "spec": {"unschedulable": None} if key == label else {"taints": self._without(key)}
            }
        is_left_over = self.ours is None and self.notes.get(CORDON) == holder_of(label)
        if self.ours != label and not is_left_over:
            return None
        return self._uncordoned({"spec": {"taints": self._without(HOLD)}})

    def await_patch(self, awaited: Awaited | None) -> Object | None:
        """Make the patch that keeps the node for one replica, or with None, stops keeping it."""
        if awaited is None:
            marks = {"annotations": {FOR: None}, "labels": {FOR: None}}
            return {"spec": {"taints": self._without(FOR)}, "metadata": marks}
        note = json.dumps([awaited.job, awaited.replica, awaited.owner])
        return self._uncordoned(
            {
                "spec": {"taints": [*self._without(HOLD, FOR), _taint(FOR, awaited.owner)]},
                "metadata": {"annotations": {FOR: note}, "labels": {FOR: awaited.owner}},
            }
        )

    def _uncordoned(self, patch: Object) -> Object:
        if self._is_our_cordon:
            patch["spec"]["unschedulable"] = None
        if CORDON in self.notes:
            patch.setdefault("metadata", {}).setdefault("annotations", {})[CORDON] = None
        return patch


def _taint(key: str, value: str) -> Object:
    return {"key": key, "value": value, "effect": "NoSchedule"}


def _is_permanent(taint: Object) -> bool:
    is_transient = taint["key"].startswith(("node.kubernetes.io/", "rollout/"))
    return not is_transient and taint["effect"] != "PreferNoSchedule"


def _is_tolerated(taint: Object, tolerations: list[Object]) -> bool:
    return any(
        each.get("key", taint["key"]) == taint["key"]
        and each.get("effect", taint["effect"]) == taint["effect"]
        and (each.get("operator") == "Exists" or each.get("value") == taint.get("value"))
        for each in tolerations
    )


async def change_node(
    api: Api, name: str, not_holds: list[str], change: Callable[[Node], Object | None]
) -> None:
    """Read a node and apply the patch that `change` makes for it.

    The patch applies only to the version that was read. After a conflict the node is read again.
    """
    path = f"/api/v1/nodes/{quote(name, safe='')}"
    for _ in range(_ATTEMPTS):
        raw = await api.call("GET", path, [HTTPStatus.NOT_FOUND, HTTPStatus.BAD_REQUEST])
        if not raw or (patch := change(Node(raw, not_holds))) is None:
            return
        patch.setdefault("metadata", {})["resourceVersion"] = raw["metadata"]["resourceVersion"]
        if await api.patch(path, patch, [HTTPStatus.CONFLICT]):
            return
    raise SchedulerError(
        f"the node {name} can't be updated, since something else keeps changing it"
    )
