"""Define what an Ethernet switch's driver does."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from pydantic import ValidationError

from rollout.devices.errors import UnsupportedDeviceError
from rollout.model.bundle import Image
from rollout.model.ethernet import SwitchReading

# A driver awaits this before each request that changes a switch. It returns the lease's end.
Lease = Callable[[], Awaitable[float]]


@dataclass(frozen=True)
class SwitchImage:
    """Says where a switch's image is: in the store, and at a URL that the switch can fetch."""

    image: Image
    path: Path
    url: str


class SwitchDriver(Protocol):
    """A driver works on one switch. Each method can be repeated, and may raise DeviceError."""

    async def read(self) -> SwitchReading: ...

    async def stage(self, image: SwitchImage, lease: Lease) -> None:
        """Put the image on the switch, so that a restart would still boot the old one."""

    async def drain(self, lease: Lease) -> None:
        """Ask neighbours to send their traffic elsewhere, in a way that outlasts a restart."""

    async def arm(self, image: SwitchImage, lease: Lease) -> None:
        """Make the staged image the next to boot."""

    async def restart(self, image: SwitchImage, lease: Lease) -> None: ...

    async def undrain(self, lease: Lease) -> None: ...


def reading_of(fields: dict[str, Any]) -> SwitchReading:
    try:
        return SwitchReading.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UnsupportedDeviceError(
            f"its state is not understood: {problem['loc'][0]}: {problem['msg']}"
        ) from None


class TrafficMeter:
    """This works out a switch's traffic from its byte counters, between one reading and the next.

    A switch's own rates are averaged over minutes, and would take half an hour to fall to zero.
    """

    def __init__(self) -> None:
        self._last: tuple[float, int] | None = None

    def gbps(self, counters: list[object]) -> float | None:
        """Take the bytes in and out of every port. Return None if they give no rate."""
        numbers = [each for each in counters if isinstance(each, int)]
        last, self._last = self._last, None
        if not numbers or len(numbers) < len(counters):
            return None
        self._last = now, total = time.monotonic(), sum(numbers)
        if last is None or total < last[1]:
            return None
        return (total - last[1]) * 8 / 2 / (now - last[0]) / 1e9  # each byte comes in and goes out
