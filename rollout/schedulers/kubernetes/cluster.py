"""Read a Kubernetes cluster's nodes and workloads."""

from collections.abc import Sequence
from dataclasses import dataclass

from rollout.model.jobs import SchedulerContext, holder_of
from rollout.model.rules import Rule
from rollout.schedulers.kubernetes.api import Api, Object, annotations, each
from rollout.schedulers.kubernetes.gangs import Workloads
from rollout.schedulers.kubernetes.nodes import Node, Nodes
from rollout.schedulers.kubernetes.owners import Owners
from rollout.schedulers.kubernetes.permission import Policy

_LIVE = "status.phase!=Succeeded,status.phase!=Failed"


async def read_workloads(
    api: Api,
    served: dict[str, list[str]],
    rules: Sequence[Rule],
    context: SchedulerContext,
    namespace: str | None = None,
    nodes: Sequence[str] | None = None,
) -> Workloads:
    """Read the workloads in one namespace, or in all. With `nodes`, only their pods are read.

    Owners come after pods, so no pod is seen without them.
    """
    here = f"metadata.namespace={namespace}" if namespace else ""

    async def pods_where(place: str) -> list[Object]:
        return await api.items("/api/v1/pods", fieldSelector=",".join(filter(None, (_LIVE, place))))

    places = [here] if nodes is None else [f"spec.nodeName={name}" for name in nodes]
    pods = [pod for found in await each(pods_where, places) for pod in found]
    owners = await Owners.read(api, served, pods, here)
    namespaces = await api.items("/api/v1/namespaces")
    notes = {each["metadata"]["name"]: annotations(each) for each in namespaces}
    budgets = await api.items("/apis/policy/v1/poddisruptionbudgets", fieldSelector=here)
    return Workloads(pods, owners, Policy(rules, context, notes, budgets))


@dataclass
class Cluster:
    """This holds one reading of a cluster."""

    nodes: dict[str, Node]
    workloads: Workloads
    scheduler_context: SchedulerContext

    @classmethod
    async def read(
        cls,
        api: Api,
        node_store: Nodes,
        rules: Sequence[Rule],
        context: SchedulerContext,
        names: Sequence[str] | None = None,
    ) -> "Cluster":
        """Read the cluster, or only the nodes with these names and their pods.

        Nodes come first, so a pod placed just before a hold is seen with it.
        """
        served = await api.served()
        nodes = await node_store.read(served, names)
        found = None if names is None else [node.name for node in nodes]
        workloads = await read_workloads(api, served, rules, context, nodes=found)
        for node in nodes:
            if awaited := node.awaits:
                workload = workloads.find(awaited.job, awaited.replica)
                workloads.all[workload.namespace, workload.replica] = workload
                workload.awaited_on.append(node.name)
        for move in context.moves:
            # One that we can't read may be suspended, so it must not pass for one that has gone.
            if (workload := workloads.find(*move)).pods or workload.unreadable:
                workloads.all[workload.namespace, workload.replica] = workload
        return cls({node.name: node for node in nodes}, workloads, context)

    @property
    def to_evict(self) -> dict[str, list[Object]]:
        """List by node the evictable pods on the nodes that we hold for maintenance."""
        return {
            name: pods
            for name, pods in self.workloads.evictable.items()
            if (node := self.nodes.get(name)) and node.ours and node.label == holder_of(node.ours)
        }
