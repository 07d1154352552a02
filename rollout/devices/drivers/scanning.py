"""Reading one device's identity and versions, and discovering what its controller offers."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from rollout.devices.drivers.components import Components
from rollout.devices.drivers.link import Link
from rollout.devices.errors import DeviceError, NoAnswerError, UnsupportedDeviceError
from rollout.devices.transport.access import Access, DeviceConnections
from rollout.model import readiness
from rollout.model.controller import Controller
from rollout.model.device import Device, Hardware, Source
from rollout.model.errors import UnsupportedError
from rollout.model.observations import Observation
from rollout.model.platform import Kind, Platform

T = TypeVar("T")


async def scan(
    access: Access, device: Device, platform: Platform
) -> tuple[Observation, DeviceError | None]:
    """Its BMC must be read. If its operating system can't be, the second value says why."""
    connections = DeviceConnections(access, device, platform.name)
    link = Link(connections, device, platform)

    async def read_bmc() -> tuple[Hardware, Components]:
        components = await link.discover()
        hardware = await link.identity(device.serial)
        if not components or link.controller.profile.version_fields:
            components = await link.components(())
        return hardware, components

    async def read_os() -> Observation:
        sources = {Source.REDFISH, Source.NVOS if device.kind is Kind.SWITCH else Source.NIC}
        await link.confirm_os(hardware.serial, sources)
        return link.observation(hardware, components | await link.os_components(sources), sources)

    try:
        hardware, components = await twice(read_bmc)
    except UnsupportedError as error:
        raise UnsupportedDeviceError(str(error)) from None
    seen = link.observation(hardware, components)
    try:
        return await twice(read_os) if connections.has_os else seen, None
    except DeviceError as error:
        return seen, error


def standing_problem(
    access: Access, device: Device, platform: Platform, seen: Observation
) -> str | None:
    """Why a device that has just been scanned could not be upgraded, if it couldn't."""
    if seen.discovery is None:
        return None
    controller = Controller(seen.discovery, platform, device.kind)
    return readiness.standing_problem(controller, bool(access.site.image_url))


async def twice(read: Callable[[], Awaitable[T]]) -> T:
    try:
        return await read()
    except NoAnswerError:  # BMCs drop a request now and then
        return await read()
