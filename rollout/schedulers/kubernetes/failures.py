"""Detect GPU work that a node's failure interrupted, by comparing readings of the cluster."""

import time
from dataclasses import dataclass
from datetime import UTC, datetime

from rollout.model.interruptions import NodeFailure
from rollout.schedulers.kubernetes.api import Api, Object
from rollout.schedulers.kubernetes.cluster import Cluster
from rollout.schedulers.kubernetes.nodes import Node
from rollout.schedulers.kubernetes.pods import is_terminating, node_of, uses_gpus

# Real seconds. A health check's mark and a job's failure this close together are one event.
_TOGETHER = 600.0
# Failures are kept in memory between polls, and this bounds that memory.
_KEPT = 10_000


@dataclass(frozen=True)
class _Run:
    """This is one run of a GPU pod's containers. A restart in place begins another."""

    node: str
    node_changed_at: float
    replica: str
    uid: str
    restarts: int


class Failures:
    """This finds two kinds of failure.

    A node goes silent under GPU work. Or GPU work breaks off, and a health check marks its node at
    about that time. A single reading can't show the second, as the failed pod may soon be deleted.
    """

    def __init__(self, api: Api) -> None:
        self._api = api
        self._running: set[_Run] = set()
        self._broke_off: dict[_Run, float] = {}
        self._marked_at: dict[str, float] | None = None
        self._found: dict[tuple[str, str, float], NodeFailure] = {}

    def since(self, since: datetime) -> list[NodeFailure]:
        return [failure for failure in self._found.values() if failure.time >= since]

    async def observe(self, cluster: Cluster) -> None:
        """Record the failures that have happened since the last reading."""
        now, nodes = time.time(), cluster.nodes
        running = set()
        # These were stopped on purpose.
        stopped = {f"{j.partition('/')[0]}/{r}" for j, r in cluster.scheduler_context.moves}
        for workload in cluster.workloads.all.values():
            name = f"{workload.namespace}/{workload.replica}"
            if workload.is_suspended:
                stopped.add(name)
            for pod in filter(uses_gpus, workload.bound):
                if (node := nodes.get(node_of(pod))) is None:
                    continue
                if node.changed_at and not node.is_ready:
                    self._record(f"kubernetes@{node.changed_at:.0f}", node.name, node.changed_at)
                elif not is_terminating(pod):
                    uid = pod["metadata"]["uid"]
                    running.add(_Run(node.name, node.changed_at, name, uid, _restarts(pod)))
        self._broke_off = {run: at for run, at in self._broke_off.items() if now - at < _TOGETHER}
        self._broke_off |= {r: now for r in self._running - running if r.replica not in stopped}
        self._running = running
        await self._match_with_marks(nodes, now)

    async def _match_with_marks(self, nodes: dict[str, Node], now: float) -> None:
        """Record the work that broke off at about the time when its node was marked."""
        # Marks that were there at the first reading may be of any age.
        before, first_seen = self._marked_at or {}, 0.0 if self._marked_at is None else now
        self._marked_at = marked_at = {
            name: before.get(name, first_seen)
            for name, node in nodes.items()
            if node.is_marked_faulty
        }
        for run, at in list(self._broke_off.items()):
            is_together = abs(at - marked_at.get(run.node, 0.0)) < _TOGETHER
            # A node that has restarted since, as in our own upgrade, may be marked while it boots.
            if is_together and nodes[run.node].changed_at == run.node_changed_at:
                is_new = not self._has_failed_lately(run.node, at) and not await self._finished(run)
                if self._broke_off.pop(run, None) and is_new:
                    self._record(f"kubernetes:{run.replica}", run.node, at)

    def _has_failed_lately(self, node: str, at: float) -> bool:
        return any(n == node and abs(at - then) < _TOGETHER for _, n, then in self._found)

    async def _finished(self, run: _Run) -> bool:
        """Return whether a pod ended because its work was done."""
        done = f"spec.nodeName={run.node},status.phase=Succeeded"
        pods = await self._api.items("/api/v1/pods", fieldSelector=done)
        return any(pod["metadata"]["uid"] == run.uid for pod in pods)

    def _record(self, incident: str, node: str, at: float) -> None:
        """Record one failure. All workers give it the same id, so it counts once."""
        when = datetime.fromtimestamp(at, UTC)
        self._found[incident, node, at] = NodeFailure(id=incident, time=when, node=node)
        if len(self._found) > _KEPT:
            del self._found[next(iter(self._found))]


def _restarts(pod: Object) -> int:
    return sum(each["restartCount"] for each in pod["status"].get("containerStatuses") or ())
