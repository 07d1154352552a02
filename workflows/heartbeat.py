"""Telling Temporal that an activity is alive."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from temporalio import activity

_EVERY = 2.0


@asynccontextmanager
async def heartbeating(describe: Callable[[], str] = str) -> AsyncIterator[None]:
    async def beat() -> None:
        while True:
            activity.heartbeat(describe())
            await asyncio.sleep(_EVERY)

    task = asyncio.create_task(beat())
    try:
        yield
    finally:
        task.cancel()
