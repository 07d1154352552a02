"""Run one phase of a pod's upgrade on all of its devices.

The pod's workflow runs one activity for each phase, and those that work on devices run a
`Procedure`. It starts one task for each device and one for the pod's own hooks. Each device goes
through the same steps (`Procedure._run_steps`):

- Check: confirm its identity, and find which images it needs (`checks`).
- Stage: if the policy opts in, write its inactive slots while jobs still run (`flashing`).
- Arm: once the pod is drained and checked again, write the rest and arm it all (`flashing`).
- Activate: power cycle it. Compute trays boot only after their switches are up (`power`).
- Verify: read every version back, and check its health (`verifying`).

A pod's leaf switches restart meanwhile, in a workflow of their own (`switch_procedures`).

A stepping stone, or a power cycle in the profile's order, repeats the last three in one outage.

Once the pod is out of service, a phase ends as soon as the switches and enough trays are through it
(`phase_runner`). Slower trays carry on in the next phase. A device that raises `DeviceError` is
marked as failed, and the others go on unless the pod can no longer be upgraded. Each failure gets a
cause, and a device that is silent is first compared with others (`silence`).

A worker may die at any line, so every step starts from the device's stored `Progress` and reads the
device before it acts. Each upload and power action is journalled before it is sent
(`DeviceUpgrade.sending`). The scheduler and the database are reached only through a `Guard`.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

import structlog

from rollout.devices.errors import (
    BadPackageError,
    DeviceError,
    ExcludedError,
    HaltedError,
    LoginError,
    NoAnswerError,
    SiteError,
    UnsupportedDeviceError,
)
from rollout.devices.upgrade import capability_checks, checks, flashing, health, power
from rollout.devices.upgrade.device_upgrade import AbandonedError, DeviceUpgrade, PhaseContext
from rollout.devices.upgrade.hooks import SiteCommands
from rollout.devices.upgrade.phase_runner import PhaseRunner
from rollout.devices.upgrade.silence import Silence, SilenceWatch
from rollout.devices.upgrade.verifying import record_health, verify
from rollout.model.errors import UnsupportedError
from rollout.model.platform import Kind
from rollout.model.progress import LOGIN_REFUSED, DeviceStep, Progress
from rollout.model.states import Cause, Phase

log = structlog.get_logger()

_NOT_TRIED = "it was not tried"
# These hooks run again for each power cycle, where a device needs more than one.
_BOOT_HOOKS = ("before_power_on", "after_boot")


class Procedure:
    """A procedure runs one phase for one pod.

    `left_out` names the devices that must not be touched, and says why.
    """

    def __init__(
        self,
        runner: PhaseRunner,
        context: PhaseContext,
        upgrades: list[DeviceUpgrade],
        left_out: Mapping[str, str],
    ) -> None:
        self._runner = runner
        self._summary, self._phase = runner.summary, runner.phase
        self._context = context
        self._upgrades = upgrades
        self._left_out = left_out
        self._silence = SilenceWatch(context, upgrades)

    async def run(self) -> None:
        """Run the phase until it is over. The results are left in each device's progress."""
        if self._phase is Phase.FLASH:
            await self._give_up_if_banned()
        upgrades = [upgrade for upgrade in self._upgrades if upgrade.progress.error is None]
        watching = asyncio.create_task(self._silence.run())
        try:
            await self._runner.run(
                [*map(self._run_device, upgrades), self._resuming_after_halts(self._run_pod)]
            )
        finally:
            watching.cancel()
            await asyncio.gather(watching, return_exceptions=True)

    async def _resuming_after_halts(self, work: Callable[[], Awaitable[None]]) -> None:
        """Run `work`, and if a halt stops it, run it again once the halt is lifted.

        A halt may last for days, so the work restarts from its progress and reads the device again.
        """
        while True:
            try:
                return await work()
            except HaltedError:
                await self._context.guard.await_end_of_halt()
                await self._give_up_if_banned()

    async def _give_up_if_banned(self) -> None:
        """Fail the pod if its bundle is banned and nothing on it has been changed yet.

        Once anything is armed, finishing is safer than leaving the pod half done.
        """
        summary = self._summary
        if summary.pod.drained and (banned := await self._context.guard.ban()):
            has_begun = summary.pod.hooked or any(device.touched for device in summary.devices)
            if not has_begun:
                summary.pod.fail(banned, Cause.SITE)
            self._runner.changed()

    async def _run_pod(self) -> None:
        """Run the pod-wide hooks and checks, before the first write and after verification."""
        summary, pod, runner = self._summary, self._summary.pod, self._runner
        if self._phase in (Phase.CHECK, Phase.STAGE):
            return
        runs_commands = pod.drained and not (self._context.keeps_power or self._context.pod_trains)
        commands = SiteCommands(self._context, pod, None, self._pod_values)
        try:
            # A leaf's links are counted first, while every tray is still on.
            is_checked = await self._await_leaves(DeviceStep.CHECKED) and not pod.opened
            if is_checked and await runner.until(lambda: summary.reached(DeviceStep.CHECKED)):
                if runs_commands:
                    await commands.health_before()
                    await commands.hook("after_drain")
                pod.opened = True
                runner.changed()
            if self._phase is Phase.VERIFY and not pod.cleared:
                is_inspected = self._context.only_inspects and pod.suspect
                pod.cleared = await self._run_final_checks(
                    commands if runs_commands or is_inspected else None
                )
        except DeviceError as error:
            log.warning("the pod failed", error=str(error))
            was_written = any(device.attempted for device in summary.devices)
            pod.fail(str(error), self._cause(error, was_written, pod.suspect))

    async def _await_leaves(self, step: DeviceStep) -> bool:
        """Wait until the pod's Ethernet switches have reached a step, or the pod has failed."""
        return await self._runner.until(lambda: self._summary.leaves >= step)

    async def _run_final_checks(self, commands: SiteCommands | None) -> bool:
        """Run the pod-wide checks that come before release. Return False if the pod fails first."""
        summary = self._summary
        if not await self._runner.until(lambda: summary.reached(DeviceStep.VERIFIED)):
            return False
        verified = [upgrade for upgrade in self._upgrades if _is_verified(upgrade.progress)]
        clusters = Counter(u.progress.cluster_uuid for u in verified if u.progress.cluster_uuid)
        if clusters and not summary.pod.cluster_uuid:
            summary.pod.cluster_uuid = clusters.most_common(1)[0][0]
        for upgrade in verified:
            if mismatch := self._in_another_cluster(upgrade):
                self._fail(upgrade, DeviceError(mismatch))
        if not await self._runner.until(lambda: summary.reached(DeviceStep.VERIFIED)):
            return False
        if not await self._await_leaves(DeviceStep.VERIFIED):
            return False
        if commands:
            await commands.health_after()
        if commands and not self._context.only_inspects:
            await commands.hook("burn_in")
        return True

    def _pod_values(self) -> dict[str, str]:
        """Give the pod's commands the nodes that have passed their check, or later verification."""
        step = DeviceStep.VERIFIED if self._phase is Phase.VERIFY else DeviceStep.CHECKED
        good = [
            u.device for u in self._upgrades if not u.progress.error and u.progress.step >= step
        ]
        return {"nodes": ",".join(device.node for device in good if device.node)}

    def _in_another_cluster(self, upgrade: DeviceUpgrade) -> str | None:
        """Describe the mismatch if a tray's NVLink cluster is not its pod's."""
        ours, its = self._summary.pod.cluster_uuid, upgrade.progress.cluster_uuid
        return (
            f"its GPUs are in the cluster {its}, not {ours}"
            if ours and its and ours != its
            else None
        )

    async def _run_device(self, upgrade: DeviceUpgrade) -> None:
        """Run one device's steps, and record its failure if it has one."""
        structlog.contextvars.bind_contextvars(device=upgrade.device.name)
        while True:
            try:
                return await self._resuming_after_halts(lambda: self._run_steps(upgrade))
            except AbandonedError:
                log.debug("left as it is, since its pod can't be upgraded")
                return None
            except UnsupportedError as error:
                return self._fail(upgrade, UnsupportedDeviceError(str(error)))
            except DeviceError as error:
                is_silent = upgrade.redfish.silent_since and not isinstance(error, ExcludedError)
                found = await self._silence.judge(upgrade) if is_silent else Silence.ALONE
                if found is Silence.ALONE:
                    return self._fail(upgrade, error)
                if found is not Silence.OUTAGE:
                    return self._fail(upgrade, SiteError(f"its whole rack is silent; {error}"))
                upgrade.redfish.silent_since = None

    def _cause(self, error: DeviceError, was_written: bool, is_suspect: bool) -> Cause:
        """Put a failure down to the site, the device or the firmware."""
        if isinstance(error, BadPackageError):
            return Cause.FIRMWARE
        if isinstance(error, SiteError):
            return Cause.SITE
        was_healthy = not is_suspect or self._context.blames_suspects
        is_evidence = was_written and was_healthy and not isinstance(error, ExcludedError)
        return Cause.FIRMWARE if is_evidence else Cause.DEVICE

    def _fail(self, upgrade: DeviceUpgrade, error: DeviceError) -> None:
        """Mark a device as failed, and stop the rollout if other pods would fail the same way."""
        name, progress = upgrade.device.name, upgrade.progress
        cause = self._cause(error, progress.attempted or bool(progress.writes), progress.suspect)
        log.warning("device failed", device=name, error=str(error), cause=cause.value)
        progress.fail(str(error), cause)
        progress.login_refused = isinstance(error, LoginError)
        self._context.guard.record_event(
            "device_failed", upgrade.device, reason=str(error), cause=cause
        )
        if isinstance(error, BadPackageError):
            self._context.guard.raise_alarm(f"{name} refused the package: {error}", True)
        elif isinstance(error, LoginError):
            self._context.guard.raise_alarm(f"{name} {LOGIN_REFUSED}: {error}", False)
        elif isinstance(error, UnsupportedDeviceError) and progress.attempted:
            self._context.guard.raise_alarm(f"{name}: {error}", False)
        upgrade.changed()
        self._runner.changed()

    def _record_step(self, upgrade: DeviceUpgrade, step: DeviceStep) -> None:
        upgrade.progress.step = step
        upgrade.progress.reached_at[step] = upgrade.clock.now()
        upgrade.changed()
        self._runner.changed()

    def _commands_for(self, upgrade: DeviceUpgrade) -> SiteCommands | None:
        """Return what runs the site's commands for this tray, or None if none apply to it."""
        device = upgrade.device
        is_ours = upgrade.progress.drained or (
            self._context.only_inspects and upgrade.progress.suspect
        )
        if device.kind is not Kind.COMPUTE or self._context.keeps_power or not is_ours:
            return None
        values = {"device": device.name, "node": device.node or "", "bmc_address": device.bmc}
        values |= {"os_address": device.os or "", "nodes": device.node or ""}
        return SiteCommands(self._context, upgrade.progress, device, lambda: values)

    async def _run_steps(self, upgrade: DeviceUpgrade) -> None:
        """Take one device from its recorded step to as far as this phase allows."""
        progress, commands = upgrade.progress, self._commands_for(upgrade)
        if progress.step < DeviceStep.CHECKED:
            if reason := self._left_out.get(upgrade.device.name):
                raise DeviceError(reason)
            await checks.check(upgrade)
            await self._check_for_restart(upgrade)
            # Once a switch has restarted, it is too late to see how things were.
            if progress.drained and not any(switch.power for switch in self._summary.switches):
                if not progress.ran:
                    await record_health(upgrade)
                if commands and progress.powered_on:
                    await commands.health_before()
            elif progress.has_work and progress.powered_on and not progress.suspect:
                # The result is unused. A check that can't run should fail before the drain.
                await upgrade.with_retries(lambda: health.os_faults(upgrade))
                progress.cluster_uuid = None
            self._record_step(upgrade, DeviceStep.CHECKED)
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
            while is_shelf and not upgrade.is_in_last_round:  # it activates each image itself
                progress.begin_next_round(())
                await flashing.refresh_slots(upgrade)
                await flashing.arm(upgrade)
            self._record_step(upgrade, DeviceStep.ARMED)
        if self._phase is Phase.FLASH and not is_shelf:
            return  # no power is cut until the pod is known to be able to come back
        if progress.drained and progress.step < DeviceStep.ACTIVATED and not is_shelf:
            await self._activate(upgrade, commands)
            progress.activated_at = upgrade.clock.now()
            self._record_step(upgrade, DeviceStep.ACTIVATED)
        if progress.step < DeviceStep.VERIFIED:
            await self._await_network(upgrade)
            await verify(upgrade)
            if progress.cluster_uuid and self._context.peers:
                self._summary.pod.cluster_uuid = await health.cluster_of_peers(upgrade)
            if mismatch := self._in_another_cluster(upgrade):
                raise DeviceError(mismatch)
            if commands:
                await commands.health_after()
            self._record_step(upgrade, DeviceStep.VERIFIED)

    async def _check_for_restart(self, upgrade: DeviceUpgrade) -> None:
        """Confirm that a tray can be power cycled if its switches will be.

        A tray is restarted with its switches even if it gets no new firmware itself.
        """
        progress, switches = upgrade.progress, self._summary.switches
        if progress.kind is not Kind.COMPUTE or progress.needs_power_cycle:
            return
        await self._runner.until(lambda: all(s.step >= DeviceStep.CHECKED for s in switches))
        if any(switch.needs_power_cycle for switch in switches):
            await capability_checks.with_discovery(
                upgrade, lambda is_fresh: capability_checks.confirm_power(upgrade, is_fresh)
            )

    async def _await_turn(self, upgrade: DeviceUpgrade) -> None:
        """Wait until this device may be written.

        Power shelves go first, and one at a time in each rack, because it is not known whether a
        shelf keeps supplying power during its update.
        """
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
            return self._summary.pod.opened and checked and settled

        if not await self._runner.until(is_clear) and not upgrade.progress.writes:
            raise AbandonedError
        # A failed shelf may be down or still being written, so the rest of its rack is left alone.
        failed = [u for u in rack if u.progress.error and u.device.excluded is None]
        if failed and upgrade.progress.needed and not upgrade.progress.writes:
            cause = min(failed, key=lambda u: (u.progress.error or "").startswith(_NOT_TRIED))
            raise DeviceError(f"{_NOT_TRIED}, since {cause.device.name} failed in its rack")

    async def _activate(self, upgrade: DeviceUpgrade, commands: SiteCommands | None) -> None:
        """Activate the armed images, writing and activating any further rounds in turn."""
        progress, switches = upgrade.progress, self._summary.switches
        is_tray = upgrade.device.kind is Kind.COMPUTE
        # A tray must boot after its switches, even if it has nothing new itself.
        progress.needs_power_cycle |= is_tray and any(s.needs_power_cycle for s in switches)
        if not progress.has_work:
            return
        while True:
            if self._summary.has_failed and not power.has_begun(upgrade):
                raise AbandonedError
            if progress.round and not all(map(upgrade.is_written, upgrade.due)):
                await flashing.refresh_slots(upgrade)
                await flashing.arm(upgrade)
            await self._restart(upgrade, commands)
            if upgrade.is_in_last_round:
                return
            await verify(upgrade, only=upgrade.due)
            progress.begin_next_round(_BOOT_HOOKS)
            upgrade.changed()

    async def _restart(self, upgrade: DeviceUpgrade, commands: SiteCommands | None) -> None:
        """Activate the images of one round."""
        progress, switches = upgrade.progress, self._summary.switches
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
            if commands:
                await commands.hook("before_power_on")
            await power.power_on(upgrade)
            if commands:
                await self._await_network(upgrade)
                await commands.hook("after_boot")

    async def _await_network(self, upgrade: DeviceUpgrade) -> None:
        """Wait until a compute tray's leaves are up, since its checks and hooks may need them."""
        progress = upgrade.progress
        if progress.kind is Kind.COMPUTE and self._summary.leaves < DeviceStep.ACTIVATED:
            await self._await_leaves(DeviceStep.ACTIVATED)
            if progress.activated_at:  # its deadline for verifying runs from here
                progress.activated_at = upgrade.clock.now() - upgrade.clock.to_real(
                    upgrade.platform.times.verify
                )


async def _discover_midway(upgrade: DeviceUpgrade) -> None:
    """Discover a device in the middle of an upgrade, waiting for it if it is restarting.

    This is needed only if an older version of rollout, which had no discovery, checked the device.
    """
    deadline = upgrade.platform.deadlines.restart
    async for _ in upgrade.clock.polls(upgrade.clock.now(), 0, deadline):
        with suppress(NoAnswerError):
            await upgrade.link.discover()
            return
    await upgrade.link.discover()


def _is_verified(progress: Progress) -> bool:
    return progress.error is None and progress.step is DeviceStep.VERIFIED
