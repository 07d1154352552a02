"""Before anything is written: is this the right device, is it fit, and what does it need?"""

from rollout.devices.drivers.components import Components, versions_of
from rollout.devices.drivers.write_protection import write_protection
from rollout.devices.errors import DeviceError
from rollout.devices.transport.http import text_at
from rollout.devices.upgrade import capability_checks
from rollout.devices.upgrade.device_upgrade import Unit
from rollout.devices.upgrade.inactive_slots import is_tainted, note_slots, stray_images, to_change
from rollout.devices.upgrade.pending_writes import wait_until_idle
from rollout.model import readiness
from rollout.model.bundle import Activation, Image
from rollout.model.device import Source
from rollout.model.dialect import Via
from rollout.model.platform import Kind
from rollout.model.text import some


async def check(unit: Unit) -> None:
    await capability_checks.with_discovery(unit, lambda is_fresh: _check(unit, is_fresh))


async def _check(unit: Unit, is_fresh: bool) -> None:
    progress, kind = unit.progress, unit.device.kind
    hardware = await unit.confirm_identity()
    unit.identify(hardware)
    if misfit := unit.release.misfit(unit.platform, kind, hardware):
        raise DeviceError(misfit)
    has_power_to_cycle = kind is not Kind.POWER and not unit.setting.keeps_power
    read = []
    if has_power_to_cycle:
        read.append(await unit.patiently(unit.system))
        progress.powered_on = text_at(read[0], "PowerState") == "On"
        if not is_fresh:
            capability_checks.refuse_if_it_shows_more(unit, read[0])
        if not progress.powered_on:
            unit.setting.warden.tell("device_found_off", unit.device)
            refuse_if_found_off(unit)
            if unit.sources != {Source.REDFISH}:
                raise DeviceError(
                    "it is off, and some of its images go through its OS. Power it on."
                )

    await unit.confirm_os()
    components = await unit.patiently(unit.components)
    unit.saw(hardware, components, by=())
    if unit.setting.only_inspects:
        return  # verification says what is off target
    needed = _needed(unit, components)
    progress.tainted = any(is_tainted(unit, image, components) for image in needed)
    progress.needed = [image.key for image in needed]
    # A host that is off may list fewer components than it has.
    progress.absent = readiness.absent(needed, versions_of(components)) * progress.powered_on
    # A tray that was left behind may have booted before its switches, or not since them.
    progress.needs_power_cycle = has_power_to_cycle and (
        any(image.activation is Activation.POWER_CYCLE for image in needed)
        or not progress.powered_on
        or (progress.suspect and kind is Kind.COMPUTE)
    )
    chassis = await unit.patiently(unit.link.chassis) if needed else []
    if needed and not is_fresh:
        await capability_checks.confirm_update_service(unit, chassis)
    if progress.has_work:
        await capability_checks.confirm_power(
            unit, is_fresh, progress.needs_power_cycle, read + chassis
        )
    if not needed:
        return
    await _find_routes(unit, components)
    if protected := write_protection(unit.controller, chassis, _to_write(unit, components)):
        raise DeviceError(f"write protection is on: {some(protected)}")
    if await wait_until_idle(unit, for_copies=True, chassis=chassis):
        components = await unit.patiently(unit.components)
    progress.stageable = [i.key for i in unit.due if _is_stageable(unit, i, components)]
    note_slots(unit, components)
    if progress.tainted:
        progress.staged, progress.armed = [], []


def _needed(unit: Unit, components: Components) -> list[Image]:
    needed = []
    for image in unit.images:
        stray = stray_images([image], components)
        if image.off_target(versions_of(components)) or (stray and unit.force):
            needed.append(image)
        elif stray:
            raise DeviceError(f"{stray}. `rollout repair` writes over it.")
    return needed


def refuse_if_found_off(unit: Unit) -> None:
    if not unit.setting.may_power_on:
        raise DeviceError(
            "it was found powered off, perhaps for a reason. "
            "Power it on, or set power_on_if_found_off."
        )


async def _find_routes(unit: Unit, components: Components) -> None:
    versions, has_url = versions_of(components), bool(unit.site.image_url)
    for image in unit.needed:
        size = await unit.size_of(image)
        route = readiness.find_route(unit.controller, image, versions, size, has_url)
        route.components = [_lasting_name(unit, name, components) for name in route.components]
        if route.uri:
            unit.redfish.path_of(route.uri)  # raises if it is on another host
        unit.progress.routes[image.key] = route


def _lasting_name(unit: Unit, name: str, components: Components) -> str:
    """A name for this component that a restart of its controller won't change, if it has one."""
    if unit.controller.dialect.stable_ids:
        return name
    return next((other for other, part in components.items() if part.ids == (name,)), name)


def _to_write(unit: Unit, components: Components) -> Components:
    """The components that Redfish uploads will write."""
    images = [image for image in unit.needed if unit.progress.routes[image.key].via.is_redfish]
    versions = versions_of(components)
    return {
        name: part
        for image in images
        for name, part in components.items()
        if (image.covers(name) if unit.force else name in image.off_target(versions))
    }


def _is_stageable(unit: Unit, image: Image, components: Components) -> bool:
    return (
        unit.progress.routes[image.key].via is Via.MULTIPART
        and unit.controller.update_service.stages
        and not unit.force
        and any(part.stageable for part, _ in to_change(image, components))
    )
