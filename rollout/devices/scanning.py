"""Reading one device's identity and versions."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from rollout.devices.access import Access, Doors
from rollout.devices.errors import DeviceError, NoAnswerError
from rollout.devices.link import Link
from rollout.devices.reading import versions_of
from rollout.model.device import Device, Source
from rollout.model.observations import Sighting
from rollout.model.platform import Dialect, Kind, Platform


async def scan(
    access: Access, device: Device, platform: Platform
) -> tuple[Sighting, DeviceError | None]:
    """Its BMC must be read. If its operating system can't be, the second value says why."""
    doors = Doors(access, device, platform.name)
    link = Link(doors, platform.dialect(device.kind) or Dialect(targets={}))

    async def read_bmc() -> Sighting:
        await link.reader.probe()
        hardware = await link.reader.identity(device.serial)
        versions = versions_of(await link.reader.components())
        return Sighting(device.name, hardware, versions, pins=dict(doors.pins))

    async def read_os() -> Sighting:
        sources = {Source.REDFISH, Source.NVOS if device.kind is Kind.SWITCH else Source.NIC}
        await link.confirm_os(seen.hardware.serial, sources)
        versions = {**seen.versions, **versions_of(await link.os_components(sources))}
        return replace(seen, versions=versions, sources=sources, pins=doors.pins)

    seen = await _twice(read_bmc)
    try:
        return await _twice(read_os) if doors.has_os else seen, None
    except DeviceError as error:
        return seen, error


async def _twice(read: Callable[[], Awaitable[Sighting]]) -> Sighting:
    try:
        return await read()
    except NoAnswerError:  # BMCs drop a request now and then
        return await read()
