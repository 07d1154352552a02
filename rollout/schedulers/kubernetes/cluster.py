"""Read a Kubernetes cluster, and convert it to a scheduler snapshot."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime

from rollout.clock import Clock
from rollout.model.interruptions import NodeFailure
from rollout.model.jobs import (
    MarkedStop,
    Replica,
    ReplicaState,
    SchedulerContext,
    Snapshot,
    holder_of,
)
from rollout.model.terms import Terms
from rollout.schedulers.groups import Member, jobs_of
from rollout.schedulers.kubernetes.api import Api, Object, annotations, condition, instant
from rollout.schedulers.kubernetes.nodes import Node
from rollout.schedulers.kubernetes.workloads import (
    STOPPED,
    Workload,
    Workloads,
    node_of,
    uses_gpus,
)

_LIVE = "status.phase!=Succeeded,status.phase!=Failed"


@dataclass
class Cluster:
    """This holds one reading of a cluster's nodes, workloads and disruption budgets."""

    nodes: dict[str, Node]
    workloads: Workloads
    budgets: list[Object]
    scheduler_context: SchedulerContext

    @classmethod
    async def read(
        cls, api: Api, not_holds: list[str], scheduler_context: SchedulerContext
    ) -> "Cluster":
        """Read the cluster.

        Nodes come first, so a pod placed just before a hold is seen with it.
        """
        nodes = [Node(raw, not_holds) for raw in await api.items("/api/v1/nodes")]
        pods = await api.items("/api/v1/pods", fieldSelector=_LIVE)
        jobs = await api.items("/apis/batch/v1/jobs")
        workloads = Workloads(pods, jobs, await api.items("/api/v1/namespaces"), scheduler_context)
        for node in nodes:
            if awaited := node.awaits:
                workload = workloads.find(awaited.job, awaited.replica)
                workloads.all[workload.namespace, workload.replica] = workload
                workload.awaited_on.append(node.name)
        for move in scheduler_context.moves:
            if (workload := workloads.find(*move)).pods:
                workloads.all[workload.namespace, workload.replica] = workload
        budgets = await api.items("/apis/policy/v1/poddisruptionbudgets")
        return cls({node.name: node for node in nodes}, workloads, budgets, scheduler_context)

    @property
    def to_evict(self) -> dict[str, list[Object]]:
        """List by node the evictable pods on the nodes that we hold for maintenance."""
        return {
            name: pods
            for name, pods in self.workloads.evictable.items()
            if (node := self.nodes.get(name)) and node.ours and node.label == holder_of(node.ours)
        }

    def snapshot(self, clock: Clock, vanished: list[tuple[str, str]]) -> Snapshot:
        """Build the snapshot. `vanished` lists stopped replicas that have no new pods yet."""
        allowed: dict[str, frozenset[str]] = {}
        members = [m for w in self.workloads.all.values() for m in self._members(w, clock, allowed)]
        members += [
            Member(job, Replica(name=replica, state=ReplicaState.STOPPING), Terms())
            for job, replica in vanished
        ]
        return Snapshot(
            jobs=jobs_of(members),
            holds={name: node.label for name, node in self.nodes.items() if node.label},
            down={name for name, node in self.nodes.items() if not node.is_ready},
            leaving={
                node: [f"{pod['metadata']['namespace']}/{pod['metadata']['name']}" for pod in pods]
                for node, pods in self.to_evict.items()
            },
            nodes=set(self.nodes),
            marked_stops=[
                MarkedStop(job=w.job, replica=w.replica, stop_op=annotations(w.batch)[STOPPED])
                for w in self.workloads.all.values()
                if w.batch and w.is_suspended and not w.is_moving
            ],
        )

    def _members(
        self, workload: Workload, clock: Clock, allowed: dict[str, frozenset[str]]
    ) -> list[Member]:
        """Describe a workload as a replica. `allowed` caches the nodes that suit each pod spec.

        If a stopped replica already has pods on nodes, those are listed as a job of their own, so
        that their nodes count as busy.
        """
        state, terms = workload.state(clock), workload.terms
        is_stopped = state is ReplicaState.STOPPED
        nodes = sorted(
            {*map(node_of, workload.bound), *(() if is_stopped else workload.awaited_on)}
        )
        if not (nodes or workload.is_moving or (terms and terms.group)):
            return []  # it is merely in the queue
        replica = Replica(name=workload.replica, state=state, nodes=[] if is_stopped else nodes)
        ends_in = workload.ends_at and clock.until(workload.ends_at)
        member = Member(workload.job, replica, terms or Terms(), None, ends_in)
        if not workload.is_moving:
            member.terms, member.fixed_because = terms, workload.fixed_because(self.budgets)
        if terms and workload.bound:
            spec = workload.bound[0]["spec"]
            key = json.dumps([spec.get(k) for k in ("nodeSelector", "affinity", "tolerations")])
            if key not in allowed:
                allowed[key] = frozenset(n for n, node in self.nodes.items() if node.suits(spec))
            replica.may_use = allowed[key]
        if not (is_stopped and nodes):
            return [member]
        early = Replica(name="placed early", nodes=nodes)
        return [
            member,
            Member(f"part of {workload.job}/{workload.replica}", early, None, "is being moved"),
        ]

    def failures(self) -> list[NodeFailure]:
        """List the nodes that stopped being ready while they ran GPU work."""
        busy = {
            node_of(pod)
            for workload in self.workloads.all.values()
            for pod in workload.bound
            if uses_gpus(pod["spec"])
        }
        failures = []
        for name in busy & self.nodes.keys():
            node = self.nodes[name]
            at = instant(condition(node.raw, "Ready").get("lastTransitionTime"))
            if at and not node.is_ready:
                time_of = datetime.fromtimestamp(at, UTC)
                failures.append(NodeFailure(id=f"kubernetes@{at:.0f}", time=time_of, node=name))
        return failures
