"""Rule 1 and the journal, for one attempt at one phase of one pod."""

import asyncio
import time
from collections.abc import Mapping, Sequence

from rollout.devices.errors import DeviceError
from rollout.inventory import journal
from rollout.inventory.firmware import Sighting
from rollout.inventory.journal import Entry, Shift
from rollout.model.bundle import Image
from rollout.model.device import Device
from rollout.model.jobs import ReplicaState, Snapshot
from rollout.model.platform import Kind
from rollout.schedulers.base import SchedulerError
from workflows.batching import Batcher
from workflows.services import Services

# Real seconds. What is unknown blocks, but a scheduler's restart shouldn't cost a pod.
_SCHEDULER_OUTAGE = 1800.0
_BETWEEN_TRIES = 1.0


async def read_scheduler(services: Services) -> Snapshot:
    gives_up = time.monotonic() + _SCHEDULER_OUTAGE
    while True:
        try:
            return await services.snapshot()
        except SchedulerError:
            if time.monotonic() > gives_up:
                raise
            await asyncio.sleep(_BETWEEN_TRIES)


def jobs_on(snapshot: Snapshot, pod: str | None, nodes: set[str]) -> list[str]:
    return [
        job.name
        for job in snapshot.jobs
        for replica in job.replicas
        if replica.state is not ReplicaState.STOPPED
        and (pod in replica.pods or not nodes.isdisjoint(replica.nodes))
    ]


class PodWarden:
    def __init__(self, services: Services, shift: Shift) -> None:
        self._services = services
        self._shift = shift
        self._nodes = {device.node for device in shift.devices if device.node}
        self._changed: set[str] = set()
        self._entry = Entry()
        self._writes: Batcher[float] = Batcher(self._write)

    def not_ours(self, snapshot: Snapshot) -> dict[str, str]:
        """The devices that we leave alone, and why."""
        reasons = {}
        for device in self._shift.devices:
            label = snapshot.holds.get(device.node or "")
            if device.excluded is not None:
                reasons[device.name] = f"it is excluded: {device.excluded}"
            elif label is not None and label not in self._shift.our_labels:
                reasons[device.name] = f"it is held by {label}"
        return reasons

    async def confirm(self, device: Device) -> None:
        shift = self._shift
        try:
            snapshot = await read_scheduler(self._services)
        except SchedulerError as error:
            raise DeviceError(f"our hold on it can't be confirmed: {error}") from None
        if device.kind is Kind.SWITCH or not shift.in_service:
            jobs = jobs_on(snapshot, shift.pod, self._nodes)
        else:  # a late tray: its pod is training again
            jobs = jobs_on(snapshot, None, {device.node or ""})
        if jobs:
            raise DeviceError(f"it was not disturbed, since {jobs[0]} is running on its pod")
        if device.kind is Kind.SWITCH:
            # A job could start on any node that nobody holds.
            if free := sorted(self._nodes - snapshot.holds.keys()):
                raise DeviceError(f"it was not disturbed, since our hold on {free[0]} was lifted")
        elif (label := snapshot.holds.get(device.node or "")) not in shift.our_labels:
            why = f"it is now held by {label}" if label else "our hold on it was lifted"
            raise DeviceError(f"it was not disturbed, since {why}")

    async def journal(self, device: Device, action: str) -> float:
        self._entry.intents.append((device.name, action))
        self.changed(device)
        return await self._writes.next_run()

    def changed(self, device: Device) -> None:
        self._changed.add(device.name)

    def raise_alarm(self, reason: str) -> None:
        self._entry.alarm = self._entry.alarm or reason

    def saw(
        self, device: Device, serial: str, versions: Mapping[str, str | None], by: Sequence[Image]
    ) -> None:
        self._entry.sightings.append(Sighting(device.name, serial, versions, by))

    async def flush(self) -> None:
        if self._changed or self._entry.sightings:
            await self._writes.next_run()

    async def last_entry(self) -> Entry:
        """What is left to write, once every earlier write has landed."""
        await self._writes.idle()
        return self._take_entry()

    def _take_entry(self) -> Entry:
        entry, self._entry = self._entry, Entry()
        entry.progress = journal.dump({name: self._shift.progress[name] for name in self._changed})
        self._changed = set()
        return entry

    async def _write(self) -> float:
        """One transaction for all the pod's devices that have something to say."""
        lease_until = time.monotonic() + journal.LEASE_SECONDS
        await self._services.database.writing(journal.write_entry, self._shift, self._take_entry())
        return lease_until
