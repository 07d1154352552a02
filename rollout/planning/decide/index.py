"""Indexes a fleet's state, so that a decision's cost depends on what is changing.

A real rollout builds a new index for each decision. A simulation keeps one index, and tells it
about each change. A test checks that both lead to the same decisions.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable

from rollout.model.jobs import Job, Replica
from rollout.model.states import IN_FLIGHT, NOT_OUT_YET, ON_BUNDLE, PodStep
from rollout.planning.decide.move_groups import PREPARED, GroupProgress, MoveGroup, Placed, place
from rollout.planning.gates.failures import Evidence
from rollout.planning.state import FleetState, PodView

PodsByName = dict[str, PodView]  # in no order, unless it says so


class PoolIndex:
    """Lists the spares of one fabric and platform."""

    def __init__(self) -> None:
        # These could run a replica, and run none.
        self.settled: PodsByName = {}  # this rollout won't disturb them again
        self.unsettled: PodsByName = {}
        self.unheld: PodsByName = {}
        self.returning: PodsByName = {}  # out now, and expected back
        self.backlog = 0  # old pods under replicas that can move


class WaveIndex:
    """Lists one wave's pods that have yet to go out, are in flight, or have a result."""

    def __init__(self) -> None:
        self.old: PodsByName = {}
        self.in_flight: PodsByName = {}
        self.results: PodsByName = {}


