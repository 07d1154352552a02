"""Send an activity's heartbeats, and detect a freeze long enough for Temporal to retry it."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from datetime import timedelta

from temporalio import activity
from temporalio.exceptions import ApplicationError

from workflows.contracts import SITE_FAULT

# Seconds. This is well under `_MAY_BE_REPLACED_AFTER`, so a busy worker doesn't look frozen.
_HEARTBEAT_EVERY = 2.0
# The SDK forwards heartbeats only this often, because each is a write to Temporal's database.
SENT_EVERY = timedelta(seconds=7)
# Temporal retries 20 s after the last heartbeat sent, which may be 7 s old when a freeze begins.
_MAY_BE_REPLACED_AFTER = 10.0


class _FreezeDetector:
    """This detects a long gap between checks, which means that the process was frozen."""

    def __init__(self) -> None:
        self._last = time.monotonic()
        self._was_frozen = False

    def check_never_frozen(self) -> bool:
        """Record this check, and return False if there has ever been a long gap."""
        now = time.monotonic()
        self._was_frozen |= now - self._last > _MAY_BE_REPLACED_AFTER
        self._last = now
        return not self._was_frozen


_detector: ContextVar[_FreezeDetector] = ContextVar("freeze_detector")


def refuse_if_frozen() -> None:
    """Fail the activity if the worker has been frozen since the activity began.

    Call this before every command to the scheduler. A decision made before a freeze may have been
    reversed long ago.
    """
    if not _detector.get().check_never_frozen():
        raise ApplicationError(
            "this worker was frozen", type=SITE_FAULT, next_retry_delay=timedelta(seconds=1)
        )


def worker_stopping_error() -> ApplicationError:
    """Return the error that makes Temporal retry an activity promptly on another worker."""
    return ApplicationError(
        "this worker is stopping", type=SITE_FAULT, next_retry_delay=timedelta(seconds=1)
    )


@asynccontextmanager
async def heartbeating(describe: Callable[[], str] = str) -> AsyncIterator[None]:
    """Send heartbeats while the block runs, each with the text that `describe` returns."""
    _detector.set(detector := _FreezeDetector())

    async def beat() -> None:
        while True:
            detector.check_never_frozen()
            activity.heartbeat(describe())
            await asyncio.sleep(_HEARTBEAT_EVERY)

    task = asyncio.create_task(beat())
    try:
        yield
    finally:
        task.cancel()
