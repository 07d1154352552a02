"""One device in one upgrade, and the leave that it needs before anything is sent to it."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, asynccontextmanager
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Protocol, TypeVar

import structlog

from rollout.clock import Clock
from rollout.devices.drivers.components import Components
from rollout.devices.drivers.link import Link
from rollout.devices.errors import HaltedError, LapsedError, NoAnswerError
from rollout.devices.transport.access import Access, DeviceConnections
from rollout.devices.transport.http import Resource
from rollout.files.images import ImageStore
from rollout.model.bundle import Image
from rollout.model.controller import Controller
from rollout.model.device import Device, Hardware, Source
from rollout.model.observations import CommandResult, Observation
from rollout.model.platform import DeviceProfile, Kind, Platform, Target
from rollout.model.progress import PowerAction, Progress, Write
from rollout.model.release import Release

T = TypeVar("T")
R = TypeVar("R", Write, PowerAction)
log = structlog.get_logger()

_READ_ATTEMPTS = 4
_BETWEEN_READS = 15.0
_LEASE_ATTEMPTS = 5
# Twice as long as BMCs with a strict lock-out remember a failed login, and a real second at least.
_BETWEEN_LOGINS, _LEAST_REAL_BETWEEN_LOGINS = 60.0, 1.0


class Guard(Protocol):
    """The procedure's link to the scheduler and the journal. No device means the whole pod."""

    async def confirm(self, device: Device | None) -> None:
        """Read the holds again. Raises DeviceError unless it may be disturbed."""

    async def journal(self, device: Device | None, action: str) -> float:
        """Store the intent with its progress. Returns the lease's monotonic end.

        Raises HaltedError during a halt.
        """

    async def agent_is_away(self, device: Device) -> bool:
        """The scheduler has yet to hear from it."""

    async def ban(self) -> str | None:
        """On what the pod is being given."""

    async def await_end_of_halt(self) -> None: ...

    def changed(self, device: Device) -> None:
        """Its progress is to go in the next write."""

    def raise_alarm(self, reason: str, blames_bundle: bool) -> None:
        """Stop the rollout: every other pod would meet the same."""

    def tell(self, event: str, device: Device, **details: object) -> None: ...

    async def await_bandwidth(self, size: int) -> None: ...

    def observe(self, observation: Observation) -> None: ...

    def ran(self, result: CommandResult) -> None: ...


class AbandonedError(Exception):
    """The pod can't be upgraded any more, so nothing new is begun on its other devices."""


@dataclass
class PhaseContext:
    """What the devices of one pod share during one phase."""

    platform: Platform
    access: Access
    store: ImageStore
    clock: Clock
    guard: Guard
    upload_slots: asyncio.Semaphore
    values: Mapping[str, str]  # for the site's commands
    keeps_power: bool  # nothing but controllers is restarted
    pod_trains: bool  # one tray is being repaired
    peers: Sequence[Device]  # the pod's other sound trays, in that case
    may_power_on: bool  # even if we found it off
    only_inspects: bool  # it was mended by hand
    # Versions of a banned bundle's images that may lie staged here, by SHA-256.
    tainted: Mapping[str, set[str]]
    is_repairing: bool  # an operator has asked for this pod or tray to be put right
    record_unchecked: Callable[[list[str]], None]
    pod_is_doomed: Callable[[], bool]
    uninterrupted: Callable[[], AbstractContextManager[None]]
    image_sizes: dict[str, int] = field(default_factory=dict)  # by SHA-256


