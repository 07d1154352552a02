"""Read one controller, and report how it would be upgraded. Nothing here changes it."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from rollout.devices.drivers.components import Components, versions_of
from rollout.devices.drivers.link import Link
from rollout.devices.drivers.redfish import ROOT, Reader, link_at, uri_of
from rollout.devices.drivers.scanning import retry_once
from rollout.devices.drivers.tasks import is_running
from rollout.devices.drivers.write_protection import copies_under_way, write_protection
from rollout.devices.errors import DeviceError, LoginError, NoAnswerError, RefusedError
from rollout.devices.transport.access import Access, DeviceConnections
from rollout.devices.transport.http import JsonApi, Resource, objects_at, text_at
from rollout.model import readiness
from rollout.model.controller import OS_RUNNING, Controller
from rollout.model.device import Device
from rollout.model.discovery import Discovery
from rollout.model.errors import UnsupportedError
from rollout.model.platform import Kind, Platform
from rollout.model.probe_report import CycleFound, ProbeReport, TargetFound, UploadFound
from rollout.model.text import some

T = TypeVar("T")


def guess_kind(found: Discovery) -> Kind:
    """Guess the kind of a device that is not in the inventory.

    A power shelf lists no systems, and an NVLink switch lists no processors.
    """
    if not found.systems:
        return Kind.POWER
    is_bare = len(found.systems) == 1 and not found.lists_processors
    is_bare &= OS_RUNNING not in found.boot_shown.values()  # or it is a tray whose HMC is down
    return Kind.SWITCH if is_bare and "Nvidia" in found.said.get("oem", ()) else Kind.COMPUTE


async def connect(access: Access, device: Device, platform: Platform) -> tuple[Link, Components]:
    """Discover a device, and return the link to it and its components."""
    link = Link(DeviceConnections(access, device, platform.name), device, platform)
    return link, await retry_once(link.discover)


async def probe(link: Link, device: Device, components: Components, has_url: bool) -> ProbeReport:
    """Report what an upgrade would use on this device, and everything that would stop it."""
    controller, found = link.controller, link.controller.found
    problems: list[str] = []

    def unless_lacking(find: Callable[[], T]) -> T | None:
        try:
            return find()
        except (UnsupportedError, DeviceError) as error:
            problems.append(str(error))
            return None

    report = ProbeReport(
        vendor=found.first_said("vendor", "manufacturer"),
        product=found.first_said("product", "model"),
        kind=device.kind,
        platform=controller.platform.name,
        dialect=controller.dialect.name,
        manager=found.manager,
        leak_detectors=list(found.leaks.detectors),
        unchecked=readiness.unchecked(controller),
    )
    try:
        report.serial = (await retry_once(lambda: link.identity(None))).serial
        await retry_once(lambda: link.identity(device.serial))
        components = await retry_once(lambda: link.components(()))
    except (LoginError, NoAnswerError):
        raise
    except (UnsupportedError, DeviceError) as error:
        problems.append(str(error))
    report.firmware = dict(sorted(versions_of(components).items()))

    targets = [name for name, t in controller.profile.targets.items() if t.first_via.is_redfish]
    report.targets = {name: _describe_target(controller, name, has_url) for name in targets}
    problems += [target.problem for target in report.targets.values() if target.problem]
    way = unless_lacking(
        lambda: readiness.find_upload_method(controller, next(iter(targets), ""), has_url)
    )
    if way:
        unless_lacking(lambda: link.connections.redfish.path_of(way[1]))
        stages = controller.update_service.stages and bool(found.stageable)
        report.upload = UploadFound(via=way[0], uri=way[1], stages=stages)
    if device.kind is not Kind.POWER:
        report.system = unless_lacking(lambda: controller.system)
        report.manager = unless_lacking(lambda: controller.manager)
        if cycle := unless_lacking(lambda: controller.cycle):
            report.cycle = CycleFound(uri=cycle.action.uri, reset_type=cycle.reset_type)
        unless_lacking(lambda: readiness.resets_for(controller, [], cycles=True))
        report.booted = readiness.describe_boot_sign(controller)
    problems += [readiness.leak_warning(found.leaks.alarms)] if found.leaks.alarms else []
    problems += await retry_once(lambda: _obstacles(link, components))
    report.problems = list(dict.fromkeys(problems))
    return report


def _describe_target(controller: Controller, name: str, has_url: bool) -> TargetFound:
    upload = controller.upload(name)
    try:
        via, _ = readiness.find_upload_method(controller, name, has_url)
        recipients = [
            each
            for entry in upload.uris or ()
            for each in (
                readiness.resources_for(controller, name, entry)
                if readiness.is_a_resource(entry)
                else [entry]
            )
        ]
    except UnsupportedError as error:
        return TargetFound(problem=str(error))
    return TargetFound(via=via, targets=recipients, apply_time=upload.apply_time)


async def _obstacles(link: Link, components: Components) -> list[str]:
    """List the conditions that would stop an upgrade now, such as write protection."""
    controller, chassis = link.controller, await link.chassis()
    found = [] if controller.found.was_on else ["it is powered off"]
    controllers = {name: part for name, part in components.items() if name.startswith("manager:")}
    if protected := write_protection(controller, chassis, controllers):
        found.append(f"write protection is on: {some(protected)}")
    try:
        found += copies_under_way(controller, chassis)
    except DeviceError as error:
        found.append(str(error))
    with suppress(UnsupportedError):
        found += [f"{uri_of(t)} is running" for t in await link.tasks(()) if is_running(t)]
    return found


class _Recorder(Reader):
    """This reader keeps every body. It doesn't use $expand, so each has a URI of its own."""

    def __init__(self, redfish: JsonApi) -> None:
        super().__init__(redfish)
        self.bodies: dict[str, Resource] = {}

    async def record(self, uri: str | None) -> Resource:
        """Read and keep a resource, and for a collection, all of its pages and members."""
        if uri is None or (path := self.redfish.path_of(uri)) in self.bodies:
            return self.bodies.get(path, {}) if uri else {}
        try:
            body = self.bodies[path] = await retry_once(lambda: self.redfish.get(path))
        except RefusedError:
            return {}
        if "Members" in body:
            links = (
                await retry_once(lambda: self.links(path))
                if _is_paged(body)
                else objects_at(body, "Members")
            )
            body["Members"] = [{"@odata.id": uri_of(link)} for link in links]
            body.pop("Members@odata.nextLink", None)
            for link in links:
                await self.record(uri_of(link))
        return body


def _is_paged(collection: Resource) -> bool:
    return text_at(collection, "Members@odata.nextLink") is not None


# The links that an upgrade follows. Logs, sensors and accounts are not among them.
_FOLLOWED = (
    "Systems",
    "Managers",
    "Chassis",
    "UpdateService",
    "FirmwareInventory",
    "Tasks",
    "TaskService",
    "Processors",
    "Ports",
    "ThermalSubsystem",
    "LeakDetection",
    "LeakDetectors",
)


async def capture(link: Link) -> dict[str, Resource]:
    """Return the device's replies for every resource that an upgrade reads, by URI."""
    controller, recorder = link.controller, _Recorder(link.connections.redfish)
    infos = [action.info for action in controller.found.actions]
    for uri in (ROOT, *infos, *controller.profile.resources, *controller.found.leaks.collections):
        await recorder.record(uri)
    seen = 0
    while seen < len(recorder.bodies):
        bodies, seen = list(recorder.bodies.values())[seen:], len(recorder.bodies)
        for body in bodies:
            for key in _FOLLOWED:
                await recorder.record(link_at(body, key))
    return recorder.bodies