class FleetIndex:
    """Looks up pods by step, pool and wave, and replicas by pod."""

    def __init__(self, state: FleetState, budget: float) -> None:
        self._state = state
        self.position = {name: index for index, name in enumerate(state.pods)}
        # Pods by step. The pending ones are in the plan's order.
        self.at: dict[PodStep | None, PodsByName] = defaultdict(dict)
        self.pools = {pool: PoolIndex() for pool in sorted({p.pool for p in state.pods.values()})}
        self.waves: dict[int, WaveIndex] = defaultdict(WaveIndex)
        self.wave_sizes = Counter(pod.wave for pod in state.pods.values())
        self.out: PodsByName = {}  # what the "pods out" rule counts
        self.quarantined: PodsByName = {}
        self.holding: PodsByName = {}
        self.vacant: PodsByName = {}  # prepared, with no job
        self.lost_peers: PodsByName = {}  # they won't go out, and others wait for them
        self.evidence = Evidence(sum(pod.step is not None for pod in state.pods.values()), budget)
        self.jobs: dict[str, Job] = {}
        self.placed: dict[tuple[str, str], Placed] = {}
        self.occupants: dict[str, list[Placed]] = {}
        self.group_on: dict[str, MoveGroup] = {}
        self.with_work: dict[MoveGroup, GroupProgress] = {}  # the groups that are on old pods

        self._indexed: dict[str, tuple[PodStep | None, list[PodsByName]]] = {}
        self._changed = dict(state.pods)
        self._placement_changed: PodsByName = {}
        self._wave = state.wave
        for job in state.jobs:
            self.add_job(job)
        self.refresh()

    def in_order(self, pods: Iterable[PodView]) -> list[PodView]:
        """Sort pods into the plan's order."""
        return sorted(pods, key=lambda pod: self.position[pod.name])

    def touch(self, pod: PodView) -> None:
        """Mark a pod as changed, for the next `refresh`."""
        self._changed[pod.name] = pod

    def add_job(self, job: Job) -> None:
        self.jobs[job.name] = job
        for replica in job.replicas:
            self.update_placement(job, replica)

    def remove_job(self, job: Job) -> None:
        del self.jobs[job.name]
        for replica in job.replicas:
            self.update_placement(job, replica)

    def update_placement(self, job: Job, replica: Replica) -> None:
        """Record that a replica's pods have changed."""
        if before := self.placed.pop((job.name, replica.name), None):
            for pod in before.pods:
                self._placement_changed[pod.name] = pod
                self.occupants[pod.name].remove(before)
                if not self.occupants[pod.name]:
                    del self.occupants[pod.name]
        state = self._state
        if job.name in self.jobs and (placed := place(job, replica, state.pods, state.platforms)):
            self.placed[job.name, replica.name] = placed
            for pod in placed.pods:
                self._placement_changed[pod.name] = pod
                self.occupants.setdefault(pod.name, []).append(placed)

    def refresh(self) -> None:
        """Bring the index up to date with the pods and replicas that have changed."""
        stale = dict.fromkeys(self._regroup())
        for pod in self._changed.values():
            self._reindex(pod)
            if group := self.group_on.get(pod.name):
                stale[group] = None
        self._changed = {}
        if self._wave != self._state.wave:
            self._wave = self._state.wave
            stale |= dict.fromkeys(self.with_work)
        for group in stale:
            self._forget(group)
            progress = GroupProgress(group.pods, self._wave)
            if progress.old:
                self.with_work[group] = progress
                group.position = self.position[progress.old[0].name]
                self.pools[group.pool].backlog += _backlog(group, progress)

    def _forget(self, group: MoveGroup) -> None:
        if progress := self.with_work.pop(group, None):
            self.pools[group.pool].backlog -= _backlog(group, progress)

    def _regroup(self) -> list[MoveGroup]:
        """Rebuild and return the move groups on pods whose replicas have changed."""
        pods, self._placement_changed = self._placement_changed, {}
        self._changed |= pods
        for name in list(pods):
            if group := self.group_on.get(name):
                self._forget(group)
                for pod in group.pods:
                    pods[pod.name] = pod
                    del self.group_on[pod.name]
        move_groups = []
        for pod in pods.values():
            if pod.name in self.occupants and pod.name not in self.group_on:
                move_groups.append(group := MoveGroup(pod, self.occupants, self._state.platforms))
                self.group_on.update((each.name, group) for each in group.pods)
        return move_groups

    def _reindex(self, pod: PodView) -> None:
        name, step = pod.name, pod.step
        if indexed := self._indexed.get(name):
            for bucket in indexed[1]:
                del bucket[name]
            if indexed[0] is not step:
                del self.at[indexed[0]][name]
        self.at[step][name] = pod
        buckets = self._buckets_for(pod)
        for bucket in buckets:
            bucket[name] = pod
        self._indexed[name] = (step, buckets)
        self.evidence.record(pod)

    def _buckets_for(self, pod: PodView) -> list[PodsByName]:
        """Return the collections that a pod belongs in, given its current state."""
        step, pool, wave = pod.step, self.pools[pod.pool], self.waves[pod.wave]
        is_old, is_empty = step in NOT_OUT_YET, pod.name not in self.occupants
        buckets = [wave.old] if is_old else []
        if pod.peers and not is_old:
            buckets.append(self.lost_peers)
        if step in IN_FLIGHT:
            buckets.append(wave.in_flight)
        if step in ON_BUNDLE and pod.out_at is not None:
            buckets.append(wave.results)
        if pod.holding:
            buckets.append(self.holding)
        if is_empty and step in PREPARED:
            buckets.append(self.vacant)
        if step is PodStep.OUT:
            buckets += [self.out, pool.returning] if pod.usable_after else [self.out]
        elif pod.quarantined or pod.out_elsewhere:
            buckets += [self.out, self.quarantined] if pod.quarantined else [self.out]
        elif is_empty and pod.usable and step is not PodStep.CLOSING:
            buckets.append(pool.unsettled if is_old or step is PodStep.BLOCKED else pool.settled)
            if not pod.holding:
                buckets.append(pool.unheld)
        return buckets


def _backlog(group: MoveGroup, progress: GroupProgress) -> int:
    """Return how many old pods the group will free. Spares are not kept through a freeze."""
    return 0 if group.immovable or progress.frozen else len(progress.old)
