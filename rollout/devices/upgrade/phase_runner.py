"""Run all of a pod's devices concurrently until the phase is over.

A phase ends when the *pod* is through it. Devices that are ahead carry on meanwhile. Those that are
behind stop where they are, and the next phase resumes them from their progress. That is how a pod
with spare trays avoids waiting for its slowest ones.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager

from rollout.model.progress import DeviceStep, ProgressSummary
from rollout.model.states import Phase


class PhaseRunner:
    """A runner runs the tasks of one phase, and decides when the phase is over.

    While a pod is out of service, its phases end as early as they
    can. Any other pod waits for every device.
    """

    def __init__(self, summary: ProgressSummary, phase: Phase, is_out_of_service: bool) -> None:
        self.summary = summary
        self.phase = phase
        self._is_out = is_out_of_service
        self._verified_before = summary.at(DeviceStep.VERIFIED)
        self.is_stopping = False
        self._sending = 0
        self._changed = asyncio.Event()
        self._waiting: list[tuple[Callable[[], bool], asyncio.Event]] = []

    def changed(self) -> None:
        """Wake the runner to check its conditions again, because some progress has changed."""
        self._changed.set()

    def request_stop(self) -> None:
        """End the phase as soon as nothing is being sent. Another worker will resume it."""
        self.is_stopping = True
        self.changed()

    async def until(self, condition: Callable[[], bool]) -> bool:
        """Wait until the condition holds. Return False if the pod can no longer be upgraded."""
        while not (condition() or self.summary.has_failed):
            self._waiting.append((condition, woken := asyncio.Event()))
            await woken.wait()
        return not self.summary.has_failed

    @contextmanager
    def uninterrupted(self) -> Iterator[None]:
        """Keep the phase from ending between journalling an intent and getting its answer."""
        self._sending += 1
        try:
            yield
        finally:
            self._sending -= 1
            self.changed()

    async def run(self, work: list[Coroutine[None, None, None]]) -> None:
        """Run the coroutines until the phase is over, and then cancel those that are left."""
        tasks = [asyncio.create_task(each) for each in work]
        for task in tasks:
            task.add_done_callback(lambda _: self.changed())
        try:
            while self._goes_on(tasks):
                self._changed.clear()
                await self._changed.wait()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _goes_on(self, tasks: list[asyncio.Task[None]]) -> bool:
        """Raise any task's error, wake the waiters that are ready, and return whether to go on."""
        for task in tasks:
            if task.done():
                task.result()
        has_failed = self.summary.has_failed
        for condition, woken in self._waiting:
            if has_failed or condition():
                woken.set()
        self._waiting = [entry for entry in self._waiting if not entry[1].is_set()]
        return not all(task.done() for task in tasks) and (self._sending > 0 or not self._is_over())

    def _is_over(self) -> bool:
        summary = self.summary
        if self.is_stopping:
            return True
        match self.phase:
            case Phase.LATE_TRAYS:
                # Trays that have booted are moments from verifying, and can be released together.
                verified = summary.at(DeviceStep.VERIFIED)
                return self._verified_before < verified == summary.at(DeviceStep.ACTIVATED)
            case Phase.FLASH if self._is_out:
                return summary.reached(DeviceStep.ARMED)
            case Phase.ACTIVATE if self._is_out:
                return summary.reached(DeviceStep.ACTIVATED)
            case Phase.VERIFY if self._is_out:
                return summary.passed
        return False
