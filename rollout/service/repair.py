"""Looking at a device that is to be repaired. Nothing is changed yet."""

from dataclasses import replace

from rollout.control.operations.repairs import Allowances, Repair, device_to_repair, plan_repair
from rollout.db.database import Database
from rollout.devices.drivers.scanning import scan
from rollout.devices.errors import DeviceError
from rollout.files.home import Home
from rollout.inventory.platforms import stored_platforms
from rollout.model.device import Source
from rollout.model.errors import InputError
from rollout.runtime.connections import open_services
from rollout.schedulers.base import SchedulerError


async def prepare_repair(home: Home, database: Database, name: str, allow: Allowances) -> Repair:
    with database.read() as session:
        device, platform_name = device_to_repair(session, name)
        platform = stored_platforms(session)[platform_name]
    async with open_services(home, database) as services:
        services.check(())
        try:
            # It may be other hardware, with a certificate of its own.
            unknown = replace(device, serial=None, pins={})
            sighting, os_trouble = await scan(services.connections.access, unknown, platform)
            snapshot = await services.snapshot()
        except (DeviceError, SchedulerError) as error:
            raise InputError(f"{name} can't be repaired until this is mended: {error}") from None
        repair = await database.reading(plan_repair, device, sighting, snapshot, home, allow)
        services.check(repair.images)
    if os_trouble and any(image.sources != {Source.REDFISH} for image in repair.images):
        raise InputError(
            f"Some of {name}'s images go through its operating system, so that must be up "
            f"first: {os_trouble}"
        )
    return repair
