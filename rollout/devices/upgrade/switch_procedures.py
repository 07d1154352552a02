"""Run the procedures for Ethernet switches: staging, a plane of spines, and some pods' leaves.

A spine is drained, restarted, verified and undrained, while jobs use the other planes. Those are
read before the drain and again before the restart. A spine that fails after its restart stays
drained, and any earlier failure lifts the drain.

A leaf can't be drained, so it restarts while its pods are out. They wait for it (`procedure`).
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

import structlog

from rollout.devices.errors import DeviceError, SiteError
from rollout.devices.upgrade.switch_upgrade import SwitchContext, SwitchUpgrade
from rollout.model.ethernet import PodsOfLeaves, SwitchWork
from rollout.model.states import Cause, PodStep

log = structlog.get_logger()

Step = Callable[[SwitchUpgrade], Awaitable[None]]


class SwitchProcedure:
    """A procedure works on one batch of switches. Their results are left in the journal."""

    def __init__(self, context: SwitchContext, batch: Iterable[SwitchWork]) -> None:
        self._guard, self._clock = context.guard, context.clock
        self._upgrades = [SwitchUpgrade(context, work) for work in batch]

    async def prepare(self) -> None:
        """Check the switches, and stage those that need the image."""

        async def stage(upgrade: SwitchUpgrade) -> None:
            await self._check(upgrade)
            if not upgrade.is_over:
                await self._guard.record(upgrade.work, "stage")
                await self._conclude(upgrade, PodStep.READY)

        await self._each(self._upgrades, stage)

    async def upgrade_leaves(self) -> None:
        await self._each(self._upgrades, self._upgrade_leaf)

    async def upgrade_plane(self) -> None:
        begun = [u for u in self._upgrades if u.progress.activations or u.progress.verified]
        fresh = [upgrade for upgrade in self._upgrades if upgrade not in begun]
        await _together([self._each(begun, self._finish_spine), self._begin_plane(fresh)])

    async def _begin_plane(self, spines: list[SwitchUpgrade]) -> None:
        await self._each(spines, self._record_before)
        # One that is out of service already needs no other plane's consent.
        failed = [spine for spine in spines if spine.progress.is_out_already]
        sound = [spine for spine in spines if spine not in failed]

        async def take_sound() -> None:
            await self._admit(sound)
            await self._each(sound, SwitchUpgrade.drain)
            await self._admit(sound)
            await self._each(sound, self._finish_spine)

        async def take_failed(spine: SwitchUpgrade) -> None:
            await spine.drain()
            await self._finish_spine(spine)

        await _together([take_sound(), self._each(failed, take_failed)])

    async def _admit(self, spines: list[SwitchUpgrade]) -> None:
        """Hand these spines back, as we found them, if their plane may not go now."""
        if all(spine.is_over for spine in spines):
            return
        if refusal := await self._guard.why_not_this_plane():

            async def hand_back(spine: SwitchUpgrade) -> None:
                if spine.work.drain_is_ours:
                    await spine.undrain()
                await self._guard.hand_back(spine.work, *refusal)
                spine.is_over = True

            await self._each(spines, hand_back)

    async def _finish_spine(self, spine: SwitchUpgrade) -> None:
        if not spine.progress.verified:
            await self._restart_if_needed(spine)
            await spine.verify()
            await self._record_verified(spine)
        await spine.undrain()
        await self._conclude(spine, PodStep.UPGRADED)

    async def _upgrade_leaf(self, leaf: SwitchUpgrade) -> None:
        if not leaf.progress.activations:
            await self._record_before(leaf)
            if leaf.is_over:
                return
            if obstacle := (await self._until(lambda p: p.obstacle or p.are_drained)).obstacle:
                raise SiteError(obstacle)
        if not leaf.progress.verified:  # after that, its pods may be back in service
            await self._restart_if_needed(leaf)

        async def trays_off() -> float:
            return (await self._guard.pods()).trays_off

        pods = await self._until(lambda pods: pods.have_booted)
        await leaf.verify(trays_off)
        await self._record_verified(leaf)
        if pods.have_late_trays:
            # Its pods may go back, but a link that stays down could be hiding behind a late tray.
            await self._guard.conclude(leaf.work, PodStep.FINISHING)
            await self._until(lambda pods: not pods.have_late_trays)
            await leaf.verify(trays_off)
        await self._conclude(leaf, PodStep.UPGRADED)

    async def _check(self, upgrade: SwitchUpgrade) -> None:
        """Read a switch, and either stage it or find that it needs nothing."""
        work, reading = upgrade.work, await upgrade.check()
        await self._guard.record(work, "check", reading)
        if not reading.runs(work.image):
            await upgrade.stage()
        elif not (work.has_failed or work.drain_is_ours):
            await self._conclude(upgrade, PodStep.UPGRADED)

    async def _record_before(self, upgrade: SwitchUpgrade) -> None:
        """Check a switch once more, and store the reading that it must get back to."""
        await self._check(upgrade)
        if not upgrade.is_over:
            reading = await upgrade.check()  # a second one, since some drivers need two for a rate
            progress = upgrade.progress
            progress.before = progress.before or reading
            is_old_drain = reading.drained and (progress.is_out_already or not progress.drain_sent)
            progress.is_out_already = upgrade.work.has_failed and is_old_drain
            event = "out_already" if progress.is_out_already else None
            await self._guard.record(upgrade.work, "check", event=event)

    async def _restart_if_needed(self, upgrade: SwitchUpgrade) -> None:
        reading = upgrade.last_reading
        if upgrade.progress.activations or not (reading and reading.runs(upgrade.work.image)):
            await upgrade.restart()
        await self._guard.record(upgrade.work, "verify", upgrade.last_reading)

    async def _record_verified(self, upgrade: SwitchUpgrade) -> None:
        upgrade.progress.verified = True
        await self._guard.record(upgrade.work, "verify", upgrade.last_reading, "verified")

    async def _until(self, condition: Callable[[PodsOfLeaves], object]) -> PodsOfLeaves:
        while not condition(pods := await self._guard.pods()):
            await self._clock.rest(self._clock.now(), 0)
        return pods

    async def _each(self, upgrades: list[SwitchUpgrade], step: Step) -> None:
        """Run a step on those of these switches that have no result, and record its failures."""

        async def run(upgrade: SwitchUpgrade) -> None:
            try:
                await step(upgrade)
            except DeviceError as error:
                log.warning("switch failed", switch=upgrade.work.switch.name, error=str(error))
                await self._fail(upgrade, error)

        await _together(run(upgrade) for upgrade in upgrades if not upgrade.is_over)

    async def _fail(self, upgrade: SwitchUpgrade, error: DeviceError) -> None:
        """Quarantine a switch that may be unsound. Leave any other as we found it, blocked."""
        work, progress, reason = upgrade.work, upgrade.progress, str(error)
        is_evidence = progress.activations and not work.has_failed
        cause = Cause.FIRMWARE if is_evidence else Cause.DEVICE
        cause = Cause.SITE if isinstance(error, SiteError) else cause
        is_unsound = bool(progress.activations or work.has_failed)
        # One that failed earlier may have been put back in service since.
        was_in_service = progress.drain_sent and not progress.is_out_already
        if work.drain_is_ours and not progress.activations and (was_in_service or not is_unsound):
            try:
                await upgrade.undrain()
                reason += ". The drain was lifted"
            except DeviceError as stuck:
                with suppress(DeviceError):  # the drain may never have been set
                    work.drain_is_ours = (await upgrade.read()).drained
                if work.drain_is_ours:
                    is_unsound = True
                    reason += f". Its drain could not be lifted: {stuck}"
        if progress.armed and not progress.activations:
            reason += ". It will boot the new image at its next restart"
        if upgrade.last_reading and (is_unsound or progress.drain_sent):
            await self._guard.record(work, "verify", upgrade.last_reading)
        step = PodStep.QUARANTINED if is_unsound else PodStep.BLOCKED
        await self._conclude(upgrade, step, reason, cause)

    async def _conclude(
        self,
        upgrade: SwitchUpgrade,
        step: PodStep,
        reason: str | None = None,
        cause: Cause | None = None,
    ) -> None:
        await self._guard.conclude(upgrade.work, step, reason, cause)
        upgrade.is_over = True


async def _together(work: Iterable[Awaitable[None]]) -> None:
    """Run these side by side. If one raises, cancel the rest and raise its own error."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
