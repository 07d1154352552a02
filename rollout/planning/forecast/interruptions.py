"""Simulates a rollout while the jobs keep failing.

An interruption takes one replica down for its job's `restart`, and stalls the others as a stop
does. It restarts on the same pods, whose spare trays absorb the fault.
"""

import math
import random
from collections.abc import Callable, Iterable, Iterator
from heapq import merge
from operator import itemgetter
from typing import Any

from rollout.model.events import Event, event
from rollout.model.jobs import Replica, ReplicaState
from rollout.model.policy import Policy
from rollout.planning import actions
from rollout.planning.audit.cost import (
    INTERRUPTED,
)
from rollout.planning.forecast.sampling import PodDraw
from rollout.planning.forecast.simulation import TICK, Simulation
from rollout.planning.state import FleetState, PodView


def interruptions_of(
    replica: dict[str, Any], gpu_hours_between: float, dice: random.Random, since: float = 0.0
) -> Iterator[Event]:
    """Yield, without end, the interruptions of the replica with these `outage_details`."""
    while True:
        since += dice.expovariate(replica["gpus"] / gpu_hours_between / 3600)
        yield event(since, INTERRUPTED, **replica)
        since += max(replica["restart"], TICK)  # one that is restarting can't fail again


def all_interruptions(
    replicas: Iterable[dict[str, Any]], gpu_hours_between: float, seed: int
) -> Iterator[Event]:
    """Yield, in order, the interruptions that these replicas would have with no rollout."""
    dice = random.Random(f"interruptions {seed}")
    each = (interruptions_of(replica, gpu_hours_between, dice) for replica in replicas)
    return merge(*each, key=itemgetter("t"))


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
        # By job and replica: when each was interrupted, and when it runs again.
        self._restarting: dict[tuple[str, str], tuple[float, float, Replica]] = {}

    def decide(self) -> actions.Decision:
        # They are not scheduled like other changes, since they are no progress and never end.
        for key, (_, back_at, replica) in list(self._restarting.items()):
            if back_at <= self.now:
                replica.state = ReplicaState.RUNNING
                del self._restarting[key]
        while self._coming["t"] + TICK <= self.now:  # the time to notice it, and hold its pods
            self._interrupt(self._coming)
            self._coming = next(self._interruptions)
        for began, _, replica in self._restarting.values():
            replica.starting_for = self.now - began
        decision = super().decide()
        wakes = [back_at for _, back_at, _ in self._restarting.values() if self.index.with_work]
        if decision.awaits_interruptions:
            wakes.append(self._coming["t"] + TICK)
        if wakes:
            decision.wake_at = min(*wakes, decision.wake_at or math.inf)
        return decision

    def apply(self, action: actions.Action) -> None:
        if isinstance(action, actions.StopReplica):
            self._restarting.pop((action.job, action.replica), None)
        super().apply(action)

    def _interrupt(self, interruption: Event) -> None:
        key, back_at = _key(interruption), interruption["t"] + interruption["restart"]
        placed = self.index.placed.get(key)
        if back_at <= self.now or any((m.job, m.replica) == key for m in self.state.moves):
            return
        if placed and placed.replica.state is ReplicaState.RUNNING:
            placed.replica.state = ReplicaState.STARTING
            self._restarting[key] = interruption["t"], back_at, placed.replica


def _key(about: Event) -> tuple[str, str]:
    return about["job"], about["replica"]
