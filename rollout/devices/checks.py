"""Before anything is written: is this the right device, is it fit, and what does it need?"""

from rollout.devices.api import Resource, dig, text_at
from rollout.devices.errors import DeviceError
from rollout.devices.reading import UPDATE_SERVICE, Component, versions_of
from rollout.devices.senders import find_route
from rollout.devices.tasks import is_running, ref_of
from rollout.devices.unit import Unit
from rollout.model.bundle import Activation, Image, is_one_of
from rollout.model.device import Source
from rollout.model.platform import Kind, Via
from rollout.model.text import some
from rollout.model.values import format_duration


async def check(unit: Unit) -> None:
    progress, kind = unit.progress, unit.device.kind
    if not unit.reader.expand:  # where it has stopped working, the reader falls back by itself
        await unit.patiently(unit.reader.probe)
    hardware = await unit.confirm_identity()
    unit.identify(hardware)
    if misfit := unit.release.misfit(unit.platform, kind, hardware):
        raise DeviceError(misfit)
    has_power_to_cycle = kind is not Kind.POWER and not unit.setting.keeps_power
    if has_power_to_cycle:
        system = await unit.patiently(lambda: unit.redfish.get(unit.tray.system))
        progress.powered_on = text_at(system, "PowerState") == "On"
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
    progress.tainted = any(_is_tainted(unit, image, components) for image in needed)
    progress.needed = [image.key for image in needed]
    # A tray that was left behind may have booted before its switches, or not since them.
    progress.needs_power_cycle = has_power_to_cycle and (
        any(image.activation is Activation.POWER_CYCLE for image in needed)
        or not progress.powered_on
        or (progress.suspect and kind is Kind.COMPUTE)
    )
    if progress.needs_power_cycle:
        await unit.patiently(lambda: refuse_if_leaking(unit))
    if not needed:
        return
    service = await unit.patiently(lambda: unit.redfish.get(UPDATE_SERVICE))
    progress.routes = {image.key: find_route(unit, image, service, components) for image in needed}
    await _check_service(unit, service)
    await _check_write_protection(unit, components)
    if await wait_until_idle(unit, for_copies=True):
        components = await unit.patiently(unit.components)
    options = dig(service, "Oem", "Nvidia", "MultipartHttpPushUriOptions", "UpdateOptionSupport")
    if isinstance(options, list) and "StageOnly" in options:
        progress.stageable = [i.key for i in needed if _stageable(unit, i, components)]
    note_slots(unit, components)
    if progress.tainted:
        progress.staged, progress.armed = [], []


def _is_tainted(unit: Unit, image: Image, components: dict[str, Component]) -> bool:
    """A device arms whatever is staged under the right version, without comparing the bytes."""
    banned = [v for sha, each in unit.setting.tainted.items() if sha != image.sha256 for v in each]
    return any(
        part.spare_holds(state, wanted) and is_one_of(part.spare_version, banned)
        for part, wanted in _to_change(image, components)
        for state in ("Staged", "PendingActivation")
    )


def _needed(unit: Unit, components: dict[str, Component]) -> list[Image]:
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


async def refuse_if_leaking(unit: Unit) -> None:
    progress, reader = unit.progress, unit.reader
    if progress.leak_detectors is None:
        progress.leak_detectors = await reader.find_leak_detectors(unit.tray.leak_detectors)
    if leaks := await reader.leaks(progress.leak_detectors):
        raise DeviceError(f"it may have a coolant leak, so it is not powered on: {some(leaks)}")


def stray_images(images: list[Image], components: dict[str, Component]) -> str:
    """A device on target is not sound while its next power cycle would take it off."""
    armed = {
        name: part.spare_version
        for name, part in components.items()
        if part.spare_state == "PendingActivation" and part.spare_version
        if not is_one_of(part.version, [part.spare_version])
    }
    stray = [
        f"{name} {armed[name]}" for i in images for name in i.off_target(armed) if name in armed
    ]
    return f"other firmware is armed for its next power cycle: {some(stray)}" if stray else ""


async def _check_service(unit: Unit, service: Resource) -> None:
    largest = service.get("MaxImageSizeBytes")
    for image in unit.needed:
        if not unit.progress.routes[image.key].via.is_redfish:
            continue
        if service.get("ServiceEnabled") is False:
            raise DeviceError("its update service is disabled")
        size = await unit.size_of(image)
        if isinstance(largest, int) and 0 < largest < size:
            raise DeviceError(f"{image.file} is {size:,} bytes, and it takes at most {largest:,}")


async def _check_write_protection(unit: Unit, components: dict[str, Component]) -> None:
    protected = [name for name, component in components.items() if component.write_protected]
    if uri := unit.dialect.write_protect:
        chassis = await unit.patiently(lambda: unit.redfish.find(uri))
        if dig(chassis, "Oem", "Nvidia", "HardwareWriteProtectEnable") is True:
            protected.insert(0, uri)
    if protected:
        raise DeviceError(f"write protection is on: {some(protected)}")


async def wait_until_idle(unit: Unit, for_copies: bool) -> bool:
    """Wait out any running task, and any background copy. True if there was one."""
    deadline = unit.platform.deadlines.busy
    busy: list[str] = []
    async for _ in unit.clock.polls(unit.clock.now(), 0, deadline):
        waited = bool(busy)
        tasks = await unit.patiently(lambda: unit.link.tasks(unit.sources))
        busy = [f"{task['@odata.id']} is running" for task in tasks if is_running(task)]
        if for_copies:
            busy += await unit.patiently(lambda: copies_under_way(unit))
        if not busy:
            unit.progress.known_tasks = [ref_of(task) for task in tasks]
            return waited
    raise DeviceError(f"it is still busy after {format_duration(deadline)}: {some(busy, 2)}")


async def copies_under_way(unit: Unit) -> list[str]:
    copies = await unit.reader.background_copies()
    if failed := [name for name, status in copies.items() if status == "Failed"]:
        raise DeviceError(f"the background copy of {some(failed)} has failed")
    return [f"the background copy of {name} is {status}" for name, status in copies.items()]


def _to_change(image: Image, components: dict[str, Component]) -> list[tuple[Component, list[str]]]:
    wrong = image.off_target(versions_of(components))
    return [(components[name], wrong[name]) for name in wrong if name in components]


def _stageable(unit: Unit, image: Image, components: dict[str, Component]) -> bool:
    by_multipart = unit.progress.routes[image.key].via is Via.MULTIPART
    return (
        by_multipart
        and not unit.force
        and any(c.stageable for c, _ in _to_change(image, components))
    )


def shows_slots(image: Image, components: dict[str, Component]) -> bool:
    return all(component.spare_state for component, _ in _to_change(image, components))


def note_slots(unit: Unit, components: dict[str, Component]) -> None:
    """Which of the needed images are already in the inactive slots, or already active."""
    progress = unit.progress
    progress.staged, progress.armed = [], []
    for image in unit.needed:
        parts = _to_change(image, components)
        stageable = [(part, wanted) for part, wanted in parts if part.stageable]
        if stageable and all(part.spare_holds("Staged", wanted) for part, wanted in stageable):
            progress.staged.append(image.key)
        all_known = len(parts) == len(image.off_target(versions_of(components)))
        pending = all(part.spare_holds("PendingActivation", wanted) for part, wanted in parts)
        if all_known and pending and not stray_images([image], components):
            progress.armed.append(image.key)
