"""Holds the working state of one decision, so that no two steps spend the same spare or slot."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property

from rollout.model.jobs import Job, ReplicaState
from rollout.model.platform import Platform
from rollout.model.policy import Policy
from rollout.model.states import NOT_OUT_YET, PauseCause, PodStep
from rollout.planning.actions import Action, BlockLeaves, Decision, Pause, Reserve, TakeOut
from rollout.planning.decide.index import FleetIndex, PoolIndex
from rollout.planning.decide.move_groups import PREPARED
from rollout.planning.decide.rate_limits import Pacing
from rollout.planning.state import FleetState, PodView, Pool

SHOWING_HOLDS = "waits for the scheduler to show our holds"
RECHECKING = "waits for its devices to be checked once more, before its replica is stopped"


class Spares:
    """Tracks one pool's pods that could run a replica, run none, and are not yet promised."""

    def __init__(self, index: FleetIndex, pool: PoolIndex, reserve: int) -> None:
        self._position = index.position
        self.reserve = reserve
        self.settled = dict(pool.settled)  # this rollout won't disturb them again
        self.unsettled = dict(pool.unsettled)
        self.unheld = len(pool.unheld)  # what the "spare reserve" rule counts
        self.returning = len(pool.returning)
        self.backlog = pool.backlog
        # The pods that stopped replicas lack, by first pod: those that shared one will again.
        self.shortfalls: dict[str, int] = {}
        self.awaited = 0  # by swaps that can begin in a moment
        self.old_spares_waiting = 0  # for upgraded spares to take their place in the reserve

    def __len__(self) -> int:
        return len(self.settled) + len(self.unsettled)

    def __contains__(self, pod: PodView) -> bool:
        return pod.name in self.settled or pod.name in self.unsettled

    @property
    def shortfall(self) -> int:
        return sum(self.shortfalls.values())

    @property
    def above_reserve(self) -> int:
        return max(self.unheld - self.reserve, 0)

    def withdraw(self, pod: PodView) -> None:
        """Stop counting a pod as a spare."""
        if self.settled.pop(pod.name, None) or self.unsettled.pop(pod.name, None):
            self.unheld -= not pod.holding

    def destinations(self) -> list[PodView]:
        """Return the spares that a replica could move to: upgraded first, then those we hold."""
        position = self._position
        return sorted(
            self.settled.values(),
            key=lambda pod: (not pod.upgraded, not pod.holding, position[pod.name]),
        )

    def reservable(self, less: int = 0) -> list[PodView]:
        """Return the destinations that we can hold without breaking the "spare reserve" rule.

        `less` counts other spares that are about to be held.
        """
        allowance = self.above_reserve - less
        chosen = []
        for pod in self.destinations():
            if pod.holding or allowance:
                allowance -= not pod.holding
                chosen.append(pod)
        return chosen


