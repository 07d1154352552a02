"""Scans the fleet into the inventory, and holds the trays that don't belong in their pods.

It changes no device, so it needs no Temporal.
"""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from sqlalchemy import select

from rollout.clock import utc_now
from rollout.control.operations import scans
from rollout.control.operations.scans import DeviceReading
from rollout.control.state.holds import holds_of_scans
from rollout.db.command_log import Operator
from rollout.db.tables import PodRow
from rollout.devices.drivers.ethernet.connect import read_switches
from rollout.devices.drivers.scanning import blocking_problem, scan
from rollout.devices.errors import DeviceError, IdentityError, LoginError
from rollout.devices.transport.access import Access
from rollout.inventory.baselines import find_baselines
from rollout.inventory.devices import devices_of
from rollout.inventory.platforms import stored_platforms
from rollout.inventory.selectors import select_devices
from rollout.model.device import Device
from rollout.model.documents.inventory import Scanned
from rollout.model.errors import Conflict, InputError
from rollout.model.jobs import Snapshot
from rollout.model.observations import Observation
from rollout.model.platform import Platform
from rollout.runtime.connections import Runtime
from rollout.schedulers.base import SchedulerError

_AT_ONCE = 128  # enough to hide each BMC's latency, and well under the usual limit on open files
_STORED_TOGETHER = 500  # few transactions, none of which holds the write lock for long
_REFUSALS_BEFORE_STOPPING = 20  # a wrong password must not lock the account on every BMC


async def scan_fleet(
    runtime: Runtime,
    selectors: Sequence[str],
    operator: Operator,
    repin: bool = False,
    on_progress: Callable[[int, int], None] | None = None,
) -> Scanned:
    """Read the selected devices, find their pods' baselines, and hold the trays that differ."""
    database = runtime.database
    result = await read_fleet(runtime, selectors, operator, repin, on_progress)
    pods = (await database.run_read(select_devices, selectors)).pods
    await database.run_write(find_baselines, pods)
    if runtime.home.site.scheduler:
        result.held, result.warnings = await database.run_write(scans.hold_mismatched, pods)
        try:
            await place_holds(runtime, devices=list(result.held))
        except (SchedulerError, InputError) as error:
            result.warnings.append(
                f"The scheduler has not taken the holds: {error}. A worker keeps trying."
            )
    return result


async def place_holds(
    runtime: Runtime, snapshot: Snapshot | None = None, devices: Sequence[str] = ()
) -> None:
    """Place the holds that scans have recorded, except those that `snapshot` shows."""
    for label, nodes in (await runtime.database.run_read(holds_of_scans, devices)).items():
        if missing := [n for n in nodes if snapshot is None or n not in snapshot.holds]:
            await runtime.scheduler().client.hold(missing, label)


async def read_fleet(
    runtime: Runtime,
    selectors: Sequence[str],
    operator: Operator,
    repin: bool = False,
    on_progress: Callable[[int, int], None] | None = None,
) -> Scanned:
    """Read the selected devices, and store what they report in batches."""
    home, database, access = runtime.home, runtime.database, runtime.access
    selection = await database.run_read(select_devices, selectors)
    devices = await database.run_read(devices_of, selection.pods)
    with database.read() as session:
        platform_of = dict(session.execute(select(PodRow.name, PodRow.platform)).all())
        platforms = stored_platforms(session) | home.platforms
    if not (devices or selection.switches):
        raise Conflict("The inventory is empty. Run `rollout inventory import FILE` first.")
    devices = [d for d in devices if d.excluded is None and selection.has(d.name)]
    result, done, refusals = Scanned(), 0, 0
    readings: list[DeviceReading] = []

    async def store() -> None:
        batch, readings[:] = readings[:], []
        stored = await database.run_write(scans.store_readings, batch, operator)
        result.changes += stored.changes
        result.scanned += stored.scanned
        result.failed |= stored.failed

    async def read(queue: Iterator[Device]) -> None:
        nonlocal done, refusals
        for device in queue:
            if refusals >= _REFUSALS_BEFORE_STOPPING and refusals * 2 > done:
                result.failed[device.name] = "not tried, since most devices refuse our login"
                continue
            began, platform = utc_now(), platforms[platform_of[device.pod]]
            try:
                trusted = replace(device, pins={}) if repin else device
                observation, os_trouble = await _read_device(access, trusted, platform)
                readings.append(DeviceReading(device, began, observation))
                if problem := blocking_problem(access, device, platform, observation):
                    result.problems[device.name] = problem
                if os_trouble:
                    result.failed[device.name] = f"its BMC was read, but not its OS: {os_trouble}"
                    refusals += isinstance(os_trouble, LoginError)
            except DeviceError as error:
                result.failed[device.name] = str(error)
                refusals += isinstance(error, LoginError)
                if isinstance(error, IdentityError):
                    readings.append(DeviceReading(device, began, str(error)))
            done += 1
            if on_progress:
                on_progress(done, len(devices))
            if len(readings) >= _STORED_TOGETHER:
                await store()

    access.check()
    queue = iter(devices)
    await asyncio.gather(*(read(queue) for _ in range(_AT_ONCE)))
    await store()
    await _read_switches(runtime, selection.switches, repin, result)
    await database.run_write(
        operator.record, "inventory scan" + " --repin" * repin, " ".join(selectors) or "all"
    )
    result.failed = dict(sorted(result.failed.items()))
    result.problems = dict(sorted(result.problems.items()))
    return result


async def _read_switches(
    runtime: Runtime, names: Sequence[str], repin: bool, result: Scanned
) -> None:
    """Read these Ethernet switches, store their readings, and add them to `result`."""
    database = runtime.database
    switches = await database.run_read(scans.switches_to_scan, names) if names else []
    for start in range(0, len(switches), _STORED_TOGETHER):
        began, batch = utc_now(), switches[start : start + _STORED_TOGETHER]
        found = await read_switches(runtime.access, [(s, {} if repin else p) for s, p in batch])
        stored = await database.run_write(scans.store_switch_readings, found, began)
        result.changes += stored.changes
        result.scanned += stored.scanned
        result.failed |= stored.failed


async def _read_device(
    access: Access, device: Device, platform: Platform
) -> tuple[Observation, DeviceError | None]:
    """Scan a device, or the new hardware in its slot if the site accepts new serial numbers."""
    try:
        return await scan(access, device, platform)
    except IdentityError:
        if not access.site.accept_new_serials:
            raise
        try:
            seen, os_trouble = await scan(access, replace(device, serial=None, pins={}), platform)
        except DeviceError as error:  # such as a factory password; it must still be held
            raise IdentityError(f"it seems to be replaced, and can't be read: {error}") from None
        if seen.hardware.serial == device.serial:
            raise  # only its certificate is new, which the opt-in doesn't cover
        return seen, os_trouble
