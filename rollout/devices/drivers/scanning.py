"""Scan one device: read its identity and versions, and discover what its controller offers."""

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
    """Return what was read from a device, and the error if its operating system can't be read.

    Raises DeviceError if its BMC can't be read.
    """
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
        hardware, components = await retry_once(read_bmc)
    except UnsupportedError as error:
        raise UnsupportedDeviceError(str(error)) from None
    seen = link.observation(hardware, components)
    try:
        return await retry_once(read_os) if connections.has_os else seen, None
    except DeviceError as error:
        return seen, error


def blocking_problem(
    access: Access, device: Device, platform: Platform, seen: Observation
) -> str | None:
    """Say why a device that has just been scanned can't be upgraded, or return None if it can."""
    if seen.discovery is None:
        return None
    controller = Controller(seen.discovery, platform, device.kind)
    return readiness.blocking_problem(controller, bool(access.site.image_url))


async def retry_once(read: Callable[[], Awaitable[T]]) -> T:
    """Call `read`, and call it once more if the device does not answer."""
    try:
        return await read()
    except NoAnswerError:  # BMCs drop a request now and then
        return await read()
