"""Watch over the rollouts from outside their workflows, which may be lost or stuck.

Every worker runs one. It reports that the worker is alive, starts the workflow of any live rollout
that has none, and compares the database with what Temporal has seen of it.
"""

import asyncio
import os
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress

import structlog
from sqlalchemy.exc import OperationalError
from temporalio.client import Client
from temporalio.service import RPCError

from rollout.control.state import restores, workers
from rollout.control.state.rollout import live_rollouts
from rollout.db.locks import SITE
from rollout.db.tables import RolloutRow
from rollout.inventory.bundles import record_stamps
from rollout.model.errors import Unavailable
from rollout.runtime.connections import Runtime
from workflows.client import is_running, read_memos, register_attributes, wake
from workflows.contracts import RolloutRef

log = structlog.get_logger()

# Real seconds. A look is one call to Temporal for each live rollout, and one to list the memos.
_LOOKS_EVERY = 3.0


class Supervisor:
    """A supervisor runs a worker's two background checks."""

    def __init__(self, runtime: Runtime, client: Client, fabrics: Sequence[str]) -> None:
        self._runtime, self._database, self._client = runtime, runtime.database, client
        self._fabrics = fabrics
        self._id = f"{os.getpid()}@{socket.gethostname()}-{secrets.token_hex(2)}"
        self._missing: set[str] = set()  # the rollouts that had no workflow at the last look
        self._last_command: object = None

    @asynccontextmanager
    async def running(self, stop: asyncio.Event) -> AsyncIterator[None]:
        """Make the first checks, and then repeat them while the block runs."""
        await self._compare_with_temporal()
        await self._database.run_locked(SITE, record_stamps, self._runtime.images)
        await self._report()
        loops = [
            asyncio.create_task(_repeat(self._report, workers.REPORTS_EVERY, stop)),
            asyncio.create_task(_repeat(self._look, _LOOKS_EVERY, stop)),
        ]
        try:
            yield
        finally:
            for loop in loops:
                loop.cancel()
            with suppress(OperationalError):
                await self._database.run_locked(SITE, workers.sign_off, self._id)

    async def _report(self) -> None:
        _ = self._runtime.home  # which notices an edit
        await self._database.run_locked(
            SITE, workers.report, self._id, self._fabrics, self._runtime.settings_problem
        )

    async def _look(self) -> None:
        rows = [rollout.row for rollout in await self._database.run_read(live_rollouts)]
        try:
            await self._revive(rows)
            await self._compare_with_temporal()
        except (RPCError, Unavailable) as error:
            for row in filter(workers.is_overdue, rows):
                why = f"Temporal can't be used: {error}"
                await self._database.run_locked(SITE, workers.record_stalled, row.id, why)
            raise
        for row in rows:
            stalled = await self._database.run_read(workers.why_stalled, row)
            if stalled and workers.is_overdue(row) and not row.stalled:
                await self._database.run_locked(SITE, workers.record_stalled, row.id, stalled)

    async def _revive(self, rows: list[RolloutRow]) -> None:
        """Start the workflows that are missing, and wake the others if a command has been run.

        A workflow must be missing twice, since a command starts it just after it commits.
        """
        bookmark = await self._database.run_read(restores.bookmark_of)
        last_command = bookmark.rows.get("commands")
        missing = set()
        for row in rows:
            rollout = RolloutRef(row.id, row.bundle)
            if await is_running(self._client, rollout.workflow_id):
                if last_command != self._last_command:  # so that its memo has any ban or halt
                    await wake(self._client, rollout)
            elif row.id not in self._missing:
                missing.add(row.id)
            else:
                log.warning("reviving a rollout that has no workflow", rollout=row.id)
                why = "its workflow is gone, and a worker is starting another"
                await self._database.run_locked(SITE, workers.record_stalled, row.id, why)
                await register_attributes(self._client)  # Temporal may have lost these too
                await wake(self._client, rollout)
        self._missing, self._last_command = missing, last_command

    async def _compare_with_temporal(self) -> None:
        runtime = self._runtime
        for memo in await read_memos(self._client):
            runtime.remember(memo.bookmark)
        if await self._database.run_read(restores.is_behind, runtime.bookmark):
            await self._database.run_write(restores.check_bookmark, runtime.bookmark)


async def _repeat(check: Callable[[], Awaitable[None]], every: float, stop: asyncio.Event) -> None:
    last_error = None
    while not stop.is_set():
        await asyncio.sleep(every)
        try:
            await check()
            last_error = None
        except Exception as error:  # keep going through an outage of the database or Temporal
            if last_error != (last_error := str(error)):
                log.warning("the rollouts can't be watched over", error=last_error)
