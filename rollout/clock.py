"""Real time and simulated time.

On a real site the two are the same. An emulated site runs `speed` times as fast, and a `Clock`
converts between them, so that other code never multiplies or divides by the speed.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

# Real seconds. A busy worker must not be mistaken for a dead device, whatever the speed.
_SHORTEST_DEADLINE = 10.0
_SHORTEST_POLL = 0.15

# Shares of a step's typical time. A long step gets an early look, for a quick failure.
_FIRST_POLLS = (0.4, 1.0)
_LONG_STEP = 300.0
_POLL_SHARE = 0.09
_POLL_BOUNDS = (5.0, 60.0)


def utc_now() -> datetime:
    return datetime.now(UTC)


@dataclass(frozen=True)
class Clock:
    """Converts time. An instant is in real epoch seconds, and a span in simulated seconds."""

    speed: float = 1.0

    def now(self) -> float:
        return time.time()

    def to_simulated(self, real_seconds: float) -> float:
        return real_seconds * self.speed

    def to_real(self, span: float) -> float:
        return span / self.speed

    def since(self, instant: float) -> float:
        return (self.now() - instant) * self.speed

    def until(self, instant: float) -> float:
        return -self.since(instant)

    def after(self, start: datetime, span: float) -> datetime:
        return start + timedelta(seconds=span / self.speed)

    def between(self, start: datetime, end: datetime) -> float:
        return (end - start).total_seconds() * self.speed

    def overdue(self, instant: float, span: float, at_least: float = _SHORTEST_DEADLINE) -> bool:
        return self.now() - instant > max(span / self.speed, at_least)

    def real(self, deadline: float) -> float:
        return max(deadline / self.speed, _SHORTEST_DEADLINE)

    async def sleep(self, span: float) -> None:
        await asyncio.sleep(span / self.speed)

    def until_next_poll(self, started: float, typical: float) -> float:
        """Sparse at first, then often round the typical end, then less as the wait drags on."""
        elapsed = self.since(started)
        for share in _FIRST_POLLS if typical >= _LONG_STEP else _FIRST_POLLS[-1:]:
            if elapsed < share * typical:
                return share * typical - elapsed
        shortest, longest = _POLL_BOUNDS
        return min(max(max(typical, elapsed) * _POLL_SHARE, shortest), longest)

    async def polls(self, started: float, typical: float, deadline: float) -> AsyncIterator[None]:
        """Yield when it is time to look. The last look starts after the deadline."""
        if self.since(started) < typical:
            await self.rest(started, typical)
        while True:
            last = self.overdue(started, deadline)
            yield
            if last:
                return
            await self.rest(started, typical)

    async def rest(self, started: float, typical: float) -> None:
        await self.sleep(max(self.until_next_poll(started, typical), _SHORTEST_POLL * self.speed))
