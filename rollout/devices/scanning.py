"""Reading one device's identity and versions."""

from rollout.devices.access import Access, Doors
from rollout.devices.errors import NoAnswerError
from rollout.devices.link import Link
from rollout.devices.reading import versions_of
from rollout.model.device import Device, Source
from rollout.model.observations import Sighting
from rollout.model.platform import Dialect, Kind, Platform


async def scan(access: Access, device: Device, platform: Platform) -> tuple[Sighting, str | None]:
    """Its BMC must answer. If its operating system doesn't, the second value says why."""
    doors = Doors(access, device, platform.name)
    link = Link(doors, platform.dialect(device.kind) or Dialect(targets={}))

    async def read(*sources: Source) -> Sighting:
        await link.reader.probe()
        hardware = await link.reader.identity(device.serial)
        versions = versions_of(await link.components(sources))
        return Sighting(device.name, hardware, versions, {Source.REDFISH, *sources}, doors.pins)

    sources = [Source.NVOS if device.kind is Kind.SWITCH else Source.NIC] if doors.has_os else []
    try:
        return await read(*sources), None
    except NoAnswerError:
        pass  # BMCs drop a request now and then
    try:
        return await read(*sources), None
    except NoAnswerError as error:
        if not sources:
            raise
        return await read(), str(error)
