"""Before anything is written: is this the right device, is it fit, and what does it need?"""

from rollout.devices.errors import DeviceError
from rollout.devices.reading import UPDATE_SERVICE, Component, versions_of
from rollout.devices.redfish import Resource, dig, text_at
from rollout.devices.tasks import is_running, ref_of
from rollout.devices.unit import Unit
from rollout.model.bundle import Image, is_one_of
from rollout.model.text import some
from rollout.model.values import format_duration


async def check(unit: Unit) -> None:
    await unit.patiently(unit.reader.probe)
    serial = await confirm_identity(unit)
    system = await unit.patiently(lambda: unit.redfish.get(unit.dialect.system))
    unit.progress.powered_on = text_at(system, "PowerState") == "On"
    if not unit.progress.powered_on:
        refuse_if_found_off(unit)

    components = await unit.patiently(unit.reader.components)
    unit.warden.saw(unit.device, serial, versions_of(components), by=())
    needed = [image for image in unit.images if image.off_target(versions_of(components))]
    unit.progress.needed = [image.key for image in needed]
    spared = [image for image in unit.images if image not in needed]
    if stray := stray_images(spared, components):
        raise DeviceError(stray)
    if unit.progress.has_work:
        await unit.patiently(lambda: refuse_if_leaking(unit))
    if not needed:
        return
    service = await unit.patiently(lambda: unit.redfish.get(UPDATE_SERVICE))
    _check_service(unit, service, needed)
    await _check_write_protection(unit, components)
    if await wait_until_idle(unit, for_copies=True):
        components = await unit.patiently(unit.reader.components)
    options = dig(service, "Oem", "Nvidia", "MultipartHttpPushUriOptions", "UpdateOptionSupport")
    if isinstance(options, list) and "StageOnly" in options:
        unit.progress.stageable = [i.key for i in needed if _stageable(i, components)]
    note_slots(unit, components)


async def confirm_identity(unit: Unit) -> str:
    return await unit.patiently(lambda: unit.reader.serial(unit.dialect, unit.device.serial))


def refuse_if_found_off(unit: Unit) -> None:
    if not unit.may_power_on:
        raise DeviceError(
            "it was found powered off, perhaps for a reason. "
            "Power it on, or set power_on_if_found_off."
        )


async def refuse_if_leaking(unit: Unit) -> None:
    if leaks := await unit.reader.leaks(unit.dialect):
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
        f"{name} {armed[name]}"
        for image in images
        for name in image.off_target(armed)
        if name in armed
    ]
    return f"other firmware is armed for its next power cycle: {some(stray)}" if stray else ""


def _check_service(unit: Unit, service: Resource, needed: list[Image]) -> None:
    if service.get("ServiceEnabled") is False:
        raise DeviceError("its update service is disabled")
    # The raw HttpPushUri is no fallback: NVIDIA's BMC forces whatever is sent there.
    push_uri = text_at(service, "MultipartHttpPushUri")
    if push_uri is None:
        raise DeviceError(f"{UPDATE_SERVICE} offers no MultipartHttpPushUri")
    unit.progress.push_uri = push_uri
    largest = service.get("MaxImageSizeBytes")
    for image in needed:
        size = unit.files[image.sha256].stat().st_size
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
        tasks = await unit.patiently(unit.reader.tasks)
        busy = [f"{task['@odata.id']} is running" for task in tasks if is_running(task)]
        if for_copies:
            copies = await unit.patiently(lambda: unit.reader.background_copies(unit.dialect))
            if failed := [name for name, status in copies.items() if status == "Failed"]:
                raise DeviceError(f"the background copy of {some(failed)} has failed")
            busy += [f"the background copy of {name} is {s}" for name, s in copies.items()]
        if not busy:
            unit.progress.known_tasks = [ref_of(task) for task in tasks]
            return waited
    raise DeviceError(f"it is still busy after {format_duration(deadline)}: {some(busy, 2)}")


def _to_change(image: Image, components: dict[str, Component]) -> list[tuple[Component, list[str]]]:
    wrong = image.off_target(versions_of(components))
    return [(components[name], wrong[name]) for name in wrong if name in components]


def _stageable(image: Image, components: dict[str, Component]) -> bool:
    return any(component.stageable for component, _ in _to_change(image, components))


def note_slots(unit: Unit, components: dict[str, Component]) -> None:
    """Which of the needed images are already in the inactive slots."""
    progress = unit.progress
    progress.staged, progress.armed = [], []
    for image in unit.images:
        if image.key not in progress.needed:
            continue
        parts = _to_change(image, components)
        stageable = [(part, wanted) for part, wanted in parts if part.stageable]
        if stageable and all(part.spare_holds("Staged", wanted) for part, wanted in stageable):
            progress.staged.append(image.key)
        all_known = len(parts) == len(image.off_target(versions_of(components)))
        if all_known and all(part.spare_holds("PendingActivation", w) for part, w in parts):
            progress.armed.append(image.key)
