"""Reads a device and plans its repair, without changing anything."""

from dataclasses import replace

from rollout.control.operations.repairs import Allowances, Repair, device_to_repair, plan_repair
from rollout.devices.drivers.scanning import scan
from rollout.devices.errors import DeviceError
from rollout.inventory.platforms import stored_platforms
from rollout.model.device import Source
from rollout.model.errors import Unavailable
from rollout.runtime.connections import open_runtime
from rollout.schedulers.base import SchedulerError
from rollout.service.context import Context


async def prepare_repair(context: Context, name: str, allow: Allowances) -> Repair:
    """Read what is in a device's slot now, and plan its repair."""
    home, database = context.home, context.database
    with database.read() as session:
        device, platform_name = device_to_repair(session, name)
        platform = stored_platforms(session)[platform_name]
    async with open_runtime(home, database) as runtime:
        runtime.check(())
        try:
            # It may be other hardware, with a certificate of its own.
            unknown = replace(device, serial=None, pins={})
            observation, os_trouble = await scan(runtime.access, unknown, platform)
            snapshot = await runtime.scheduler().snapshot()
        except (DeviceError, SchedulerError) as error:
            raise Unavailable(f"{name} can't be repaired until this is fixed: {error}") from None
        repair = await database.run_read(plan_repair, device, observation, snapshot, home, allow)
        runtime.check(repair.images)
    if os_trouble and any(image.sources != {Source.REDFISH} for image in repair.images):
        raise Unavailable(
            f"Some of {name}'s images go through its operating system, so that must be up "
            f"first: {os_trouble}"
        )
    return repair
