"""Simulates a rollout while the jobs keep failing, and counts only what the rollout adds.

An interruption takes one replica down for its job's `restart`, and stalls the others as a stop
does. It restarts on the same pods, whose spare trays absorb the fault.
"""

import math
import random
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate

from rollout.model.events import Event, event
from rollout.model.jobs import Replica, ReplicaState
from rollout.model.policy import Policy
from rollout.planning import actions
from rollout.planning.audit.cost import (
    INTERRUPTED,
    lost_gpu_hours,
    outage_details,
    seconds_stopped,
)
from rollout.planning.decide.move_groups import Placed
from rollout.planning.forecast.sampling import PodDraw
from rollout.planning.forecast.simulation import Simulation
from rollout.planning.state import FleetState, PodView


def interruptions_of(
    replicas: list[Placed], state: FleetState, gpu_hours_between: float, seed: int
) -> Iterator[Event]:
    """Yield, without end, the interruptions that these replicas would have with no rollout."""
    details = [
        outage_details(p.job, p.replica.name, len(p.pods), state.platforms[p.pods[0].pool[1]])
        for p in replicas
    ]
    weights = list(accumulate(each["gpus"] for each in details))
    dice, now = random.Random(f"interruptions {seed}"), 0.0
    back_at = [0.0] * len(replicas)
    while True:
        now += dice.expovariate(weights[-1] / gpu_hours_between / 3600)
        (hit,) = dice.choices(range(len(replicas)), cum_weights=weights)
        if now >= back_at[hit]:  # one that is restarting can't fail again
            back_at[hit] = now + details[hit]["restart"]
            yield event(now, INTERRUPTED, **details[hit])


@dataclass
class Added:
    """Holds what one simulated rollout cost, beyond the same interruptions with no rollout."""

    hours: float
    lost_gpu_hours: float
    seconds_stopped: Counter[str]  # by job


class InterruptedSimulation(Simulation):
    """Shows the planner each interrupted replica as starting, as a scheduler would."""

    def __init__(
        self,
        start: FleetState,
        policy: Policy,
        draw: Callable[[PodView], PodDraw],
        gpu_hours_between: float,
        interruptions: Iterator[Event],
    ) -> None:
        super().__init__(start, policy, draw, gpu_hours_between)
        self._interruptions = interruptions
        self._coming = next(interruptions)
        self._so_far: list[Event] = []
        self._restarting: list[tuple[float, Replica]] = []  # each with when it runs again

    def decide(self) -> actions.Decision:
        # They are not scheduled like other changes, since they are no progress and never end.
        for back_at, replica in self._restarting:
            if back_at <= self.now and replica.state is ReplicaState.STARTING:
                replica.state = ReplicaState.RUNNING
        self._restarting = [each for each in self._restarting if each[0] > self.now]
        while self._coming["t"] <= self.now:
            self._interrupt(self._coming)
            self._coming = next(self._interruptions)
        decision = super().decide()
        if self._restarting and self.index.with_work:
            back_at = min(back_at for back_at, _ in self._restarting)
            decision.wake_at = min(back_at, decision.wake_at or math.inf)
        return decision

    def _interrupt(self, interruption: Event) -> None:
        key, back_at = _key(interruption), interruption["t"] + interruption["restart"]
        if key[0] not in self.index.jobs:
            return  # it has ended
        self._so_far.append(interruption)
        placed = self.index.placed.get(key)
        if back_at <= self.now or any((m.job, m.replica) == key for m in self.state.moves):
            return
        if placed and placed.replica.state is ReplicaState.RUNNING:
            placed.replica.state = ReplicaState.STARTING
            self._restarting.append((back_at, placed.replica))

    def added(self) -> Added:
        """Compare the finished run with its interruptions alone."""
        both = [*self.events, *_while_running(self._so_far, self.events)]
        stopped = seconds_stopped(both, self.now)
        stopped.subtract(seconds_stopped(self._so_far, self.now))
        lost = lost_gpu_hours(both, self.now) - lost_gpu_hours(self._so_far, self.now)
        return Added(self.now / 3600, lost, stopped)


def _while_running(interruptions: list[Event], events: list[Event]) -> Iterator[Event]:
    """Leave out the interruptions of replicas that the rollout had stopped at the time."""
    changes: dict[tuple[str, str], list[float]] = defaultdict(list)
    for each in events:
        if each["event"] in ("replica_stop", "replica_running", "replica_gone"):
            changes[_key(each)].append(each["t"])
    for interruption in interruptions:
        if bisect(changes[_key(interruption)], interruption["t"]) % 2 == 0:
            yield interruption


def _key(about: Event) -> tuple[str, str]:
    return about["job"], about["replica"]
