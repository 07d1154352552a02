"""Take one Ethernet switch through the steps of its upgrade.

A worker may die at any line, so each step reads the switch before it acts, and each change is
journalled before it is sent. The database and the scheduler are reached only through a guard.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Protocol, TypeVar

from rollout.clock import Clock
from rollout.devices.drivers.ethernet.base import Lease, SwitchImage
from rollout.devices.drivers.ethernet.connect import driver_for, read_switch
from rollout.devices.errors import (
    DeviceError,
    HaltedError,
    IdentityError,
    LeaseExpiredError,
    LoginError,
    NoAnswerError,
    SiteError,
)
from rollout.devices.transport.access import Access
from rollout.files.images import ImageStore
from rollout.model.ethernet import OS, PodsOfLeaves, SwitchReading, SwitchWork
from rollout.model.states import Cause, PodStep
from rollout.model.values import format_duration

T = TypeVar("T")

# A switch is idle below `ethernet.idle_gbps`, or below this share of what it carried before.
_IDLE_SHARE = 0.001
# Training sends nothing between two collectives, so a switch must stay idle for this long: in
# simulated seconds, and in real ones, which routing needs to converge whatever the speed.
_IDLE_FOR = (30.0, 1.0)
# A restart that had no answer is sent again if the switch is still up after this long. It is also
# sent to one that is long overdue and has been silent for this long, to finish a command cut short.
_RESEND_AFTER = (120.0, 5.0)
_MOST_RESTARTS = 2
_READS = 3  # before a switch that doesn't answer is given up


class SwitchGuard(Protocol):
    """A guard journals the work on a batch of switches, and enforces the rules that span them."""

    async def record(
        self,
        work: SwitchWork,
        phase: str,
        reading: SwitchReading | None = None,
        event: str | None = None,
        note: str | None = None,
    ) -> None:
        """Store a switch's progress."""

    async def journal(self, work: SwitchWork, action: str) -> float:
        """Store an intent and return the end of its lease, or raise if it may not be sent."""

    async def conclude(
        self, work: SwitchWork, step: PodStep, reason: str | None = None, cause: Cause | None = None
    ) -> None: ...

    async def hand_back(self, work: SwitchWork, reason: str, is_impaired: bool) -> None: ...

    async def why_not_this_plane(self) -> tuple[str, bool] | None:
        """Read the fabric's other planes, and return the arguments for `hand_back`, or None."""

    async def pods(self) -> PodsOfLeaves: ...

    async def is_outage(self) -> bool:
        """Return whether switches that we have not touched are silent too.

        If they are, and the rollout has been aborted, raise SiteError.
        """

    async def await_end_of_halt(self) -> None: ...

    async def await_bandwidth(self, work: SwitchWork, size: int) -> None: ...

    def uninterrupted(self) -> AbstractContextManager[None]:
        """Keep a worker that is stopping from cutting a request short."""


@dataclass(frozen=True)
class SwitchContext:
    access: Access
    store: ImageStore
    clock: Clock
    guard: SwitchGuard
    upload_slots: asyncio.Semaphore


