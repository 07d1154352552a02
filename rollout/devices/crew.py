"""Taking all of a pod's devices through one phase, side by side.

A phase ends when the *pod* is through it. Devices that are ahead go on meanwhile, and those that
are behind are left where they are, for the next phase to pick up from their progress. That is how
spare trays absorb the slow tail.
"""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import structlog

from rollout.devices import checks, flashing, power
from rollout.devices.errors import BadPackageError, DeviceError
from rollout.devices.unit import AbandonedError, Unit
from rollout.devices.verifying import verify
from rollout.model.platform import Kind
from rollout.model.progress import DeviceStep, Tally
from rollout.model.states import Phase

log = structlog.get_logger()

_ENDS_AT = {
    Phase.FLASH: DeviceStep.ARMED,
    Phase.ACTIVATE: DeviceStep.ACTIVATED,
    Phase.VERIFY: DeviceStep.VERIFIED,
}


class Crew:
    def __init__(self, tally: Tally, phase: Phase, left_out: Mapping[str, str]) -> None:
        """`left_out` names the devices that are not ours to touch, and why."""
        self._tally = tally
        self._phase = phase
        self._left_out = left_out
        self._verified_before = tally.at(DeviceStep.VERIFIED)
        self._sending = 0
        self._changed = asyncio.Event()
        self._checked = asyncio.Event()
        self._switches_settled = asyncio.Event()

    def is_doomed(self) -> bool:
        return self._tally.doomed

    @contextmanager
    def uninterrupted(self) -> Iterator[None]:
        """The phase won't end between an intent and its answer."""
        self._sending += 1
        try:
            yield
        finally:
            self._sending -= 1
            self._changed.set()

    async def run(self, units: list[Unit]) -> None:
        tasks = [asyncio.create_task(self._work(u)) for u in units if u.progress.error is None]
        for task in tasks:
            task.add_done_callback(lambda _: self._changed.set())
        try:
            while self._goes_on(tasks):
                self._changed.clear()
                await self._changed.wait()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _goes_on(self, tasks: list[asyncio.Task[None]]) -> bool:
        tally = self._tally
        for task in tasks:
            if task.done():
                task.result()
        if tally.doomed or tally.reached(DeviceStep.CHECKED):
            self._checked.set()
        if tally.doomed or all(s.step >= DeviceStep.ACTIVATED for s in tally.switches):
            self._switches_settled.set()
        return not all(task.done() for task in tasks) and (self._sending > 0 or not self._is_over())

    def _is_over(self) -> bool:
        if self._phase is Phase.LATE_TRAYS:
            # Trays that have booted are moments from verifying, and can be released together.
            verified = self._tally.at(DeviceStep.VERIFIED)
            return self._verified_before < verified == self._tally.at(DeviceStep.ACTIVATED)
        on_the_clock = any(progress.drained for progress in self._tally.devices)
        return (
            on_the_clock and self._phase in _ENDS_AT and self._tally.reached(_ENDS_AT[self._phase])
        )

    async def _work(self, unit: Unit) -> None:
        structlog.contextvars.bind_contextvars(device=unit.device.name)
        try:
            await self._procedure(unit, lambda step: self._arrive(unit, step))
        except AbandonedError:
            log.debug("left as it is, since its pod can't be upgraded")
        except DeviceError as error:
            log.warning("device failed", error=str(error))
            unit.progress.error = str(error)
            if isinstance(error, BadPackageError):
                unit.warden.raise_alarm(f"{unit.device.name} refused the package: {error}")
            unit.changed()

    def _arrive(self, unit: Unit, step: DeviceStep) -> None:
        unit.progress.step = step
        unit.changed()
        self._changed.set()

    async def _procedure(self, unit: Unit, arrive: Callable[[DeviceStep], None]) -> None:
        progress = unit.progress
        if progress.step < DeviceStep.CHECKED:
            if reason := self._left_out.get(unit.device.name):
                raise DeviceError(reason)
            await checks.check(unit)
            arrive(DeviceStep.CHECKED)
        if self._phase is Phase.CHECK:
            return
        if self._phase is Phase.STAGE:
            await flashing.stage(unit)
            unit.changed()
            return

        if progress.drained and progress.step < DeviceStep.ARMED:
            await self._checked.wait()
            await flashing.arm(unit)
            arrive(DeviceStep.ARMED)
        if self._phase is Phase.FLASH:
            return  # no power is cut until the pod is known to be able to come back
        if progress.drained and progress.step < DeviceStep.ACTIVATED:
            await self._activate(unit)
            progress.activated_at = unit.clock.now()
            arrive(DeviceStep.ACTIVATED)
        if progress.step < DeviceStep.VERIFIED:
            await verify(unit)
            arrive(DeviceStep.VERIFIED)

    async def _activate(self, unit: Unit) -> None:
        progress = unit.progress
        # A tray must boot after its switches, even if it has nothing new itself.
        switches_restart = any(s.needed or not s.powered_on for s in self._tally.switches)
        is_tray = unit.device.kind is Kind.COMPUTE
        if not (progress.has_work or (is_tray and switches_restart)):
            return
        if self.is_doomed() and not progress.power:
            raise AbandonedError
        if not is_tray:
            await power.cycle(unit)
            return
        await power.power_off(unit)
        if progress.needed:
            await power.cycle(unit)
        await self._switches_settled.wait()
        await power.power_on(unit)
