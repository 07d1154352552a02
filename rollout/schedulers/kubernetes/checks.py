"""Check our rights in a cluster and the state of its nodes, for `doctor`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rollout.model.documents.site import Check
from rollout.model.text import count, some
from rollout.schedulers.kubernetes.api import Api, RefusedError, each, labels
from rollout.schedulers.kubernetes.cluster import Cluster
from rollout.schedulers.kubernetes.kinds import (
    NODE_MAINTENANCE,
    NOTEBOOK,
    OTHER_OWNERS,
    STATEFUL_SET,
    SUSPENDABLE,
)
from rollout.schedulers.kubernetes.nodes import Node
from rollout.schedulers.kubernetes.permission import ROLE_FILE
from rollout.schedulers.kubernetes.pods import node_of


class _Right(NamedTuple):
    verb: str
    group: str
    resource: str
    namespace: str = ""  # by default, all

    def __str__(self) -> str:
        name, slash, part = self.resource.partition("/")
        return f"{self.verb} {'.'.join(filter(None, (name, self.group)))}{slash}{part}"


async def check_settings(
    api: Api, cluster: Cluster, fleet: Sequence[str], hold_labels: Mapping[str, str]
) -> list[Check]:
    nodes = {name: cluster.nodes[name] for name in fleet if name in cluster.nodes}
    on_fleet = [w for w in cluster.workloads.all.values() if nodes.keys() & map(node_of, w.bound)]
    checks = [await _rights(api, {workload.namespace for workload in on_fleet})]
    if slurm := [f"{w.namespace}/{w.replica}" for w in on_fleet if w.is_slurm_node]:
        detail = (
            f"Slinky runs slurmd on our nodes ({some(slurm)}), and those Pods never end. "
            "Use `kind: slurm` in site.yaml."
        )
        checks.append(Check(check="Slinky", ok=False, detail=detail))
    if unusable := [n for n in nodes.values() if n.is_ready and n.unusable_because and not n.label]:
        detail = (
            f"{count(len(unusable), 'node')} Ready but not usable, and would stay held after an "
            f"upgrade: {some([f'{node.name} ({node.unusable_because})' for node in unusable])}"
        )
        checks.append(Check(check="Kubernetes nodes", ok=False, detail=detail))
    if hold_labels and nodes:
        checks.append(await _labels(api, list(nodes.values()), hold_labels))
    return checks


async def _rights(api: Api, namespaces: set[str]) -> Check:
    """Check every right that we use. Those that change jobs may be granted by namespace."""
    served = await api.served()
    listed = [k for k in (*SUSPENDABLE, *OTHER_OWNERS, NODE_MAINTENANCE) if k.group in served]
    changed = [k for k in (*SUSPENDABLE, STATEFUL_SET, NOTEBOOK) if k.group in served]
    everywhere = [
        _Right("get", "", "nodes"),
        _Right("patch", "", "nodes"),
        _Right("create", "", "pods/eviction"),
        *(_Right("list", kind.group, kind.plural) for kind in listed),
    ]
    on_jobs = [
        _Right("patch", "", "pods"),
        _Right("patch", "batch", "jobs/status"),
        _Right("create", "", "events"),
        *(_Right("patch", kind.group, kind.plural) for kind in changed),
    ]

    async def lacking(rights: list[_Right]) -> list[_Right]:
        allowed = await each(lambda right: _is_allowed(api, right), rights)
        return [right for right, is_allowed in zip(rights, allowed, strict=True) if not is_allowed]

    missing = await lacking(everywhere)
    missing += await lacking(
        [r._replace(namespace=n) for r in await lacking(on_jobs) for n in sorted(namespaces)]
    )
    if not missing:
        return Check(check="Kubernetes rights", ok=True, detail="all that rollout needs")
    where = sorted({right.namespace for right in missing} - {""})
    detail = (
        f"rollout may not {some(list(dict.fromkeys(map(str, missing))))}"
        f"{f' (it has jobs to reach in {some(where)})' if where else ''}. Apply {ROLE_FILE}."
    )
    return Check(check="Kubernetes rights", ok=False, detail=detail)


async def _is_allowed(api: Api, right: _Right) -> bool:
    resource, _, subresource = right.resource.partition("/")
    asked = right._asdict() | {"resource": resource, "subresource": subresource}
    path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
    review = await api.call("POST", path, json={"spec": {"resourceAttributes": asked}})
    return bool(review["status"]["allowed"])


async def _labels(api: Api, nodes: list[Node], hold_labels: Mapping[str, str]) -> Check:
    """Check that Kubernetes accepts the hold labels, and that nobody else has set them."""
    try:
        patch = {"metadata": {"labels": dict(hold_labels)}}
        await api.patch(nodes[0].path, patch, dry_run=True)
    except RefusedError as error:
        detail = f"no node can be held until scheduler.hold_labels is corrected: {error}"
        return Check(check="hold labels", ok=False, detail=detail)
    for key, value in hold_labels.items():
        if others := [n.name for n in nodes if labels(n.raw).get(key, value) != value]:
            detail = f"{key} has another value on {some(others)}, which rollout leaves alone"
            return Check(check="hold labels", ok=False, detail=detail)
    return Check(check="hold labels", ok=True, detail=", ".join(hold_labels))
