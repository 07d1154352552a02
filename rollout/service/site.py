"""Defines `rollout.connect`, and the site that it opens."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Generic

from rollout.files.home import Home
from rollout.model.errors import Invalid
from rollout.service.calling import Async, Blocking, Calling
from rollout.service.context import Context
from rollout.service.roles import Principal

if TYPE_CHECKING:
    from rollout.service.bundles import Bundles
    from rollout.service.directives import Freezes, Pins, Targets
    from rollout.service.fleet import Fleet
    from rollout.service.halt import Halt
    from rollout.service.interruptions import Interruptions
    from rollout.service.inventory import Inventory
    from rollout.service.jobs import Jobs
    from rollout.service.plans import Plans
    from rollout.service.pods import Pods
    from rollout.service.rollouts import Rollouts
    from rollout.service.schedules import Schedules
    from rollout.service.system import System


class Site(Generic[Calling]):
    """Offers one site's use cases, by resource. Each is imported on first use, to start quickly."""

    def __init__(self, context: Context) -> None:
        self._context = context

    @property
    def inventory(self) -> "Inventory[Calling]":
        from rollout.service.inventory import Inventory

        return Inventory(self._context)

    @property
    def bundles(self) -> "Bundles[Calling]":
        from rollout.service.bundles import Bundles

        return Bundles(self._context)

    @property
    def plans(self) -> "Plans[Calling]":
        from rollout.service.plans import Plans

        return Plans(self._context)

    @property
    def rollouts(self) -> "Rollouts[Calling]":
        from rollout.service.rollouts import Rollouts

        return Rollouts(self._context)

    @property
    def targets(self) -> "Targets[Calling]":
        from rollout.service.directives import Targets

        return Targets(self._context)

    @property
    def pins(self) -> "Pins[Calling]":
        from rollout.service.directives import Pins

        return Pins(self._context)

    @property
    def freezes(self) -> "Freezes[Calling]":
        from rollout.service.directives import Freezes

        return Freezes(self._context)

    @property
    def fleet(self) -> "Fleet[Calling]":
        from rollout.service.fleet import Fleet

        return Fleet(self._context)

    @property
    def pods(self) -> "Pods[Calling]":
        from rollout.service.pods import Pods

        return Pods(self._context)

    @property
    def jobs(self) -> "Jobs[Calling]":
        from rollout.service.jobs import Jobs

        return Jobs(self._context)

    @property
    def schedules(self) -> "Schedules[Calling]":
        from rollout.service.schedules import Schedules

        return Schedules(self._context)

    @property
    def halt(self) -> "Halt[Calling]":
        from rollout.service.halt import Halt

        return Halt(self._context)

    @property
    def interruptions(self) -> "Interruptions[Calling]":
        from rollout.service.interruptions import Interruptions

        return Interruptions(self._context)

    @property
    def system(self) -> "System[Calling]":
        from rollout.service.system import System

        return System(self._context)


class Connection:
    """Opens a site: `async with` gives coroutines, and a plain `with` gives calls that block."""

    def __init__(self, home: Home, principal: Principal) -> None:
        self._home = home
        self._principal = principal

    async def __aenter__(self) -> Site[Async]:
        self._context = Context(self._home, self._principal, runner=None)
        return Site(self._context)

    async def __aexit__(self, *_: object) -> None:
        self._context.close()

    def __enter__(self) -> Site[Blocking]:
        with suppress(RuntimeError):
            asyncio.get_running_loop()
            raise Invalid("An event loop is running here. Use `async with rollout.connect()`.")
        # With a factory of its own, it leaves the thread's current event loop alone.
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._context = Context(self._home, self._principal, self._runner)
        return Site(self._context)

    def __exit__(self, *_: object) -> None:
        self._runner.close()
        self._context.close()


def connect(home: str | Path | None = None, principal: Principal | None = None) -> Connection:
    """Open the site whose settings and state are in `home`.

    The default home is the command line's: `ROLLOUT_HOME`, or else the user's data directory. The
    default principal is the local user, as an admin. `site.yaml` is read once for each connection.
    """
    named = home or os.environ.get("ROLLOUT_HOME")
    return Connection(Home(Path(named) if named else None), principal or Principal.local())
