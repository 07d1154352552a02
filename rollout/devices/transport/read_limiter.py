"""Pacing reads, when there are more than a processor can keep up with."""

import asyncio
import time
from contextvars import ContextVar

# Set for the work on a pod that is out of service.
is_urgent = ContextVar("is_urgent", default=False)

_READS_IN_A_TURN = 24
_GIVES_WAY_FOR = 0.5  # real seconds


class ReadLimiter:
    """Lets a few reads begin in each turn of the event loop, however many are waiting for replies.

    Thousands in one turn take seconds, in which no lease, heartbeat or workflow is served. While
    urgent reads queue, the others are slowed to a trickle.
    """

    def __init__(self) -> None:
        self._urgent = asyncio.Semaphore(_READS_IN_A_TURN)
        self._others = asyncio.Semaphore(_READS_IN_A_TURN)
        self._crowded_until = 0.0

    async def go_through(self) -> None:
        if is_urgent.get():
            if self._urgent.locked():
                self._crowded_until = time.monotonic() + _GIVES_WAY_FOR
            async with self._urgent:
                await asyncio.sleep(0)
        else:
            async with self._others:
                await asyncio.sleep(max(self._crowded_until - time.monotonic(), 0))