class SwitchUpgrade:
    """This holds one switch's driver and progress. Each step raises DeviceError if it fails."""

    def __init__(self, context: SwitchContext, work: SwitchWork) -> None:
        self.work, self.progress = work, work.progress
        self.is_over = False
        self.last_reading: SwitchReading | None = None
        self._context, self._guard, self._clock = context, context.guard, context.clock
        self._settings = context.access.site.ethernet
        self._driver = driver_for(context.access, work.switch, work.pins)

    async def read(self) -> SwitchReading:
        self.last_reading = await read_switch(self._driver, self.work.switch)
        return self.last_reading

    async def check(self) -> SwitchReading:
        """Read the switch, allowing for a lost reply. Raise if someone else is working on it."""
        reading = await self._with_retries(self.read)
        if reading.drained and not self.work.drain_is_ours:
            raise SiteError("someone else has drained it")
        if not (reading.drained or self.progress.drain_sent):
            self.work.drain_is_ours = False  # someone has lifted an earlier one
        return reading

    async def stage(self) -> None:
        if not self.work.is_staged:
            await self._guard.record(self.work, "stage")
            image = await self._image()
            await self._guard.await_bandwidth(self.work, image.path.stat().st_size)
            async with self._context.upload_slots:
                await self._send("stage", lambda lease: self._driver.stage(image, lease))
            self.work.is_staged = True

    async def drain(self) -> None:
        """Drain the switch, and wait until its traffic has gone."""
        await self._guard.record(self.work, "drain")
        await self._set_drain(True, "drain")
        await self._await_empty()

    def _is_empty(self, reading: SwitchReading) -> bool:
        carried = self.progress.before.gbps if self.progress.before else None
        idle = max(self._settings.idle_gbps, (carried or 0.0) * _IDLE_SHARE)
        return reading.drained and reading.gbps is not None and reading.gbps <= idle

    async def _await_empty(self) -> None:
        work, clock, deadline = self.work, self._clock, self._settings.deadlines.drain
        began, idle_since, problem = clock.now(), None, "its traffic can't be measured"
        while idle_since or not clock.overdue(began, deadline):
            await clock.rest(began, 0)
            try:
                reading = await self.read()
            except NoAnswerError as error:
                idle_since, problem = None, str(error)
                continue
            if self._is_empty(reading):
                idle_since = idle_since or clock.now()
                if clock.overdue(idle_since, *_IDLE_FOR):
                    return await self._guard.record(work, "drain", reading, "empty")
            else:
                idle_since = None
                if reading.gbps is not None:
                    problem = f"it still carries {reading.gbps:.3g} Gbit/s"
                problem = problem if reading.drained else "it does not show the drain"
        raise SiteError(f"its drain did not empty it in {format_duration(deadline)}: {problem}")

    async def restart(self) -> None:
        """Restart the switch into the new image, and wait until it runs that."""
        if not self.progress.activations:
            await self._guard.record(self.work, "restart")
            image = await self._image()
            await self._send("arm", lambda lease: self._driver.arm(image, lease))
            await self._send_restart()
        while problem := await self._await_new_version():
            if not (isinstance(problem, NoAnswerError) and await self._guard.is_outage()):
                raise problem
            note = "other switches of its fabric are silent too, so it is waited for"
            await self._guard.record(self.work, "restart", note=note)

    async def _send_restart(self) -> None:
        image, progress = await self._image(), self.progress

        async def restart(lease: Lease) -> None:
            try:
                await self._driver.restart(image, lease)
                progress.acknowledged = True
            except NoAnswerError as error:  # a switch that is going down often can't answer
                progress.restart_error = str(error)
            except DeviceError as error:
                raise SiteError(f"it was not restarted: {error}") from None

        await self._send("restart", restart)
        await self._guard.record(self.work, "restart")

    async def _await_new_version(self) -> DeviceError | None:
        """Return None once the switch runs the image, and otherwise what is wrong."""
        progress, clock, wanted = self.progress, self._clock, self.work.image.expect[OS][0]
        typical, deadline = self._settings.times.restart, self._settings.deadlines.restart
        problem: DeviceError = NoAnswerError("it did not come back from its restart")
        heard_at = clock.now()
        async for _ in clock.polls(clock.now(), 0, deadline):
            reading = None
            sent_at, has_restarted = progress.activated_at or 0.0, False
            try:
                reading = await self.read()
            except (IdentityError, LoginError):
                raise
            except DeviceError as error:  # while it boots, it may answer anything
                problem = NoAnswerError(f"it did not come back from its restart: {error}")
                if not progress.seen_down:
                    progress.seen_down = True
                    await self._guard.record(self.work, "restart")
                is_silent = clock.overdue(heard_at, *_RESEND_AFTER)
                is_unsent = is_silent and clock.overdue(sent_at, 2 * typical)
            else:
                heard_at = clock.now()
                if reading.runs(self.work.image):
                    return None
                if reading.uptime is not None:
                    has_restarted = reading.uptime < clock.since(sent_at)
                elif progress.seen_down:
                    has_restarted = clock.overdue(sent_at, typical)
                what = "it came back on" if has_restarted else "after its restart it still runs"
                problem = DeviceError(f"{what} {reading.version}, and not {wanted}")
                if not (has_restarted or progress.seen_down or progress.acknowledged):
                    problem = SiteError(
                        f"it did not restart: {progress.restart_error or 'no reply'}"
                    )
                is_unsent = not progress.seen_down and clock.overdue(sent_at, *_RESEND_AFTER)
            if has_restarted:
                break
            if is_unsent and not progress.acknowledged and progress.activations < _MOST_RESTARTS:
                if reading and self.work.switch.plane and not self._is_empty(reading):
                    self._require_drain(reading)
                    continue
                await self._send_restart()
                return await self._await_new_version()
        return problem

    async def verify(self, trays_off: Callable[[], Awaitable[float]] | None = None) -> None:
        """Wait until its version, links and sessions are right in two readings in a row."""
        clock, before, problem, was_right = self._clock, self.progress.before, None, False
        assert before  # it is stored before any drain or restart
        began = clock.now()
        while was_right or not clock.overdue(began, self._settings.deadlines.verify):
            try:
                allowance = await trays_off() if trays_off else 0.0
                reading = await self.read()
                problem = reading.missing_since(before, allowance)
                if not reading.runs(self.work.image):
                    problem = f"it runs {reading.version}"
                if self.work.switch.plane and not reading.drained:
                    await self._set_drain(True, "verify")  # the restart lost it
            except (IdentityError, LoginError):
                raise
            except DeviceError as error:
                problem = str(error)
                began = clock.now() if await self._guard.is_outage() else began
            if was_right and not problem:
                return
            was_right = not problem
            await clock.rest(began, 0)
        raise DeviceError(f"it failed verification: {problem}")

    async def undrain(self) -> None:
        await self._guard.record(self.work, "undrain")
        await self._set_drain(False, "undrain")
        async for _ in self._clock.polls(self._clock.now(), 0, self._settings.deadlines.drain):
            with suppress(NoAnswerError):
                if not (reading := await self.read()).drained:
                    self.work.drain_is_ours = False
                    return await self._guard.record(self.work, "undrain", reading, "undrained")
        raise SiteError("it is still drained, though it was told not to be")

    async def _set_drain(self, is_drained: bool, phase: str) -> None:
        action = "drain" if is_drained else "undrain"
        send = self._driver.drain if is_drained else self._driver.undrain
        await self._with_retries(lambda: self._send(action, send))
        await self._guard.record(self.work, phase)  # that the command has ended

    async def _with_retries(self, work: Callable[[], Awaitable[T]]) -> T:
        began = self._clock.now()
        for _ in range(_READS - 1):
            with suppress(NoAnswerError):
                return await work()
            await self._clock.rest(began, 0)
        return await work()

    async def _send(self, action: str, send: Callable[[Lease], Awaitable[None]]) -> None:
        """Journal an action as the driver sends it. After a halt, it is sent again.

        A repeated restart is not, since its caller must first read the switch once more.
        """
        until, progress = 0.0, self.progress
        needs_empty = action in ("arm", "restart") and self.work.switch.plane
        was_halted = False

        async def lease() -> float:
            nonlocal until, was_halted
            if until < time.monotonic() + 1:
                if needs_empty and not progress.activations:
                    await self._confirm_still_empty(was_halted)
                elif action == "drain" and was_halted and not progress.activations:
                    await self._confirm_other_planes()
                was_halted = False
                if action in ("drain", "undrain") and self.work.switch.platform == "command":
                    seconds = self._clock.real_timeout(self._settings.deadlines.drain)
                    progress.command_ends_by = self._clock.now() + seconds
                progress.drain_sent |= action == "drain"
                until = await self._guard.journal(self.work, action)
                self.work.drain_is_ours |= action == "drain"
                progress.armed |= action == "arm"
                if action == "restart":
                    progress.activations += 1
                    progress.activated_at = self._clock.now()
            return until

        while True:
            try:
                if action == "stage":  # which may take long, and is safe to cut short
                    return await send(lease)
                with self._guard.uninterrupted():
                    return await send(lease)
            except HaltedError:
                await self._guard.await_end_of_halt()
                if action == "restart" and progress.activations:
                    return None
                was_halted = True
            except LeaseExpiredError:
                continue
            finally:
                progress.command_ends_by = None

    async def _confirm_still_empty(self, has_waited: bool) -> None:
        """Read a spine just before its restart. After any wait, read the other planes again too."""
        try:
            reading = await self._with_retries(self.read)
        except NoAnswerError as error:  # which the caller would take for a restart's silence
            raise SiteError(str(error)) from None
        self._require_drain(reading)
        if not self._is_empty(reading):
            has_waited = True
            await self._await_empty()
        if has_waited:
            await self._confirm_other_planes()

    def _require_drain(self, reading: SwitchReading) -> None:
        if not reading.drained:
            self.work.drain_is_ours = False
            raise SiteError("someone has lifted our drain")

    async def _confirm_other_planes(self) -> None:
        if not self.progress.is_out_already and (why := await self._guard.why_not_this_plane()):
            raise SiteError(why[0])

    async def _image(self) -> SwitchImage:
        context, image = self._context, self.work.image
        path = await asyncio.to_thread(context.store.path_of, image)
        url = f"{(context.access.site.image_url or '').rstrip('/')}/{image.sha256}"
        return SwitchImage(image, path, url)
