"""Sets, lists and lifts targets, pins and freezes."""

import builtins
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import TypeVar

from sqlalchemy.orm import Session

from rollout.control.operations import directives
from rollout.db.tables import FreezeRow, PinRow, TargetRow
from rollout.inventory.directives import list_freezes, list_pins, list_targets
from rollout.model.documents.directives import Directive, Freeze, Pin, Target
from rollout.model.values import check_name
from rollout.service.arguments import parsed, require_time_zones
from rollout.service.calling import Calling
from rollout.service.context import Context
from rollout.service.fabric_limits import check_stored_selectors
from rollout.service.resource import Resource, use_case

D = TypeVar("D", bound=Directive)


async def _change(
    context: Context,
    change: Callable[[Session], set[int]],
    listing: Callable[[Session, bool], list[D]],
) -> list[D]:
    """Make a change, tell the live rollouts, and return the directives that it touched."""

    def write(session: Session) -> list[D]:
        ids = change(session)
        touched = [each for each in listing(session, True) if each.id in ids]
        for each in touched:
            check_stored_selectors(session, context.principal, each.selectors)
        return touched

    changed = await context.write(write)
    await context.wake_all()
    return changed


class Targets(Resource[Calling]):
    name = "targets"

    @use_case
    async def set(
        self,
        bundle: str,
        *,
        select: Sequence[str] = (),
        until: datetime | None = None,
        reason: str | None = None,
    ) -> Target:
        """Say which bundle the selected pods should run. Only `converge` acts on it."""
        require_time_zones(until=until)
        operator = self._context.operator(reason)

        def change(session: Session) -> builtins.set[int]:
            return {directives.set_target(session, bundle, select, until, operator).id}

        return (await _change(self._context, change, list_targets))[0]

    @use_case
    async def clear(
        self, which: str | None = None, *, select: Sequence[str] = (), reason: str | None = None
    ) -> list[Target]:
        """Remove a target, by its id, its bundle or the selectors that it was set with."""
        operator = self._context.operator(reason)
        return await _change(
            self._context,
            lambda s: directives.lift(s, TargetRow, "target clear", which, select, operator),
            list_targets,
        )

    @use_case
    async def list(self, *, with_past: bool = False) -> list[Target]:
        """Return the targets, oldest first."""
        return await self._context.read(list_targets, with_past)


class Pins(Resource[Calling]):
    name = "pins"

    @use_case
    async def add(
        self, select: Sequence[str], *, until: datetime | None = None, reason: str | None = None
    ) -> Pin:
        """Keep the selected pods on what they run. A pod that is already out is finished."""
        require_time_zones(until=until)
        operator = self._context.operator(reason)

        def change(session: Session) -> set[int]:
            return {directives.add_pin(session, select, until, operator).id}

        return (await _change(self._context, change, list_pins))[0]

    @use_case
    async def lift(
        self, which: str | None = None, *, select: Sequence[str] = (), reason: str | None = None
    ) -> list[Pin]:
        """Lift a pin, by its id or the selectors that it was added with."""
        operator = self._context.operator(reason)
        return await _change(
            self._context,
            lambda s: directives.lift(s, PinRow, "pin lift", which, select, operator),
            list_pins,
        )

    @use_case
    async def list(self, *, with_past: bool = False) -> list[Pin]:
        """Return the pins, oldest first."""
        return await self._context.read(list_pins, with_past)


class Freezes(Resource[Calling]):
    name = "freezes"

    @use_case
    async def add(
        self,
        name: str,
        *,
        until: datetime,
        starts_at: datetime | None = None,
        select: Sequence[str] = (),
        reason: str | None = None,
    ) -> Freeze:
        """Start no new work on the selected pods for a time. Work under way finishes."""
        parsed("NAME", name, check_name)
        require_time_zones(until=until, starts_at=starts_at)
        operator = self._context.operator(reason)

        def change(session: Session) -> set[int]:
            return {directives.add_freeze(session, name, select, starts_at, until, operator).id}

        return (await _change(self._context, change, list_freezes))[0]

    @use_case
    async def lift(self, name: str, *, reason: str | None = None) -> list[Freeze]:
        """End a freeze early, or call off one that has not begun."""
        operator = self._context.operator(reason)
        return await _change(
            self._context,
            lambda s: directives.lift(s, FreezeRow, "freeze lift", name, (), operator),
            list_freezes,
        )

    @use_case
    async def list(self, *, with_past: bool = False) -> list[Freeze]:
        """Return the freezes that are in force or to come, oldest first."""
        return await self._context.read(list_freezes, with_past)
