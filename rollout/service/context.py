"""Provides what every use case needs: the caller, the database, Temporal and the scheduler.

Temporal's and the scheduler's libraries are imported only when they are needed, because they take
longer to load than most commands take to run.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import Executor
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from contextvars import copy_context
from functools import partial
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.control.state.holds import unknown_holds
from rollout.control.state.rollout import in_charge, live_rollouts
from rollout.db import inbox
from rollout.db.command_log import Operator
from rollout.db.database import Database
from rollout.db.inbox import Request
from rollout.files.home import Home
from rollout.model.errors import FailedError, Forbidden, InputError, Unavailable
from rollout.model.jobs import Moving, Snapshot
from rollout.service.arguments import Method, bound_arguments, subject_of
from rollout.service.roles import Principal

if TYPE_CHECKING:
    from rollout.runtime.connections import Runtime
    from rollout.runtime.scheduler_link import SchedulerLink
    from workflows.client import Temporal

P = ParamSpec("P")
T = TypeVar("T")

# Seconds for `halt` and `pause` to wait for the write lock. A worker's write takes a fraction of
# it.
_URGENT_WAIT = 0.5
_REFUSAL_WAIT = 5.0  # seconds; a refusal should be quick, even during an import
_LONGEST_SUBJECT = 200  # characters; a refused caller must not be able to fill the log


class Context:
    """Holds one caller's connections to one site. Each is opened when it is first used."""

    def __init__(
        self,
        home: Home,
        principal: Principal,
        runner: asyncio.Runner | None = None,
        database: Database | None = None,
        threads: Executor | None = None,
    ) -> None:
        self.home = home
        self.principal = principal
        self.runner = runner  # only a blocking caller has one
        self.records_refusals = True
        self._threads = threads
        self._database = database
        self._temporal: Temporal | None = None

    @property
    def database(self) -> Database:
        if self._database is None:
            url = self.home.database_url_whatever_else_is_wrong()
            self.home.create()
            self._database = Database.open(url)
        return self._database

    def close(self) -> None:
        if self._database:
            self._database.engine.dispose()

    async def call(self, action: str, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Run a use case if the caller's role and fabrics allow it. Record it if it is refused."""
        try:
            self.principal.authorize(action)
            if not self.principal.fabrics:
                return await method(*args, **kwargs)
            from rollout.service import scopes  # which loads the planner

            arguments = bound_arguments(method, args, kwargs)
            await self.read(scopes.admit, self.principal, action, arguments)
            result = await method(**arguments)
            return await self.read(scopes.visible, self.principal, action, result)
        except Forbidden as error:
            if self.records_refusals and (self._database or self.home.has_database):
                await self.record_refusal(action, subject_of(method, args, kwargs), error)
            raise

    async def record_refusal(self, action: str, subject: str, error: InputError) -> None:
        """Put a refusal in the command log, or in the process's log if the database is busy."""
        subject = subject[:_LONGEST_SUBJECT]

        def write() -> None:
            try:
                with self.database.write(wait=_REFUSAL_WAIT) as session:
                    self.operator(str(error)).record(session, f"refused {action}", subject)
            except (OperationalError, Unavailable):
                logging.getLogger(__name__).warning(
                    "refused %s %r to %r: %r", action, subject, self.principal.name, str(error)
                )

        # If every thread is busy, the caller gets the refusal now and the record follows.
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.shield(self.run(write)), _REFUSAL_WAIT)

    def operator(self, reason: str | None) -> Operator:
        """Return the caller's name and reason, for the command log."""
        # A byte that is not UTF-8 can't be stored.
        storable = reason and reason.encode(errors="backslashreplace").decode()
        return Operator(self.principal.name, storable)

    async def run(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Do blocking work without holding up an async caller's event loop."""
        if self.runner:  # in this thread, so that Ctrl-C stops it and rolls it back
            return work(*args, **kwargs)
        in_context = partial(copy_context().run, partial(work, *args, **kwargs))
        return await asyncio.get_running_loop().run_in_executor(self._threads, in_context)

    async def read(
        self, work: Callable[Concatenate[Session, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        def in_transaction() -> T:
            with self.database.read() as session:
                return work(session, *args, **kwargs)

        return await self.run(in_transaction)

    async def write(
        self, work: Callable[Concatenate[Session, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run `work` in one transaction. Unlike a worker's, it may take as long as it needs."""

        def in_transaction() -> T:
            with self.database.write() as session:
                return work(session, *args, **kwargs)

        return await self.run(in_transaction)

    async def write_urgently(self, request: Request, work: Callable[[Session], None]) -> str | None:
        """Run `work`, or else leave the request in the inbox and return a warning that says why."""

        def write() -> str | None:
            try:
                with self.database.write(wait=_URGENT_WAIT) as session:
                    work(session)
            except (OperationalError, Unavailable) as error:
                database = self._database or Database(
                    self.home.database_url_whatever_else_is_wrong()
                )
                inbox.post(database.engine, request)
                why = str(getattr(error, "orig", error)).strip().partition("\n")[0].rstrip(".")
                why = database.full_disk() or why
                return (
                    f"The database took no write ({why}). The {request.command} holds all the "
                    "same, and is logged once it does."
                )
            return None

        return await self.run(write)

    async def temporal(self) -> "Temporal":
        """Connect to Temporal. Do so before a change, so that a refusal changes nothing."""
        from workflows import client

        self._temporal = self._temporal or await client.connect(self.home)
        return self._temporal

    async def wake(self, rollout_id: str) -> None:
        """Have a rollout, or the rollback that has taken over from it, read the database now."""
        from workflows import client
        from workflows.contracts import RolloutRef

        row = await self.read(lambda session: in_charge(session, rollout_id).row)
        if not row.state.ended:
            await client.wake(await self.temporal(), RolloutRef(row.id, row.bundle))

    async def wake_all(self) -> None:
        """Wake every live rollout if Temporal can be reached. Each also wakes once a minute."""
        with suppress(InputError, FailedError):
            for rollout in await self.read(live_rollouts):
                await self.wake(rollout.id)

    def runtime(self) -> AbstractAsyncContextManager["Runtime"]:
        """Open the connections to the devices and the scheduler, for the length of a block."""
        from rollout.runtime.connections import open_runtime

        return open_runtime(self.home, self.database)

    @asynccontextmanager
    async def scheduler(self, otherwise: str = "") -> AsyncIterator["SchedulerLink"]:
        """Connect to the scheduler. If a call fails, `otherwise` is added to the error's advice."""
        from rollout.schedulers.base import SchedulerError

        try:
            async with self.runtime() as runtime:
                yield runtime.scheduler()
        except SchedulerError as error:
            raise Unavailable(
                f"{self.home.site_file}: scheduler: {error}. Check that it is running{otherwise}."
            ) from None

    async def snapshot(
        self, otherwise: str = "", forgotten_moves: Mapping[tuple[str, str], Moving] | None = None
    ) -> Snapshot:
        """Read the scheduler's state."""
        async with self.scheduler(otherwise) as scheduler:
            scheduler.forgotten_moves.update(forgotten_moves or {})
            return await scheduler.snapshot()

    async def snapshot_and_unknown_holds(self) -> tuple[Snapshot, dict[str, str]]:
        """Read the scheduler, and find the holds of ours that the database can't account for."""

        async def look() -> tuple[Snapshot, dict[str, str]]:
            read_at, snapshot = utc_now(), await self.snapshot()
            return snapshot, await self.read(unknown_holds, snapshot, read_at)

        snapshot, first = await look()
        if not first:
            return snapshot, first
        snapshot, second = await look()  # a hold may have been lifted in the meantime
        return snapshot, dict(first.items() & second.items())
