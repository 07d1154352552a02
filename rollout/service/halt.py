"""Places and lifts the emergency stop. It needs only the database."""

import asyncio
from contextlib import suppress
from functools import partial

from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session

from rollout.control.execution.journal import LEASE_SECONDS
from rollout.control.operations.urgent import apply_requests
from rollout.control.state import halts
from rollout.db.inbox import Request
from rollout.model.documents.site import HaltState
from rollout.model.errors import Conflict, Unavailable
from rollout.service.calling import Calling
from rollout.service.resource import Resource, use_case


class Halt(Resource[Calling]):
    name = "halt"

    @use_case
    async def place(self, *, reason: str | None = None) -> HaltState:
        """Halt everything. Once this returns, no upload or power-off starts anywhere.

        It works while another command holds the database's write lock, and on a full disk.
        """
        context, operator = self._context, self._context.operator(reason)
        self._refuse_an_empty_home()
        earlier, lease = None, LEASE_SECONDS
        with suppress(OperationalError, Unavailable):
            earlier = await context.read(halts.halt_in_force)
        request = Request("halt", "everything", operator.name, operator.reason)
        warning = await context.write_urgently(request, partial(halts.halt, operator=operator))
        with suppress(OperationalError, Unavailable):
            lease = await context.read(halts.longest_lease)
        await asyncio.sleep(min(lease, LEASE_SECONDS))  # what was just journalled may still be sent
        why = earlier or operator.describe("halted")
        return HaltState(halted=True, reason=why, was_halted=bool(earlier), warning=warning)

    @use_case
    async def lift(self, *, reason: str | None = None) -> HaltState:
        """Lift the halt. Rollouts that it paused go on."""
        self._refuse_an_empty_home()

        def lift(session: Session) -> bool:
            apply_requests(session)
            return halts.lift(session, self._context.operator(reason))

        was_halted = await self._context.write(lift)
        await self._context.wake_all()
        return HaltState(halted=False, reason=None, was_halted=was_halted)

    def _refuse_an_empty_home(self) -> None:
        home = self._context.home
        default = home.path / "inventory.db"
        if (
            home.database_url_whatever_else_is_wrong().endswith(str(default))
            and not default.exists()
        ):
            raise Conflict(
                f"{home.path} has no database, so nothing would be halted. Check --home."
            )
