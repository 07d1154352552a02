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
from rollout.devices.upgrade.device_upgrade import AbandonedError, DeviceUpgrade, PhaseContext
from rollout.devices.upgrade.hooks import Subject
from rollout.devices.upgrade.phase_runner import PhaseRunner
from rollout.devices.upgrade.verifying import record_health, verify
from rollout.model.errors import UnsupportedError
from rollout.model.platform import Kind
from rollout.model.progress import DeviceStep, Progress
from rollout.model.states import Phase

log = structlog.get_logger()

_NOT_TRIED = "it was not tried"
_HOOKS_OF_A_BOOT = ("before_power_on", "after_boot")


class Procedure:
    def __init__(
        self,
        runner: PhaseRunner,
        context: PhaseContext,
        upgrades: list[DeviceUpgrade],
        left_out: Mapping[str, str],
    ) -> None:
        """`left_out` names the devices that are not ours to touch, and why."""
        self._runner = runner
        self._tally, self._phase = runner.tally, runner.phase
        self._context = context
        self._upgrades = upgrades
        self._left_out = left_out

    async def run(self) -> None:
        if self._phase is Phase.FLASH:
            await self._give_up_if_banned()
        upgrades = [upgrade for upgrade in self._upgrades if upgrade.progress.error is None]
        await self._runner.run([*map(self._device, upgrades), self._through_halts(self._pod)])

    async def _through_halts(self, work: Callable[[], Awaitable[None]]) -> None:
        """A halt may last for days, so the work begins again from its progress, with new looks."""
        while True:
            try:
                return await work()
            except HaltedError:
                await self._context.guard.await_end_of_halt()
                await self._give_up_if_banned()

    async def _give_up_if_banned(self) -> None:
        """Once anything is armed, finishing is safer than leaving the pod half done."""
        tally = self._tally
        if tally.pod.drained and (banned := await self._context.guard.ban()):
            has_begun = tally.pod.hooked or any(device.touched for device in tally.devices)
            tally.pod.error = tally.pod.error or (None if has_begun else banned)
            self._runner.changed()

    async def _pod(self) -> None:
        tally, pod, runner = self._tally, self._tally.pod, self._runner
        if self._phase in (Phase.CHECK, Phase.STAGE):
            return
        runs_commands = pod.drained and not (self._context.keeps_power or self._context.pod_trains)
        subject = Subject(self._context, pod, None, self._pod_values)
        try:
            if not pod.opened and await runner.until(lambda: tally.reached(DeviceStep.CHECKED)):
                if runs_commands:
                    await subject.health_before()
                    await subject.hook("after_drain")
                pod.opened = True
                runner.changed()
            if self._phase is Phase.VERIFY and not pod.cleared:
                is_inspected = self._context.only_inspects and pod.suspect
                pod.cleared = await self._clear(subject if runs_commands or is_inspected else None)
        except DeviceError as error:
            log.warning("the pod failed", error=str(error))
            pod.error = str(error)

    async def _clear(self, subject: Subject | None) -> bool:
        tally = self._tally
        if not await self._runner.until(lambda: tally.reached(DeviceStep.VERIFIED)):
            return False
        verified = [upgrade for upgrade in self._upgrades if _is_verified(upgrade.progress)]
        clusters = Counter(u.progress.cluster_uuid for u in verified if u.progress.cluster_uuid)
        if clusters and not tally.pod.cluster_uuid:
            tally.pod.cluster_uuid = clusters.most_common(1)[0][0]
        for upgrade in verified:
            if stranger := self._in_another_cluster(upgrade):
                self._fail(upgrade, DeviceError(stranger))
        if not await self._runner.until(lambda: tally.reached(DeviceStep.VERIFIED)):
            return False
        if subject:
            await subject.health_after()
        if subject and not self._context.only_inspects:
            await subject.hook("burn_in")
        return True

    def _pod_values(self) -> dict[str, str]:
        """The nodes that are still in the running: once some are verified, only those."""
        step = DeviceStep.VERIFIED if self._phase is Phase.VERIFY else DeviceStep.CHECKED
        good = [
            u.device for u in self._upgrades if not u.progress.error and u.progress.step >= step
        ]
        return {"nodes": ",".join(device.node for device in good if device.node)}

    def _in_another_cluster(self, upgrade: DeviceUpgrade) -> str | None:
        ours, its = self._tally.pod.cluster_uuid, upgrade.progress.cluster_uuid
        return (
            f"its GPUs are in the cluster {its}, not {ours}"
            if ours and its and ours != its
            else None
        )

    async def _device(self, upgrade: DeviceUpgrade) -> None:
        structlog.contextvars.bind_contextvars(device=upgrade.device.name)
        try:
            await self._through_halts(lambda: self._steps(upgrade))
        except AbandonedError:
            log.debug("left as it is, since its pod can't be upgraded")
        except UnsupportedError as error:
            self._fail(upgrade, UnsupportedDeviceError(str(error)))
        except DeviceError as error:
            self._fail(upgrade, error)

    def _fail(self, upgrade: DeviceUpgrade, error: DeviceError) -> None:
        name, progress = upgrade.device.name, upgrade.progress
        log.warning("device failed", device=name, error=str(error))
        progress.error, progress.login_refused = str(error), isinstance(error, LoginError)
        self._context.guard.tell("device_failed", upgrade.device, reason=str(error))
        if isinstance(error, BadPackageError):
            self._context.guard.raise_alarm(f"{name} refused the package: {error}", True)
        elif isinstance(error, LoginError):
            self._context.guard.raise_alarm(f"{name} can't be logged in to: {error}", False)
        elif isinstance(error, UnsupportedDeviceError) and progress.attempted:
            self._context.guard.raise_alarm(f"{name}: {error}", False)
        upgrade.changed()
        self._runner.changed()

    def _arrive(self, upgrade: DeviceUpgrade, step: DeviceStep) -> None:
        upgrade.progress.step = step
        upgrade.progress.reached_at[step] = upgrade.clock.now()
        upgrade.changed()
        self._runner.changed()

    def _subject(self, upgrade: DeviceUpgrade) -> Subject | None:
        device = upgrade.device
        is_ours = upgrade.progress.drained or (
            self._context.only_inspects and upgrade.progress.suspect
        )
        if device.kind is not Kind.COMPUTE or self._context.keeps_power or not is_ours:
            return None
        values = {"device": device.name, "node": device.node or "", "bmc_address": device.bmc}
        values |= {"os_address": device.os or "", "nodes": device.node or ""}
        return Subject(self._context, upgrade.progress, device, lambda: values)

    async def _steps(self, upgrade: DeviceUpgrade) -> None:
        progress, subject = upgrade.progress, self._subject(upgrade)
        if progress.step < DeviceStep.CHECKED:
            if reason := self._left_out.get(upgrade.device.name):
                raise DeviceError(reason)
            await checks.check(upgrade)
            await self._check_for_restart(upgrade)
            # Once a switch has restarted, it is too late to see how things were.
            if progress.drained and not any(switch.power for switch in self._tally.switches):
                if not progress.ran:
                    await record_health(upgrade)
                if subject and progress.powered_on:
                    await subject.health_before()
            elif progress.has_work and progress.powered_on and not progress.suspect:
                # Not for the faults: a check that can't be made should stop it before the drain.
                await upgrade.with_retries(lambda: health.os_faults(upgrade))
                progress.cluster_uuid = None
            self._arrive(upgrade, DeviceStep.CHECKED)
        if not upgrade.link.is_known:
            await _discover_midway(upgrade)
        if self._phase is Phase.STAGE:
            await flashing.stage(upgrade)
            upgrade.changed()
        if self._phase in (Phase.CHECK, Phase.STAGE):
            return

        is_shelf = upgrade.device.kind is Kind.POWER
        if progress.drained and progress.step < DeviceStep.ARMED:
            await self._await_turn(upgrade)
            await flashing.arm(upgrade)
            self._arrive(upgrade, DeviceStep.ARMED)
        if self._phase is Phase.FLASH and not is_shelf:
            return  # no power is cut until the pod is known to be able to come back
        if progress.drained and progress.step < DeviceStep.ACTIVATED and not is_shelf:
            await self._activate(upgrade, subject)
            progress.activated_at = upgrade.clock.now()
            self._arrive(upgrade, DeviceStep.ACTIVATED)
        if progress.step < DeviceStep.VERIFIED:
            await verify(upgrade)
            if progress.cluster_uuid and self._context.peers:
                self._tally.pod.cluster_uuid = await health.cluster_of_peers(upgrade)
            if stranger := self._in_another_cluster(upgrade):
                raise DeviceError(stranger)
            if subject:
                await subject.health_after()
            self._arrive(upgrade, DeviceStep.VERIFIED)

    async def _check_for_restart(self, upgrade: DeviceUpgrade) -> None:
        """A tray with nothing new is restarted with its switches, so that must be possible too."""
        progress, switches = upgrade.progress, self._tally.switches
        if progress.kind is not Kind.COMPUTE or progress.needs_power_cycle:
            return
        await self._runner.until(lambda: all(s.step >= DeviceStep.CHECKED for s in switches))
        if any(switch.needs_power_cycle for switch in switches):
            await capability_checks.with_discovery(
                upgrade, lambda is_fresh: capability_checks.confirm_power(upgrade, is_fresh)
            )

    async def _await_turn(self, upgrade: DeviceUpgrade) -> None:
        """Shelves go first, one at a time in a rack: whether their output holds is not known."""
        shelves = [u for u in self._upgrades if u.device.kind is Kind.POWER]
        rack = (
            [u for u in shelves if u.device.rack == upgrade.device.rack]
            if upgrade in shelves
            else []
        )
        before_it = rack[: rack.index(upgrade)] if rack else shelves

        def is_clear() -> bool:
            checked = all(u.progress.error or u.progress.step >= DeviceStep.CHECKED for u in rack)
            settled = all(u.progress.error or _is_verified(u.progress) for u in before_it)
            return self._tally.pod.opened and checked and settled

        if not await self._runner.until(is_clear) and not upgrade.progress.writes:
            raise AbandonedError
        # One that can't be read may be down, or still being written.
        failed = [u for u in rack if u.progress.error and u.device.excluded is None]
        if failed and upgrade.progress.needed and not upgrade.progress.writes:
            cause = min(failed, key=lambda u: (u.progress.error or "").startswith(_NOT_TRIED))
            raise DeviceError(f"{_NOT_TRIED}, since {cause.device.name} failed in its rack")

    async def _activate(self, upgrade: DeviceUpgrade, subject: Subject | None) -> None:
        progress, switches = upgrade.progress, self._tally.switches
        is_tray = upgrade.device.kind is Kind.COMPUTE
        # A tray must boot after its switches, even if it has nothing new itself.
        progress.needs_power_cycle |= is_tray and any(s.needs_power_cycle for s in switches)
        if not progress.has_work:
            return
        while True:
            if self._tally.doomed and not power.has_begun(upgrade):
                raise AbandonedError
            if progress.round and not all(map(upgrade.is_written, upgrade.due)):
                await flashing.look_afresh(upgrade)
                await flashing.arm(upgrade)
            await self._restart(upgrade, subject)
            if upgrade.is_in_last_round:
                return
            await verify(upgrade, only=upgrade.due)
            progress.begin_next_round(_HOOKS_OF_A_BOOT)
            upgrade.changed()

    async def _restart(self, upgrade: DeviceUpgrade, subject: Subject | None) -> None:
        """Activate the images of one round."""
        progress, switches = upgrade.progress, self._tally.switches
        if not progress.needs_power_cycle:
            await power.reset_controllers(upgrade, upgrade.due, "reset")
        elif progress.kind is not Kind.COMPUTE:
            await power.cycle(upgrade)
        else:
            await power.power_off(upgrade)
            if progress.needed:
                await power.cycle(upgrade)
            if upgrade.is_in_last_round:
                await self._runner.until(
                    lambda: all(s.step >= DeviceStep.ACTIVATED for s in switches)
                )
            await power.power_off_again(upgrade)
            if subject:
                await subject.hook("before_power_on")
            await power.power_on(upgrade)
            if subject:
                await subject.hook("after_boot")


async def _discover_midway(upgrade: DeviceUpgrade) -> None:
    """For a device that was checked by a release without discovery. It may be restarting."""
    deadline = upgrade.platform.deadlines.restart
    async for _ in upgrade.clock.polls(upgrade.clock.now(), 0, deadline):
        with suppress(NoAnswerError):
            await upgrade.link.discover()
            return
    await upgrade.link.discover()


def _is_verified(progress: Progress) -> bool:
    return progress.error is None and progress.step is DeviceStep.VERIFIED
