"""Powering a tray off and on, cycling it, and resetting its controllers."""

from rollout.devices import nvos
from rollout.devices.api import Resource, text_at
from rollout.devices.checks import (
    refuse_if_found_off,
    refuse_if_leaking,
    wait_until_idle,
)
from rollout.devices.power_steps import Restart, Seen, Step, drive
from rollout.devices.unit import Unit
from rollout.model.bundle import Image
from rollout.model.platform import Kind, Via
from rollout.model.progress import PowerAction


def is_booted(unit: Unit, system: Resource) -> bool:
    state = text_at(system, "BootProgress", "LastState")
    on = text_at(system, "PowerState") == "On"
    return on and (not unit.tray.booted or state in unit.tray.booted)


def has_begun(unit: Unit) -> bool:
    """Whether we have touched its power, so that finding it off is no surprise."""
    return "off" in unit.progress.power or "cycle" in unit.progress.power


async def power_off(unit: Unit, name: str = "off") -> None:
    async def look() -> Seen:
        if text_at(await unit.redfish.get(unit.tray.system), "PowerState") != "Off":
            return Seen.NOTHING
        if not has_begun(unit):
            refuse_if_found_off(unit)
        return Seen.DONE

    times, deadlines = unit.platform.times, unit.platform.deadlines
    await drive(
        unit,
        Step(
            name=name,
            goal="power off",
            api=unit.redfish,
            uri=_reset_uri(unit),
            requests=({"ResetType": "GracefulShutdown"}, {"ResetType": "ForceOff"}),
            look=look,
            before_sending=lambda: _confirm_safe_to_cut(unit),
            typical=times.power_off,
            deadline=deadlines.power_off,
            repeatable=True,
        ),
    )


async def power_off_again(unit: Unit) -> None:
    """With a restore policy of AlwaysOn it has booted by itself, perhaps before its switches."""
    if "on" not in unit.progress.power:
        await power_off(unit, "off_again")


async def cycle(unit: Unit) -> None:
    """Activate what is armed."""
    is_switch = unit.device.kind is Kind.SWITCH
    through_nvos = any(image.target in _nvos_targets(unit) for image in unit.needed)

    async def is_back() -> bool:
        for uri in unit.tray.back_when:
            if await unit.redfish.find(uri) is None:
                return False
        if through_nvos:
            await unit.link.doors.nvos.get(f"{nvos.SYSTEM}/image")
        return not is_switch or is_booted(unit, await unit.redfish.get(unit.tray.system))

    async def before_sending() -> None:
        if is_switch:
            if text_at(await unit.redfish.get(unit.tray.system), "PowerState") != "On":
                refuse_if_found_off(unit)
            await _confirm_safe_to_cut(unit)
            await unit.confirm_os()
        else:
            await unit.confirm_identity()
        await refuse_if_leaking(unit)  # a tray may boot by itself after a cycle

    api, uri = unit.redfish, unit.tray.cycle.uri
    request: Resource = {"ResetType": unit.tray.cycle.reset_type}
    if through_nvos:
        api, uri, request = unit.link.doors.nvos, nvos.SYSTEM, nvos.POWER_CYCLE
    times = unit.platform.times
    restart = Restart(unit, "cycle", unit.tray.manager, is_back, before_sending)
    await restart.drive(
        "come back from its power cycle",
        api,
        uri,
        request,
        times.switch_restart if is_switch else times.aux_cycle,
    )


async def reset_controllers(unit: Unit, images: list[Image], purpose: str) -> bool:
    """Restart these images' controllers, while the host runs on. True if any was reset now."""

    async def is_back() -> bool:
        await unit.reader.components()
        return True

    controllers = {unit.target(image).controller for image in images}
    any_now = False
    # The BMC goes last, since the others are reached through it.
    for controller in sorted(controllers, key=lambda name: (name == "bmc", name)):
        name, manager = f"{purpose} {controller}", unit.tray.manager_of(controller)
        if manager and not unit.progress.power.get(name, PowerAction()).done:
            any_now = True
            await Restart(unit, name, manager, is_back, lambda: _confirm_safe_to_cut(unit)).drive(
                f"come back from the reset of its {controller}",
                unit.redfish,
                f"{manager}/Actions/Manager.Reset",
                {"ResetType": "GracefulRestart"},
                unit.platform.times.controller_reset,
            )
    return any_now


def _nvos_targets(unit: Unit) -> set[str]:
    ways = (Via.NVOS_FIRMWARE, Via.NVOS_IMAGE)
    return {name for name, target in unit.tray.targets.items() if target.via[0] in ways}


async def power_on(unit: Unit) -> None:
    """Call it once the pod's switches are up."""

    async def before_sending() -> None:
        await unit.confirm_identity()
        await refuse_if_leaking(unit)

    async def look() -> Seen:
        system = await unit.redfish.get(unit.tray.system)
        if text_at(system, "PowerState") == "Off":
            return Seen.NOTHING
        return Seen.DONE if is_booted(unit, system) else Seen.UNDER_WAY

    await drive(
        unit,
        Step(
            name="on",
            goal="boot",
            api=unit.redfish,
            uri=_reset_uri(unit),
            requests=({"ResetType": "On"},),
            look=look,
            before_sending=before_sending,
            typical=unit.platform.times.host_boot,
            deadline=unit.platform.deadlines.boot,
            repeatable=True,
        ),
    )


def _reset_uri(unit: Unit) -> str:
    return f"{unit.tray.system}/Actions/ComputerSystem.Reset"


async def _confirm_safe_to_cut(unit: Unit) -> None:
    await wait_until_idle(unit, for_copies=False)
    await unit.confirm_identity()
