"""Places and lifts the emergency stop. It needs only the database."""

import asyncio
from collections.abc import Callable
from datetime import datetime
from typing import TypeVar

from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.control.execution.journal import LEASE_SECONDS
from rollout.control.state import halts
from rollout.db.database import Database
from rollout.model.documents.site import HaltState
from rollout.service.calling import Calling
from rollout.service.resource import Resource, use_case

T = TypeVar("T")


class Halt(Resource[Calling]):
    name = "halt"

    @use_case
    async def place(self, *, reason: str | None = None) -> HaltState:
        """Halt everything. Once this returns, no upload or power-off starts anywhere."""

        def halt(session: Session) -> tuple[HaltState, datetime | None]:
            was_halted = halts.halt_in_force(session) is not None
            last_lease = halts.halt(session, self._context.operator(reason))
            why = halts.halt_in_force(session)
            return HaltState(halted=True, reason=why, was_halted=was_halted), last_lease

        state, last_lease = await self._context.run(self._write, halt)
        if last_lease:  # an action that was just journalled may be sent until its lease ends
            await asyncio.sleep(min((last_lease - utc_now()).total_seconds(), LEASE_SECONDS))
        return state

    @use_case
    async def lift(self, *, reason: str | None = None) -> HaltState:
        """Lift the halt. Rollouts that it paused go on."""
        operator = self._context.operator(reason)
        was_halted = await self._context.run(self._write, lambda s: halts.lift(s, operator))
        await self._context.wake_all()
        return HaltState(halted=False, reason=None, was_halted=was_halted)

    def _write(self, work: Callable[[Session], T]) -> T:
        """Write to the database, even if the rest of `site.yaml` can't be read."""
        database = Database.open(self._context.home.database_url_whatever_else_is_wrong())
        try:
            with database.write() as session:
                return work(session)
        finally:
            database.engine.dispose()
