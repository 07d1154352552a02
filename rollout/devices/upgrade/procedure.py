"""The order of things, for each device and for the pod as a whole."""

from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

import structlog

from rollout.devices.errors import (
    BadPackageError,
    DeviceError,
    HaltedError,
    LoginError,
    NoAnswerError,
    UnsupportedDeviceError,
)
from rollout.devices.upgrade import capability_checks, checks, flashing, health, power
from rollout.devices.upgrade.device_upgrade import AbandonedError, Setting, Unit
from rollout.devices.upgrade.hooks import Subject
from rollout.devices.upgrade.phase_runner import Crew
from rollout.devices.upgrade.verifying import note_health, verify
from rollout.model.errors import UnsupportedError
from rollout.model.platform import Kind
from rollout.model.progress import DeviceStep, Progress
from rollout.model.states import Phase

log = structlog.get_logger()

_NOT_TRIED = "it was not tried"
_HOOKS_OF_A_BOOT = ("before_power_on", "after_boot")


class Procedure:
    def __init__(
        self, crew: Crew, setting: Setting, units: list[Unit], left_out: Mapping[str, str]
    ) -> None:
        """`left_out` names the devices that are not ours to touch, and why."""
        self._crew = crew
        self._tally, self._phase = crew.tally, crew.phase
        self._setting = setting
        self._units = units
        self._left_out = left_out

    async def run(self) -> None:
        if self._phase is Phase.FLASH:
            await self._give_up_if_banned()
        units = [unit for unit in self._units if unit.progress.error is None]
        await self._crew.run([*map(self._device, units), self._through_halts(self._pod)])

    async def _through_halts(self, work: Callable[[], Awaitable[None]]) -> None:
        """A halt may last for days, so the work begins again from its progress, with new looks."""
        while True:
            try:
                return await work()
            except HaltedError:
                await self._setting.warden.await_end_of_halt()
                await self._give_up_if_banned()

    async def _give_up_if_banned(self) -> None:
        """Once anything is armed, finishing is safer than leaving the pod half done."""
        tally = self._tally
        if tally.pod.drained and (banned := await self._setting.warden.ban()):
            has_begun = tally.pod.hooked or any(device.touched for device in tally.devices)
            tally.pod.error = tally.pod.error or (None if has_begun else banned)
            self._crew.changed()

    async def _pod(self) -> None:
        tally, pod, crew = self._tally, self._tally.pod, self._crew
        if self._phase in (Phase.CHECK, Phase.STAGE):
            return
        runs_commands = pod.drained and not (self._setting.keeps_power or self._setting.pod_trains)
        subject = Subject(self._setting, pod, None, self._pod_values)
        try:
            if not pod.opened and await crew.until(lambda: tally.reached(DeviceStep.CHECKED)):
                if runs_commands:
                    await subject.health_before()
                    await subject.hook("after_drain")
                pod.opened = True
                crew.changed()
            if self._phase is Phase.VERIFY and not pod.cleared:
                is_inspected = self._setting.only_inspects and pod.suspect
                pod.cleared = await self._clear(subject if runs_commands or is_inspected else None)
        except DeviceError as error:
            log.warning("the pod failed", error=str(error))
            pod.error = str(error)

    async def _clear(self, subject: Subject | None) -> bool:
        tally = self._tally
        if not await self._crew.until(lambda: tally.reached(DeviceStep.VERIFIED)):
            return False
        verified = [unit for unit in self._units if _is_verified(unit.progress)]
        clusters = Counter(u.progress.cluster_uuid for u in verified if u.progress.cluster_uuid)
        if clusters and not tally.pod.cluster_uuid:
            tally.pod.cluster_uuid = clusters.most_common(1)[0][0]
        for unit in verified:
            if stranger := self._in_another_cluster(unit):
                self._fail(unit, DeviceError(stranger))
        if not await self._crew.until(lambda: tally.reached(DeviceStep.VERIFIED)):
            return False
        if subject:
            await subject.health_after()
        if subject and not self._setting.only_inspects:
            await subject.hook("burn_in")
        return True

    def _pod_values(self) -> dict[str, str]:
        """The nodes that are still in the running: once some are verified, only those."""
        step = DeviceStep.VERIFIED if self._phase is Phase.VERIFY else DeviceStep.CHECKED
        good = [u.device for u in self._units if not u.progress.error and u.progress.step >= step]
        return {"nodes": ",".join(device.node for device in good if device.node)}

    def _in_another_cluster(self, unit: Unit) -> str | None:
        ours, its = self._tally.pod.cluster_uuid, unit.progress.cluster_uuid
        return (
            f"its GPUs are in the cluster {its}, not {ours}"
            if ours and its and ours != its
            else None
        )

    async def _device(self, unit: Unit) -> None:
        structlog.contextvars.bind_contextvars(device=unit.device.name)
        try:
            await self._through_halts(lambda: self._steps(unit))
        except AbandonedError:
            log.debug("left as it is, since its pod can't be upgraded")
        except UnsupportedError as error:
            self._fail(unit, UnsupportedDeviceError(str(error)))
        except DeviceError as error:
            self._fail(unit, error)

    def _fail(self, unit: Unit, error: DeviceError) -> None:
        name, progress = unit.device.name, unit.progress
        log.warning("device failed", device=name, error=str(error))
        progress.error, progress.login_refused = str(error), isinstance(error, LoginError)
        self._setting.warden.tell("device_failed", unit.device, reason=str(error))
        if isinstance(error, BadPackageError):
            self._setting.warden.raise_alarm(f"{name} refused the package: {error}", True)
        elif isinstance(error, LoginError):
            self._setting.warden.raise_alarm(f"{name} can't be logged in to: {error}", False)
        elif isinstance(error, UnsupportedDeviceError) and progress.attempted:
            self._setting.warden.raise_alarm(f"{name}: {error}", False)
        unit.changed()
        self._crew.changed()

    def _arrive(self, unit: Unit, step: DeviceStep) -> None:
        unit.progress.step = step
        unit.progress.reached_at[step] = unit.clock.now()
        unit.changed()
        self._crew.changed()

    def _subject(self, unit: Unit) -> Subject | None:
        device = unit.device
        is_ours = unit.progress.drained or (self._setting.only_inspects and unit.progress.suspect)
        if device.kind is not Kind.COMPUTE or self._setting.keeps_power or not is_ours:
            return None
        values = {"device": device.name, "node": device.node or "", "bmc_address": device.bmc}
        values |= {"os_address": device.os or "", "nodes": device.node or ""}
        return Subject(self._setting, unit.progress, device, lambda: values)

    async def _steps(self, unit: Unit) -> None:
        progress, subject = unit.progress, self._subject(unit)
        if progress.step < DeviceStep.CHECKED:
            if reason := self._left_out.get(unit.device.name):
                raise DeviceError(reason)
            await checks.check(unit)
            await self._check_for_restart(unit)
            # Once a switch has restarted, it is too late to see how things were.
            if progress.drained and not any(switch.power for switch in self._tally.switches):
                if not progress.ran:
                    await note_health(unit)
                if subject and progress.powered_on:
                    await subject.health_before()
            elif progress.has_work and progress.powered_on and not progress.suspect:
                # Not for the faults: a check that can't be made should stop it before the drain.
                await unit.patiently(lambda: health.os_faults(unit))
                progress.cluster_uuid = None
            self._arrive(unit, DeviceStep.CHECKED)
        if not unit.link.is_known:
            await _discover_midway(unit)
        if self._phase is Phase.STAGE:
            await flashing.stage(unit)
            unit.changed()
        if self._phase in (Phase.CHECK, Phase.STAGE):
            return

        is_shelf = unit.device.kind is Kind.POWER
        if progress.drained and progress.step < DeviceStep.ARMED:
            await self._await_turn(unit)
            await flashing.arm(unit)
            self._arrive(unit, DeviceStep.ARMED)
        if self._phase is Phase.FLASH and not is_shelf:
            return  # no power is cut until the pod is known to be able to come back
        if progress.drained and progress.step < DeviceStep.ACTIVATED and not is_shelf:
            await self._activate(unit, subject)
            progress.activated_at = unit.clock.now()
            self._arrive(unit, DeviceStep.ACTIVATED)
        if progress.step < DeviceStep.VERIFIED:
            await verify(unit)
            if progress.cluster_uuid and self._setting.peers:
                self._tally.pod.cluster_uuid = await health.cluster_of_peers(unit)
            if stranger := self._in_another_cluster(unit):
                raise DeviceError(stranger)
            if subject:
                await subject.health_after()
            self._arrive(unit, DeviceStep.VERIFIED)

    async def _check_for_restart(self, unit: Unit) -> None:
        """A tray with nothing new is restarted with its switches, so that must be possible too."""
        progress, switches = unit.progress, self._tally.switches
        if progress.kind is not Kind.COMPUTE or progress.needs_power_cycle:
            return
        await self._crew.until(lambda: all(s.step >= DeviceStep.CHECKED for s in switches))
        if any(switch.needs_power_cycle for switch in switches):
            await capability_checks.with_discovery(
                unit, lambda is_fresh: capability_checks.confirm_power(unit, is_fresh)
            )

    async def _await_turn(self, unit: Unit) -> None:
        """Shelves go first, one at a time in a rack: whether their output holds is not known."""
        shelves = [u for u in self._units if u.device.kind is Kind.POWER]
        rack = [u for u in shelves if u.device.rack == unit.device.rack] if unit in shelves else []
        before_it = rack[: rack.index(unit)] if rack else shelves

        def is_clear() -> bool:
            checked = all(u.progress.error or u.progress.step >= DeviceStep.CHECKED for u in rack)
            settled = all(u.progress.error or _is_verified(u.progress) for u in before_it)
            return self._tally.pod.opened and checked and settled

        if not await self._crew.until(is_clear) and not unit.progress.writes:
            raise AbandonedError
        # One that can't be read may be down, or still being written.
        failed = [u for u in rack if u.progress.error and u.device.excluded is None]
        if failed and unit.progress.needed and not unit.progress.writes:
            cause = min(failed, key=lambda u: (u.progress.error or "").startswith(_NOT_TRIED))
            raise DeviceError(f"{_NOT_TRIED}, since {cause.device.name} failed in its rack")

    async def _activate(self, unit: Unit, subject: Subject | None) -> None:
        progress, switches = unit.progress, self._tally.switches
        is_tray = unit.device.kind is Kind.COMPUTE
        # A tray must boot after its switches, even if it has nothing new itself.
        progress.needs_power_cycle |= is_tray and any(s.needs_power_cycle for s in switches)
        if not progress.has_work:
            return
        while True:
            if self._tally.doomed and not power.has_begun(unit):
                raise AbandonedError
            if progress.round and not all(map(unit.is_written, unit.due)):
                await flashing.look_afresh(unit)
                await flashing.arm(unit)
            await self._restart(unit, subject)
            if unit.is_in_last_round:
                return
            await verify(unit, only=unit.due)
            progress.begin_next_round(_HOOKS_OF_A_BOOT)
            unit.changed()

    async def _restart(self, unit: Unit, subject: Subject | None) -> None:
        """Activate the images of one round."""
        progress, switches = unit.progress, self._tally.switches
        if not progress.needs_power_cycle:
            await power.reset_controllers(unit, unit.due, "reset")
        elif progress.kind is not Kind.COMPUTE:
            await power.cycle(unit)
        else:
            await power.power_off(unit)
            if progress.needed:
                await power.cycle(unit)
            if unit.is_in_last_round:
                await self._crew.until(
                    lambda: all(s.step >= DeviceStep.ACTIVATED for s in switches)
                )
            await power.power_off_again(unit)
            if subject:
                await subject.hook("before_power_on")
            await power.power_on(unit)
            if subject:
                await subject.hook("after_boot")


async def _discover_midway(unit: Unit) -> None:
    """For a device that was checked by a release without discovery. It may be restarting."""
    deadline = unit.platform.deadlines.restart
    async for _ in unit.clock.polls(unit.clock.now(), 0, deadline):
        with suppress(NoAnswerError):
            await unit.link.discover()
            return
    await unit.link.discover()


def _is_verified(progress: Progress) -> bool:
    return progress.error is None and progress.step is DeviceStep.VERIFIED
