"""Sharing one slow call among everyone who asks for it at about the same time."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

T = TypeVar("T")

# Real seconds in which callers gather. It also bounds the rate of calls.
_GATHER = 0.02


class Batcher(Generic[T]):
    """Runs never overlap, and each caller gets a run that began after it asked."""

    def __init__(self, call: Callable[[], Awaitable[T]]) -> None:
        self._call = call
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
            await asyncio.sleep(_GATHER)
            self._next = None
            return await self._call()
