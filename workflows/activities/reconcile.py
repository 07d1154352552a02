"""Define the activity that drives a rollout.

It reads the scheduler, makes a decision, sends the scheduler its commands, and lists the pod
workflows to launch.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime

import structlog
from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session
from temporalio import activity
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError, RPCStatusCode

from rollout.clock import utc_now
from rollout.control.execution import decisions
from rollout.control.execution.decisions import SchedulerCommands
from rollout.control.operations import rollbacks
from rollout.control.state import holds
from rollout.control.state.claims import Claim, claims_to_check, is_claim_current
from rollout.control.state.rollout import RolloutRecord, in_charge
from rollout.db.tables import MoveRow
from rollout.inventory.bundles import catalogue
from rollout.model.errors import InputError
from rollout.model.jobs import reserved_label
from rollout.model.states import PodStep
from rollout.planning.actions import Prepare, TakeOut
from rollout.queries.status import pods_by_state
from rollout.runtime.connections import Runtime
from rollout.schedulers.base import SchedulerError, StartRefusedError
from workflows.activities.heartbeat import heartbeating
from workflows.contracts import PodRef, Reconciled, RolloutRef

log = structlog.get_logger()

# Decisions in one activity. One change often allows the next: a pod is reserved, then taken out.
_ROUNDS = 4
# These two keep a payload from growing with the fleet.
_MOST_LAUNCHES, _LONGEST_LINE = 100, 2000
# Simulated seconds. Pods signal when they are done, so polling is only for changes in the
# scheduler. It is faster while a replica is moving, because its job is waiting.
_POLL, _POLL_WHILE_MOVING = 60.0, 15.0
# Real seconds. These keep a fast simulated clock from turning the polls into a busy loop.
_SHORTEST_POLL, _SHORTEST_WAIT = 1.0, 0.3
# A large fleet's pods signal all the time, and each decision holds up their journals. So each
# decision is followed by a delay in proportion to its CPU time, up to a limit in real seconds.
_DELAY_PER_CPU_SECOND, _LONGEST_DELAY = 15, 2.5


class Reconciler:
    """A reconciler makes rollouts' decisions and carries them out."""

    def __init__(
        self, runtime: Runtime, client: Client, compare_canary: Callable[[str], Awaitable[None]]
    ) -> None:
        self._compare_canary = compare_canary
        self._runtime = runtime
        self._database = runtime.database
        self._client = client
        self._next_decision_at = 0.0

    @activity.defn(name="reconcile")
    async def reconcile(self, rollout: RolloutRef) -> Reconciled:
        """Decide and act for a few rounds, and return what the workflow should do next."""
        structlog.contextvars.bind_contextvars(rollout=rollout.id)
        async with heartbeating():
            commands = SchedulerCommands(holder="")
            try:
                unfit = await self._why_unable_to_upgrade(rollout)
                await self._compare_canary(rollout.id)
                for _ in range(_ROUNDS):
                    commands = await self._decide(rollout, unfit)
                    kinds = set(map(type, commands.decided))
                    # A pod that is out is already losing time, so launch it without more rounds.
                    may_allow_more = TakeOut not in kinds and kinds - {Prepare}
                    if not (await self._carry_out(rollout, commands) and may_allow_more):
                        break
                if commands.hand_over:
                    await self._hand_over(rollout)
            except (SchedulerError, InputError) as error:
                # The "unknown blocks" rule: decide nothing until this is fixed. `status` says why.
                log.warning("the rollout can't go on for now", error=str(error))
                await self._database.run_write(decisions.record_trouble, rollout.id, str(error))
            except (ApplicationError, OperationalError):
                raise
            except Exception as error:
                trouble = f"the worker keeps failing, and its log says more: {type(error).__name__}"
                await self._database.run_write(decisions.record_trouble, rollout.id, trouble)
                raise
            with suppress(InputError):  # even if one job's stop has failed
                await self._runtime.advance_pending()
            claims = await self._database.run_write(claims_to_check, rollout.id, _MOST_LAUNCHES)
            launch = [pod for claim in claims if (pod := await self._pod_to_launch(rollout, claim))]
            more = len(claims) == _MOST_LAUNCHES
            return await self._database.run_read(_report, rollout, commands, launch, more)

    async def _hand_over(self, rollout: RolloutRef) -> None:
        """Start the rollout's rollback, or record why it can't be started."""
        home, snapshot = self._runtime.connections.home, await self._runtime.snapshot()
        try:
            if planned := await self._database.run_read(
                rollbacks.plan_rollback, rollout.id, None, snapshot, home
            ):
                await self._database.run_write(rollbacks.hand_over, planned, None)
        except InputError as error:
            await self._database.run_write(
                decisions.record_rollback_impossible, rollout.id, str(error)
            )

    async def _why_unable_to_upgrade(self, rollout: RolloutRef) -> str | None:
        """Return why this worker couldn't upgrade a pod that was taken out, or None if it could."""
        release = (await self._database.run_read(catalogue)).release([rollout.bundle])
        try:
            await asyncio.to_thread(self._runtime.check, release.images)
        except InputError as error:
            return str(error)
        return None

    async def _decide(self, rollout: RolloutRef, unfit: str | None) -> SchedulerCommands:
        await asyncio.sleep(self._next_decision_at - time.monotonic())
        read_at = utc_now()
        try:
            snapshot = await self._runtime.snapshot()
        except SchedulerError:
            await self._database.run_write(decisions.record_scheduler_unreadable, rollout.id)
            raise

        def decide(session: Session) -> SchedulerCommands:
            began = time.thread_time()
            commands = decisions.make_decision(session, rollout.id, snapshot, read_at, unfit)
            delay = (time.thread_time() - began) * _DELAY_PER_CPU_SECOND
            self._next_decision_at = time.monotonic() + min(delay, _LONGEST_DELAY)
            return commands

        commands = await self._database.run_write(decide)
        for action in commands.decided:
            log.debug("decided", action=type(action).__name__, **vars(action))
        return commands

    async def _carry_out(self, rollout: RolloutRef, commands: SchedulerCommands) -> bool:
        """Send the commands to the scheduler.

        Return False if a replica failed to start, so that the caller waits before it tries again.
        """
        runtime = self._runtime
        started = [await self._start(move, commands.holder) for move in commands.start]
        if commands.lift:
            nodes = [node for nodes in commands.lift.values() for node in nodes]
            await runtime.scheduler.release(nodes, reserved_label(commands.holder))
            if agents_down := await runtime.scheduler.release(nodes, commands.holder):
                await self._database.run_write(holds.keep_held, agents_down)
            await self._database.run_write(holds.forget_reserved, rollout.id, list(commands.lift))
        for label, nodes in commands.hold.items():
            if agents_down := await runtime.scheduler.hold(nodes, label):
                await self._database.run_write(holds.keep_held, agents_down)
        for closing in commands.close:
            await runtime.scheduler.reserve_until(*closing)
        # One job's failure must not hold up another's.
        for failure in await asyncio.gather(
            *map(self._stop, commands.stop), return_exceptions=True
        ):
            if failure:
                raise failure
        return all(started)

    async def _start(self, move: MoveRow, holder: str) -> bool:
        try:
            await self._runtime.scheduler.start(
                move.start_op or "", move.job, move.replica, move.destination, move.nodes, holder
            )
        except SchedulerError as error:
            log.warning("a start failed", job=move.job, replica=move.replica, error=str(error))
            refused = isinstance(error, StartRefusedError)
            await self._database.run_write(decisions.start_failed, move.id, str(error), refused)
            return False
        log.info("replica started", job=move.job, replica=move.replica)
        await self._database.run_write(decisions.start_acknowledged, move.id)
        return True

    async def _stop(self, move: MoveRow) -> None:
        await self._runtime.scheduler.stop(move.stop_op, move.job, move.replica)
        log.info("replica stopped", job=move.job, replica=move.replica, move=move.kind)
        await self._database.run_write(decisions.stop_acknowledged, move.id)

    async def _pod_to_launch(self, rollout: RolloutRef, claim: Claim) -> PodRef | None:
        """Return the claimed pod if its workflow was never started or has closed."""
        going_out = claim.step is not PodStep.PREPARING
        pod = PodRef(rollout, claim.pod, claim.fabric, claim.wave, going_out)
        if not claim.launched:
            return pod
        if (rollout.id, claim.pod, going_out) in self._runtime.at_work:
            return None  # an activity is cancelled within seconds of its workflow's closing
        try:
            description = await self._client.get_workflow_handle(pod.workflow_id).describe()
            if description.status is WorkflowExecutionStatus.RUNNING:
                return None
        except RPCError as error:
            if error.status is not RPCStatusCode.NOT_FOUND:
                raise
        if not await self._database.run_read(is_claim_current, rollout.id, claim):
            return None  # it has just finished
        log.warning("taking up a pod whose workflow has closed", pod=claim.pod)
        return pod