class DeviceUpgrade:
    def __init__(
        self,
        context: PhaseContext,
        device: Device,
        progress: Progress,
        release: Release,
        force: bool,
    ) -> None:
        """With `force`, an image is written even over a later version."""
        self.context = context
        self.device = device
        self.progress = progress
        self.release = release
        self._force = force
        self._lapses = 0
        self.platform, self.clock, self.site = context.platform, context.clock, context.access.site
        self.profile = self.platform.profile_of(device.kind) or DeviceProfile(targets={})
        connections = DeviceConnections(context.access, device, self.platform.name)
        self.link = Link(connections, device, self.platform)
        self.redfish, self.reader = connections.redfish, self.link.reader
        self.reader.expand_broke = progress.expand_broke
        self.redfish.pause_after_refusal = self._pause_after_refusal
        self.identify(progress.hardware)

    def identify(self, hardware: Hardware | None) -> None:
        self.progress.hardware = hardware
        self.images = self.release.images_for(self.platform, self.device.kind, hardware)
        self.sources = {Source.REDFISH}.union(*(image.sources for image in self.images))

    @property
    def force(self) -> bool:
        return self._force or self.progress.tainted

    @property
    def controller(self) -> Controller:
        return self.link.controller

    @property
    def needed(self) -> list[Image]:
        return [image for image in self.images if image.key in self.progress.needed]

    @property
    def rounds(self) -> list[list[Image]]:
        """The needed images, divided where the profile puts a power cycle between two."""
        together = groupby(self.needed, lambda image: self.profile.round_of(image.target))
        return [list(images) for _, images in together] or [[]]

    @property
    def due(self) -> list[Image]:
        """The images that its next power cycle is to activate."""
        rounds = self.rounds
        return rounds[min(self.progress.round, len(rounds) - 1)]

    @property
    def is_in_last_round(self) -> bool:
        return self.progress.round >= len(self.rounds) - 1

    @property
    def write_deadline(self) -> float:
        deadlines = self.platform.deadlines
        return deadlines.shelf_write if self.device.kind is Kind.POWER else deadlines.write

    def is_written(self, image: Image) -> bool:
        return self.progress.writes.get(image.key, Write()).done

    def target(self, image: Image) -> Target:
        return self.profile.targets[image.target]

    async def file(self, image: Image) -> Path:
        return await asyncio.to_thread(self.context.store.path_of, image)

    async def size_of(self, image: Image) -> int:
        sizes = self.context.image_sizes
        if image.sha256 not in sizes:
            sizes[image.sha256] = (await self.file(image)).stat().st_size
        return sizes[image.sha256]

    async def system(self) -> Resource:
        uri = self.controller.system
        return await self.redfish.get(uri) | {"@odata.id": uri}

    async def components(self) -> Components:
        return await self.link.components(self.sources)

    async def confirm_identity(self) -> Hardware:
        known = self.progress.hardware.serial if self.progress.hardware else self.device.serial
        return await self.with_retries(lambda: self.link.identity(known))

    async def confirm_os(self) -> None:
        serial = self.progress.hardware.serial if self.progress.hardware else ""
        await self.with_retries(lambda: self.link.confirm_os(serial, self.sources))

    def observe(self, hardware: Hardware, components: Components, by: Sequence[Image]) -> None:
        self.context.guard.observe(self.link.observation(hardware, components, self.sources, by))

    def changed(self) -> None:
        self.progress.expand_broke = self.reader.expand_broke
        self.context.guard.changed(self.device)

    async def _pause_after_refusal(self) -> bool:
        """A login is worth another try only if we may have restarted the controller."""
        if not (self.progress.writes or self.progress.power):
            return False
        await asyncio.sleep(max(self.clock.to_real(_BETWEEN_LOGINS), _LEAST_REAL_BETWEEN_LOGINS))
        return True

    async def with_retries(self, read: Callable[[], Awaitable[T]]) -> T:
        """BMCs drop a request now and then."""
        for _ in range(_READ_ATTEMPTS - 1):
            try:
                return await read()
            except NoAnswerError as error:
                log.debug("no answer", error=str(error))
                await self.clock.sleep(_BETWEEN_READS)
        return await read()

    @asynccontextmanager
    async def sending(
        self, action: str, note: Callable[[], Callable[[], None]], disruptive: bool = True
    ) -> AsyncIterator[float]:
        """Confirm the hold, `note` the attempt in the progress, journal it, and yield the lease.

        `note` returns what takes it back, which is done too if the lease lapses. The caller then
        finds no attempt on record, and begins again.
        """
        guard = self.context.guard
        with self.context.uninterrupted():
            for attempt in range(_LEASE_ATTEMPTS):
                if disruptive:
                    await guard.confirm(self.device)
                if not attempt:
                    take_back = note()
                try:
                    lease_until = await guard.journal(self.device, action)
                except HaltedError:
                    take_back()
                    self.changed()
                    raise
                if time.monotonic() < lease_until:
                    break
            else:
                raise TimeoutError("the database is too slow to grant a lease")
            log.debug("sending", action=action)
            try:
                yield lease_until
            except LapsedError:
                take_back()
                self._lapses += 1
                if self._lapses >= _LEASE_ATTEMPTS:
                    raise TimeoutError("this worker is too busy to send within a lease") from None
            finally:
                self.changed()


def taking_back(record: R, records: dict[str, R], key: str) -> Callable[[], None]:
    """What restores a record of an attempt, and its place, to how they are now."""
    before, was_listed = dict(record), key in records

    def take_back() -> None:
        for name, value in before.items():
            setattr(record, name, value)
        if not was_listed:
            records.pop(key, None)

    return take_back
