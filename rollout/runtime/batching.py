"""Shares one slow call among all the callers that ask for it at about the same time."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

T = TypeVar("T")

# Real seconds to wait for more callers before each call. This also limits the rate of calls.
_SHORTEST_WAIT = 0.02


class Batcher(Generic[T]):
    """Runs one call on behalf of many callers.

    Runs never overlap, and each caller gets the result of a run that began after it asked.
    """

    def __init__(self, call: Callable[[], Awaitable[T]]) -> None:
        self._call = call
        self._lock = asyncio.Lock()
        self._next: asyncio.Task[T] | None = None

    async def next_run(self) -> T:
        """Return the result of the next run to begin."""
        if self._next is None:
            self._next = asyncio.create_task(self._run())
            # Retrieve any exception, since every caller may be cancelled before the run fails.
            self._next.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._next)

    async def idle(self) -> None:
        """Wait for the runs that have been asked for."""
        await asyncio.sleep(0)
        async with self._lock:
            return

    async def _run(self) -> T:
        async with self._lock:
            await asyncio.sleep(_SHORTEST_WAIT)
            self._next = None
            return await self._call()