def _report(
    session: Session,
    rollout: RolloutRef,
    commands: SchedulerCommands,
    launch: list[PodRef],
    more: bool,
) -> Reconciled:
    """Build the activity's result: the rollout's status, the pods to launch and when to wake."""
    record = RolloutRecord(session, rollout.id)
    row, successor = record.row, in_charge(session, rollout.id)
    states = pods_by_state(session, rollout.id)
    done = f"{states['upgraded'] + states['degraded'] + states['rolled_back']} of {states.total()}"
    poll = max(record.clock.to_real(_POLL), _SHORTEST_POLL)
    if commands.replicas_moving or commands.decided:
        poll = record.clock.to_real(_POLL_WHILE_MOVING)
    return Reconciled(
        state=row.state,
        ended=row.state.ended,
        wave=row.wave,
        headline=f"{row.state}, wave {row.wave} of {row.waves}: {done} pods done",
        lines=[
            *(text[:_LONGEST_LINE] for text in (row.reason, row.trouble, row.inconclusive) if text),
            *(f"{pods} {state}" for state, pods in sorted(states.items())),
        ],
        wake_after=0 if more else _wake_after(record.now, poll, commands.wake_at),
        launch=launch,
        run_probes=commands.run_probes,
        rollback=None
        if successor.id == record.id
        else RolloutRef(successor.id, successor.row.bundle),
    )


def _wake_after(now: datetime, poll: float, wake_at: datetime | None) -> float:
    until_due = (wake_at - now).total_seconds() if wake_at else poll
    return max(min(poll, until_due), _SHORTEST_WAIT)
