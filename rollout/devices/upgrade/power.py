"""Power a tray off and on, power cycle it, and reset its controllers."""

from rollout.devices.drivers import nvos
from rollout.devices.drivers.redfish import field_at
from rollout.devices.transport.http import Resource, text_at
from rollout.devices.upgrade.capability_checks import refuse_if_leaking
from rollout.devices.upgrade.checks import refuse_if_found_off
from rollout.devices.upgrade.device_upgrade import DeviceUpgrade
from rollout.devices.upgrade.pending_writes import wait_until_idle
from rollout.devices.upgrade.power_steps import Effect, Restart, Step, drive
from rollout.model.bundle import Image
from rollout.model.controller import BOOT_PROGRESS, OS_RUNNING
from rollout.model.dialect import Via
from rollout.model.platform import Kind
from rollout.model.progress import PowerAction

# Where BootProgress ends on hosts that never report OSRunning.
_LAST_SHOWN = ("SystemHardwareInitializationComplete", "OSBootStarted", "OEM")
_NOT_SHOWN = (None, "None")
# A host that shows no sure sign of booting gets this many times its usual boot time. The margin
# covers a slower boot than usual, and every such host adds it to the outage.
_UNSEEN_BOOT_SLACK = 1.25


def is_up(upgrade: DeviceUpgrade, system: Resource) -> bool:
    """Return whether the host is on and shows no unfinished boot.

    No sign of a boot at all counts as up, because a BMC that restarts forgets the host's boot.
    """
    if text_at(system, "PowerState") != "On":
        return False
    sign = upgrade.controller.boot_sign
    if sign is None and upgrade.device.kind is Kind.SWITCH:
        return True
    field, booted = sign or (BOOT_PROGRESS, [OS_RUNNING, *_LAST_SHOWN])
    return field_at(system, field) in (*booted, *_NOT_SHOWN)


def _has_booted(upgrade: DeviceUpgrade, system: Resource, since: float) -> bool:
    """Return whether a host that we powered on has booted, by the best sign that it offers."""
    sign = upgrade.controller.boot_sign
    if not is_up(upgrade, system):
        return False
    if sign and (shown := field_at(system, sign[0])):
        return shown in sign[1]
    waited = upgrade.clock.since(since) >= upgrade.platform.times.host_boot * _UNSEEN_BOOT_SLACK
    return waited or field_at(system, BOOT_PROGRESS) == OS_RUNNING


def has_begun(upgrade: DeviceUpgrade) -> bool:
    """Return whether we have already touched its power, so that finding it off is expected."""
    return "off" in upgrade.progress.power or "cycle" in upgrade.progress.power


async def power_off(upgrade: DeviceUpgrade, name: str = "off") -> None:
    """Power the host off. `name` is the key under which the action is recorded."""

    async def poll() -> Effect:
        if text_at(await upgrade.system(), "PowerState") != "Off":
            return Effect.NOTHING
        if not has_begun(upgrade):
            refuse_if_found_off(upgrade)
        return Effect.DONE

    resets = upgrade.controller.power_off
    await drive(
        upgrade,
        Step(
            name=name,
            goal="power off",
            api=upgrade.redfish,
            uri=resets[0].action.uri,
            requests=tuple(reset.body for reset in resets),
            poll=poll,
            before_sending=lambda: _confirm_safe_to_cut(upgrade),
            typical=upgrade.platform.times.power_off,
            deadline=upgrade.platform.deadlines.power_off,
            repeatable=True,
        ),
    )


async def power_off_again(upgrade: DeviceUpgrade) -> None:
    """Power off a tray that has booted by itself after its power cycle.

    With a restore policy of AlwaysOn it may have booted before its switches were up.
    """
    if "on" not in upgrade.progress.power:
        await power_off(upgrade, "off_again")


