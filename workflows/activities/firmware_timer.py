"""Measure how much of a pod's time out of service its devices took.

It counts the time for which a worker was driving them with nothing in its way. An outage of any
kind is then left out, even one that nothing could record, such as the worker's own death.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rollout.control.execution.journal import PhaseAttempt
from rollout.model.states import Phase, PodStep

# Real seconds. Ticks come every two, so a gap this long means that the worker was frozen.
_LONGEST_TICK = 10.0


class FirmwareTimer:
    """A timer adds one attempt's share to the pod's `firmware_seconds`."""

    def __init__(self, attempt: PhaseAttempt) -> None:
        self._attempt = attempt
        is_out = attempt.step in (PodStep.OUT, PodStep.PATCHING)
        self._runs = is_out and attempt.phase is not Phase.DRAIN
        self._counted_from = self._ticked_at = time.time()
        self._stops = 0

    @property
    def is_over_budget(self) -> bool:
        return (
            self._runs
            and self._attempt.pod_progress.firmware_seconds > self._attempt.policy.budget.p90
        )

    def tick(self) -> None:
        """Count the time since the last tick."""
        before, self._ticked_at = self._ticked_at, time.time()
        if self._stops or self._ticked_at - before > _LONGEST_TICK:
            self._counted_from = self._ticked_at
        else:
            self._add(self._ticked_at - before)

    def discount(self, began: float) -> None:
        """Take back the time since `began`, which has turned out not to be the devices'."""
        self.tick()
        self._add(max(began, self._counted_from) - self._ticked_at)
        self._counted_from = self._ticked_at

    @contextmanager
    def stopped(self, began: float | None = None) -> Iterator[None]:
        """Count no time while the block runs, nor since `began`."""
        self.discount(began or time.time())
        self._stops += 1
        try:
            yield
        finally:
            self.tick()
            self._stops -= 1

    def _add(self, real_seconds: float) -> None:
        if self._runs:
            self._attempt.pod_progress.firmware_seconds += self._attempt.clock.to_simulated(
                real_seconds
            )
