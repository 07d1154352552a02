"""Keep simulated time. Nothing ticks: events that are due run at the next `catch_up`."""

import heapq
import itertools
import time
from collections.abc import Callable


class Timeline:
    def __init__(self, speed: float, real_time: Callable[[], float] = time.monotonic) -> None:
        self.now = 0.0
        self._speed = speed
        self._real_time = real_time
        self._began = real_time()
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = itertools.count()

    def after(self, delay: float, callback: Callable[[], None]) -> None:
        """Schedule an event for `delay` simulated seconds from now."""
        heapq.heappush(self._events, (self.now + delay, next(self._numbers), callback))

    def catch_up(self) -> None:
        """Run, in order, every event that is due by now."""
        until = (self._real_time() - self._began) * self._speed
        while self._events and self._events[0][0] <= until:
            self.now, _, callback = heapq.heappop(self._events)
            callback()
        self.now = until
