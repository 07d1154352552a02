"""Powering a tray off and on, cycling it, and resetting its controllers."""

from rollout.devices.drivers import nvos
from rollout.devices.drivers.redfish import field_at
from rollout.devices.transport.http import Resource, text_at
from rollout.devices.upgrade.capability_checks import refuse_if_leaking
from rollout.devices.upgrade.checks import refuse_if_found_off
from rollout.devices.upgrade.device_upgrade import Unit
from rollout.devices.upgrade.pending_writes import wait_until_idle
from rollout.devices.upgrade.power_steps import Restart, Seen, Step, drive
from rollout.model.bundle import Image
from rollout.model.controller import BOOT_PROGRESS, OS_RUNNING
from rollout.model.dialect import Via
from rollout.model.platform import Kind
from rollout.model.progress import PowerAction

# Where BootProgress ends on hosts that never report OSRunning.
_LAST_SHOWN = ("SystemHardwareInitializationComplete", "OSBootStarted", "OEM")
_NOT_SHOWN = (None, "None")
# A host that shows no sure sign is given this many times its usual time to boot.
_UNSEEN_BOOT_SLACK = 1.25


def is_up(unit: Unit, system: Resource) -> bool:
    """Whether it is on, and shows no unfinished boot. A BMC that restarts forgets the boot."""
    if text_at(system, "PowerState") != "On":
        return False
    sign = unit.controller.boot_sign
    if sign is None and unit.device.kind is Kind.SWITCH:
        return True
    field, booted = sign or (BOOT_PROGRESS, [OS_RUNNING, *_LAST_SHOWN])
    return field_at(system, field) in (*booted, *_NOT_SHOWN)


def _has_booted(unit: Unit, system: Resource, since: float) -> bool:
    """After we have powered it on, by the best sign that it offers."""
    sign = unit.controller.boot_sign
    if not is_up(unit, system):
        return False
    if sign and (shown := field_at(system, sign[0])):
        return shown in sign[1]
    waited = unit.clock.since(since) >= unit.platform.times.host_boot * _UNSEEN_BOOT_SLACK
    return waited or field_at(system, BOOT_PROGRESS) == OS_RUNNING


def has_begun(unit: Unit) -> bool:
    """Whether we have touched its power, so that finding it off is no surprise."""
    return "off" in unit.progress.power or "cycle" in unit.progress.power


async def power_off(unit: Unit, name: str = "off") -> None:
    async def look() -> Seen:
        if text_at(await unit.system(), "PowerState") != "Off":
            return Seen.NOTHING
        if not has_begun(unit):
            refuse_if_found_off(unit)
        return Seen.DONE

    resets = unit.controller.power_off
    await drive(
        unit,
        Step(
            name=name,
            goal="power off",
            api=unit.redfish,
            uri=resets[0].action.uri,
            requests=tuple(reset.body for reset in resets),
            look=look,
            before_sending=lambda: _confirm_safe_to_cut(unit),
            typical=unit.platform.times.power_off,
            deadline=unit.platform.deadlines.power_off,
            repeatable=True,
        ),
    )


async def power_off_again(unit: Unit) -> None:
    """With a restore policy of AlwaysOn it has booted by itself, perhaps before its switches."""
    if "on" not in unit.progress.power:
        await power_off(unit, "off_again")


async def cycle(unit: Unit) -> None:
    """Activate what is armed."""
    controller, is_switch = unit.controller, unit.device.kind is Kind.SWITCH
    ways = {unit.target(image).first_via for image in unit.due}
    through_nvos = not ways.isdisjoint((Via.NVOS_FIRMWARE, Via.NVOS_IMAGE))

    async def is_back() -> bool:
        for uri in controller.back_when:
            if await unit.redfish.find(uri) is None:
                return False
        if through_nvos:
            await unit.link.doors.nvos.get(f"{nvos.SYSTEM}/image")
        if not is_switch:
            return True
        system, sign = await unit.system(), controller.boot_sign
        return is_up(unit, system) and (sign is None or field_at(system, sign[0]) in sign[1])

    async def before_sending() -> None:
        if is_switch:
            if text_at(await unit.system(), "PowerState") != "On":
                refuse_if_found_off(unit)
            await _confirm_safe_to_cut(unit)
            await unit.confirm_os()
        else:
            await unit.confirm_identity()
        # A tray may boot by itself after a cycle, and a switch always does.
        await refuse_if_leaking(unit)

    if through_nvos:
        api, uri, request = unit.link.doors.nvos, nvos.SYSTEM, nvos.POWER_CYCLE
    else:
        api, uri, request = unit.redfish, controller.cycle.action.uri, controller.cycle.body
    times = unit.platform.times
    typical = times.switch_restart if is_switch else times.aux_cycle
    restart = Restart(unit, "cycle", controller.manager, is_back, before_sending, typical)
    await restart.drive("come back from its power cycle", api, uri, request)


async def reset_controllers(unit: Unit, images: list[Image], purpose: str) -> bool:
    """Restart these images' controllers, while the host runs on. True if any was reset now."""

    async def is_back() -> bool:
        await unit.link.components(())
        return True

    controllers = {unit.target(image).controller for image in images}
    if "hmc" in controllers and not unit.controller.manager_of("hmc"):
        controllers.add("bmc")  # it hides the HMC, and keeps its tasks
    any_now = False
    # The BMC goes last, since the others are reached through it.
    for controller in sorted(controllers, key=lambda name: (name == "bmc", name)):
        name, manager = f"{purpose} {controller}", unit.controller.manager_of(controller)
        if manager and not unit.progress.power.get(name, PowerAction()).done:
            any_now = True
            reset, typical = (
                unit.controller.restart(controller),
                unit.platform.times.controller_reset,
            )
            restart = Restart(
                unit, name, manager, is_back, lambda: _confirm_safe_to_cut(unit), typical
            )
            goal = f"come back from the reset of its {controller}"
            await restart.drive(goal, unit.redfish, reset.action.uri, reset.body)
    return any_now


async def power_on(unit: Unit) -> None:
    began = unit.clock.now()

    async def before_sending() -> None:
        await unit.confirm_identity()
        await refuse_if_leaking(unit)

    async def look() -> Seen:
        system, sent = await unit.system(), unit.progress.power.get("on")
        if text_at(system, "PowerState") == "Off":
            return Seen.NOTHING
        is_done = _has_booted(unit, system, sent.sent_at if sent else began)
        return Seen.DONE if is_done else Seen.UNDER_WAY

    reset = unit.controller.power_on
    await drive(
        unit,
        Step(
            name="on",
            goal="boot",
            api=unit.redfish,
            uri=reset.action.uri,
            requests=(reset.body,),
            look=look,
            before_sending=before_sending,
            typical=unit.platform.times.host_boot,
            deadline=unit.platform.deadlines.boot,
            repeatable=True,
        ),
    )


async def _confirm_safe_to_cut(unit: Unit) -> None:
    await wait_until_idle(unit, for_copies=False)
    await unit.confirm_identity()
