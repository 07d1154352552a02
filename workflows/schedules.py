"""Manage the Temporal schedules that start canary runs and converge runs."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import timedelta

from temporalio.client import (
    Client,
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleAlreadyRunningError,
    ScheduleHandle,
    ScheduleOverlapPolicy,
    SchedulePolicy,
    ScheduleSpec,
)
from temporalio.service import RPCError, RPCStatusCode

from rollout.clock import utc_now
from rollout.db.tables import ScheduleRow
from rollout.model import cron
from rollout.model.errors import FailedError, InputError, Invalid, NotFound
from workflows import contracts, markdown

# Three upcoming runs are enough to check that a cron expression means what was intended.
_RUNS_SHOWN = 3


def _id(name: str) -> str:
    return f"rollout-canary-{name}"


@asynccontextmanager
async def _handle(client: Client, name: str) -> AsyncIterator[ScheduleHandle]:
    """Yield a schedule's handle, and turn Temporal's errors into ours."""
    try:
        yield client.get_schedule_handle(_id(name))
    except RPCError as error:
        if error.status is RPCStatusCode.NOT_FOUND:
            raise NotFound(f"Temporal has lost {name}. Delete it, and create it again.") from None
        raise FailedError(f"Temporal refused: {error.message}. Run it again.") from None


async def create(client: Client, row: ScheduleRow) -> None:
    """Create the schedule in Temporal. Raise Invalid if its cron is malformed or never fires."""
    try:
        expressions = cron.for_temporal(row.cron, row.timezone, utc_now())
    except ValueError as error:
        raise Invalid(f"--cron {row.cron!r}: {error}") from None
    schedule = Schedule(
        action=ScheduleActionStartWorkflow(
            contracts.CONVERGE_WORKFLOW if row.converges else contracts.CANARY_WORKFLOW,
            row.name,
            id=_id(row.name),
            task_queue=contracts.CONTROL_QUEUE,
            static_summary=markdown.summary(
                f"{'converge' if row.converges else 'the canary wave'} {row.name}"
            ),
        ),
        spec=ScheduleSpec(cron_expressions=expressions, time_zone_name=row.timezone),
        # Without this window, Temporal would catch up on runs missed up to a year ago.
        policy=SchedulePolicy(ScheduleOverlapPolicy.SKIP, timedelta(seconds=row.window)),
    )
    try:
        try:
            await client.create_schedule(_id(row.name), schedule)
        except ScheduleAlreadyRunningError:  # an earlier `create` died before it was recorded
            await delete(client, row.name)
            await client.create_schedule(_id(row.name), schedule)
    except RPCError as error:
        if error.status is not RPCStatusCode.INVALID_ARGUMENT:
            raise FailedError(f"Temporal refused: {error.message}. Run it again.") from None
        raise Invalid(f"--cron {row.cron!r}: {error.message}. {cron.FIVE_FIELDS}") from None
    if not (await describe(client, row))["next_runs"]:
        await delete(client, row.name)
        raise Invalid(f"--cron {row.cron!r}: that time never comes. Check its day and month.")


async def pause(client: Client, name: str, note: str) -> None:
    async with _handle(client, name) as handle:
        await handle.pause(note=note)


async def resume(client: Client, name: str, note: str) -> None:
    async with _handle(client, name) as handle:
        await handle.unpause(note=note)


async def trigger(client: Client, name: str) -> None:
    """Start a run of the schedule now."""
    async with _handle(client, name) as handle:
        # The last run's workflow may take another moment to close.
        await handle.trigger(overlap=ScheduleOverlapPolicy.BUFFER_ONE)


async def delete(client: Client, name: str) -> None:
    """Delete the schedule from Temporal. A schedule that is already gone is not an error."""
    with suppress(InputError):
        async with _handle(client, name) as handle:
            await handle.delete()


async def describe(client: Client, row: ScheduleRow) -> dict[str, object]:
    """Return whether the schedule is paused or running, and when it will next run."""
    try:
        async with _handle(client, row.name) as handle:
            found = await handle.describe()
    except InputError as error:
        return {"paused": None, "running": False, "next_runs": [], "trouble": str(error)}
    times = found.info.next_action_times
    runs = [time for time in times if not cron.is_repeat(row.cron, row.timezone, time)]
    return {
        "paused": found.schedule.state.paused,
        "running": bool(found.info.running_actions),
        "next_runs": runs[:_RUNS_SHOWN],
    }
