"""Check a device before anything is written to it."""

from contextlib import suppress

from rollout.devices.drivers.components import Components, versions_of
from rollout.devices.drivers.floors import read_floors
from rollout.devices.drivers.write_protection import write_protection
from rollout.devices.errors import DeviceError, NoAnswerError, RefusedError
from rollout.devices.transport.http import text_at
from rollout.devices.upgrade import capability_checks
from rollout.devices.upgrade.device_upgrade import DeviceUpgrade
from rollout.devices.upgrade.inactive_slots import is_tainted, record_slots, stray_images, to_change
from rollout.devices.upgrade.pending_writes import wait_until_idle
from rollout.model import readiness
from rollout.model.bundle import Activation, Image
from rollout.model.device import Source
from rollout.model.dialect import Via
from rollout.model.platform import Kind
from rollout.model.text import some
from rollout.model.upgrade_path import UpgradePath


async def check(upgrade: DeviceUpgrade) -> None:
    """Confirm that this is the right device and that it can be upgraded, and record what it needs.

    This changes nothing on the device. It raises DeviceError if the device must be left behind.
    """
    if upgrade.context.is_recovering:  # it may be in the middle of a forgotten power cycle
        async for _ in upgrade.clock.polls(
            upgrade.clock.now(), 0, upgrade.platform.deadlines.restart
        ):
            with suppress(NoAnswerError, RefusedError):
                await upgrade.link.discover()
                await upgrade.components()
                break
    await capability_checks.with_discovery(upgrade, lambda is_fresh: _check(upgrade, is_fresh))


async def _check(upgrade: DeviceUpgrade, is_fresh: bool) -> None:
    progress, kind = upgrade.progress, upgrade.device.kind
    hardware = await upgrade.confirm_identity()
    upgrade.identify(hardware)
    if mismatch := upgrade.release.mismatch(upgrade.platform, kind, hardware):
        raise DeviceError(mismatch)
    has_power_to_cycle = kind is not Kind.POWER and not upgrade.context.keeps_power
    read = []
    if has_power_to_cycle:
        read.append(await upgrade.with_retries(upgrade.system))
        progress.powered_on = text_at(read[0], "PowerState") == "On"
        if not is_fresh:
            capability_checks.confirm_boot_state(upgrade, read[0])
        if progress.powered_on:
            upgrade.context.guard.record_powered_on(upgrade.device)
        else:
            if upgrade.device.name not in upgrade.context.powered_off:
                upgrade.context.guard.record_event("device_found_off", upgrade.device)
            refuse_if_found_off(upgrade)
            if upgrade.sources != {Source.REDFISH}:
                raise DeviceError(
                    "it is off, and some of its images are installed through its OS. Power it on."
                )

    await upgrade.confirm_os()
    components = await upgrade.with_retries(upgrade.components)
    upgrade.observe(hardware, components, by=())
    path = upgrade.find_path(components)
    if upgrade.context.only_inspects:
        return  # verification says what is off target
    if not (is_fresh or path.only_goes_up):
        await _refresh_floors(upgrade, components)
        upgrade.observe(hardware, components, by=())
        path = upgrade.find_path(components)
    _refuse_if_barred(upgrade, path)
    needed = _needed(upgrade, path, components)
    progress.tainted = any(is_tainted(upgrade, image, components) for image in needed)
    progress.needed = [image.key for image in needed]
    # A host that is off may list fewer components than it has.
    progress.absent = readiness.absent(needed, versions_of(components)) * progress.powered_on
    # A tray that was left behind may have booted before its switches, or not since them.
    progress.needs_power_cycle = has_power_to_cycle and (
        any(image.activation is Activation.POWER_CYCLE for image in needed)
        or not progress.powered_on
        or (progress.suspect and kind is Kind.COMPUTE)
    )
    chassis = await upgrade.with_retries(upgrade.link.chassis) if needed else []
    if needed and not is_fresh:
        await capability_checks.confirm_update_service(upgrade, chassis)
    if progress.has_work:
        await capability_checks.confirm_power(
            upgrade, is_fresh, progress.needs_power_cycle, read + chassis
        )
    if not needed:
        return
    await _find_routes(upgrade, components)
    if protected := write_protection(upgrade.controller, chassis, _to_write(upgrade, components)):
        raise DeviceError(f"write protection is on: {some(protected)}")
    if await wait_until_idle(upgrade, for_copies=True, chassis=chassis):
        components = await upgrade.with_retries(upgrade.components)
    progress.stageable = [i.key for i in upgrade.due if _is_stageable(upgrade, i, components)]
    record_slots(upgrade, components)
    if progress.tainted:
        progress.staged, progress.armed = [], []


