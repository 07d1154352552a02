"""Define the activity that runs a converge schedule once."""

from datetime import UTC, datetime

import structlog
from sqlalchemy.orm import Session
from temporalio import activity

from rollout.control.operations import canary_runs, converging
from rollout.control.state.rollout import live_rollouts
from rollout.db.command_log import Operator
from rollout.model.errors import InputError
from rollout.runtime.connections import Runtime
from rollout.runtime.converge import plan_convergence, scan_for_convergence
from rollout.schedulers.base import SchedulerError
from workflows.activities.heartbeat import heartbeating
from workflows.contracts import CanaryRunRequest, Converged, RolloutRef

log = structlog.get_logger()

_LONGEST_OUTCOME = 2000  # characters, so that the payload doesn't grow with the fleet


class Converger:
    """This class gives the converge activity access to the runtime."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._database = runtime.database

    @activity.defn(name="converge")
    async def converge(self, request: CanaryRunRequest) -> Converged:
        """Converge, and record the outcome. If the site is at fault, the next run tries again."""
        structlog.contextvars.bind_contextvars(schedule=request.schedule)
        async with heartbeating():
            try:
                outcome, first = await self._converge(request)
            except canary_runs.NoCanaryRunError as error:
                outcome, first = f"{converging.NOTHING_STARTED}: {error}", None
            except (InputError, SchedulerError) as error:
                log.warning("a scheduled converge could not begin", error=str(error))
                outcome, first = f"it could not begin: {error}", None
            outcome = outcome[:_LONGEST_OUTCOME]
            await self._database.run_write(
                canary_runs.record_outcome, request.schedule, outcome, first
            )
            return Converged(outcome, await self._database.run_read(_not_driven_yet))

    async def _converge(self, request: CanaryRunRequest) -> tuple[str, str | None]:
        runtime, due_at = self._runtime, datetime.fromtimestamp(request.due_at, UTC)
        schedule = await self._database.run_read(canary_runs.check_due, request.schedule, due_at)
        operator, selectors = Operator(f"schedule {schedule.name}"), schedule.selectors
        scanned = await scan_for_convergence(runtime, selectors, operator)
        snapshot, policy = await runtime.scheduler().snapshot(), canary_runs.own_policy(schedule)
        work = await plan_convergence(runtime, selectors, snapshot, policy, scanned)
        found = await self._database.run_write(
            converging.start_steps, work, runtime.home.clock, operator
        )
        return converging.outcome_of(found), next(iter(found.started), None)


def _not_driven_yet(session: Session) -> list[RolloutRef]:
    """Return the rollouts that converging has begun, including those of an attempt that died."""
    rows = (rollout.row for rollout in live_rollouts(session))
    return [RolloutRef(row.id, row.bundle) for row in rows if row.converges and not row.epoch]
