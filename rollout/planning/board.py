"""The working copy that the steps of one decision share, so that none spends what another has."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from rollout.model.jobs import Job, Replica, ReplicaState
from rollout.model.platform import Platform
from rollout.model.policy import Policy
from rollout.model.states import NOT_OUT_YET, PauseCause, PodStep
from rollout.planning.actions import Action, Decision, Pause, Reserve, TakeOut
from rollout.planning.state import FleetState, PodView, Pool


@dataclass(slots=True)
class Placed:
    """A replica, with the pods of ours that it is on."""

    job: Job
    replica: Replica
    pods: list[PodView]
    immovable: str | None  # why it must be waited for

    @property
    def name(self) -> str:
        return f"{self.job.name}/{self.replica.name}"


@dataclass(slots=True)
class Spares:
    """One pool's pods that could carry a replica and carry none."""

    reserve: int
    free: list[PodView] = field(default_factory=list)  # not yet given to anyone
    unheld: int = 0  # what rule 4 counts
    returning: int = 0  # out now, and expected back
    owed: int = 0  # stopped replicas still lack this many
    old_spare_waits: bool = False  # for an upgraded spare to take its place in the reserve

    @property
    def above_reserve(self) -> int:
        return max(self.unheld - self.reserve, 0)


def place_replicas(jobs: list[Job], pods: dict[str, PodView]) -> list[Placed]:
    placed = []
    for job in jobs:
        for replica in job.replicas:
            on = [pods[name] for name in replica.pods if name in pods]
            if not on or replica.state is ReplicaState.STOPPED:
                continue
            immovable = None
            if not job.movable:
                immovable = "is not movable"
            elif replica.gpus is not None:
                immovable = "shares its pods"
            elif len(on) < len(replica.pods):
                immovable = "also runs on pods that are not in the inventory"
            elif any(pod.pool != on[0].pool for pod in on):
                immovable = "spans fabrics or platforms"
            placed.append(Placed(job, replica, on, immovable))
    return placed


def is_old(pod: PodView) -> bool:
    """This rollout has yet to take it out."""
    return pod.step in NOT_OUT_YET


