"""Tell a dead device from a dead network, and wait out the second.

Other devices are the control. When a device stops answering, we ask its rack and a few untouched
devices elsewhere in its fabric:

- If its rack answers, the fault is the device's own, or its new firmware's.
- If untouched devices are silent too, the fault is the site's. The upgrade waits, and no deadline
  runs.
- If only its rack is silent, and all of that has just been upgraded, we can't tell. The devices
  fail at their deadlines, and the bundle is not blamed.
"""

import asyncio
from collections.abc import Sequence
from enum import Enum, auto

from rollout.devices.upgrade.device_upgrade import DeviceUpgrade, PhaseContext
from rollout.model.device import Device
from rollout.model.text import some

# Simulated seconds between looks at the controls. Each normally costs one request.
_LOOK_EVERY = 60.0
# Real seconds. A fast emulated clock must not flood the controls, nor a slow one delay our return.
_REAL_BOUNDS = (0.5, 15.0)


class Silence(Enum):
    """Says who else is silent when a device is."""

    ALONE = auto()
    UPGRADED_RACK = auto()
    UNTOUCHED_RACK = auto()  # before anything in its pod was changed, so the pod is just blocked
    OUTAGE = auto()


class SilenceWatch:
    """A watch judges the silences of one pod's devices during one phase."""

    def __init__(self, context: PhaseContext, upgrades: Sequence[DeviceUpgrade]) -> None:
        self._context, self._upgrades = context, upgrades
        self._one_at_a_time = asyncio.Lock()
        self._judged: dict[str, tuple[float, Silence]] = {}  # by rack
        shortest, longest = _REAL_BOUNDS
        self._interval = min(max(context.clock.to_real(_LOOK_EVERY), shortest), longest)

    async def run(self) -> None:
        """Notice an outage long before any deadline, so that the rollout stops admitting pods."""
        while True:
            looked_at = self._context.clock.now()
            await asyncio.sleep(self._interval)
            silent = [u for u in self._upgrades if u.redfish.silent_since and not u.progress.error]
            last_heard = max(u.redfish.heard_at for u in self._upgrades)
            # A device that has finished asks nothing more, so its last answer may stay the latest.
            if not any(max(u.redfish.silent_since or 0, looked_at) > last_heard for u in silent):
                continue
            async with self._one_at_a_time:
                _, controls = await self._context.guard.controls()
                devices = [*controls, *(u.device for u in self._upgrades)]
                if controls and not await self._any_answers(devices):
                    await self._wait_out(devices)

    async def judge(self, upgrade: DeviceUpgrade) -> Silence:
        """Find out who else is silent. For an outage, return only once it is over."""
        rack, asked_at = upgrade.device.rack, self._context.clock.now()
        async with self._one_at_a_time:
            if upgrade.progress.heard_again_at > (upgrade.redfish.silent_since or asked_at):
                return Silence.OUTAGE
            judged_at, found = self._judged.get(rack, (0.0, Silence.ALONE))
            if judged_at < asked_at:
                found = await self._judge_rack(rack)
                self._judged[rack] = self._context.clock.now(), found
            return found

    async def _judge_rack(self, rack: str) -> Silence:
        own = [u for u in self._upgrades if u.device.rack == rack]
        neighbours, controls = await self._context.guard.controls()
        in_rack = [u.device for u in own] + [d for d in neighbours if d.rack == rack]
        if await self._any_answers(in_rack):
            return Silence.ALONE
        if controls and not await self._any_answers(controls):
            return await self._wait_out([*controls, *in_rack])
        # A device that had failed before any write says nothing by being silent now.
        own = (
            [u for u in own if u.progress.error is None or u.progress.writes]
            if self._is_touched()
            else own
        )
        others = [d for d in neighbours if d.rack == rack and d.serial and d.excluded is None]
        if len(own) + len(others) == 1:
            return Silence.ALONE if controls or not self._is_touched() else Silence.UPGRADED_RACK
        # With nothing else to ask, only a restart can have put new firmware to work.
        if not others and all((u.progress.writes and controls) or u.was_restarted for u in own):
            return Silence.UPGRADED_RACK
        if controls and not self._is_touched():
            return Silence.UNTOUCHED_RACK
        return await self._wait_out(in_rack, is_one_rack=True)

    async def _wait_out(self, devices: Sequence[Device], is_one_rack: bool = False) -> Silence:
        """Report a site fault until one of these devices answers, and restart the deadlines.

        An abort ends the wait if the pod is unchanged, or if one rack may never answer again.
        """
        context, names = self._context, sorted(device.name for device in devices)
        reason = f"the BMC network seems to be down: none of {some(names, 3)} answers"
        began = min(filter(None, (u.redfish.silent_since for u in self._upgrades)), default=None)
        with context.guard.site_fault(reason, began):
            while not await self._any_answers(devices):
                is_touched = self._is_touched()
                if (is_one_rack or not is_touched) and await context.guard.is_called_off():
                    return Silence.UPGRADED_RACK if is_touched else Silence.UNTOUCHED_RACK
                await asyncio.sleep(self._interval)
        for upgrade in self._upgrades:
            upgrade.progress.heard_again_at = context.clock.now()
            for action in upgrade.progress.power.values():
                action.seen_down &= action.acknowledged  # that silence proved no restart
            upgrade.changed()
        return Silence.OUTAGE

    def _is_touched(self) -> bool:
        return any(upgrade.progress.touched for upgrade in self._upgrades)

    async def _any_answers(self, devices: Sequence[Device]) -> bool:
        """Ask the first device, which nearly always answers, and only then the rest."""
        answers = self._context.access.answers
        return await answers(devices[0]) or any(await asyncio.gather(*map(answers, devices[1:])))
