"""Indexes of a fleet's state, so that a decision costs what is moving and not what is there.

A real rollout takes a new census for each decision. A simulation keeps one, and tells it of each
change. A test holds the two to the same decisions.
"""

from collections import defaultdict
from collections.abc import Iterable

from rollout.model.jobs import Job, Replica
from rollout.model.states import IN_FLIGHT, NOT_OUT_YET, ON_BUNDLE, PodStep
from rollout.planning.decide.move_groups import PREPARED, GroupProgress, MoveGroup, Placed, place
from rollout.planning.gates.failures import Evidence
from rollout.planning.state import FleetState, PodView

PodsByName = dict[str, PodView]  # in no order, unless it says so


class PoolIndex:
    def __init__(self) -> None:
        # These could carry a replica, and carry none.
        self.settled: PodsByName = {}  # this rollout won't disturb them again
        self.unsettled: PodsByName = {}
        self.unheld: PodsByName = {}
        self.returning: PodsByName = {}  # out now, and expected back
        self.backlog = 0  # old pods under replicas that can move


class WaveIndex:
    def __init__(self) -> None:
        self.old: PodsByName = {}
        self.in_flight: PodsByName = {}
        self.results: PodsByName = {}


class FleetIndex:
    def __init__(self, state: FleetState, budget: float) -> None:
        self._state = state
        self.position = {name: index for index, name in enumerate(state.pods)}
        self.at: dict[PodStep | None, PodsByName] = defaultdict(
            dict
        )  # the pending are in plan order
        self.pools = {pool: PoolIndex() for pool in sorted({p.pool for p in state.pods.values()})}
        self.waves: dict[int, WaveIndex] = defaultdict(WaveIndex)
        self.out: PodsByName = {}  # what rule 5 counts
        self.quarantined: PodsByName = {}
        self.holding: PodsByName = {}
        self.vacant: PodsByName = {}  # prepared, with no job
        self.evidence = Evidence(sum(pod.step is not None for pod in state.pods.values()), budget)
        self.jobs: dict[str, Job] = {}
        self.placed: dict[tuple[str, str], Placed] = {}
        self.occupants: dict[str, list[Placed]] = {}
        self.group_on: dict[str, MoveGroup] = {}
        self.with_work: dict[MoveGroup, GroupProgress] = {}  # the parties that are on old pods

        self._filed: dict[str, tuple[PodStep | None, list[PodsByName]]] = {}
        self._changed = dict(state.pods)
        self._rehoused: PodsByName = {}
        self._wave = state.wave
        for job in state.jobs:
            self.add_job(job)
        self.refresh()

    def in_order(self, pods: Iterable[PodView]) -> list[PodView]:
        return sorted(pods, key=lambda pod: self.position[pod.name])

    def touch(self, pod: PodView) -> None:
        self._changed[pod.name] = pod

    def add_job(self, job: Job) -> None:
        self.jobs[job.name] = job
        for replica in job.replicas:
            self.rehouse(job, replica)

    def remove_job(self, job: Job) -> None:
        del self.jobs[job.name]
        for replica in job.replicas:
            self.rehouse(job, replica)

    def rehouse(self, job: Job, replica: Replica) -> None:
        """Its pods have changed."""
        if before := self.placed.pop((job.name, replica.name), None):
            for pod in before.pods:
                self._rehoused[pod.name] = pod
                self.occupants[pod.name].remove(before)
                if not self.occupants[pod.name]:
                    del self.occupants[pod.name]
        state = self._state
        if job.name in self.jobs and (placed := place(job, replica, state.pods, state.platforms)):
            self.placed[job.name, replica.name] = placed
            for pod in placed.pods:
                self._rehoused[pod.name] = pod
                self.occupants.setdefault(pod.name, []).append(placed)

    def refresh(self) -> None:
        stale = dict.fromkeys(self._regroup())
        for pod in self._changed.values():
            self._file(pod)
            if group := self.group_on.get(pod.name):
                stale[group] = None
        self._changed = {}
        if self._wave != self._state.wave:
            self._wave = self._state.wave
            stale |= dict.fromkeys(self.with_work)
        for group in stale:
            self._forget(group)
            standing = GroupProgress(group.pods, self._wave)
            if standing.old:
                self.with_work[group] = standing
                group.position = self.position[standing.old[0].name]
                self.pools[group.pool].backlog += 0 if group.immovable else len(standing.old)

    def _forget(self, group: MoveGroup) -> None:
        if (standing := self.with_work.pop(group, None)) and not group.immovable:
            self.pools[group.pool].backlog -= len(standing.old)

    def _regroup(self) -> list[MoveGroup]:
        pods, self._rehoused = self._rehoused, {}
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

    def _file(self, pod: PodView) -> None:
        name, step = pod.name, pod.step
        if filed := self._filed.get(name):
            for drawer in filed[1]:
                del drawer[name]
            if filed[0] is not step:
                del self.at[filed[0]][name]
        self.at[step][name] = pod
        drawers = self._drawers_for(pod)
        for drawer in drawers:
            drawer[name] = pod
        self._filed[name] = (step, drawers)
        self.evidence.weigh(pod)

    def _drawers_for(self, pod: PodView) -> list[PodsByName]:
        step, pool, wave = pod.step, self.pools[pod.pool], self.waves[pod.wave]
        is_old, is_empty = step in NOT_OUT_YET, pod.name not in self.occupants
        drawers = [wave.old] if is_old else []
        if step in IN_FLIGHT:
            drawers.append(wave.in_flight)
        if step in ON_BUNDLE and pod.out_at is not None:
            drawers.append(wave.results)
        if pod.holding:
            drawers.append(self.holding)
        if is_empty and step in PREPARED:
            drawers.append(self.vacant)
        if step is PodStep.OUT:
            drawers += [self.out, pool.returning] if pod.usable_after else [self.out]
        elif pod.quarantined or pod.out_elsewhere:
            drawers += [self.out, self.quarantined] if pod.quarantined else [self.out]
        elif is_empty and pod.usable and step is not PodStep.CLOSING:
            drawers.append(pool.unsettled if is_old or step is PodStep.BLOCKED else pool.settled)
            if not pod.holding:
                drawers.append(pool.unheld)
        return drawers
