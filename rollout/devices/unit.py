"""One device in one upgrade, and the leave that it needs before anything is sent to it."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

import structlog

from rollout.clock import Clock
from rollout.devices.errors import NoAnswerError
from rollout.devices.reading import Reader
from rollout.devices.redfish import Redfish
from rollout.model.bundle import Image
from rollout.model.device import Device
from rollout.model.platform import Dialect, Platform
from rollout.model.progress import Progress

T = TypeVar("T")
log = structlog.get_logger()

_READ_ATTEMPTS = 4
_BETWEEN_READS = 15.0


class Warden(Protocol):
    """The procedure's link to the scheduler and the journal."""

    async def confirm(self, device: Device) -> None:
        """Read the holds again. Raises DeviceError unless the device may be disturbed."""

    async def journal(self, device: Device, action: str) -> float:
        """Store the intent with the device's progress. Returns the lease's monotonic end."""

    def changed(self, device: Device) -> None:
        """Its progress is to go in the next write."""

    def raise_alarm(self, reason: str) -> None:
        """Stop the rollout: every other pod would meet the same."""

    def saw(
        self, device: Device, serial: str, versions: Mapping[str, str | None], by: Sequence[Image]
    ) -> None:
        """Its versions are to go in the next write, with the images that we activated."""


class AbandonedError(Exception):
    """The pod can't be upgraded any more, so nothing new is begun on its other devices."""


@dataclass
class Unit:
    device: Device
    platform: Platform
    dialect: Dialect
    images: list[Image]
    files: Mapping[str, Path]  # by SHA-256
    progress: Progress
    redfish: Redfish
    reader: Reader
    clock: Clock
    warden: Warden
    upload_slots: asyncio.Semaphore
    may_power_on: bool  # even if we found it off
    pod_is_doomed: Callable[[], bool]
    uninterrupted: Callable[[], AbstractContextManager[None]]

    def changed(self) -> None:
        self.progress.expand = self.reader.expand
        self.warden.changed(self.device)

    async def patiently(self, read: Callable[[], Awaitable[T]]) -> T:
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
        self, action: str, note: Callable[[], None], disruptive: bool = True
    ) -> AsyncIterator[float]:
        """Confirm the hold, `note` the attempt in the progress, journal it, and yield the lease."""
        with self.uninterrupted():
            if disruptive:
                await self.warden.confirm(self.device)
            note()
            lease_until = await self.warden.journal(self.device, action)
            while time.monotonic() > lease_until:
                if disruptive:
                    await self.warden.confirm(self.device)
                lease_until = await self.warden.journal(self.device, action)
            log.debug("sending", action=action)
            try:
                yield lease_until
            finally:
                self.changed()
