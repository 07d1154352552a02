"""Send an activity's heartbeats, and detect a freeze long enough for Temporal to retry it."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from datetime import timedelta

import structlog
from sqlalchemy.exc import InterfaceError, OperationalError
from temporalio import activity
from temporalio.exceptions import ApplicationError

from rollout.model.errors import InputError
from rollout.schedulers.base import SchedulerError
from workflows.contracts import SITE_FAULT

# Seconds. This is well under `_MAY_BE_REPLACED_AFTER`, so a busy worker doesn't look frozen.
_HEARTBEAT_EVERY = 2.0
# The SDK forwards heartbeats only this often, because each is a write to Temporal's database.
SENT_EVERY = timedelta(seconds=7)
# Temporal retries 20 s after the last heartbeat sent, which may be 7 s old when a freeze begins.
_MAY_BE_REPLACED_AFTER = 10.0
# These say nothing of the pod or the switch that an activity is working on.
SITE_ERRORS = (SchedulerError, InputError, OperationalError, InterfaceError, OSError)
# A pod may be out of service meanwhile, so this is short, and does not grow.
RETRY_SITE_FAULT_AFTER = timedelta(seconds=2)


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


def site_fault_error(error: Exception) -> ApplicationError:
    """Return the error that has an activity tried again until the site is back."""
    reason = str(getattr(error, "orig", error)).strip().partition("\n")[0]
    structlog.get_logger().warning("waiting for the site", error=reason)
    return ApplicationError(reason, type=SITE_FAULT, next_retry_delay=RETRY_SITE_FAULT_AFTER)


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
