"""Real servers on this machine, for the tests and the benchmarks."""

import time
from collections.abc import Callable

import platformdirs

CACHE = platformdirs.user_cache_path("rollout")


class NotInstalledError(Exception):
    """Says how to get it."""


def wait_for(condition: Callable[[], object], what: str, seconds: float = 60) -> None:
    gives_up = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > gives_up:
            raise TimeoutError(what)
        time.sleep(0.1)
