"""Hold the state of one device's upgrade, and journal each action before it is sent."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, asynccontextmanager
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Protocol, TypeVar

import structlog

from rollout.clock import SHORTEST_DEADLINE, Clock
from rollout.devices.drivers.components import Components, stamps_of, versions_of
from rollout.devices.drivers.link import Controllers, Link
from rollout.devices.errors import ExcludedError, HaltedError, LeaseExpiredError, NoAnswerError
from rollout.devices.transport.access import Access, DeviceConnections
from rollout.devices.transport.http import Resource
from rollout.files.images import ImageStore
from rollout.model.bundle import Image
from rollout.model.controller import Controller
from rollout.model.device import Device, Hardware, Source
from rollout.model.observations import CommandResult, Observation
from rollout.model.platform import DeviceProfile, Kind, Platform, Target
from rollout.model.progress import PowerAction, Progress, Write
from rollout.model.release import Catalogue, Release
from rollout.model.upgrade_path import SecurityVersions, Start, UpgradePath, stone_images

T = TypeVar("T")
R = TypeVar("R", Write, PowerAction)
log = structlog.get_logger()

# BMCs drop a request now and then. Four reads, 15 simulated seconds apart, ride that out and still
# fail a dead device soon.
_READ_ATTEMPTS = 4
_BETWEEN_READS = 15.0
# A busy worker or a slow database can let a lease expire. After this many expiries the activity
# fails, and the device is not blamed.
_LEASE_ATTEMPTS = 5
# BMCs with a strict lock-out remember a failed login for 30 s, so wait twice that. At any emulated
# speed, wait at least one real second.
_BETWEEN_LOGINS, _LEAST_REAL_BETWEEN_LOGINS = 60.0, 1.0


class Guard(Protocol):
    """A guard is the procedure's only link to the scheduler and the journal.

    Where a method takes a device, None means the whole pod.
    """

    async def confirm(self, device: Device | None) -> None:
        """Raise DeviceError unless the device may be disturbed (the "no work under a job" rule).

        The jobs and holds are read again from the scheduler.
        """

    async def journal(self, device: Device | None, action: str) -> float:
        """Store the intent and the progress, and return the lease's end in monotonic time.

        Raises HaltedError during a halt, and ExcludedError if the device has been excluded.
        """

    async def controls(self) -> tuple[Sequence[Device], Sequence[Device]]:
        """Return devices to compare a silent one with.

        The first are the pod's own that this work leaves alone, and the second are in other pods.
        """

    def site_fault(self, reason: str, began: float | None = None) -> AbstractContextManager[None]:
        """Report a fault at the site while the block runs. That time is not the firmware's."""

    async def is_called_off(self) -> bool:
        """Return whether an operator has aborted the rollout or skipped the pod."""

    def record_powered_on(self, device: Device) -> None:
        """Record that the device is on, in case we have it down as powered off."""

    async def agent_is_down(self, device: Device) -> bool:
        """Return whether the scheduler still reports the device's node as down."""

    async def ban(self) -> str | None:
        """Describe the ban on the bundle that the pod is getting, if there is one."""

    async def await_end_of_halt(self) -> None: ...

    def changed(self, device: Device) -> None:
        """Include the device's progress in the next write to the journal."""

    def raise_alarm(self, reason: str, blames_bundle: bool) -> None:
        """Stop the rollout, because every other pod would fail in the same way."""

    def record_event(self, event: str, device: Device, **details: object) -> None:
        """Record an event about the device."""

    async def await_bandwidth(self, size: int) -> None:
        """Wait until the policy's bandwidth limit allows an upload of `size` bytes to start."""

    def observe(self, observation: Observation) -> None:
        """Record the identity and versions that were read from a device."""

    def record_command(self, result: CommandResult) -> None:
        """Record the result of a hook or health command."""


class AbandonedError(Exception):
    """The pod can no longer be upgraded, so no new work is started on its other devices."""


