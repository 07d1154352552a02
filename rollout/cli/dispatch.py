"""How a command changes a rollout: it writes to SQL, and then wakes the workflow."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import typer
from sqlalchemy.orm import Session
from temporalio.client import Client

from rollout.cli import common
from rollout.cli.wait import follow_and_report, read_status, report_status
from rollout.control.state.rollout import in_charge, live_rollouts
from rollout.model.errors import FailedError, InputError
from rollout.model.jobs import Snapshot
from rollout.runtime.connections import open_runtime
from rollout.schedulers.base import SchedulerError
from workflows import client
from workflows.contracts import RolloutRef


class Dispatch:
    def __init__(self, context: typer.Context, reason: str | None) -> None:
        self.home = common.home_of(context)
        self.database = common.open_database(self.home)
        self.operator = common.operator(reason)
        self._client: Client | None = None

    def connect(self) -> Client:
        """Before anything is changed, so that a refusal leaves nothing half done."""
        self._client = self._client or asyncio.run(client.connect(self.home))
        return self._client

    def snapshot(self, otherwise: str = "") -> Snapshot:
        async def read() -> Snapshot:
            async with open_runtime(self.home, self.database) as runtime:
                return await runtime.snapshot()

        try:
            return asyncio.run(read())
        except SchedulerError as error:
            raise InputError(
                f"{self.home.site_file}: scheduler: {error}. Check that it is running{otherwise}."
            ) from None

    def steer(self, rollout_id: str, change: Callable[[Session], None]) -> None:
        with self.database.write() as session:
            change(session)
            row = in_charge(session, rollout_id).row
        if self._client and not row.state.ended:
            asyncio.run(client.wake(self._client, RolloutRef(row.id, row.bundle)))

    def wake_all(self) -> None:
        """If Temporal is there. They look at SQL every minute anyway."""
        with self.database.read() as session:
            rollouts = [RolloutRef(run.id, run.row.bundle) for run in live_rollouts(session)]
        with suppress(InputError, FailedError):
            for rollout in rollouts:
                asyncio.run(client.wake(self.connect(), rollout))

    def finish(self, rollout_id: str, wait: bool, as_json: bool) -> None:
        if wait:
            follow_and_report(self.home, self.database, rollout_id, as_json)
        report_status(read_status(self.database, rollout_id), as_json)
