"""Convert a reading of a Kubernetes cluster to a scheduler snapshot."""

import json

import yaml

from rollout.clock import Clock
from rollout.model.jobs import MarkedStop, Replica, ReplicaState, Snapshot
from rollout.model.terms import Terms
from rollout.schedulers.groups import Member, jobs_of
from rollout.schedulers.kubernetes.api import is_ready
from rollout.schedulers.kubernetes.cluster import Cluster
from rollout.schedulers.kubernetes.notices import notice_of
from rollout.schedulers.kubernetes.pods import node_of, started_at, uses_gpus
from rollout.schedulers.kubernetes.stopping import cannot_end_because, describe_move
from rollout.schedulers.kubernetes.workloads import Workload

_IS_BEING_MOVED = "is being moved"


class Describer:
    """This describes each of a cluster's workloads as a replica of a job."""

    def __init__(self, cluster: Cluster, clock: Clock) -> None:
        self._cluster, self._clock = cluster, clock
        self._workloads = list(cluster.workloads.all.values())
        self._permission = cluster.workloads.permission
        self._suited: dict[str, frozenset[str]] = {}  # the nodes, by what pods ask of them
        self._partly_moving = {o.uid for w in self._workloads if not w.is_whole for o in w.chain}

    def snapshot(self, vanished: list[tuple[str, str]]) -> Snapshot:
        """Build the snapshot. `vanished` lists stopped replicas that have no new pods yet."""
        nodes = self._cluster.nodes
        members = [member for workload in self._workloads for member in self._members(workload)]
        members += [
            Member(job, Replica(name=replica, state=ReplicaState.STOPPING), Terms())
            for job, replica in vanished
        ]
        return Snapshot(
            jobs=jobs_of(members),
            holds={name: node.label for name, node in nodes.items() if node.label},
            down={name for name, node in nodes.items() if node.unusable_because},
            leaving={
                node: [f"{pod['metadata']['namespace']}/{pod['metadata']['name']}" for pod in pods]
                for node, pods in self._cluster.to_evict.items()
            },
            nodes=set(nodes),
            marked_stops=[
                MarkedStop(job=self._permission(w).job, replica=w.replica, stop_op=w.stop_op)
                for w in self._workloads
                if w.stop_op is not None and not w.is_moving
            ],
        )

    def _members(self, workload: Workload) -> list[Member]:
        """Describe a workload as a replica.

        If a stopped replica already has pods on nodes, those are listed as a job of their own, so
        that their nodes count as busy.
        """
        if not workload.bound and workload.is_withdrawn and workload.is_moving:
            return []  # its owner has suspended it, or we have ended it
        permission, state = self._permission(workload), self._state(workload)
        job, terms, is_stopped = permission.job, permission.terms, state is ReplicaState.STOPPED
        nodes = sorted(
            {*map(node_of, workload.bound), *(() if is_stopped else workload.awaited_on)}
        )
        is_in_group = terms and terms.group and not workload.is_ended
        if not (nodes or workload.is_moving or is_in_group):
            return []  # it is merely in the queue
        replica = Replica(name=workload.replica, state=state, nodes=[] if is_stopped else nodes)
        replica.uid = workload.head.uid
        if terms and workload.bound:
            replica.may_use = self._may_use(workload)
        if working := {node_of(pod) for pod in workload.bound if uses_gpus(pod)}:
            replica.without_gpus = frozenset(nodes) - working
        if workload.is_moving and state is ReplicaState.STARTING:
            replica.waits_because = workload.waits_because
        if state is ReplicaState.STARTING and workload.is_all_placed:
            has_begun = all(pod.get("status", {}).get("startTime") for pod in workload.bound)
            up_for = self._up_for(workload) if has_begun else 0.0
            # One that is merely not ready, long after its start, may well be training.
            replica.starting_for = up_for if terms and up_for < terms.restart else None
        member = self._member(workload, replica)
        if not (is_stopped and nodes):
            return [member]
        early = Replica(name="placed early", nodes=nodes)
        return [member, Member(f"part of {job}/{workload.replica}", early, None, _IS_BEING_MOVED)]

    def _member(self, workload: Workload, replica: Replica) -> Member:
        permission = self._permission(workload)
        terms: Terms | None = permission.terms or Terms()
        fixed_because = None
        if not workload.is_moving:
            terms, fixed_because = permission.terms, permission.fixed_because
            if workload.head.uid in self._partly_moving:
                fixed_because = _IS_BEING_MOVED
        member = Member(
            permission.job,
            replica,
            terms,
            fixed_because,
            ends_in=workload.ends_at and self._clock.until(workload.ends_at),
            owner=workload.namespace,
            rule=permission.rule,
            on_move=None if fixed_because else describe_move(workload),
            can_restart=workload.is_moving or not workload.cannot_restart_because,
            notice=notice_of(workload),
            refuses_ending=permission.is_refused,
            cannot_end_because=permission.out_of_reach or cannot_end_because(workload),
        )
        if fixed_because and not permission.is_refused:
            member.suggested_rule = _suggested_rule(workload, member)
        return member

    def _state(self, workload: Workload) -> ReplicaState:
        if workload.is_stopping:
            return ReplicaState.STOPPING
        if workload.stop_op is not None:
            return ReplicaState.STOPPED
        if workload.awaited_on:
            return ReplicaState.STARTING
        move = self._cluster.scheduler_context.moves.get(
            (workload.moving_as or "", workload.replica)
        )
        if not workload.bound or (move and not move.is_placed and not workload.is_all_placed):
            return ReplicaState.STOPPED
        if (terms := self._permission(workload).terms) is None:
            return ReplicaState.RUNNING
        is_up = workload.is_all_placed and all(map(is_ready, workload.bound))
        is_training = is_up and self._up_for(workload) >= terms.restart
        return ReplicaState.RUNNING if is_training else ReplicaState.STARTING

    def _up_for(self, workload: Workload) -> float:
        """Return how long ago the last of a workload's containers started, or restarted."""
        return max(self._clock.since(max(map(started_at, workload.bound))), 0.0)

    def _may_use(self, workload: Workload) -> frozenset[str]:
        asked = workload.placement
        if (key := json.dumps(asked)) not in self._suited:
            nodes = self._cluster.nodes.values()
            self._suited[key] = frozenset(n.name for n in nodes if all(map(n.suits, asked)))
        return self._suited[key]


def _suggested_rule(workload: Workload, member: Member) -> str | None:
    """Write a rule that would let a rollout have a workload's nodes, if one would."""
    rule: dict[str, object]
    if member.can_restart:
        if member.terms or (member.rule and member.rule.terms):
            return None
        rule = {"match": {"namespace": workload.namespace}, "movable": True}
    elif member.refuses_ending or member.end_after is not None:
        return None
    else:
        match = {"namespace": workload.namespace, "kind": workload.chain[-1].kind.name}
        rule = {"match": match, "end_after": "24h"}
    return yaml.safe_dump(rule, default_flow_style=True, sort_keys=False, width=1000).strip()
