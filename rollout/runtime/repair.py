"""Reads devices and checks that they can be repaired, without changing anything."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from rollout.control.operations.repairs import (
    Allowances,
    DeviceRepair,
    check_repair,
    device_to_repair,
)
from rollout.devices.drivers.scanning import scan
from rollout.devices.errors import DeviceError
from rollout.model.device import Source
from rollout.model.errors import InputError, Unavailable
from rollout.model.jobs import Snapshot
from rollout.runtime.connections import Runtime

_AT_ONCE = 32


async def check_repairs(
    runtime: Runtime, names: Sequence[str], snapshot: Snapshot, allow: Allowances
) -> tuple[list[DeviceRepair], dict[str, InputError]]:
    """Read what is in each slot now. Return the repairs that can be made, and why others can't."""
    if names:
        runtime.check(())
    turns, checked, refused = asyncio.Semaphore(_AT_ONCE), {}, {}

    async def check(name: str) -> None:
        async with turns:
            try:
                checked[name] = await _check(runtime, name, snapshot, allow)
            except InputError as error:
                refused[name] = error

    await asyncio.gather(*map(check, set(names)))
    return [checked[name] for name in sorted(checked)], dict(sorted(refused.items()))


async def _check(
    runtime: Runtime, name: str, snapshot: Snapshot, allow: Allowances
) -> DeviceRepair:
    device, platform = await runtime.database.run_read(device_to_repair, name)
    try:
        # Other hardware has a certificate of its own.
        expected = replace(device, serial=None, pins={}) if allow.other_hardware else device
        observation, os_trouble = await scan(runtime.access, expected, platform)
    except DeviceError as error:
        raise Unavailable(f"{name} can't be repaired until this is fixed: {error}") from None
    repair = await runtime.database.run_read(check_repair, device, observation, snapshot, allow)
    await asyncio.to_thread(runtime.check, repair.images)
    if os_trouble and any(image.sources != {Source.REDFISH} for image in repair.images):
        raise Unavailable(
            f"Some of {name}'s images go through its operating system, so that must be up "
            f"first: {os_trouble}"
        )
    return repair
