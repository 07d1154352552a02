"""Define the activity that drives a rollout.

It reads the scheduler, makes a decision, sends the scheduler its commands, and lists the pod
workflows to launch.
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime

import structlog
from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session
from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError

from rollout.clock import utc_now
from rollout.control.execution import decisions, notices
from rollout.control.execution.decisions import Reading, SchedulerCommands
from rollout.control.execution.journal import SupersededError
from rollout.control.execution.site_faults import WorkerView
from rollout.control.operations import rollbacks
from rollout.control.state import restores
from rollout.control.state.claims import Claim, claims_to_check, is_claim_current
from rollout.control.state.memos import Memo, memo_of
from rollout.control.state.rollout import RolloutRecord, in_charge
from rollout.control.state.switches import Batch, batches_to_check
from rollout.db.locks import SITE
from rollout.inventory.bundles import catalogue, record_stamps
from rollout.model.errors import InputError
from rollout.model.states import BEING_CHECKED
from rollout.planning.actions import Prepare, Recheck, TakeOut
from rollout.queries.status import pods_by_state
from rollout.queries.switches import switches_by_state
from rollout.runtime.connections import Runtime
from rollout.schedulers.base import SchedulerError
from workflows.activities.heartbeat import heartbeating
from workflows.activities.job_records import update_records
from workflows.activities.reconcile_attempt import ReconcileAttempt
from workflows.client import is_running, running_workflows
from workflows.contracts import PodRef, Reconciled, RolloutRef, SwitchesRef
from workflows.timings import DECISION

log = structlog.get_logger()

# Decisions in one activity. One change often allows the next: a pod is reserved, then taken out.
_ROUNDS = 4
# These two keep a payload from growing with the fleet.
_MOST_LAUNCHES, _LONGEST_LINE = 100, 2000
# Temporal's list has a store of its own, which may go on showing a workflow that is gone. So at
# each check, this many of the listed pods are asked about all the same.
_SPOT_CHECKS = 5
# Simulated seconds. Pods signal when they are done, so polling is only for changes in the
# scheduler. It is faster while a replica is moving, because its job is waiting.
_POLL, _POLL_WHILE_MOVING = 60.0, 15.0
_POLL_FOR_INTERRUPTIONS = 5.0  # each second that a free stop is late is lost to its replica
# Real seconds. These keep a fast simulated clock from turning the polls into a busy loop.
_SHORTEST_POLL, _SHORTEST_WAIT = 1.0, 0.3
# A large fleet's pods signal all the time, and each decision holds up their journals. So each
# decision is followed by a delay in proportion to its CPU time, up to a limit in real seconds.
_DELAY_PER_CPU_SECOND, _LONGEST_DELAY = 15, 2.5
# Real seconds that a reading may wait for the write lock before the scheduler is read again.
_READING_LASTS = 30.0
# Real seconds between looks at whether `rollout recover` has run. That command wakes us too.
_WHILE_OUT_OF_DATE = 10.0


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
            attempt = await self._database.run_locked(SITE, self._begin, rollout)
            if isinstance(attempt, str):
                # The workflow's memo is left as it is, because the recovery needs it.
                return Reconciled("paused", False, 1, "paused", [attempt], _WHILE_OUT_OF_DATE)
            commands = SchedulerCommands(holder="")
            try:
                worker = await self._worker_view(rollout)
                await self._compare_canary(rollout.id)
                for _ in range(_ROUNDS):
                    commands = await self._decide(attempt, worker, commands.unknown_holds)
                    if commands.unknown_holds:
                        continue
                    kinds = set(map(type, commands.decided))
                    # A pod that is out is already losing time, so launch it without more rounds.
                    may_allow_more = TakeOut not in kinds and kinds - {Prepare, Recheck}
                    if not (await attempt.carry_out(commands) and may_allow_more):
                        break
                if commands.hand_over:
                    await self._hand_over(attempt)
            except (SchedulerError, InputError) as error:
                # The "unknown blocks" rule: decide nothing until this is fixed. `status` says why.
                log.warning("the rollout can't go on for now", error=str(error))
                await attempt.write(decisions.record_trouble, rollout.id, str(error))
            except (ApplicationError, OperationalError, SupersededError):
                raise
            except Exception as error:
                trouble = f"the worker keeps failing, and its log says more: {type(error).__name__}"
                await attempt.write(decisions.record_trouble, rollout.id, trouble)
                raise
            with suppress(InputError):  # even if one job's stop has failed
                await attempt.link.advance_pending()
            claims, batches = await attempt.write(_end, rollout)
            launch = await self._pods_to_launch(rollout, claims)
            switches = await self._switches_to_launch(rollout, batches)
            more = _MOST_LAUNCHES in (len(launch), len(switches))
            result = await self._database.run_read(_report, rollout, commands, launch, more)
            result.switches.extend(switches)
            if result.ended:  # at once, since the worker may be stopped before its next poll
                await self._withdraw_notices(attempt)
            self._runtime.remember(
                Memo.model_validate(result.memo).bookmark if result.memo else None
            )
            return result

    def _begin(self, session: Session, rollout: RolloutRef) -> "ReconcileAttempt | str":
        """Begin an attempt, or return why the database can't be trusted to decide anything."""
        if reason := restores.check_bookmark(session, self._runtime.bookmark):
            return reason
        record_stamps(session, self._runtime.images)
        current = self._runtime.home.site.scheduler
        epoch, bound = decisions.begin_reconcile(session, rollout.id, current)
        return ReconcileAttempt(self._runtime, rollout.id, epoch, bound)

    async def _withdraw_notices(self, attempt: ReconcileAttempt) -> None:
        if await self._database.run_read(notices.has_any, attempt.rollout):
            with suppress(SchedulerError, InputError):
                await update_records(self._database, attempt.link, await attempt.link.snapshot())

    async def _hand_over(self, attempt: ReconcileAttempt) -> None:
        """Start the rollout's rollback, or record why it can't be started."""
        home, snapshot = self._runtime.home, await attempt.link.snapshot()
        try:
            if planned := await self._database.run_read(
                rollbacks.plan_rollback, attempt.rollout, None, snapshot, home
            ):
                await attempt.write(rollbacks.hand_over, planned, None)
        except InputError as error:
            await attempt.write(decisions.record_rollback_impossible, attempt.rollout, str(error))

    async def _worker_view(self, rollout: RolloutRef) -> WorkerView:
        """Check that this worker could upgrade a pod that was taken out."""
        runtime = self._runtime
        release = (await self._database.run_read(catalogue)).release([rollout.bundle])
        try:
            await asyncio.to_thread(runtime.check, release.images)
            logins = await runtime.access.keyring.digest()
        except InputError as error:
            return WorkerView(runtime.home.site.scheduler, str(error), None)
        return WorkerView(runtime.home.site.scheduler, None, logins)

    async def _decide(
        self, attempt: ReconcileAttempt, worker: WorkerView, unknown_before: dict[str, str]
    ) -> SchedulerCommands:
        await asyncio.sleep(self._next_decision_at - time.monotonic())
        link, read_at = attempt.link, utc_now()
        try:
            reading = Reading(
                await link.snapshot(), read_at, link.settings.identity, unknown_before
            )
        except SchedulerError as error:
            await attempt.write(decisions.record_scheduler_unreadable, attempt.rollout, str(error))
            raise
        answered_at = time.monotonic()

        def decide(session: Session) -> SchedulerCommands:
            if time.monotonic() > answered_at + _READING_LASTS:
                raise SupersededError("the scheduler's reading grew old while the lock was taken")
            began = time.thread_time()
            with DECISION.time():
                commands = decisions.make_decision(session, attempt.rollout, reading, worker)
            delay = (time.thread_time() - began) * _DELAY_PER_CPU_SECOND
            self._next_decision_at = time.monotonic() + min(delay, _LONGEST_DELAY)
            return commands

        commands = await attempt.write(decide)
        for action in commands.decided:
            log.debug("decided", action=type(action).__name__, **vars(action))
        return commands

    async def _pods_to_launch(self, rollout: RolloutRef, claims: list[Claim]) -> list[PodRef]:
        """Return the claimed pods whose workflows were never started or have closed."""
        launched = [claim for claim in claims if claim.launched]
        listed = await running_workflows(self._client, rollout.id) if launched else set()
        doubted = set(random.sample(launched, min(len(launched), _SPOT_CHECKS)))
        launch: list[PodRef] = []
        for claim in claims:
            pod = PodRef(
                rollout, claim.pod, claim.fabric, claim.wave, claim.step not in BEING_CHECKED
            )
            if len(launch) == _MOST_LAUNCHES:
                break
            is_in_doubt = claim in doubted or pod.workflow_id not in listed
            if not claim.launched:
                launch.append(pod)
            elif is_in_doubt and await self._has_closed(pod, claim):
                log.warning("taking up a pod whose workflow has closed", pod=claim.pod)
                launch.append(pod)
        return launch

    async def _switches_to_launch(
        self, rollout: RolloutRef, batches: list[Batch]
    ) -> list[SwitchesRef]:
        """Return the batches whose workflows were never started, or may have closed.

        A needless launch does nothing, since it finds its workflow running or its batch empty.
        """
        is_in_doubt = any(batch.launched for batch in batches)
        listed = await running_workflows(self._client, rollout.id) if is_in_doubt else set()
        refs = [SwitchesRef(rollout, b.name, b.fabric, b.wave, b.going_out) for b in batches]
        doubted = set(random.sample(refs, min(len(refs), _SPOT_CHECKS)))
        return [
            ref
            for batch, ref in zip(batches, refs, strict=True)
            if ref in doubted or ref.workflow_id not in listed
            if not (batch.launched and await is_running(self._client, ref.workflow_id))
        ]

    async def _has_closed(self, pod: PodRef, claim: Claim) -> bool:
        """Return whether a workflow is really gone. Temporal's list lags, and pods finish."""
        if await is_running(self._client, pod.workflow_id):
            return False
        return await self._database.run_read(is_claim_current, pod.rollout.id, claim)


