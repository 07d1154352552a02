"""Checks that a controller offers what an upgrade needs, and lists what can't be checked."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain

from rollout.model.bundle import Image, names
from rollout.model.controller import CHASSIS_RESET, MANAGER_RESET, OS_RUNNING, Controller, Reset
from rollout.model.dialect import ANY_TARGET, INVENTORY, Via
from rollout.model.errors import UnsupportedError
from rollout.model.platform import Kind
from rollout.model.progress import Route
from rollout.model.text import some

Versions = Mapping[str, str | None]

_LEAK_HOOKS = {
    Kind.COMPUTE: "The hook before_power_on can check for them, "
    "and so should after_drain if the tray boots by itself after a power cycle",
    Kind.SWITCH: "The hook after_drain can check for them",
}


def find_upload_method(controller: Controller, target: str, has_image_url: bool) -> tuple[Via, str]:
    """Return the first upload method that is both allowed and offered, and its URI."""
    if target not in controller.profile.targets:
        raise UnsupportedError(
            f"the {controller.platform.name} profile has no Redfish target for it"
        )
    upload = controller.upload(target)
    ways = upload.via or [Via.MULTIPART]
    if not ways[0].is_redfish:
        return ways[0], ""
    service = controller.update_service
    if not service.enabled:
        raise UnsupportedError("its update service is disabled")
    uris = {
        Via.MULTIPART: service.multipart,
        Via.SIMPLE_UPDATE: service.simple_update,
        Via.RAW_PUSH: upload.push_uri or service.raw_push,
    }
    offered = {via: uri for via, uri in uris.items() if uri}
    allowed = [via for via in ways if via in offered]
    if not allowed:
        instead = ", ".join(f"{via} at {uri}" for via, uri in offered.items()) or "no other way"
        raise UnsupportedError(f"it offers no {' or '.join(ways)} update. It offers {instead}")
    via = next((via for via in allowed if has_image_url or via is not Via.SIMPLE_UPDATE), None)
    if via is None:
        raise UnsupportedError("it fetches its images itself, so site.yaml needs `image_url`")
    times = service.apply_times
    if via is Via.MULTIPART and upload.apply_time and times and upload.apply_time not in times:
        raise UnsupportedError(
            f"it can't apply an update at {upload.apply_time}. It offers {', '.join(times)}"
        )
    return via, offered[via]


def find_route(
    controller: Controller, image: Image, versions: Versions, size: int, has_image_url: bool
) -> Route:
    """Return how this image gets to the device, and which targets it is addressed to."""
    via, uri = find_upload_method(controller, image.target, has_image_url)
    route = Route(via=via, uri=uri)
    if via.is_redfish and 0 < (largest := controller.update_service.largest_image or 0) < size:
        raise UnsupportedError(f"{image.file} is {size:,} bytes, and it takes at most {largest:,}")
    takes_targets = via in (Via.MULTIPART, Via.SIMPLE_UPDATE)
    recipients = controller.upload(image.target).uris or []
    if image.is_partly_overridden:  # the whole package would undo a fix
        if not takes_targets:
            raise UnsupportedError(
                f"{image.file} would undo a later fix, and can't be sent in part"
            )
        recipients = ["{expected}"]
    for recipient in recipients if takes_targets else ():
        if recipient in ("{expected}", "{first_expected}"):
            expected = _expected(image, versions)
            route.components += expected if recipient == "{expected}" else expected[:1]
        elif is_a_resource(recipient):
            route.targets += resources_for(controller, image.target, recipient)
        elif matched := [name for name in versions if names(recipient, name)]:
            route.components += matched
        else:
            raise UnsupportedError(
                f"it has no component {recipient}, which {image.file} is sent to. "
                f"It offers {some(sorted(versions), 8)}"
            )
    return route


def is_a_resource(recipient: str) -> bool:
    """Return whether an entry of `uris` stands for a resource, rather than for components."""
    return recipient.startswith(("/", "{")) and not recipient.endswith("expected}")


def _expected(image: Image, versions: Versions) -> list[str]:
    """Return the components that the image has to change, or else all that it covers."""
    wrong = [name for name in image.off_target(versions) if name in versions]
    if found := wrong or [name for name in versions if image.covers(name)]:
        return found
    raise UnsupportedError(
        f"it has none of {some(list(image.expect))}, so {image.file} can't be addressed to them. "
        f"It offers {some(sorted(versions), 8)}"
    )


def resources_for(controller: Controller, target: str, recipient: str) -> list[str]:
    """Return the URIs that one entry of a target's `uris` stands for."""
    found = controller.found
    if recipient.startswith(INVENTORY):
        inventory = (controller.update_service.inventory or "").rstrip("/")
        return [f"{inventory}/{recipient.removeprefix(INVENTORY)}"]
    match recipient:
        case "{manager}":
            return [controller.manager]
        case "{system}":
            return [controller.system]
        case "{bios}":
            return [found.bios or controller.system]
        case "{gpu_baseboard}" | "{gpu_baseboard_if_any}" if found.gpu_baseboard:
            return [found.gpu_baseboard]
        case "{gpu_baseboard_if_any}":
            return []
        case "{gpu_baseboard}":
            raise UnsupportedError(
                f"it lists no GPU baseboard for its {target} image, so its HMC may be down. "
                f"It offers {some(found.managers)}"
            )
    instead = [found.gpu_baseboard, found.manager, found.bios]
    controller.named(f"targets.{target}.uris", recipient, instead)
    return [recipient]