@dataclass
class PhaseContext:
    """This holds what the devices of one pod share during one phase."""

    platform: Platform
    access: Access
    store: ImageStore
    known: Catalogue
    security_versions: SecurityVersions
    allows_downgrade: bool  # the rollout was started with --allow-downgrade
    converges: bool  # nobody chose this work, so not even a switch may go down
    clock: Clock
    guard: Guard
    upload_slots: asyncio.Semaphore
    values: Mapping[str, str]  # for the site's commands
    keeps_power: bool  # only controllers are restarted, never the host
    pod_trains: bool  # one tray is being repaired while the rest of its pod runs jobs
    peers: Sequence[Device]  # the pod's other healthy trays, during such a repair
    may_power_on: bool  # even if we found it off
    powered_off: Collection[str]  # the devices that we have left off, which are ours to power on
    is_recovering: bool  # a restored database has forgotten what was sent to these devices
    blames_suspects: bool  # they are suspect only because this same rollout quarantined them
    only_inspects: bool  # someone fixed it by hand, so it is only verified
    # Versions of a banned bundle's images that may lie staged here, by SHA-256.
    tainted: Mapping[str, set[str]]
    is_repairing: bool  # an operator asked for this pod or tray to be repaired
    record_unchecked: Callable[[list[str]], None]
    pod_has_failed: Callable[[], bool]  # it has a bad switch, or too few good trays
    uninterrupted: Callable[[], AbstractContextManager[None]]
    image_sizes: dict[str, int] = field(default_factory=dict)  # by SHA-256
    controllers: Controllers = field(default_factory=dict)


@dataclass(frozen=True)
class _DeviceClock(Clock):
    """This clock restarts a device's deadlines when a fault at the site has cleared."""

    progress: Progress = field(kw_only=True)

    def overdue(self, instant: float, span: float, at_least: float = SHORTEST_DEADLINE) -> bool:
        return super().overdue(max(instant, self.progress.heard_again_at), span, at_least)


