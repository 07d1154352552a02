"""Implement the scheduler interface for Kubernetes."""

import time
from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime
from functools import partial
from http import HTTPStatus

from rollout.clock import Clock
from rollout.model.interruptions import NodeFailure
from rollout.model.jobs import ReplicaState, Snapshot, holder_of, reserved_label
from rollout.model.text import some
from rollout.schedulers.base import ReadContext, Scheduler, SchedulerError, StartRefusedError
from rollout.schedulers.kubernetes.api import Api, Object, each, is_ready
from rollout.schedulers.kubernetes.cluster import Cluster
from rollout.schedulers.kubernetes.nodes import FOR, Awaited, Node, change_node
from rollout.schedulers.kubernetes.workloads import (
    STOPPED,
    Workload,
    is_terminating,
    node_of,
    path_of,
    uses_gpus,
)

PendingAction = Callable[[], Awaitable[object]]

# An eviction may get these and be tried later: a disruption budget forbids it (429), two budgets
# cover the pod (500), or the pod has gone (404) or been replaced (409).
_EVICTION_DEFERRED = (429, 500, 404, 409)
# Real seconds for a controller to replace the last of its pods. Until then a replica with no pods
# counts as stopping rather than gone.
_REPLACED_WITHIN = 5.0
# Failures are kept in memory between polls, and this bounds that memory.
_FAILURES_KEPT = 10_000