async def _refresh_floors(upgrade: DeviceUpgrade, components: Components) -> None:
    """Read the security floors again, since they may have been raised since the last scan."""
    found, chassis = upgrade.controller.found, await upgrade.with_retries(upgrade.link.chassis)
    now = await read_floors(upgrade.reader, chassis, components)
    upgrade.update_discovery(**{name: getattr(found, name) | new for name, new in now.items()})


def _refuse_if_barred(upgrade: DeviceUpgrade, path: UpgradePath) -> None:
    """Raise if the device can't take its path, or if that is a downgrade which nobody allowed."""
    if path.obstacle:
        raise DeviceError(path.obstacle)
    if upgrade.context.converges and path.goes_down:
        raise DeviceError("it runs newer firmware than this would give it, so converge leaves it")
    if path.downgrade and not upgrade.may_downgrade:
        raise DeviceError(
            f"{path.downgrade}. If you mean that, plan again and start with --allow-downgrade."
        )


def _needed(upgrade: DeviceUpgrade, path: UpgradePath, components: Components) -> list[Image]:
    """Return the images that must be written to bring the device on target."""
    needed = path.needed
    for image in upgrade.images:
        stray = stray_images([image], components)
        if any(image.key == other.key for other in needed):
            continue
        if stray and upgrade.force:
            needed.append(image)
        elif stray:
            raise DeviceError(f"{stray}. `rollout repair` writes over it.")
    return needed


def refuse_if_found_off(upgrade: DeviceUpgrade) -> None:
    """Refuse a device that we found off, unless the policy allows it (the "safe power-on" rule).

    One that we powered off ourselves is ours to power on (the "finish what we began" rule).
    """
    if not (upgrade.context.may_power_on or upgrade.device.name in upgrade.context.powered_off):
        raise DeviceError(
            "it was found powered off, and someone may have turned it off on purpose. "
            "Power it on, or set power_on_if_found_off in the policy."
        )


async def _find_routes(upgrade: DeviceUpgrade, components: Components) -> None:
    """Choose and record how each needed image will be uploaded."""
    versions, has_url = versions_of(components), bool(upgrade.site.image_url)
    for image in upgrade.needed:
        size = await upgrade.size_of(image)
        route = readiness.find_route(upgrade.controller, image, versions, size, has_url)
        route.components = [_stable_name(upgrade, name, components) for name in route.components]
        if route.uri:
            upgrade.redfish.path_of(route.uri)  # raises if it is on another host
        upgrade.progress.routes[image.key] = route


def _stable_name(upgrade: DeviceUpgrade, name: str, components: Components) -> str:
    """Return a name for the component that survives a restart of its controller, if it has one."""
    if upgrade.controller.dialect.stable_ids:
        return name
    return next((other for other, part in components.items() if part.ids == (name,)), name)


def _to_write(upgrade: DeviceUpgrade, components: Components) -> Components:
    """Return the components that Redfish uploads will write."""
    images = [
        image for image in upgrade.needed if upgrade.progress.routes[image.key].via.is_redfish
    ]
    versions = versions_of(components)
    return {
        name: part
        for image in images
        for name, part in components.items()
        if (image.covers(name) if upgrade.force else name in image.off_target(versions))
    }


def _is_stageable(upgrade: DeviceUpgrade, image: Image, components: Components) -> bool:
    return (
        upgrade.progress.routes[image.key].via is Via.MULTIPART
        and upgrade.controller.update_service.stages
        and not upgrade.force
        and any(part.stageable for part, _ in to_change(image, components))
    )