class DecisionContext:
    """Collects one decision's actions, and tracks the pods and slots that they have used."""

    def __init__(
        self,
        state: FleetState,
        index: FleetIndex,
        policy: Policy,
        now: float,
        explains: bool = True,
    ) -> None:
        self.explains = explains  # if not, a reason that is costly to word may be left out
        self.state = state
        self.index = index
        self.policy = policy
        self.now = now
        self.decision = Decision()
        self.pacing = Pacing(state, policy, now, self.decision.actions)
        self.paused = state.paused
        self._may_still_fail = state.may_still_fail
        self.pods_out = len(index.out)
        self.moving = state.moved_elsewhere | {(move.job, move.replica) for move in state.moves}
        self.kept: set[str] = set()  # pods that stay reserved; our other reservations are lifted
        self.going_out: set[str] = set()
        self.rechecking: set[str] = set()  # closed pods, before their jobs are ended
        self.being_freed: set[str] = set()  # pods whose jobs this decision ends
        self.leaves_blocked: set[str] = set()  # the pods of leaves that this decision blocks
        self.waits_for_jobs = False  # on pods that are left open
        self.tray_claims: set[tuple[str, str, str]] = (
            set()
        )  # (job, replica, pod), for those that share
        self.trays_claimed: Counter[str] = Counter()  # the trays that they take, by pod
        self.too_few_slots: str | None = None
        self.short_of_spares: set[Pool] = set()
        self._spares: dict[Pool, Spares] = {}
        self._down: dict[str, set[str]] = {}
        self._waits: list[tuple[Iterable[PodView], str]] = []

    def spares(self, pool: Pool) -> Spares:
        if (spares := self._spares.get(pool)) is None:
            reserve = self.state.reserves.get(pool, 0)
            spares = self._spares[pool] = Spares(self.index, self.index.pools[pool], reserve)
        return spares

    @cached_property
    def out_limit(self) -> int:
        """Return `limits.pods_out` as a number of pods.

        A share is raised to fit the largest replica that may stay down, plus one pod.
        """
        limit, jobs = self.policy.limits.pods_out, self.index.jobs
        slots = limit.of(self.state.fleet_size)
        if not limit.is_share:
            return slots
        sizes = [
            len(placed.pods)
            for placed in self.index.placed.values()
            if len(placed.pods) >= slots and not placed.immovable and self.may_be_down(placed.job)
        ]
        sizes += [
            len(move.origin)
            for move in self.state.moves
            if move.job in jobs and self.may_be_down(jobs[move.job])
        ]
        return max(slots, max(sizes, default=0) + 1)

    @property
    def usable_slots(self) -> int:
        """Return how many pods could be out at once, given those that are quarantined."""
        return self.out_limit - len(self.index.quarantined)

    @property
    def admitting(self) -> bool:
        return not (self.paused or self.state.aborting or self.state.site_fault)

    def platform(self, pod: PodView) -> Platform:
        return self.state.platforms[pod.pool[1]]

    def is_due(self, pod: PodView) -> bool:
        """Return whether a pod has yet to go out and its wave is open (the "one claim" rule)."""
        return pod.step in NOT_OUT_YET and pod.wave <= self.state.wave

    def are_prepared(self, pods: Iterable[PodView]) -> bool:
        """Return whether these pods are all due, and have been checked and staged."""
        return all(self.is_due(p) and p.step in (*PREPARED, PodStep.RECHECKING) for p in pods)

    def has_busy_peer(self, pod: PodView) -> bool:
        return any(name in self.index.occupants for name in pod.peers)

    def may_be_down(self, job: Job) -> bool:
        """Return whether a replica of this job may stay stopped for the length of an upgrade."""
        return self.policy.training.allow_pause or job.spare_replicas > 0

    def down(self, job: Job) -> set[str]:
        """Return the job's replicas that are not running, or that a rollout is moving."""
        if (down := self._down.get(job.name)) is None:
            down = self._down[job.name] = {
                replica.name
                for replica in job.replicas
                if replica.state is not ReplicaState.RUNNING
                or (job.name, replica.name) in self.moving
            }
        return down

    def may_stop(self, job: Job, replicas: set[str]) -> bool:
        """Return whether the "replicas down" rule lets these replicas stop now."""
        down = len(self.down(job) | replicas)
        if self.policy.training.allow_pause:  # one that someone has stopped won't be back soon
            down -= sum(
                r.state is ReplicaState.STOPPED and (job.name, r.name) not in self.moving
                for r in job.replicas
            )
        return down <= self.policy.training.most_down(job.spare_replicas)

    def slots_lacking(self, wanted: int) -> str | None:
        """Return why the "pods out" rule keeps this many more pods from going out, or None."""
        if wanted <= self.out_limit - self.pods_out:
            return None
        if wanted > self.out_limit:
            return f"{wanted} pods must go out together, but limits.pods_out is {self.out_limit}"
        if wanted > self.usable_slots:
            self.too_few_slots = (
                f"{len(self.index.quarantined)} quarantined of the {self.out_limit} pods that "
                f"limits.pods_out allows, and the next step needs {wanted} more"
            )
            return self.too_few_slots
        return f"waits for other pods to come back (limits.pods_out is {self.out_limit})"

    def do(self, action: Action) -> None:
        self.decision.actions.append(action)

    def block_leaves(self, peers: tuple[str, ...], reason: str) -> None:
        """Give up the leaves that these pods share, unless this decision has already."""
        if self.leaves_blocked.isdisjoint(peers):
            self.leaves_blocked.update(peers)
            self.do(BlockLeaves(peers, reason))

    def wait(self, pods: Iterable[PodView], reason: str) -> None:
        """Record why these pods wait.

        A pod keeps the first reason that it is given. `pods` may be lazy, since only `explain`
        reads it.
        """
        self._waits.append((pods, reason))

    def explain(self) -> dict[str, str]:
        """Fill in and return the reason that each pod waits."""
        waiting = self.decision.waiting
        for pods, reason in self._waits:
            for pod in pods:
                waiting.setdefault(pod.name, reason)
        self._waits = []
        return waiting

    def wake_at(self, time: float | None) -> None:
        """Ask for another decision no later than `time`."""
        if time is not None and time > self.now:
            self.decision.wake_at = min(time, self.decision.wake_at or time)

    def pause(self, cause: PauseCause, reason: str, blames_bundle: bool = False) -> None:
        self.decision.reasons_to_pause.append(reason)
        if not self.paused or (blames_bundle and self._may_still_fail):
            self.paused, self._may_still_fail = True, False
            self.do(Pause(cause, reason, blames_bundle))

    def keep(self, pods: Sequence[PodView]) -> bool:
        """Reserve these pods, which must all be in one pool.

        Return True once the scheduler shows that no job can land on any of them.
        """
        if not pods:
            return True
        spares, shown = self.spares(pods[0].pool), True
        for pod in pods:
            shown &= pod.reserved
            if pod.name not in self.kept:
                self.kept.add(pod.name)
                spares.withdraw(pod)
                if not pod.reserved:
                    self.do(Reserve(pod.name))
        return shown

    def take_out(self, pod: PodView) -> None:
        self.going_out.add(pod.name)
        self.pacing.book_uploads(pod, staging=False)
        self.do(TakeOut(pod.name))

    def spend_slot(self, pod: PodView) -> None:
        """Count a pod against `limits.pods_out`, and as a spare that will come back."""
        self.pods_out += not pod.quarantined
        self.spares(pod.pool).returning += pod.usable_after

    def count(self, *steps: PodStep | None) -> int:
        return sum(len(self.index.at[step]) for step in steps)
