"""Convert between real time and simulated time.

On a real site the two are the same. An emulated site runs `speed` times as fast, and a `Clock`
converts between them, so that other code never multiplies or divides by the speed.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

# Real seconds. A busy worker must not be mistaken for a dead device, whatever the speed.
SHORTEST_DEADLINE = 10.0
# Real seconds. At a high speed, polling must not take all of the worker's CPU.
_SHORTEST_POLL = 0.15

# A step of this many seconds or more is polled at this share of its time, to catch a failure.
_LONG_STEP, _EARLY_POLL = 300.0, 0.4
# Later polls are this share of the time so far apart, within these bounds in seconds. That trades
# requests against noticing the end of a step late, by under a tenth of a long step's time.
_POLL_SHARE = 0.09
_POLL_BOUNDS = (5.0, 60.0)


def utc_now() -> datetime:
    return datetime.now(UTC)


@dataclass(frozen=True)
class Clock:
    """A clock converts time.

    An instant is in real epoch seconds, and a span in simulated seconds.
    """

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

    def overdue(self, instant: float, span: float, at_least: float = SHORTEST_DEADLINE) -> bool:
        """Return whether `span`, and `at_least` real seconds, have both passed since `instant`."""
        return self.now() - instant > max(span / self.speed, at_least)

    def real_timeout(self, deadline: float) -> float:
        """Convert a deadline to a real timeout that is long enough for a busy worker."""
        return max(deadline / self.speed, SHORTEST_DEADLINE)

    async def sleep(self, span: float) -> None:
        await asyncio.sleep(span / self.speed)

    def until_next_poll(self, started: float, typical: float, early: bool = True) -> float:
        """Return how long to wait before polling a step that began at `started`.

        The first poll comes when the step is due to end, or also `early`. Later ones get sparser
        as the wait drags on.
        """
        elapsed = self.since(started)
        for share in (_EARLY_POLL, 1.0) if early and typical >= _LONG_STEP else (1.0,):
            if elapsed < share * typical:
                return share * typical - elapsed
        shortest, longest = _POLL_BOUNDS
        return min(max(max(typical, elapsed) * _POLL_SHARE, shortest), longest)

    async def polls(
        self, started: float, typical: float, deadline: float, early: bool = True
    ) -> AsyncIterator[None]:
        """Yield whenever it is time to poll. The last poll starts after the deadline."""
        if self.since(started) < typical:
            await self.rest(started, typical, early)
        while True:
            last = self.overdue(started, deadline)
            yield
            if last:
                return
            await self.rest(started, typical, early)

    async def rest(self, started: float, typical: float, early: bool = True) -> None:
        """Sleep until the next poll is due."""
        await self.sleep(
            max(self.until_next_poll(started, typical, early), _SHORTEST_POLL * self.speed)
        )
