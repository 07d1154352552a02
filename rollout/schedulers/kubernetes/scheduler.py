"""Implement the scheduler interface for Kubernetes."""

import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import datetime
from functools import partial
from http import HTTPStatus

from rollout.clock import Clock
from rollout.model.documents.site import Check
from rollout.model.interruptions import NodeFailure
from rollout.model.jobs import Snapshot, holder_of, reserved_label
from rollout.model.rules import Rule
from rollout.model.text import some
from rollout.schedulers.base import ReadContext, Scheduler, SchedulerError, StartRefusedError
from rollout.schedulers.kubernetes import checks, notices, starting, stopping
from rollout.schedulers.kubernetes.api import Api, Object, each, is_ready
from rollout.schedulers.kubernetes.cluster import Cluster, read_workloads
from rollout.schedulers.kubernetes.failures import Failures
from rollout.schedulers.kubernetes.gangs import Workloads
from rollout.schedulers.kubernetes.nodes import Awaited, Node, Nodes
from rollout.schedulers.kubernetes.pods import is_terminating, node_of, uses_gpus
from rollout.schedulers.kubernetes.snapshot import Describer
from rollout.schedulers.kubernetes.workloads import Workload

PendingAction = Callable[[], Awaitable[object]]

# Real seconds for a controller to replace the last of its pods. Until then a replica with no pods
# counts as stopping rather than gone.
_REPLACED_WITHIN = 5.0
# Each node takes two requests, and a list of the whole cluster one for every 500 nodes or pods.
_MOST_READ_SINGLY = 72


