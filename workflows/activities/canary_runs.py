"""Define the activity that begins a schedule's canary run."""

from datetime import UTC, datetime

import structlog
from temporalio import activity

from rollout.control.operations import canary_runs
from rollout.model.errors import InputError
from rollout.runtime.connections import Runtime
from rollout.schedulers.base import SchedulerError
from workflows.activities.heartbeat import heartbeating
from workflows.contracts import CanaryRunBegun, CanaryRunRequest, RolloutRef

log = structlog.get_logger()


class CanaryRuns:
    """This class gives the canary run's activity access to the runtime."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._database = runtime.database

    @activity.defn(name="begin_trial")
    async def begin_canary_run(self, request: CanaryRunRequest) -> CanaryRunBegun:
        """Start the schedule's next canary run, or record why none was started.

        If the scheduler can't be read, Temporal retries this until the run is too late to start.
        """
        name = request.schedule
        structlog.contextvars.bind_contextvars(schedule=name)
        async with heartbeating():
            try:
                if unfinished := await self._database.run_read(
                    canary_runs.unfinished_canary_run, name
                ):
                    begun = CanaryRunBegun(
                        f"{unfinished.id} is still under way",
                        RolloutRef(unfinished.id, unfinished.row.bundle),
                    )
                else:
                    return await self._begin(request)
            except canary_runs.NoCanaryRunError as error:
                begun = CanaryRunBegun(f"{canary_runs.NOTHING_TRIED}: {error}")
            except InputError as error:
                log.warning("a scheduled trial could not begin", error=str(error))
                begun = CanaryRunBegun(f"it could not begin: {error}")
            except SchedulerError as error:
                await self._database.run_write(
                    canary_runs.record_outcome, name, f"it is waiting: {error}"
                )
                raise
            rollout = begun.rollout.id if begun.rollout else None
            await self._database.run_write(canary_runs.record_outcome, name, begun.outcome, rollout)
            return begun

    async def _begin(self, request: CanaryRunRequest) -> CanaryRunBegun:
        name, home = request.schedule, self._runtime.home
        due_at = datetime.fromtimestamp(request.due_at, UTC)
        bundle = await self._database.run_read(canary_runs.bundle_to_try, name, due_at, home.policy)
        snapshot = await self._runtime.scheduler().snapshot()
        canary_run = await self._database.run_read(
            canary_runs.plan_canary_run, name, bundle, snapshot, home
        )
        await self._database.run_write(canary_runs.start_canary_run, name, canary_run, home.clock)
        return CanaryRunBegun(f"a trial of {bundle}", RolloutRef(canary_run.plan.id, bundle))
