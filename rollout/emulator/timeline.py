"""Emulated time. Nothing ticks: what is due happens when somebody next looks."""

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
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = itertools.count()

    def after(self, delay: float, happen: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (self.now + delay, next(self._numbers), happen))

    def catch_up(self) -> None:
        until = (self._real_time() - self._began) * self._speed
        while self._agenda and self._agenda[0][0] <= until:
            self.now, _, happen = heapq.heappop(self._agenda)
            happen()
        self.now = until
