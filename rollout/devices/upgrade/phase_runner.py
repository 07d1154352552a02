"""Running all of a pod's devices side by side, until the phase is over.

A phase ends when the *pod* is through it. Devices that are ahead go on meanwhile, and those that
are behind are left where they are, for the next phase to pick up from their progress. That is how
spare trays absorb the slow tail.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager

from rollout.model.progress import DeviceStep, ProgressSummary
from rollout.model.states import Phase


class PhaseRunner:
    def __init__(self, tally: ProgressSummary, phase: Phase, on_the_clock: bool) -> None:
        """Only a pod that is `on_the_clock` is in a hurry. Any other waits for every device."""
        self.tally = tally
        self.phase = phase
        self._on_the_clock = on_the_clock
        self._verified_before = tally.at(DeviceStep.VERIFIED)
        self.is_stopping = False
        self._sending = 0
        self._changed = asyncio.Event()
        self._waiting: list[tuple[Callable[[], bool], asyncio.Event]] = []

    def changed(self) -> None:
        self._changed.set()

    def request_stop(self) -> None:
        """End as soon as nothing is being sent. Another worker will go on from there."""
        self.is_stopping = True
        self.changed()

    async def until(self, condition: Callable[[], bool]) -> bool:
        """False if the pod was doomed first."""
        while not (condition() or self.tally.doomed):
            self._waiting.append((condition, woken := asyncio.Event()))
            await woken.wait()
        return not self.tally.doomed

    @contextmanager
    def uninterrupted(self) -> Iterator[None]:
        """The phase won't end between an intent and its answer."""
        self._sending += 1
        try:
            yield
        finally:
            self._sending -= 1
            self.changed()

    async def run(self, work: list[Coroutine[None, None, None]]) -> None:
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
        for task in tasks:
            if task.done():
                task.result()
        doomed = self.tally.doomed
        for condition, woken in self._waiting:
            if doomed or condition():
                woken.set()
        self._waiting = [entry for entry in self._waiting if not entry[1].is_set()]
        return not all(task.done() for task in tasks) and (self._sending > 0 or not self._is_over())

    def _is_over(self) -> bool:
        tally = self.tally
        if self.is_stopping:
            return True
        match self.phase:
            case Phase.LATE_TRAYS:
                # Trays that have booted are moments from verifying, and can be released together.
                verified = tally.at(DeviceStep.VERIFIED)
                return self._verified_before < verified == tally.at(DeviceStep.ACTIVATED)
            case Phase.FLASH if self._on_the_clock:
                return tally.reached(DeviceStep.ARMED)
            case Phase.ACTIVATE if self._on_the_clock:
                return tally.reached(DeviceStep.ACTIVATED)
            case Phase.VERIFY if self._on_the_clock:
                return tally.passed
        return False