class DeviceUpgrade:
    """This holds one device's connections, images and progress during one phase.

    With `force`, an image is written even over a later version.
    """

    def __init__(
        self,
        context: PhaseContext,
        device: Device,
        progress: Progress,
        release: Release,
        force: bool,
    ) -> None:
        self.context = context
        self.device = device
        self.progress = progress
        self._asked = release
        self._force = force
        self._expired_leases = 0
        self.platform, self.site = context.platform, context.access.site
        self.clock: Clock = _DeviceClock(context.clock.speed, progress=progress)
        self.profile = self.platform.profile_of(device.kind) or DeviceProfile(targets={})
        connections = DeviceConnections(context.access, device, self.platform.name)
        self.link = Link(connections, device, self.platform, context.controllers)
        self.redfish, self.reader = connections.redfish, self.link.reader
        self.reader.expand_broke = progress.expand_broke
        self.redfish.pause_after_refusal = self._pause_after_refusal
        self.identify(progress.hardware)

    def identify(self, hardware: Hardware | None) -> None:
        """Record which hardware is in the slot, and select the images that match it."""
        self.progress.hardware = hardware
        known, place = self.context.known, (self.platform, self.device.kind, hardware)
        self.release = known.with_fixes(self._asked, self.progress.kept_fixes)
        self.images = self.release.images_for(*place)
        self._stones = [stone_images(known, stone, *place) for stone in self.progress.stones]
        every = (i for each in known.with_stones(self.release) for i in each.images_for(*place))
        self.sources = {Source.REDFISH}.union(*(image.sources for image in every))

    def find_path(self, components: Components) -> UpgradePath:
        """Work out the device's way from these versions, and select the images for it."""
        context, progress = self.context, self.progress
        versions, found = versions_of(components), self.controller.found
        start = Start(self.platform, self.device.kind, progress.hardware, versions, found)
        path = UpgradePath(context.known, self._asked, start, context.security_versions)
        progress.kept_fixes, progress.stones = path.kept_fixes, path.stones
        # Once a downgrade is allowed, a change of unknown direction may well be one too.
        doubtful = context.allows_downgrade and not path.only_goes_up
        progress.goes_down = path.goes_down or doubtful
        self.identify(progress.hardware)
        return path

    @property
    def may_downgrade(self) -> bool:
        return self._force or self.context.allows_downgrade

    @property
    def force(self) -> bool:
        return self._force or self.progress.tainted or self.progress.goes_down

    @property
    def was_restarted(self) -> bool:
        """Return whether we have asked for anything that takes its controller down."""
        return any(name not in ("off", "off_again", "on") for name in self.progress.power)

    @property
    def controller(self) -> Controller:
        return self.link.controller

    @property
    def needed(self) -> list[Image]:
        """Return the images to write, with those of its stepping stones first."""
        return [image for images in self.rounds for image in images]

    @property
    def rounds(self) -> list[list[Image]]:
        """Group the needed images, split after each stepping stone and at the profile's cycles."""
        own = set(self.progress.needed) - {image.key for step in self._stones for image in step}
        return [
            list(images)
            for step in [*self._stones, [image for image in self.images if image.key in own]]
            for _, images in groupby(step, lambda image: self.profile.round_of(image.target))
        ] or [[]]

    @property
    def due(self) -> list[Image]:
        """Return the images that the next power cycle is to activate."""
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
        store = self.context.store
        return store.already_checked(image) or await asyncio.to_thread(store.path_of, image)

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
        """Read the serial number, and raise unless it is the expected one."""
        known = self.progress.hardware.serial if self.progress.hardware else self.device.serial
        return await self.with_retries(lambda: self.link.identity(known))

    async def confirm_os(self) -> None:
        """Raise unless the `os` address leads to the same device as the BMC address."""
        serial = self.progress.hardware.serial if self.progress.hardware else ""
        await self.with_retries(lambda: self.link.confirm_os(serial, self.sources))

    def observe(self, hardware: Hardware, components: Components, by: Sequence[Image]) -> None:
        """Record the versions that were read. `by` lists the images that put them there."""
        self.update_discovery(stamps=stamps_of(components))
        self.context.guard.observe(self.link.observation(hardware, components, self.sources, by))

    def update_discovery(self, **facts: object) -> None:
        """Replace some facts of the discovery. They are stored with the next observation."""
        found = self.controller.found
        if any(getattr(found, name) != value for name, value in facts.items()):
            self.link.learn(found.model_copy(update=facts))

    def changed(self) -> None:
        """Mark this device's progress to be saved."""
        self.progress.expand_broke = self.reader.expand_broke
        self.context.guard.changed(self.device)

    async def _pause_after_refusal(self) -> bool:
        """Wait before retrying a refused login, or return False if it must not be retried.

        A retry is worthwhile only if we may have just restarted the controller.
        """
        if not (self.progress.writes or self.progress.power):
            return False
        await asyncio.sleep(max(self.clock.to_real(_BETWEEN_LOGINS), _LEAST_REAL_BETWEEN_LOGINS))
        return True

    async def with_retries(self, read: Callable[[], Awaitable[T]]) -> T:
        """Call `read`, and try again if the device does not answer."""
        for _ in range(_READ_ATTEMPTS - 1):
            try:
                return await read()
            except NoAnswerError as error:
                log.debug("no answer", error=str(error))
                await self.clock.sleep(_BETWEEN_READS)
        return await read()

    @asynccontextmanager
    async def sending(
        self, action: str, record_attempt: Callable[[], Callable[[], None]], disruptive: bool = True
    ) -> AsyncIterator[float]:
        """Journal an action, and yield the monotonic time by which it must be sent.

        If the action is `disruptive`, the hold is confirmed first. `record_attempt` writes the
        attempt into the progress and returns a function that undoes that. The attempt is undone if
        the journal refuses it or the lease expires, so the caller finds no attempt on record and
        starts again.
        """
        guard = self.context.guard
        with self.context.uninterrupted():
            for attempt in range(_LEASE_ATTEMPTS):
                if disruptive:
                    await guard.confirm(self.device)
                if not attempt:
                    undo = record_attempt()
                try:
                    lease_until = await guard.journal(self.device, action)
                except (HaltedError, ExcludedError):
                    undo()
                    self.changed()
                    raise
                if time.monotonic() < lease_until:
                    break
            else:
                raise TimeoutError(
                    "the database is too slow: each lease expired before it was granted"
                )
            log.debug("sending", action=action)
            try:
                yield lease_until
            except LeaseExpiredError:
                undo()
                self._expired_leases += 1
                if self._expired_leases >= _LEASE_ATTEMPTS:
                    raise TimeoutError(
                        "this worker is too busy to send a request before its lease expires"
                    ) from None
            finally:
                self.changed()


def make_undo(record: R, records: dict[str, R], key: str) -> Callable[[], None]:
    """Return a function that restores `record`, and its entry in `records`, to how they are now."""
    before, was_listed = dict(record), key in records

    def undo() -> None:
        for name, value in before.items():
            setattr(record, name, value)
        if not was_listed:
            records.pop(key, None)

    return undo
