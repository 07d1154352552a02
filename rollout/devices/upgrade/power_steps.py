"""Carry out one power action: read the device, send the request, and wait for the result."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import Enum, auto

import structlog

from rollout.devices.drivers.tasks import as_unsupported
from rollout.devices.errors import DeviceError, NoAnswerError, RefusedError
from rollout.devices.transport.http import JsonApi, Resource, dig, text_at
from rollout.devices.upgrade.device_upgrade import DeviceUpgrade, make_undo
from rollout.model.progress import PowerAction, Uptime
from rollout.model.values import format_duration

log = structlog.get_logger()

# Real BMCs sometimes refuse or ignore a power request once. Some refuse for ever, so retries are
# few.
_ATTEMPTS = 3
# How long a request may seem to have had no effect before it is sent again. It is long, because a
# device can go on answering for a while after it has accepted a restart.
_RESEND_AFTER = 120.0
# Real seconds, so that a busy worker on a fast emulated site does not resend too soon.
_LEAST_REAL_WAIT = 2.0
# If nothing shows a restart, it is assumed to be over after this many times its usual time. The
# margin is wide, since going on too soon would act on a device that has yet to restart.
_UNSEEN_SLACK = 2.0
_NO_TIME = ("0000-", "1970-01-01T00:00:00")  # LastResetTime on a BMC that doesn't track it


class Effect(Enum):
    """A poll shows that a power action has had no effect, is under way, or is done."""

    NOTHING = auto()
    UNDER_WAY = auto()
    DONE = auto()


@dataclass(frozen=True)
class Step:
    """A step describes one power action: what to send, and how to tell that it has worked."""

    name: str  # its key in the device's progress
    goal: str  # completes the message "it did not ..."
    api: JsonApi
    uri: str
    requests: tuple[Resource, ...]  # by attempt; the last is used from then on
    poll: Callable[[], Awaitable[Effect]]
    before_sending: Callable[[], Awaitable[Uptime | None]]
    typical: float
    deadline: float
    repeatable: bool  # it may be sent again even after the device has accepted it
    confirmations: int = 1  # how many polls in a row must show that it is done


@dataclass
class Restart:
    """A restart is a power action that is proved by the controller's uptime.

    An answer alone proves nothing, since it may come from before the restart.
    """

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
            poll=self._poll,
            before_sending=self._before_sending,
            typical=self.typical,
            deadline=self.upgrade.platform.deadlines.restart,
            repeatable=False,
            confirmations=2,  # a BMC can answer, and then drop out again
        )
        await drive(self.upgrade, step)

    async def _before_sending(self) -> Uptime:
        await self.confirm()
        return await self._uptime()

    async def _poll(self) -> Effect:
        action = self.upgrade.progress.power.get(self.name)
        if action is None or not self._has_restarted(action, await self._uptime()):
            return Effect.NOTHING
        return Effect.DONE if await self.is_back() else Effect.UNDER_WAY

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
        """Return whether the controller has restarted since the action, by the best evidence.

        A device's clock may be months out, so it is only ever compared with itself.
        """
        before, clock = action.uptime, self.upgrade.clock
        if before and before.seconds is not None and now.seconds is not None:
            return now.seconds < max(before.seconds, clock.since(before.read_at))
        if before and before.version and now.version not in (None, before.version):
            return True
        is_overdue = clock.overdue(action.sent_at, self.typical * _UNSEEN_SLACK, _LEAST_REAL_WAIT)
        if before and before.last_reset and now.last_reset:
            # Some controllers give the same time after every restart.
            is_evident = action.acknowledged and action.seen_down and is_overdue
            return now.last_reset != before.last_reset or is_evident
        # A short outage can fall between two polls. Verification catches a restart that never was.
        return action.seen_down or (action.acknowledged and is_overdue)


async def drive(upgrade: DeviceUpgrade, step: Step) -> None:
    """Send a power action if it is needed, and poll until it is done or its deadline passes."""
    clock, power = upgrade.clock, upgrade.progress.power
    action = power.get(step.name) or PowerAction(sent_at=clock.now())
    problem = None
    confirmations = 0
    while not action.done:
        if action.attempts or problem:
            is_timed = action.attempts and not _must_be_seen_down(action)
            await clock.rest(action.sent_at, step.typical if is_timed else 0)
        is_last_poll = clock.overdue(action.sent_at, step.deadline)
        try:
            seen = await step.poll()
            confirmations = confirmations + 1 if seen is Effect.DONE else 0
            if confirmations == step.confirmations:
                break
            if confirmations:
                continue
            problem = "it is still starting up"
            if seen is Effect.NOTHING:
                problem = action.refusal or "the request had no effect"
                if _may_send(upgrade, step, action):
                    await _send(upgrade, step, action)
                    continue
        except (NoAnswerError, RefusedError) as error:
            confirmations = 0
            action.seen_down |= action.attempts > 0 and isinstance(error, NoAnswerError)
            problem = str(error)
        if is_last_poll:
            raise DeviceError(
                f"it did not {step.goal} in {format_duration(step.deadline)}: {problem}"
            )
    action.done = True
    power[step.name] = action
    upgrade.changed()


def _must_be_seen_down(action: PowerAction) -> bool:
    """Return whether only the device's silence can show its restart, since it has no uptime."""
    return bool(action.uptime and action.uptime.seconds is None and not action.seen_down)


def _may_send(upgrade: DeviceUpgrade, step: Step, action: PowerAction) -> bool:
    if not action.attempts:
        return True
    waited = upgrade.clock.overdue(action.sent_at, _RESEND_AFTER, _LEAST_REAL_WAIT)
    return waited and action.attempts < _ATTEMPTS and (step.repeatable or not action.acknowledged)


async def _send(upgrade: DeviceUpgrade, step: Step, action: PowerAction) -> None:
    request = step.requests[min(action.attempts, len(step.requests) - 1)]
    uptime = await step.before_sending()

    def record_attempt() -> Callable[[], None]:
        undo = make_undo(action, upgrade.progress.power, step.name)
        action.attempts += 1
        action.sent_at = upgrade.clock.now()
        action.seen_down, action.refusal, action.uptime = False, None, uptime
        upgrade.progress.power[step.name] = action
        return undo

    async with upgrade.sending(
        f"{step.name}: {request.get('ResetType', 'NVOS')}", record_attempt
    ) as lease:
        action.sent_at = upgrade.clock.now()  # the journal may have kept us waiting
        try:
            await step.api.post(step.uri, request, lease)
            action.acknowledged = True
        except (NoAnswerError, RefusedError) as error:
            log.warning("a power action failed", action=step.name, error=str(error))
            action.refusal = str(error)
            if isinstance(error, RefusedError) and action.attempts >= len(step.requests):
                _give_up_if_final(step, action, error)


def _give_up_if_final(step: Step, action: PowerAction, error: RefusedError) -> None:
    """Raise if a refusal is final. It had no effect, so there is nothing to wait for."""
    if mismatch := as_unsupported(error):
        raise mismatch
    if action.attempts >= _ATTEMPTS and not action.acknowledged:
        raise DeviceError(f"it did not {step.goal}: it refused {_ATTEMPTS} times: {error}")
