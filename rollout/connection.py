"""Defines `rollout.connect`, which opens a site on this machine or through its HTTP API."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from rollout.files.home import Home
from rollout.model.errors import Invalid
from rollout.service.calling import Async, Blocking
from rollout.service.context import Context
from rollout.service.roles import Principal
from rollout.service.site import Site


class Connection:
    """Opens a site: `async with` gives coroutines, and a plain `with` gives calls that block."""

    def __init__(self, open_context: Callable[[asyncio.Runner | None], Context]) -> None:
        self._open_context = open_context

    async def __aenter__(self) -> Site[Async]:
        self._context = self._open_context(None)
        return Site(self._context)

    async def __aexit__(self, *_: object) -> None:
        self._context.close()

    def __enter__(self) -> Site[Blocking]:
        with suppress(RuntimeError):
            asyncio.get_running_loop()
            raise Invalid("An event loop is running here. Use `async with rollout.connect()`.")
        # With a factory of its own, it leaves the thread's current event loop alone.
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._context = self._open_context(self._runner)
        return Site(self._context)

    def __exit__(self, *_: object) -> None:
        self._runner.close()
        self._context.close()


def connect(
    home: str | Path | None = None, principal: Principal | None = None, *, token: str | None = None
) -> Connection:
    """Open a site, given its home directory or the URL of its HTTP API.

    The default is the command line's: `ROLLOUT_URL`, or else `ROLLOUT_HOME`, or else the user's
    data directory. A URL needs a `token`, which is `ROLLOUT_TOKEN` by default. In a home, the
    default principal is the local user, as an admin, and `site.yaml` is read once.
    """
    url = home if isinstance(home, str) and "://" in home else not home and _url()
    if url:
        from rollout.http.client import RemoteContext  # which loads the HTTP library

        if principal:
            raise Invalid("Over HTTP, the token says who you are. Leave out the principal.")
        secret = os.environ.get("ROLLOUT_TOKEN", "") if token is None else token
        return Connection(partial(RemoteContext, url, secret))
    if token is not None:
        raise Invalid(
            "A token is for the HTTP API. Give its URL too, like https://rollout.example."
        )
    named = home or os.environ.get("ROLLOUT_HOME")
    local = Home(Path(named) if named else None)
    return Connection(partial(Context, local, principal or Principal.local()))


def connect_as_a_command(home: str | Path | None) -> Connection:
    """Open the site that a command means. `ROLLOUT_URL` wins over its home."""
    return connect(Path(home) if home and not _url() else None)


def _url() -> str:
    return os.environ.get("ROLLOUT_URL", "").strip()
