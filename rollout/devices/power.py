"""Power actions. Each looks first, and ends only when the device shows the result."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import Enum, auto

import structlog

from rollout.devices.checks import (
    confirm_identity,
    refuse_if_found_off,
    refuse_if_leaking,
    wait_until_idle,
)
from rollout.devices.errors import DeviceError, NoAnswerError, RefusedError
from rollout.devices.redfish import Resource, dig, text_at
from rollout.devices.unit import Unit
from rollout.model.platform import Kind
from rollout.model.progress import PowerAction, Uptime
from rollout.model.values import format_duration

log = structlog.get_logger()

_ATTEMPTS = 3
# How long a request may seem to have done nothing before it is sent again.
_PATIENCE = 120.0
_LEAST_REAL_PATIENCE = 2.0


class _Seen(Enum):
    NOTHING = auto()
    UNDER_WAY = auto()
    DONE = auto()


@dataclass(frozen=True)
class _Step:
    name: str
    goal: str
    uri: str
    reset_types: tuple[str, ...]  # by attempt; the last is used from then on
    look: Callable[[], Awaitable[_Seen]]
    before_sending: Callable[[], Awaitable[None]]
    typical: float
    deadline: float
    repeatable: bool  # even after the device said yes


def is_booted(unit: Unit, system: Resource) -> bool:
    state = text_at(system, "BootProgress", "LastState")
    on = text_at(system, "PowerState") == "On"
    return on and (not unit.dialect.booted or state in unit.dialect.booted)


async def power_off(unit: Unit, name: str = "off") -> None:
    async def look() -> _Seen:
        if text_at(await unit.redfish.get(unit.dialect.system), "PowerState") != "Off":
            return _Seen.NOTHING
        if not unit.progress.power:
            refuse_if_found_off(unit)
        return _Seen.DONE

    times, deadlines = unit.platform.times, unit.platform.deadlines
    await _drive(
        unit,
        _Step(
            name=name,
            goal="power off",
            uri=_reset_uri(unit),
            reset_types=("GracefulShutdown", "ForceOff"),
            look=look,
            before_sending=lambda: _confirm_safe_to_cut(unit),
            typical=times.power_off,
            deadline=deadlines.power_off,
            repeatable=True,
        ),
    )


async def cycle(unit: Unit) -> None:
    """Activate what is armed. An answer proves nothing: it may come from before the restart."""
    is_switch = unit.device.kind is Kind.SWITCH

    async def look() -> _Seen:
        before = unit.progress.uptime
        if before is None or "cycle" not in unit.progress.power:
            return _Seen.NOTHING
        if not _has_restarted(unit, before, await _uptime(unit)):
            return _Seen.NOTHING
        for uri in unit.dialect.back_when:
            if await unit.redfish.find(uri) is None:
                return _Seen.UNDER_WAY
        if is_switch and not is_booted(unit, await unit.redfish.get(unit.dialect.system)):
            return _Seen.UNDER_WAY
        return _Seen.DONE

    async def before_sending() -> None:
        if is_switch:
            if text_at(await unit.redfish.get(unit.dialect.system), "PowerState") != "On":
                refuse_if_found_off(unit)
            await _confirm_safe_to_cut(unit)
        await refuse_if_leaking(unit)  # a tray may boot by itself after a cycle
        unit.progress.uptime = await _uptime(unit)

    times = unit.platform.times
    await _drive(
        unit,
        _Step(
            name="cycle",
            goal="come back from its power cycle",
            uri=unit.dialect.cycle.uri,
            reset_types=(unit.dialect.cycle.reset_type,),
            look=look,
            before_sending=before_sending,
            typical=times.switch_restart if is_switch else times.aux_cycle,
            deadline=unit.platform.deadlines.restart,
            repeatable=False,
        ),
    )


async def power_on(unit: Unit) -> None:
    """Call it once the pod's switches are up."""
    power = unit.progress.power
    if "on" not in power:
        # With a restore policy of AlwaysOn it has booted by itself, perhaps before its switches.
        await power_off(unit, "off_again")

    async def look() -> _Seen:
        system = await unit.redfish.get(unit.dialect.system)
        if text_at(system, "PowerState") == "Off":
            return _Seen.NOTHING
        return _Seen.DONE if is_booted(unit, system) else _Seen.UNDER_WAY

    await _drive(
        unit,
        _Step(
            name="on",
            goal="boot",
            uri=_reset_uri(unit),
            reset_types=("On",),
            look=look,
            before_sending=lambda: refuse_if_leaking(unit),
            typical=unit.platform.times.host_boot,
            deadline=unit.platform.deadlines.boot,
            repeatable=True,
        ),
    )