def _end(session: Session, rollout: RolloutRef) -> tuple[list[Claim], list[Batch]]:
    """Record when the next decision is due at the latest, and return the work to look into."""
    record = RolloutRecord(session, rollout.id)
    record.row.due_at = record.clock.after(record.now, _POLL)
    if restores.needs_recovery(session):
        return [], []
    claims = claims_to_check(session, rollout.id, _MOST_LAUNCHES)
    return claims, batches_to_check(session, rollout.id, _MOST_LAUNCHES)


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
    switches = switches_by_state(session, row)
    done = f"{states['upgraded'] + states['degraded'] + states['rolled_back']} of {states.total()}"
    poll = max(record.clock.to_real(_POLL), _SHORTEST_POLL)
    if commands.replicas_moving or commands.decided:
        poll = record.clock.to_real(_POLL_WHILE_MOVING)
    if commands.awaits_interruptions:
        poll = record.clock.to_real(_POLL_FOR_INTERRUPTIONS)
    return Reconciled(
        state=row.state,
        ended=row.state.ended,
        wave=row.wave,
        headline=f"{row.state}, wave {row.wave} of {row.waves}: {done} pods done"
        + (f", {switches['upgraded']} of {switches.total()} switches" if switches else ""),
        lines=[
            *(
                text[:_LONGEST_LINE]
                for text in dict.fromkeys(
                    (row.reason, row.site_fault, row.trouble, row.inconclusive)
                )
                if text
            ),
            *(f"{pods} {state}" for state, pods in sorted(states.items())),
        ],
        wake_after=0 if more else _wake_after(record.now, poll, commands.wake_at),
        launch=launch,
        memo={}
        if restores.needs_recovery(session)
        else memo_of(session, row).model_dump(mode="json"),
        run_probes=commands.run_probes,
        rollback=None
        if successor.id == record.id
        else RolloutRef(successor.id, successor.row.bundle),
    )


def _wake_after(now: datetime, poll: float, wake_at: datetime | None) -> float:
    until_due = (wake_at - now).total_seconds() if wake_at else poll
    return max(min(poll, until_due), _SHORTEST_WAIT)
