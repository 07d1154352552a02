"""Driving one power action: look first, send, and end only when the device shows the result."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import Enum, auto

import structlog

from rollout.devices.drivers.tasks import as_misfit
from rollout.devices.errors import DeviceError, NoAnswerError, RefusedError
from rollout.devices.transport.http import JsonApi, Resource, dig, text_at
from rollout.devices.upgrade.device_upgrade import DeviceUpgrade, taking_back
from rollout.model.progress import PowerAction, Uptime
from rollout.model.values import format_duration

log = structlog.get_logger()

_ATTEMPTS = 3
# How long a request may seem to have done nothing before it is sent again.
_PATIENCE = 120.0
_LEAST_REAL_PATIENCE = 2.0
# A restart that nothing shows is taken to be over after this many times its usual time.
_UNSEEN_SLACK = 2.0
_NO_TIME = ("0000-", "1970-01-01T00:00:00")  # what a LastResetTime that is not kept says


class Seen(Enum):
    NOTHING = auto()
    UNDER_WAY = auto()
    DONE = auto()


@dataclass(frozen=True)
class Step:
    name: str
    goal: str
    api: JsonApi
    uri: str
    requests: tuple[Resource, ...]  # by attempt; the last is used from then on
    look: Callable[[], Awaitable[Seen]]
    before_sending: Callable[[], Awaitable[Uptime | None]]
    typical: float
    deadline: float
    repeatable: bool  # even after the device said yes
    good_looks: int = 1


@dataclass
class Restart:
    """An answer proves nothing, since it may come from before the restart. The uptime does."""

    upgrade: DeviceUpgrade
    name: str
    manager: str
    is_back: Callable[[], Awaitable[bool]]
    confirm: Callable[[], Awaitable[None]]
    typical: float

    async def drive(self, goal: str, api: JsonApi, uri: str, request: Resource) -> None:
        step = Step(
            name=self.name,
            goal=goal,
            api=api,
            uri=uri,
            requests=(request,),
            look=self._look,
            before_sending=self._before_sending,
            typical=self.typical,
            deadline=self.upgrade.platform.deadlines.restart,
            repeatable=False,
            good_looks=2,  # a BMC can answer, and then drop out again
        )
        await drive(self.upgrade, step)

    async def _before_sending(self) -> Uptime:
        await self.confirm()
        return await self._uptime()

    async def _look(self) -> Seen:
        action = self.upgrade.progress.power.get(self.name)
        if action is None or not self._has_restarted(action, await self._uptime()):
            return Seen.NOTHING
        return Seen.DONE if await self.is_back() else Seen.UNDER_WAY

    async def _uptime(self) -> Uptime:
        read_at = self.upgrade.clock.now()
        manager = await self.upgrade.redfish.get(self.manager)
        seconds = dig(manager, "Oem", "Nvidia", "UptimeSeconds")
        last_reset = text_at(manager, "LastResetTime")
        return Uptime(
            read_at=read_at,
            seconds=seconds if isinstance(seconds, int | float) else None,
            last_reset=None if (last_reset or "").startswith(_NO_TIME) else last_reset,
            version=text_at(manager, "FirmwareVersion"),
        )

    def _has_restarted(self, action: PowerAction, now: Uptime) -> bool:
        """A device's clock may be months out, so it is only ever compared with itself."""
        before, clock = action.uptime, self.upgrade.clock
        if before and before.seconds is not None and now.seconds is not None:
            return now.seconds < max(before.seconds, clock.since(before.read_at))
        if before and before.version and now.version not in (None, before.version):
            return True
        is_overdue = clock.overdue(
            action.sent_at, self.typical * _UNSEEN_SLACK, _LEAST_REAL_PATIENCE
        )
        if before and before.last_reset and now.last_reset:
            # Some controllers give the same time after every restart.
            is_evident = action.acknowledged and action.seen_down and is_overdue
            return now.last_reset != before.last_reset or is_evident
        # A short outage can fall between two looks. Verification catches a restart that never was.
        return action.seen_down or (action.acknowledged and is_overdue)


async def drive(upgrade: DeviceUpgrade, step: Step) -> None:
    clock, power = upgrade.clock, upgrade.progress.power
    action = power.get(step.name) or PowerAction(sent_at=clock.now())
    trouble = None
    good_looks = 0
    while not action.done:
        if action.attempts or trouble:
            is_timed = action.attempts and not _must_be_seen_down(action)
            await clock.rest(action.sent_at, step.typical if is_timed else 0)
        last_look = clock.overdue(action.sent_at, step.deadline)
        try:
            seen = await step.look()
            good_looks = good_looks + 1 if seen is Seen.DONE else 0
            if good_looks == step.good_looks:
                break
            if good_looks:
                continue
            trouble = "it is still on its way"
            if seen is Seen.NOTHING:
                trouble = action.refusal or "the request had no effect"
                if _may_send(upgrade, step, action):
                    await _send(upgrade, step, action)
                    continue
        except (NoAnswerError, RefusedError) as error:
            good_looks = 0
            action.seen_down |= action.attempts > 0 and isinstance(error, NoAnswerError)
            trouble = str(error)
        if last_look:
            raise DeviceError(
                f"it did not {step.goal} in {format_duration(step.deadline)}: {trouble}"
            )
    action.done = True
    power[step.name] = action
    upgrade.changed()


def _must_be_seen_down(action: PowerAction) -> bool:
    """Without an uptime, its silence may be all that shows a restart."""
    return bool(action.uptime and action.uptime.seconds is None and not action.seen_down)


def _may_send(upgrade: DeviceUpgrade, step: Step, action: PowerAction) -> bool:
    if not action.attempts:
        return True
    waited = upgrade.clock.overdue(action.sent_at, _PATIENCE, _LEAST_REAL_PATIENCE)
    return waited and action.attempts < _ATTEMPTS and (step.repeatable or not action.acknowledged)


async def _send(upgrade: DeviceUpgrade, step: Step, action: PowerAction) -> None:
    request = step.requests[min(action.attempts, len(step.requests) - 1)]
    uptime = await step.before_sending()

    def note() -> Callable[[], None]:
        take_back = taking_back(action, upgrade.progress.power, step.name)
        action.attempts += 1
        action.sent_at = upgrade.clock.now()
        action.seen_down, action.refusal, action.uptime = False, None, uptime
        upgrade.progress.power[step.name] = action
        return take_back

    async with upgrade.sending(f"{step.name}: {request.get('ResetType', 'NVOS')}", note) as lease:
        try:
            await step.api.post(step.uri, request, lease)
            action.acknowledged = True
        except (NoAnswerError, RefusedError) as error:
            log.warning("a power action failed", action=step.name, error=str(error))
            action.refusal = str(error)
            if isinstance(error, RefusedError) and action.attempts >= len(step.requests):
                _give_up_if_final(step, action, error)


def _give_up_if_final(step: Step, action: PowerAction, error: RefusedError) -> None:
    """A refusal had no effect, so there is nothing to wait for."""
    if misfit := as_misfit(error):
        raise misfit
    if action.attempts >= _ATTEMPTS and not action.acknowledged:
        raise DeviceError(f"it did not {step.goal}: it refused {_ATTEMPTS} times: {error}")