class KubernetesScheduler(Scheduler):
    has_agents = True

    def __init__(
        self,
        api: Api,
        not_holds: list[str],
        clock: Clock,
        read_context: ReadContext,
        rules: Sequence[Rule] = (),
        hold_labels: Mapping[str, str] | None = None,
    ) -> None:
        self._api = api
        self._clock = clock
        self._read_context = read_context
        self._rules = rules
        self._hold_labels = hold_labels or {}
        self._nodes = Nodes(api, not_holds)
        self._failures = Failures(api)
        self._has_pending = False
        self._vanished_at: dict[tuple[str, str], float] = {}

    async def _read(self, names: Sequence[str] | None = None) -> Cluster:
        context = await self._read_context()
        return await Cluster.read(self._api, self._nodes, self._rules, context, names)

    async def _read_around(self, job: str) -> Workloads:
        """Read only the namespace that a job is in."""
        api, context, namespace = self._api, await self._read_context(), job.partition("/")[0]
        return await read_workloads(api, await api.served(), self._rules, context, namespace)

    async def state(self) -> Snapshot:
        cluster, now = await self._read(), time.monotonic()
        self._has_pending = bool(self._pending_actions(cluster))
        await self._failures.observe(cluster)
        self._vanished_at = {
            (job, replica): self._vanished_at.get((job, replica), now)
            for (job, replica), move in cluster.scheduler_context.moves.items()
            if not move.is_placed and (job.partition("/")[0], replica) not in cluster.workloads.all
        }
        lately = [move for move, at in self._vanished_at.items() if now - at < _REPLACED_WITHIN]
        return Describer(cluster, self._clock).snapshot(lately)

    async def state_of(self, pods: Sequence[str], nodes: Sequence[str]) -> Snapshot:
        if len(nodes) > _MOST_READ_SINGLY:
            return await self.state()
        cluster = await self._read(nodes)
        if (
            cluster.workloads.has_pods_without_gpus
        ):  # only the rest of a workload says what they are
            return await self.state()
        return Describer(cluster, self._clock).snapshot([])

    async def interruptions(self, since: datetime) -> list[NodeFailure]:
        return self._failures.since(since)

    async def check_settings(self, nodes: Sequence[str]) -> list[Check]:
        return await checks.check_settings(self._api, await self._read(), nodes, self._hold_labels)

    async def advance_pending(self) -> None:
        if self._has_pending:
            await each(lambda action: action(), self._pending_actions(await self._read()))

    def _pending_actions(self, cluster: Cluster) -> list[PendingAction]:
        """List the calls that are still due: cordons to mend, and pods to admit or evict."""
        api = self._api
        actions: list[PendingAction] = []
        if wrong := [name for name, node in cluster.nodes.items() if node.cordon_patch()]:
            actions.append(partial(self._nodes.change, wrong, Node.cordon_patch))
        unwanted = [pod for pods in cluster.to_evict.values() for pod in pods]
        for workload in cluster.workloads.all.values():
            unwanted += workload.marked
            if stale := stopping.stale_marks_patch(workload):
                actions.append(
                    partial(api.patch, *stale, [HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT])
                )
            if workload.awaited_on and _is_placed_or_gone(workload, cluster):
                actions.append(partial(self._stop_awaiting, workload.awaited_on))
            elif any(cluster.nodes[name].keeps_others_off for name in workload.awaited_on):
                pending = starting.to_admit(workload)
                actions += [partial(starting.admit, api, workload, pod) for pod in pending]
        return actions + [
            partial(stopping.evict, api, p) for p in unwanted if not is_terminating(p)
        ]

    async def _stop_awaiting(self, names: list[str]) -> None:
        """Stop keeping these nodes for a replica."""
        await self._nodes.change(names, lambda node: node.await_patch(None))

    async def hold(self, nodes: Sequence[str], label: str) -> set[str]:
        frees = holder_of(label) if label != holder_of(label) else None
        return await self._change_unless_away(
            nodes, frees, lambda node: node.hold_patch(label, self._hold_labels)
        )

    async def release(self, nodes: Sequence[str], label: str) -> set[str]:
        frees = label if label == holder_of(label) else None
        return await self._change_unless_away(nodes, frees, lambda node: node.release_patch(label))

    async def _change_unless_away(
        self, names: Sequence[str], frees: str | None, change: Callable[[Node], Object | None]
    ) -> set[str]:
        """Change these nodes, but skip and return those held as `frees` that are not usable."""
        away = set()

        def unless_away(node: Node) -> Object | None:
            if frees and node.label == frees and node.unusable_because:
                away.add(node.name)
                return None
            return change(node)

        await self._nodes.change(names, unless_away)
        return away

    async def stop(self, op: str, job: str, replica: str) -> None:
        cluster = await self._read()
        workload = cluster.workloads.find(job, replica)
        if workload.is_suspended or not cluster.scheduler_context.wants_stopped(job, replica, op):
            return
        # Check budgets first: suspending ignores them, and evicting could stop only half a gang.
        why = cluster.workloads.permission(workload).fixed_because
        if why and workload.bound and not workload.marked:
            raise SchedulerError(f"rollout will not stop {job}, which {why}")
        await stopping.stop(self._api, workload, op)

    async def start(
        self,
        op: str,
        job: str,
        replica: str,
        pods: Sequence[str],
        nodes: Sequence[str],
        holder: str,
    ) -> None:
        """Taint the nodes so that only this replica's pods fit, and let Kubernetes place them.

        Kueue would avoid a tainted node, so for its replicas the nodes are only freed.
        """
        cluster = await self._read()
        workload = cluster.workloads.find(job, replica)
        if workload.unreadable and not workload.pods:
            why = cluster.workloads.permission(workload).out_of_reach
            raise SchedulerError(f"it is a job which {why}")
        if not workload.token or workload.is_withdrawn:
            raise StartRefusedError(f"Kubernetes no longer has {job}/{replica}")
        if workload.is_stopping:
            raise StartRefusedError(f"{job}/{replica} is still stopping")
        if workload.is_all_placed:
            return
        awaited = Awaited(job, replica, workload.token)
        busy = {
            node_of(pod)
            for other in cluster.workloads.all.values()
            for pod in other.bound
            if other is not workload and uses_gpus(pod)
        }

        def is_free(node: Node | None) -> bool:
            if node is None or node.unusable_because or node.name in busy:
                return False
            return node.label in (None, reserved_label(holder)) and node.awaits in (None, awaited)

        if unfit := [name for name in nodes if not is_free(cluster.nodes.get(name))]:
            await self._stop_awaiting(workload.awaited_on)
            raise StartRefusedError(f"{some(unfit)} is busy, down or held")
        await self._stop_awaiting([name for name in workload.awaited_on if name not in nodes])
        if not workload.queued:
            await each(partial(starting.admit, self._api, workload), starting.to_admit(workload))
        await self._nodes.change(
            nodes,
            lambda now: now.await_patch(awaited, not workload.queued) if is_free(now) else None,
        )
        if workload.switch and workload.stop_op is not None:
            await starting.resume(self._api, workload, workload.switch)

    async def tell_owner(self, job: str, notice: str) -> None:
        workloads = (await self._read_around(job)).of_job(job)
        await each(lambda workload: notices.write_notice(self._api, workload, notice), workloads)

    async def end(self, job: str) -> None:
        found = await self._read_around(job)
        workloads = found.of_job(job)
        for workload in workloads:
            why = found.permission(workload).out_of_reach or stopping.cannot_end_because(workload)
            if why and not workload.is_stopping:
                raise SchedulerError(f"rollout will not end {job}, which {why}")
        await each(partial(stopping.end, self._api), workloads)


def _is_placed_or_gone(workload: Workload, cluster: Cluster) -> bool:
    """Return whether a workload is placed or gone for good, so its nodes need not be kept."""
    if workload.is_suspended:
        return workload.is_withdrawn
    if workload.switch or workload.size is not None:
        return workload.is_all_placed or not (workload.is_moving or workload.unbound)
    taken = {
        node_of(p)
        for w in cluster.workloads.all.values()
        if w.token == workload.token
        for p in w.bound
    }
    # A StatefulSet makes each pod only once the last is ready.
    is_settled = not workload.unbound and all(map(is_ready, workload.bound))
    return taken >= set(workload.awaited_on) or is_settled