class KubernetesScheduler(Scheduler):
    has_agents = True

    def __init__(
        self, api: Api, not_holds: list[str], clock: Clock, read_context: ReadContext
    ) -> None:
        self._api = api
        self._not_holds = not_holds
        self._clock = clock
        self._read_context = read_context
        self._has_pending = False
        self._vanished_at: dict[tuple[str, str], float] = {}
        self._failures: dict[tuple[str, str], NodeFailure] = {}

    async def _read(self) -> Cluster:
        return await Cluster.read(self._api, self._not_holds, await self._read_context())

    async def state(self) -> Snapshot:
        cluster, now = await self._read(), time.monotonic()
        self._has_pending = bool(self._pending_actions(cluster))
        self._failures |= {(found.id, found.node): found for found in cluster.failures()}
        self._failures = dict(list(self._failures.items())[-_FAILURES_KEPT:])
        self._vanished_at = {
            (job, replica): self._vanished_at.get((job, replica), now)
            for (job, replica), move in cluster.scheduler_context.moves.items()
            if not move.is_placed and (job.partition("/")[0], replica) not in cluster.workloads.all
        }
        lately = [move for move, at in self._vanished_at.items() if now - at < _REPLACED_WITHIN]
        return cluster.snapshot(self._clock, lately)

    async def interruptions(self, since: datetime) -> list[NodeFailure]:
        return [failure for failure in self._failures.values() if failure.time >= since]

    async def advance_pending(self) -> None:
        if self._has_pending:
            await each(lambda action: action(), self._pending_actions(await self._read()))

    def _pending_actions(self, cluster: Cluster) -> list[PendingAction]:
        """List the calls that are still due: cordons to restore, and pods to admit or evict."""
        actions: list[PendingAction] = [
            partial(self._change, node.name, lambda now: now.hold_patch(now.ours or ""))
            for node in cluster.nodes.values()
            if node.ours and not node.is_cordoned
        ]
        unwanted = [pod for pods in cluster.to_evict.values() for pod in pods]
        for workload in cluster.workloads.all.values():
            unwanted += workload.marked
            if workload.awaited_on and _is_placed_or_gone(workload, cluster):
                actions.append(partial(self._stop_awaiting, workload.awaited_on))
            elif workload.awaited_on:
                actions += self._admissions(workload)
        return actions + [partial(self._evict, pod) for pod in unwanted if not is_terminating(pod)]

    def _admissions(self, workload: Workload) -> list[PendingAction]:
        """List the patches that let a workload's pending pods onto the nodes kept for it.

        A toleration is the only placement setting that can be added to an existing pod.
        """
        actions: list[PendingAction] = []
        for pod in workload.unbound:
            has = pod["spec"].get("tolerations") or []
            if (toleration := _toleration(workload)) not in has:
                patch = {"spec": {"tolerations": [*has, toleration]}}
                actions.append(
                    partial(self._api.patch, path_of(pod), patch, [HTTPStatus.NOT_FOUND])
                )
        return actions

    async def _change(self, name: str, change: Callable[[Node], Object | None]) -> None:
        await change_node(self._api, name, self._not_holds, change)

    async def _stop_awaiting(self, names: list[str]) -> None:
        """Stop keeping these nodes for a replica."""
        await each(lambda name: self._change(name, lambda node: node.await_patch(None)), names)

    async def _evict(self, pod: Object) -> None:
        metadata = pod["metadata"]
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": metadata["name"], "namespace": metadata["namespace"]},
            "deleteOptions": {"preconditions": {"uid": metadata["uid"]}},
        }
        await self._api.call("POST", f"{path_of(pod)}/eviction", _EVICTION_DEFERRED, json=eviction)

    async def hold(self, nodes: Sequence[str], label: str) -> set[str]:
        frees = holder_of(label) if label != holder_of(label) else None
        return await self._change_unless_away(nodes, frees, lambda node: node.hold_patch(label))

    async def release(self, nodes: Sequence[str], label: str) -> set[str]:
        frees = label if label == holder_of(label) else None
        return await self._change_unless_away(nodes, frees, lambda node: node.release_patch(label))

    async def _change_unless_away(
        self, names: Sequence[str], frees: str | None, change: Callable[[Node], Object | None]
    ) -> set[str]:
        """Change these nodes, but skip and return those held as `frees` that are not ready."""
        away = set()

        def unless_away(node: Node) -> Object | None:
            if frees and node.label == frees and not node.is_ready:
                away.add(node.name)
                return None
            return change(node)

        await each(lambda name: self._change(name, unless_away), names)
        return away

    async def stop(self, op: str, job: str, replica: str) -> None:
        """Suspend the Job, or else evict the pods. Both give SIGTERM and the grace period."""
        cluster = await self._read()
        workload = cluster.workloads.find(job, replica)
        if not cluster.scheduler_context.wants_stopped(job, replica, op) or workload.is_suspended:
            return
        # Check budgets first: suspending ignores them, and evicting could stop only half a gang.
        if (
            not workload.marked
            and workload.bound
            and (why := workload.fixed_because(cluster.budgets))
        ):
            raise SchedulerError(f"rollout will not stop {job}, which {why}")
        mark = {"metadata": {"annotations": {STOPPED: op}}}
        if workload.batch and workload.is_suspendable:
            await self._api.patch(path_of(workload.batch), mark | {"spec": {"suspend": True}})
            return
        gone = [HTTPStatus.NOT_FOUND]
        await each(lambda pod: self._api.patch(path_of(pod), mark, gone), workload.bound)
        await each(self._evict, workload.bound)

    async def start(
        self,
        op: str,
        job: str,
        replica: str,
        pods: Sequence[str],
        nodes: Sequence[str],
        holder: str,
    ) -> None:
        """Taint the nodes so that only this replica's pods fit, and let Kubernetes place them."""
        cluster = await self._read()
        workload = cluster.workloads.find(job, replica)
        if not workload.owner:
            raise StartRefusedError(f"Kubernetes no longer has {job}/{replica}")
        if workload.bound and not workload.unbound:
            if workload.state(self._clock) is ReplicaState.STOPPING:
                raise StartRefusedError(f"{job}/{replica} is still stopping")
            return
        awaited = Awaited(job, replica, workload.owner)
        busy = {
            node_of(pod)
            for other in cluster.workloads.all.values()
            for pod in other.bound
            if other is not workload and uses_gpus(pod["spec"])
        }

        def is_free(node: Node | None) -> bool:
            if node is None or not node.is_ready or node.name in busy:
                return False
            return node.label in (None, reserved_label(holder)) and node.awaits in (None, awaited)

        if unfit := [name for name in nodes if not is_free(cluster.nodes.get(name))]:
            await self._stop_awaiting(workload.awaited_on)
            raise StartRefusedError(f"{some(unfit)} is busy, down or held")
        await self._stop_awaiting([name for name in workload.awaited_on if name not in nodes])
        await each(lambda action: action(), self._admissions(workload))
        await each(
            lambda n: self._change(
                n, lambda now: now.await_patch(awaited) if is_free(now) else None
            ),
            nodes,
        )
        if workload.batch and workload.is_suspended:
            await self._resume(workload, workload.batch)

    async def _resume(self, workload: Workload, job: Object) -> None:
        """Resume a suspended Job, and steer its pods to the nodes that are kept for it."""
        path, spec = path_of(job), job["spec"]["template"]["spec"]
        tolerations = spec.get("tolerations") or []
        if _toleration(workload) not in tolerations:
            # A preference does no harm once the nodes have lost the label; a requirement would.
            key = "preferredDuringSchedulingIgnoredDuringExecution"
            preferred = ((spec.get("affinity") or {}).get("nodeAffinity") or {}).get(key) or []
            ours = [{"key": FOR, "operator": "In", "values": [workload.owner]}]
            preferred = [*preferred, {"weight": 100, "preference": {"matchExpressions": ours}}]
            steered = {
                "tolerations": [*tolerations, _toleration(workload)],
                "affinity": {"nodeAffinity": {key: preferred}},
            }
            # Only a Job that seems never to have started may be steered. If the server
            # refuses even so, `advance_pending` admits its pods one by one.
            refused = [HTTPStatus.UNPROCESSABLE_ENTITY]
            await self._api.patch(f"{path}/status", {"status": {"startTime": None}}, refused)
            await self._api.patch(path, {"spec": {"template": {"spec": steered}}}, refused)
        await self._api.patch(
            path, {"metadata": {"annotations": {STOPPED: None}}, "spec": {"suspend": False}}
        )


def _toleration(workload: Workload) -> Object:
    return {"key": FOR, "operator": "Equal", "value": workload.owner, "effect": "NoSchedule"}


def _is_placed_or_gone(workload: Workload, cluster: Cluster) -> bool:
    """Return whether a workload is placed or gone for good, so its nodes need not be kept."""
    if workload.is_suspended:
        return False
    if workload.batch:
        return workload.is_all_placed or not (workload.is_moving or workload.unbound)
    taken = {
        node_of(p)
        for w in cluster.workloads.all.values()
        if w.owner == workload.owner
        for p in w.bound
    }
    # A StatefulSet makes each pod only once the last is ready.
    is_settled = not workload.unbound and all(map(is_ready, workload.bound))
    return taken >= set(workload.awaited_on) or is_settled
