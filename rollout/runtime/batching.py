"""Sharing one slow call among everyone who asks for it at about the same time."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

T = TypeVar("T")

# Real seconds in which callers gather. It also bounds the rate of calls.
_GATHER = 0.02
_LONGEST_GATHER = 0.3


class Batcher(Generic[T]):
    """Runs never overlap, and each caller gets a run that began after it asked."""

    def __init__(self, call: Callable[[], Awaitable[T]], rest_share: float = 0) -> None:
        """After a run it rests for `rest_share` times as long, so as not to fill a processor."""
        self._call = call
        self._rest_share = rest_share
        self._rested_at = 0.0
        self._turn = asyncio.Lock()
        self._next: asyncio.Task[T] | None = None

    async def next_run(self) -> T:
        if self._next is None:
            self._next = asyncio.create_task(self._run())
            # Every caller may have been cancelled by the time that it fails.
            self._next.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._next)

    async def idle(self) -> None:
        """Wait for the runs that have been asked for."""
        await asyncio.sleep(0)
        async with self._turn:
            return

    async def _run(self) -> T:
        async with self._turn:
            await asyncio.sleep(max(_GATHER, self._rested_at - time.monotonic()))
            self._next, began = None, time.monotonic()
            try:
                return await self._call()
            finally:
                ended = time.monotonic()
                self._rested_at = ended + min((ended - began) * self._rest_share, _LONGEST_GATHER)
