"""Telling Temporal that an activity is alive, and finding out when it may have thought not."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from datetime import timedelta

from temporalio import activity
from temporalio.exceptions import ApplicationError

_EVERY = 2.0
SENT_EVERY = timedelta(seconds=7)  # each is a write to Temporal's database
# Temporal starts another attempt after 20 s of silence, which may have begun at the last one sent.
_MAY_BE_REPLACED_AFTER = 10.0


class _Pulse:
    def __init__(self) -> None:
        self._last = time.monotonic()
        self._has_stopped = False

    def is_steady(self) -> bool:
        now = time.monotonic()
        self._has_stopped |= now - self._last > _MAY_BE_REPLACED_AFTER
        self._last = now
        return not self._has_stopped


_pulse: ContextVar[_Pulse] = ContextVar("pulse")


def refuse_if_frozen() -> None:
    """Before telling the scheduler anything: what we decided before a freeze may be long undone."""
    if not _pulse.get().is_steady():
        raise ApplicationError("this worker was frozen", next_retry_delay=timedelta(seconds=1))


def handing_over() -> ApplicationError:
    return ApplicationError("this worker is stopping", next_retry_delay=timedelta(seconds=1))


@asynccontextmanager
async def heartbeating(describe: Callable[[], str] = str) -> AsyncIterator[None]:
    _pulse.set(pulse := _Pulse())

    async def beat() -> None:
        while True:
            pulse.is_steady()
            activity.heartbeat(describe())
            await asyncio.sleep(_EVERY)

    task = asyncio.create_task(beat())
    try:
        yield
    finally:
        task.cancel()
