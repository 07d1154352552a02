"""Pace reads from devices when there are more than the worker's CPU can keep up with."""

import asyncio
import time
from contextvars import ContextVar

# Set for the work on a pod that is out of service.
is_urgent = ContextVar("is_urgent", default=False)

# Fewer would slow a large scan. Thousands in one turn made workflow tasks time out.
_READS_IN_A_TURN = 24
# Real seconds for which other reads hold back after urgent ones had to queue. It is short, so that
# they resume soon after the rush.
_BACK_OFF_FOR = 0.5


class ReadLimiter:
    """This lets only a few reads start in each turn of the event loop.

    Starting thousands in one turn takes seconds, in which no lease, heartbeat or workflow is
    served. Any number may be waiting for replies. While urgent reads queue, the others are slowed.
    """

    def __init__(self) -> None:
        self._urgent = asyncio.Semaphore(_READS_IN_A_TURN)
        self._others = asyncio.Semaphore(_READS_IN_A_TURN)
        self._crowded_until = 0.0

    async def acquire(self) -> None:
        """Wait until this read may start."""
        if is_urgent.get():
            if self._urgent.locked():
                self._crowded_until = time.monotonic() + _BACK_OFF_FOR
            async with self._urgent:
                await asyncio.sleep(0)
        else:
            async with self._others:
                await asyncio.sleep(max(self._crowded_until - time.monotonic(), 0))
