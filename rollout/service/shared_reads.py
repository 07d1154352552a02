"""Lets callers who ask for the same slow read at about the same time share one result."""

import asyncio
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from typing import Generic, TypeVar

from rollout.clock import utc_now

T = TypeVar("T")

# A result is kept for this many times as long as it took to read. So a small site is always read
# afresh, and a large one is not read all the time.
_KEPT_PER_READ = 4
_LONGEST_KEPT = 5.0  # seconds


@dataclass(frozen=True)
class Reading(Generic[T]):
    value: T
    began_at: datetime  # nothing in the value is older than this
    began: float  # the same instant by the monotonic clock
    expires: float

    @property
    def seconds_old(self) -> float:
        return time.monotonic() - self.began


class SharedReads(Generic[T]):
    """Runs one read at a time for each key, and keeps its result briefly. It keeps no failure."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reads: dict[Hashable, Future[Reading[T]]] = {}
        # Threads of its own, so that no number of readers can take the one that a halt needs.
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="shared-read")

    async def get(self, key: Hashable, read: Callable[[], T]) -> Reading[T]:
        with self._lock:
            self._reads = {k: each for k, each in self._reads.items() if _is_of_use(each)}
            if key not in self._reads:
                self._reads[key] = self._threads.submit(_timed, read)
            shared = self._reads[key]
        # One caller that gives up must not cancel the read for the others.
        return await asyncio.shield(asyncio.wrap_future(shared))


def _timed(read: Callable[[], T]) -> Reading[T]:
    began_at, began = utc_now(), time.monotonic()
    value = read()
    ended = time.monotonic()
    kept = min((ended - began) * _KEPT_PER_READ, _LONGEST_KEPT)
    return Reading(value, began_at, began, ended + kept)


def _is_of_use(read: Future[Reading[T]]) -> bool:
    if not read.done():
        return True
    return not (read.cancelled() or read.exception()) and time.monotonic() < read.result().expires
