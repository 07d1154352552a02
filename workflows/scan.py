"""Scanning the fleet into the inventory. It only reads, so it needs no Temporal."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.devices.errors import DeviceError
from rollout.devices.scanning import scan
from rollout.files.home import Home
from rollout.inventory.commands import Operator
from rollout.inventory.database import Database
from rollout.inventory.devices import devices_of, select_pods
from rollout.inventory.firmware import Sighting, record_sightings
from rollout.inventory.platforms import stored_platforms
from rollout.inventory.tables import PodRow, RolloutPodRow
from rollout.model.device import Device
from rollout.model.errors import InputError
from rollout.model.states import PodStep
from workflows.services import open_services

_AT_ONCE = 128
_STORED_TOGETHER = 500


@dataclass
class Scanned:
    scanned: int = 0
    changes: int = 0
    failed: dict[str, str] = field(default_factory=dict)


async def scan_fleet(
    home: Home, database: Database, selectors: Sequence[str], operator: Operator
) -> Scanned:
    with database.read() as session:
        devices = devices_of(session, select_pods(session, selectors))
        platform_of = dict(session.execute(select(PodRow.name, PodRow.platform)).all())
        platforms = stored_platforms(session)
    if not devices:
        raise InputError("The inventory is empty. Run `rollout inventory import FILE` first.")
    result = Scanned()
    seen: list[tuple[Device, Sighting]] = []

    async def store() -> None:
        batch, seen[:] = seen[:], []
        changes, busy = await database.writing(_store, batch)
        result.changes += changes
        result.scanned += len(batch) - len(busy)
        result.failed |= dict.fromkeys(
            busy, "a rollout is upgrading it, and will record its versions"
        )

    async def read(queue: Iterator[Device]) -> None:
        for device in queue:
            try:
                found = await scan(access, device, platforms[platform_of[device.pod]])
            except DeviceError as error:
                result.failed[device.name] = str(error)
                continue
            seen.append((device, Sighting(device.name, found.serial, found.versions)))
            if len(seen) >= _STORED_TOGETHER:
                await store()

    async with open_services(home, database) as services:
        access = services.connections.access
        queue = (device for device in devices if device.excluded is None)
        await asyncio.gather(*(read(queue) for _ in range(_AT_ONCE)))
    await store()
    await database.writing(operator.did, "inventory scan", " ".join(selectors) or "all")
    result.failed = dict(sorted(result.failed.items()))
    return result


def _store(session: Session, batch: list[tuple[Device, Sighting]]) -> tuple[int, list[str]]:
    """What a rollout is changing is left to it, so that the history says whose doing it was."""
    upgrading = RolloutPodRow.step.in_((PodStep.OUT, PodStep.FINISHING))
    out = set(session.scalars(select(RolloutPodRow.pod).where(upgrading)))
    sightings = [sighting for device, sighting in batch if device.pod not in out]
    return record_sightings(session, sightings), [d.name for d, _ in batch if d.pod in out]