def _reset_uri(unit: Unit) -> str:
    return f"{unit.dialect.system}/Actions/ComputerSystem.Reset"


async def _confirm_safe_to_cut(unit: Unit) -> None:
    await wait_until_idle(unit, for_copies=False)
    await confirm_identity(unit)


async def _uptime(unit: Unit) -> Uptime:
    read_at = unit.clock.now()
    manager = await unit.redfish.get(unit.dialect.manager)
    seconds = dig(manager, "Oem", "Nvidia", "UptimeSeconds")
    return Uptime(
        read_at=read_at,
        seconds=seconds if isinstance(seconds, int | float) else None,
        last_reset=text_at(manager, "LastResetTime"),
    )


def _has_restarted(unit: Unit, before: Uptime, now: Uptime) -> bool:
    """A device's clock may be months out, so it is only ever compared with itself."""
    if before.seconds is not None and now.seconds is not None:
        return now.seconds < max(before.seconds, unit.clock.since(before.read_at))
    if before.last_reset and now.last_reset:
        return now.last_reset != before.last_reset
    return unit.progress.power["cycle"].seen_down


async def _drive(unit: Unit, step: _Step) -> None:
    clock, power = unit.clock, unit.progress.power
    action = power.get(step.name) or PowerAction(sent_at=clock.now())
    trouble = None
    while not action.done:
        if action.attempts or trouble:
            await clock.rest(action.sent_at, step.typical if action.attempts else 0)
        last_look = clock.overdue(action.sent_at, step.deadline)
        try:
            seen = await step.look()
            if seen is _Seen.DONE:
                break
            trouble = "it is still on its way"
            if seen is _Seen.NOTHING:
                trouble = action.refusal or "the request had no effect"
                if _may_send(unit, step, action):
                    await _send(unit, step, action)
                    continue
        except (NoAnswerError, RefusedError) as error:
            action.seen_down |= action.attempts > 0 and isinstance(error, NoAnswerError)
            trouble = str(error)
        if last_look:
            raise DeviceError(
                f"it did not {step.goal} in {format_duration(step.deadline)}: {trouble}"
            )
    action.done = True
    power[step.name] = action
    unit.changed()


def _may_send(unit: Unit, step: _Step, action: PowerAction) -> bool:
    if not action.attempts:
        return True
    waited = unit.clock.overdue(action.sent_at, _PATIENCE, _LEAST_REAL_PATIENCE)
    return waited and action.attempts < _ATTEMPTS and (step.repeatable or not action.acknowledged)


async def _send(unit: Unit, step: _Step, action: PowerAction) -> None:
    reset_type = step.reset_types[min(action.attempts, len(step.reset_types) - 1)]

    def note() -> None:
        action.attempts += 1
        action.sent_at = unit.clock.now()
        action.seen_down, action.refusal = False, None
        unit.progress.power[step.name] = action

    await step.before_sending()
    async with unit.sending(reset_type, note) as lease:
        try:
            await unit.redfish.post(step.uri, {"ResetType": reset_type}, lease)
            action.acknowledged = True
        except (NoAnswerError, RefusedError) as error:
            log.warning("a power action failed", action=reset_type, error=str(error))
            action.refusal = str(error)
