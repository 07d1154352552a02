"""Scans the fleet into the inventory. It only reads devices, so it needs no Temporal."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.db.command_log import Operator
from rollout.db.tables import PodRow, RolloutPodRow
from rollout.devices.drivers.scanning import blocking_problem, scan
from rollout.devices.errors import DeviceError, LoginError
from rollout.inventory.devices import devices_of
from rollout.inventory.firmware import record_observations
from rollout.inventory.platforms import stored_platforms
from rollout.inventory.selectors import select_pods
from rollout.model.device import Device
from rollout.model.documents.inventory import Scanned
from rollout.model.errors import Conflict
from rollout.model.observations import Observation
from rollout.model.states import PodStep
from rollout.runtime.connections import open_runtime
from rollout.service.context import Context

_AT_ONCE = 128  # enough to hide each BMC's latency, and well under the usual limit on open files
_STORED_TOGETHER = 500  # few transactions, none of which holds the write lock for long
_REFUSALS_BEFORE_STOPPING = 20  # a wrong password must not lock the account on every BMC


async def scan_fleet(
    context: Context,
    selectors: Sequence[str],
    operator: Operator,
    repin: bool = False,
    on_progress: Callable[[int, int], None] | None = None,
) -> Scanned:
    """Read the selected devices, and store what they report in batches."""
    home, database = context.home, context.database
    with database.read() as session:
        devices = devices_of(session, select_pods(session, selectors))
        platform_of = dict(session.execute(select(PodRow.name, PodRow.platform)).all())
        platforms = stored_platforms(session) | home.platforms
    if not devices:
        raise Conflict("The inventory is empty. Run `rollout inventory import FILE` first.")
    devices = [device for device in devices if device.excluded is None]
    result, done, refusals = Scanned(), 0, 0
    seen: list[tuple[Device, Observation]] = []

    async def store() -> None:
        batch, seen[:] = seen[:], []
        changes, busy = await database.run_write(_store, batch)
        result.changes += changes
        result.scanned += len(batch) - len(busy)
        result.failed |= dict.fromkeys(
            busy, "a rollout is upgrading it, and will record its versions"
        )

    async def read(queue: Iterator[Device]) -> None:
        nonlocal done, refusals
        for device in queue:
            if refusals >= _REFUSALS_BEFORE_STOPPING and refusals * 2 > done:
                result.failed[device.name] = "not tried, since most devices refuse our login"
                continue
            try:
                trusted = replace(device, pins={}) if repin else device
                platform = platforms[platform_of[device.pod]]
                observation, os_trouble = await scan(access, trusted, platform)
                seen.append((device, observation))
                if problem := blocking_problem(access, device, platform, observation):
                    result.problems[device.name] = problem
                if os_trouble:
                    result.failed[device.name] = f"its BMC was read, but not its OS: {os_trouble}"
                    refusals += isinstance(os_trouble, LoginError)
            except DeviceError as error:
                result.failed[device.name] = str(error)
                refusals += isinstance(error, LoginError)
            done += 1
            if on_progress:
                on_progress(done, len(devices))
            if len(seen) >= _STORED_TOGETHER:
                await store()

    async with open_runtime(home, database) as runtime:
        access = runtime.access
        access.check()
        queue = iter(devices)
        await asyncio.gather(*(read(queue) for _ in range(_AT_ONCE)))
    await store()
    await database.run_write(
        operator.record, "inventory scan" + " --repin" * repin, " ".join(selectors) or "all"
    )
    result.failed = dict(sorted(result.failed.items()))
    result.problems = dict(sorted(result.problems.items()))
    return result


def _store(session: Session, batch: list[tuple[Device, Observation]]) -> tuple[int, list[str]]:
    """Store a batch, and return the number of changes and the devices that were skipped.

    A pod that is being upgraded is skipped, so that the history credits its changes to the rollout.
    """
    upgrading = RolloutPodRow.step.in_((PodStep.OUT, PodStep.PATCHING, PodStep.FINISHING))
    out = set(session.scalars(select(RolloutPodRow.pod).where(upgrading)))
    observations = [observation for device, observation in batch if device.pod not in out]
    return record_observations(session, observations), [d.name for d, _ in batch if d.pod in out]