async def cycle(upgrade: DeviceUpgrade) -> None:
    """Power cycle the device to activate what is armed, and wait until it is back."""
    controller, is_switch = upgrade.controller, upgrade.device.kind is Kind.SWITCH
    ways = {upgrade.target(image).first_via for image in upgrade.due}
    through_nvos = not ways.isdisjoint((Via.NVOS_FIRMWARE, Via.NVOS_IMAGE))

    async def is_back() -> bool:
        for uri in controller.back_when:
            if await upgrade.redfish.find(uri) is None:
                return False
        if through_nvos:
            await upgrade.link.connections.nvos.get(f"{nvos.SYSTEM}/image")
        if not is_switch:
            return True
        system, sign = await upgrade.system(), controller.boot_sign
        return is_up(upgrade, system) and (sign is None or field_at(system, sign[0]) in sign[1])

    async def before_sending() -> None:
        if is_switch:
            if text_at(await upgrade.system(), "PowerState") != "On":
                refuse_if_found_off(upgrade)
            await _confirm_safe_to_cut(upgrade)
            await upgrade.confirm_os()
        else:
            await upgrade.confirm_identity()
        # A tray may boot by itself after a cycle, and a switch always does.
        await refuse_if_leaking(upgrade)

    if through_nvos:
        api, uri, request = upgrade.link.connections.nvos, nvos.SYSTEM, nvos.POWER_CYCLE
    else:
        api, uri, request = upgrade.redfish, controller.cycle.action.uri, controller.cycle.body
    times = upgrade.platform.times
    typical = times.switch_restart if is_switch else times.aux_cycle
    restart = Restart(upgrade, "cycle", controller.manager, is_back, before_sending, typical)
    await restart.drive("come back from its power cycle", api, uri, request)


async def reset_controllers(upgrade: DeviceUpgrade, images: list[Image], purpose: str) -> bool:
    """Restart these images' controllers while the host runs. Return True if this call reset any."""

    async def is_back() -> bool:
        await upgrade.link.components(())
        return True

    controllers = {upgrade.target(image).controller for image in images}
    if "hmc" in controllers and not upgrade.controller.manager_of("hmc"):
        controllers.add("bmc")  # it hides the HMC, and keeps its tasks
    any_now = False
    # The BMC goes last, since the others are reached through it.
    for controller in sorted(controllers, key=lambda name: (name == "bmc", name)):
        name, manager = f"{purpose} {controller}", upgrade.controller.manager_of(controller)
        if manager and not upgrade.progress.power.get(name, PowerAction()).done:
            any_now = True
            reset, typical = (
                upgrade.controller.restart(controller),
                upgrade.platform.times.controller_reset,
            )
            restart = Restart(
                upgrade, name, manager, is_back, lambda: _confirm_safe_to_cut(upgrade), typical
            )
            goal = f"come back from the reset of its {controller}"
            await restart.drive(goal, upgrade.redfish, reset.action.uri, reset.body)
    return any_now


async def power_on(upgrade: DeviceUpgrade) -> None:
    """Power the host on, unless it reports a leak, and wait until it has booted."""
    began = upgrade.clock.now()

    async def before_sending() -> None:
        await upgrade.confirm_identity()
        await refuse_if_leaking(upgrade)

    async def poll() -> Effect:
        system, sent = await upgrade.system(), upgrade.progress.power.get("on")
        if text_at(system, "PowerState") == "Off":
            return Effect.NOTHING
        upgrade.context.guard.record_powered_on(upgrade.device)
        is_done = _has_booted(upgrade, system, sent.sent_at if sent else began)
        return Effect.DONE if is_done else Effect.UNDER_WAY

    reset = upgrade.controller.power_on
    await drive(
        upgrade,
        Step(
            name="on",
            goal="boot",
            api=upgrade.redfish,
            uri=reset.action.uri,
            requests=(reset.body,),
            poll=poll,
            before_sending=before_sending,
            typical=upgrade.platform.times.host_boot,
            deadline=upgrade.platform.deadlines.boot,
            repeatable=True,
        ),
    )


async def _confirm_safe_to_cut(upgrade: DeviceUpgrade) -> None:
    """Wait for running writes to end, and confirm that this is still the right device."""
    await wait_until_idle(upgrade, for_copies=False)
    await upgrade.confirm_identity()
