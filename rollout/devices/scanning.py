"""Reading one device's identity and versions."""

from dataclasses import dataclass

from rollout.devices.errors import NoAnswerError
from rollout.devices.reading import Reader, versions_of
from rollout.devices.redfish import Access, Redfish
from rollout.model.device import Device
from rollout.model.platform import Platform


@dataclass(frozen=True)
class Scan:
    serial: str | None
    versions: dict[str, str | None]


async def scan(access: Access, device: Device, platform: Platform) -> Scan:
    reader = Reader(Redfish(access, device.bmc))
    dialect = platform.dialect(device.kind)

    async def read() -> Scan:
        await reader.probe()
        serial = await reader.serial(dialect, device.serial) if dialect else device.serial
        return Scan(serial, versions_of(await reader.components()))

    try:
        return await read()
    except NoAnswerError:
        return await read()  # BMCs drop a request now and then
