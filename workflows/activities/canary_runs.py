"""The activity that begins a schedule's trial."""

from datetime import UTC, datetime

import structlog
from temporalio import activity

from rollout.control.operations import canary_runs
from rollout.model.errors import InputError
from rollout.runtime.connections import Services
from rollout.schedulers.base import SchedulerError
from workflows.activities.heartbeat import heartbeating
from workflows.contracts import RolloutRef, TrialBegun, TrialRequest

log = structlog.get_logger()


class Trials:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._database = services.database

    @activity.defn(name="begin_trial")
    async def begin_trial(self, request: TrialRequest) -> TrialBegun:
        """A scheduler that can't be read is tried again, until the run is too late."""
        name = request.schedule
        structlog.contextvars.bind_contextvars(schedule=name)
        async with heartbeating():
            try:
                if run := await self._database.reading(canary_runs.unfinished_trial, name):
                    begun = TrialBegun(
                        f"{run.id} is still under way", RolloutRef(run.id, run.row.bundle)
                    )
                else:
                    return await self._begin(request)
            except canary_runs.NoTrialError as error:
                begun = TrialBegun(f"{canary_runs.NOTHING_TRIED}: {error}")
            except InputError as error:
                log.warning("a scheduled trial could not begin", error=str(error))
                begun = TrialBegun(f"it could not begin: {error}")
            except SchedulerError as error:
                await self._database.writing(
                    canary_runs.note_outcome, name, f"it is waiting: {error}"
                )
                raise
            rollout = begun.rollout.id if begun.rollout else None
            await self._database.writing(canary_runs.note_outcome, name, begun.outcome, rollout)
            return begun

    async def _begin(self, request: TrialRequest) -> TrialBegun:
        name, home = request.schedule, self._services.connections.home
        due_at = datetime.fromtimestamp(request.due_at, UTC)
        bundle = await self._database.reading(canary_runs.bundle_to_try, name, due_at)
        snapshot = await self._services.snapshot()
        trial = await self._database.reading(canary_runs.plan_trial, name, bundle, snapshot, home)
        await self._database.writing(canary_runs.start_trial, name, trial, home.site.speed)
        return TrialBegun(f"a trial of {bundle}", RolloutRef(trial.plan.id, bundle))
