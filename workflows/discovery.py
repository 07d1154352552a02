"""Let commands find the server that `rollout serve` runs in their home."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass

from filelock import FileLock, Timeout

from rollout.files.home import Home
from rollout.model.errors import InputError


@dataclass(frozen=True)
class ServerInfo:
    address: str
    ui: str


def running_server(home: Home) -> ServerInfo | None:
    """Return the server that `rollout serve` is running in this home, or None.

    A running server holds the lock, so a free lock means that `server.json` is stale.
    """
    info_file = home.temporal / "server.json"
    try:
        info = ServerInfo(**json.loads(info_file.read_text()))
        with FileLock(home.temporal / "server.lock", blocking=False):
            return None
    except Timeout:
        return info
    except (OSError, ValueError):
        return None


@contextmanager
def only_server(home: Home) -> Iterator[None]:
    """Hold this home's server lock. Raise InputError if another server has it."""
    home.temporal.mkdir(exist_ok=True)
    try:
        lock = FileLock(home.temporal / "server.lock").acquire(timeout=1)
    except Timeout:
        raise InputError(
            f"`rollout serve` is already running in {home.path}. Use that one."
        ) from None
    with lock:
        (home.temporal / "server.json").unlink(missing_ok=True)
        yield


def announce(home: Home, info: ServerInfo) -> None:
    """Write the server's addresses where `running_server` will find them."""
    (home.temporal / "server.json").write_text(json.dumps(asdict(info)))
