"""Send one attempt's commands to the scheduler, unless a later attempt has taken over."""

import asyncio
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

import structlog
from sqlalchemy.orm import Session

from rollout.control.execution import decisions, moves, notices
from rollout.control.execution.decisions import SchedulerCommands
from rollout.control.state import holds
from rollout.db.locks import SITE
from rollout.db.tables import MoveRow
from rollout.files.site import SchedulerSettings
from rollout.model.jobs import reserved_label
from rollout.runtime.connections import Runtime
from rollout.runtime.scheduler_link import SchedulerLink
from rollout.schedulers.base import Scheduler, SchedulerError, StartRefusedError

P = ParamSpec("P")
T = TypeVar("T")
log = structlog.get_logger()


class ReconcileAttempt:
    """This fences one run of `reconcile`: each write and each command first checks its epoch."""

    def __init__(
        self, runtime: Runtime, rollout: str, epoch: int, bound: SchedulerSettings | None
    ) -> None:
        self.rollout = rollout
        self._runtime, self._epoch, self._bound = runtime, epoch, bound

    @property
    def link(self) -> SchedulerLink:
        return self._runtime.scheduler(self._bound)

    async def write(
        self, work: Callable[Concatenate[Session, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        def fenced(session: Session) -> T:
            decisions.fence(session, self.rollout, self._epoch)
            return work(session, *args, **kwargs)

        return await self._runtime.database.run_locked(SITE, fenced)

    async def _scheduler(self) -> Scheduler:
        await self._runtime.database.run_read(decisions.fence, self.rollout, self._epoch)
        return self.link.to_change

    async def carry_out(self, commands: SchedulerCommands) -> bool:
        """Send the commands to the scheduler.

        Return False if a replica failed to start, so that the caller waits before it tries again.
        """
        started = [await self._start(move, commands.holder) for move in commands.start]
        if commands.lift:
            nodes = [node for nodes in commands.lift.values() for node in nodes]
            await (await self._scheduler()).release(nodes, reserved_label(commands.holder))
            if agents_down := await (await self._scheduler()).release(nodes, commands.holder):
                await self.write(holds.keep_held, agents_down)
            await self.write(holds.forget_reserved, self.rollout, list(commands.lift))
        for label, nodes in commands.hold.items():
            if agents_down := await (await self._scheduler()).hold(nodes, label):
                await self.write(holds.keep_held, agents_down)
        for closing in commands.close:
            await (await self._scheduler()).reserve_until(*closing)
        # One job's failure must not hold up another's.
        for failure in await asyncio.gather(
            *map(self._stop, commands.stop), *map(self._end, commands.end), return_exceptions=True
        ):
            if failure:
                raise failure
        return all(started)

    async def _start(self, move: MoveRow, holder: str) -> bool:
        try:
            await (await self._scheduler()).start(
                move.start_op or "", move.job, move.replica, move.destination, move.nodes, holder
            )
        except SchedulerError as error:
            log.warning("a start failed", job=move.job, replica=move.replica, error=str(error))
            refused = isinstance(error, StartRefusedError)
            await self.write(moves.start_failed, move.id, str(error), refused)
            return False
        log.info("replica started", job=move.job, replica=move.replica)
        await self.write(moves.start_acknowledged, move.id)
        return True

    async def _stop(self, move: MoveRow) -> None:
        await (await self._scheduler()).stop(move.stop_op, move.job, move.replica)
        log.info("replica stopped", job=move.job, replica=move.replica, move=move.kind)
        await self.write(moves.stop_acknowledged, move.id)

    async def _end(self, job: str) -> None:
        """Ask the scheduler to end a job. Only the planner may have it asked again."""
        failure = None
        try:
            await (await self._scheduler()).end(job)
            log.info("job ended", job=job)
        except SchedulerError as error:
            log.warning("a job can't be ended", job=job, error=str(error))
            failure = str(error)
        await self.write(notices.end_answered, self.rollout, job, failure)