class Board:
    def __init__(self, state: FleetState, policy: Policy, now: float) -> None:
        self.state = state
        self.policy = policy
        self.now = now
        self.decision = Decision()
        self.paused = state.paused
        self.jobs = {job.name: job for job in state.jobs}
        self.placed = place_replicas(state.jobs, state.pods)
        self.occupants: dict[str, list[Placed]] = defaultdict(list)
        for placed in self.placed:
            for pod in placed.pods:
                self.occupants[pod.name].append(placed)

        self.ours = [pod for pod in state.pods.values() if pod.step is not None]
        self.steps = Counter(pod.step for pod in self.ours)
        self.moving = state.moved_elsewhere | {(move.job, move.replica) for move in state.moves}
        self.kept: set[str] = set()  # pods that stay reserved; our other reservations are lifted
        self.going_out: set[str] = set()
        self.too_few_slots: str | None = None

        self.quarantined = 0
        self.pods_out = 0
        self.spares: dict[Pool, Spares] = {}
        for pod in state.pods.values():
            self._count(pod)
        self.out_limit = self._out_limit()

    def _count(self, pod: PodView) -> None:
        spares = self.spares.get(pod.pool)
        if spares is None:
            spares = self.spares[pod.pool] = Spares(self.state.reserves.get(pod.pool, 0))
        if pod.step is PodStep.OUT:
            self.pods_out += 1
            spares.returning += pod.usable_after
        elif pod.quarantined or pod.out_elsewhere:
            self.pods_out += 1
            self.quarantined += pod.quarantined
        elif pod.usable and pod.step is not PodStep.CLOSING and pod.name not in self.occupants:
            spares.free.append(pod)
            spares.unheld += not pod.holding

    def _out_limit(self) -> int:
        limit = self.policy.limits.pods_out
        slots = limit.of(len(self.state.pods))
        if not limit.is_share:
            return slots
        sizes = [len(p.pods) for p in self.placed if not p.immovable and self.may_be_down(p.job)]
        sizes += [
            len(move.origin)
            for move in self.state.moves
            if move.job in self.jobs and self.may_be_down(self.jobs[move.job])
        ]
        return max(slots, max(sizes, default=0) + 1)

    @property
    def admitting(self) -> bool:
        return not (self.paused or self.state.aborting)

    @property
    def free_slots(self) -> int:
        return max(self.out_limit - self.pods_out, 0)

    def platform(self, pod: PodView) -> Platform:
        return self.state.platforms[pod.pool[1]]

    def is_due(self, pod: PodView) -> bool:
        """Rule 6: the gate before its wave has passed."""
        return pod.step in NOT_OUT_YET and pod.wave <= self.state.wave

    def may_be_down(self, job: Job) -> bool:
        """Whether a replica may stay stopped for the length of an upgrade."""
        return job.spare_replicas > 0 or self.policy.training.allow_pause

    def others_down(self, job: Job, replica: str) -> int:
        return sum(
            other.state is not ReplicaState.RUNNING or (job.name, other.name) in self.moving
            for other in job.replicas
            if other.name != replica
        )

    def may_stop(self, job: Job, replica: str) -> bool:
        """Rule 2."""
        return self.others_down(job, replica) < max(1, job.spare_replicas)

    def slots_lacking(self, wanted: int) -> str | None:
        """Rule 5: why this many more pods can't go out now, if they can't."""
        if wanted <= self.free_slots:
            return None
        if wanted > self.out_limit:
            return f"{wanted} pods must go out together, but limits.pods_out is {self.out_limit}"
        if wanted > self.out_limit - self.quarantined:
            self.too_few_slots = (
                f"{self.quarantined} quarantined of the {self.out_limit} pods that "
                f"limits.pods_out allows, and the next step needs {wanted} more"
            )
            return self.too_few_slots
        return f"waits for other pods to come back (limits.pods_out is {self.out_limit})"

    def do(self, action: Action) -> None:
        self.decision.actions.append(action)

    def wait(self, pod: PodView, reason: str) -> None:
        self.decision.waiting.setdefault(pod.name, reason)

    def wake_at(self, time: float) -> None:
        if time > self.now:
            self.decision.wake_at = min(time, self.decision.wake_at or time)

    def pause(self, cause: PauseCause, reason: str) -> None:
        self.decision.reasons_to_pause.append(reason)
        if not self.paused:
            self.paused = True
            self.do(Pause(cause, reason))

    def withdraw(self, pod: PodView) -> None:
        """It is no longer a spare that a later step may use."""
        spares = self.spares[pod.pool]
        for index, free in enumerate(spares.free):
            if free is pod:
                del spares.free[index]
                spares.unheld -= not pod.holding
                return

    def keep(self, pod: PodView) -> bool:
        """Reserve it. True once the scheduler shows that no new job can land on it."""
        if pod.name not in self.kept:
            self.kept.add(pod.name)
            self.withdraw(pod)
            if not pod.reserved:
                self.do(Reserve(pod.name))
        return pod.reserved

    def take_out(self, pod: PodView) -> None:
        self.going_out.add(pod.name)
        self.do(TakeOut(pod.name))

    def spend_slot(self, pod: PodView) -> None:
        self.pods_out += not pod.quarantined
        self.spares[pod.pool].returning += pod.usable_after

    def destinations(self, pool: Pool) -> list[PodView]:
        """Free pods that this rollout won't disturb again, best first."""
        free = self.spares[pool].free
        settled = [pod for pod in free if not is_old(pod) and pod.step is not PodStep.BLOCKED]
        return sorted(settled, key=lambda pod: (not pod.upgraded, not pod.holding))

    def above_reserve(self, pool: Pool) -> list[PodView]:
        """Rule 4: the destinations that can be reserved while the reserve stays unheld."""
        allowance = self.spares[pool].above_reserve
        chosen = []
        for pod in self.destinations(pool):
            if pod.holding or allowance:
                allowance -= not pod.holding
                chosen.append(pod)
        return chosen