def resets_for(controller: Controller, images: Sequence[Image], cycles: bool) -> list[Reset]:
    """Return the power actions that activate these images, with or without a power cycle.

    Raise UnsupportedError if the device lacks any of them.
    """
    if controller.kind is Kind.POWER:
        return []
    _ = controller.manager, controller.processors, controller.back_when
    if not cycles:
        owners = dict.fromkeys(controller.profile.targets[i.target].controller for i in images)
        return list(map(controller.restart, owners))
    resets = [controller.cycle] if images or controller.kind is Kind.SWITCH else []
    if controller.kind is Kind.COMPUTE:
        resets += [*controller.power_off, controller.power_on]
    return resets


def blocking_problem(controller: Controller, has_image_url: bool) -> str | None:
    """Return what would stop any upgrade with a power cycle, whatever its bundle, or None."""
    targets = [name for name, t in controller.profile.targets.items() if t.first_via.is_redfish]
    try:
        for target in targets[:1]:
            find_upload_method(controller, target, has_image_url)
        if controller.kind is Kind.POWER:
            return None
        _ = controller.cycle, resets_for(controller, [], cycles=True)
    except UnsupportedError as error:
        return str(error)
    alarms = controller.found.leaks.alarms
    return leak_warning(alarms) if alarms else None


def leak_warning(alarms: Sequence[str]) -> str:
    return f"it may have a coolant leak, so it is not powered on: {some(alarms)}"


def can_stage(controller: Controller, image: Image, route: Route, versions: Versions) -> bool:
    found = controller.found
    if route.via is not Via.MULTIPART or not controller.update_service.stages:
        return False
    return any(found.aliases.get(n, n) in found.stageable for n in image.off_target(versions))


def absent(images: Sequence[Image], versions: Versions) -> list[str]:
    """Return the components that these images expect and the device doesn't have."""
    wrong = chain.from_iterable(image.off_target(versions) for image in images)
    return [name for name in wrong if name not in versions]


def describe_boot_sign(controller: Controller) -> str:
    if sign := controller.boot_sign:
        return f"{sign[0]} is {' or '.join(sign[1])}"
    if controller.kind is Kind.SWITCH:
        return "PowerState is On"
    return f"PowerState is On for the usual boot time, or BootProgress says {OS_RUNNING}"


def unchecked(controller: Controller) -> list[str]:
    """Return a note for each thing that a rollout can't check on this hardware."""
    found, kind, notes = controller.found, controller.kind, []
    if controller.dialect.unverified:
        notes.append(controller.dialect.unverified)
    known = {ANY_TARGET, *controller.profile.targets}
    if controller.dialect.is_own and (unused := sorted(controller.section.targets.keys() - known)):
        notes.append(
            f"the {controller.dialect.name} dialect's settings for {some(unused)} are not used, "
            f"since its profile's targets are {', '.join(controller.profile.targets)}"
        )
    if kind is Kind.POWER:
        return notes
    if controller.platform.liquid_cooled and not found.leaks.working:
        notes.append(
            "coolant leaks are unchecked, since it lists no working leak detector. "
            + _LEAK_HOOKS[kind]
        )
    elif found.leaks.working and found.leaks.broken_links:
        broken = some(found.leaks.broken_links)
        notes.append(f"leak detectors may be missed, since these links lead nowhere: {broken}")
    if found.leaks.unhealthy:
        notes.append(f"these leak detectors say they are faulty: {some(found.leaks.unhealthy)}")
    with suppress(UnsupportedError):  # that is a problem, and is reported as one
        notes += _unchecked_power(controller)
        notes += _unchecked_health(controller) if kind is Kind.COMPUTE else []
    return notes


def unchecked_on(controller: Controller) -> list[str]:
    """Return the notes of `unchecked`, each prefixed with the platform and kind of device."""
    devices = f"{controller.platform.name} {controller.kind}"
    return [f"{devices}: {note}" for note in unchecked(controller)]


def _unchecked_power(controller: Controller) -> list[str]:
    cycle, notes = controller.cycle, []
    if cycle.action.name == MANAGER_RESET and controller.tray.cycle is None:
        notes.append(
            "it offers no AC power cycle, so its BMC is restarted while the host is off. "
            "Firmware that needs an AC cycle will fail verification"
        )
    is_named = controller.tray.cycle or controller.section.cycle
    if cycle.action.name == CHASSIS_RESET and cycle.reset_type == "PowerCycle" and not is_named:
        notes.append(
            "its chassis's PowerCycle is taken for an AC cycle. "
            "On some hardware it cycles only the host, and activates nothing"
        )
    unsure = {
        r.action.name
        for r in [*resets_for(controller, [], True), cycle]
        if r.action.reset_types is None
    }
    if unsure:
        notes.append(
            f"it doesn't list the reset types of {some(sorted(unsure))}, so they are assumed"
        )
    return notes


def _unchecked_health(controller: Controller) -> list[str]:
    notes = []
    if controller.boot_sign is None:
        notes.append(
            "it shows no sure sign of a finished boot, so it counts as booted once "
            f"{describe_boot_sign(controller)}. The hook after_boot can wait for the host"
        )
    if not controller.processors:
        notes.append("GPUs and NVLinks are unchecked, since it lists no GPUs")
    elif controller.tray.nvlinks_per_gpu and controller.found.lists_nvlinks is False:
        notes.append("NVLinks are unchecked, since its GPUs list no NVLink ports")
    return notes
