"""Define one activity for each phase of a pod. Any of them may die at any line and run again."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

import structlog
from sqlalchemy.exc import InterfaceError, OperationalError
from sqlalchemy.orm import Session
from temporalio import activity

from rollout.control.execution import journal, pod_results
from rollout.control.execution.journal import JournalBatch, PhaseAttempt
from rollout.control.state.holds import NodesByLabel
from rollout.control.state.restores import check_bookmark, is_behind, needs_recovery
from rollout.db.locks import pod_locks
from rollout.devices.transport.read_limiter import is_urgent
from rollout.devices.upgrade.device_upgrade import DeviceUpgrade, PhaseContext
from rollout.devices.upgrade.phase_runner import PhaseRunner
from rollout.devices.upgrade.procedure import Procedure
from rollout.devices.upgrade.verifying import AGENT_DOWN
from rollout.model.errors import Unavailable
from rollout.model.jobs import Snapshot, reserved_label
from rollout.model.progress import DeviceStep, PodProgress, ProgressSummary
from rollout.model.states import Cause, Mode, Phase, PodStep, Purpose
from rollout.model.text import count, some
from rollout.model.values import format_duration
from rollout.runtime.connections import Runtime
from rollout.schedulers.base import SchedulerError
from workflows.activities.heartbeat import (
    RETRY_SITE_FAULT_AFTER,
    SITE_ERRORS,
    heartbeating,
    site_fault_error,
    worker_stopping_error,
)
from workflows.activities.pod_guard import PodGuard
from workflows.activities.pod_leaves import PodLeaves
from workflows.contracts import PhaseRequest, PhaseResult

log = structlog.get_logger()
PhaseActivity = Callable[[PhaseRequest], Awaitable[PhaseResult]]

# Real seconds. This bounds how long an alarm, or the worker's shutdown, goes unnoticed.
_FLUSH_EVERY = 2.0
# The phase that a workflow continues with when it finds its pod at one of these steps.
_RESUMES_AT = {PodStep.FINISHING: Phase.LATE_TRAYS}


def pod_activity(runtime: Runtime, phase: Phase) -> PhaseActivity:
    """Return the activity that runs one phase. Its name is the phase's value."""

    @activity.defn(name=phase.value)
    async def run(request: PhaseRequest) -> PhaseResult:
        structlog.contextvars.bind_contextvars(
            rollout=request.rollout, pod=request.pod, phase=phase.value
        )
        work = _PhaseWork(runtime, request, phase)
        try:
            async with heartbeating(work.describe):
                result = await work.run()
        except SITE_ERRORS as error:
            fault = site_fault_error(error)
            with suppress(OperationalError, InterfaceError):
                await runtime.database.run_locked(
                    pod_locks(request.pod),
                    journal.record_site_fault,
                    request.rollout,
                    request.pod,
                    fault.message,
                )
            raise fault from None
        log.info(result.summary)
        return result

    return run


class _PhaseWork:
    """This runs one attempt at one phase of one pod."""

    def __init__(self, runtime: Runtime, request: PhaseRequest, phase: Phase) -> None:
        self._runtime = runtime
        self._request = request
        self._phase = phase
        self._overall: ProgressSummary | None = None
        # For a change to the pod's holds or step.
        self._with_site = pod_locks(request.pod, with_site=True)

    def describe(self) -> str:
        """Return the progress so far, for the activity's heartbeats."""
        return _summary(self._phase, self._overall) if self._overall else "starting"

    async def run(self) -> PhaseResult:
        """Take the pod over, wait for the previous attempt's lease to expire, and run the phase."""
        request, database, bookmark = self._request, self._runtime.database, self._runtime.bookmark

        def begin(session: Session) -> PhaseAttempt | None:
            if is_behind(session, bookmark) or needs_recovery(session):
                return None
            return journal.begin_attempt(
                session, request.rollout, request.pod, self._phase, request.going_out
            )

        try:
            attempt = await database.run_locked(pod_locks(request.pod), begin)
        except journal.MovedOnError as moved:
            resumes_at = _RESUMES_AT.get(moved.step) if request.going_out else None
            return PhaseResult(str(moved), resumes_at, outcome=moved.step)
        if attempt is None:
            why = await database.run_write(check_bookmark, bookmark)
            raise Unavailable(why or "the database has just been recovered")
        await asyncio.sleep(max(attempt.lease_left, 0))
        self._overall = attempt.summary()
        if self._phase is Phase.DRAIN:
            return await self._drain(attempt)
        leaves = PodLeaves(database, attempt, self._overall) if attempt.has_leaves else None
        if self._phase is Phase.RELEASE:
            if leaves:
                await leaves.await_result()
            return await self._release(attempt)
        return await self._drive_devices(attempt, self._overall, leaves)

    async def _drain(self, attempt: PhaseAttempt) -> PhaseResult:
        """Hold the pod's nodes, and wait until its jobs are gone, not merely asked to leave."""
        database = self._runtime.database
        batch = JournalBatch()
        if not attempt.pod_progress.drained:
            drained = await self._hold_and_wait(attempt)
            if isinstance(drained, str):
                await database.run_locked(
                    batch.locks(attempt.pod), journal.end_attempt, attempt, batch, drained
                )
                return PhaseResult(drained, Phase.RELEASE, drained)
            batch.events.append(("pod_drained", _drained_details(attempt, drained)))
            # The check may be days old, so every device is checked again.
            attempt.progress = {
                name: p.for_another_check(drained=True) for name, p in attempt.progress.items()
            }
            attempt.pod_progress = PodProgress(suspect=attempt.pod_progress.suspect, drained=True)
        summary = "not needed" if attempt.mode is Mode.LIVE else "held, with no job on it"
        batch.add_progress(attempt, attempt.progress)
        await database.run_locked(
            self._with_site, pod_results.record_drained, attempt, batch, summary
        )
        return PhaseResult(summary, Phase.FLASH)

    async def _hold_and_wait(self, attempt: PhaseAttempt) -> Snapshot | str:
        """Hold the nodes, and return the snapshot that shows them empty, or why they aren't."""
        guard, clock = PodGuard(self._runtime, attempt), attempt.clock
        if attempt.mode is Mode.LIVE:
            return await guard.read_scheduler()
        to_hold = await self._runtime.database.run_locked(
            self._with_site, pod_results.record_drain, attempt
        )
        if refusal := await self._hold(guard, attempt, to_hold):
            return refusal
        held = {device.node for device in attempt.devices if device.node}
        began, deadline = clock.now(), attempt.platform.deadlines.drain
        while True:
            # The deadline starts again after an outage of the scheduler.
            is_last = clock.overdue(max(began, guard.heard_again_at), deadline)
            snapshot = await guard.read_scheduler()
            if not (jobs := guard.jobs_in_the_way(snapshot, held)):
                return snapshot
            if is_last and clock.overdue(guard.heard_again_at, deadline):
                return f"{some(jobs)} had not left it after {format_duration(deadline)}"
            if activity.is_worker_shutdown():
                raise worker_stopping_error()
            await guard.link.advance_pending()
            await guard.flush()
            await clock.rest(began, 0)

    async def _hold(
        self, guard: PodGuard, attempt: PhaseAttempt, to_hold: NodesByLabel
    ) -> str | None:
        """Place the holds, or return why not if the scheduler keeps refusing though it answers."""
        clock, deadline = attempt.clock, attempt.platform.deadlines.drain
        began = clock.now()
        while True:
            try:
                for label, nodes in to_hold.items():
                    await guard.link.to_change.hold(nodes, label)
                return None
            except SchedulerError as error:
                await guard.read_scheduler()  # which waits out an outage
                is_late = clock.overdue(max(began, guard.heard_again_at), deadline)
                if is_late or await guard.is_called_off():
                    return f"its nodes could not be held: {error}"
                if activity.is_worker_shutdown():
                    raise worker_stopping_error() from None
                with guard.site_fault(str(error)):
                    await guard.flush()
                    await asyncio.sleep(RETRY_SITE_FAULT_AFTER.total_seconds())

    async def _drive_devices(
        self, attempt: PhaseAttempt, overall: ProgressSummary, leaves: PodLeaves | None
    ) -> PhaseResult:
        """Run the upgrade procedure on the pod's devices, and journal its progress as it goes."""
        guard = PodGuard(self._runtime, attempt)
        left_out = {}
        if any(
            progress.step is DeviceStep.NEW and not progress.error for progress in overall.devices
        ):
            left_out = guard.devices_to_leave_out(await guard.read_scheduler())
        runtime, is_out = self._runtime, attempt.step is PodStep.OUT
        is_urgent.set(is_out)
        runner = PhaseRunner(overall, self._phase, is_out_of_service=is_out)
        context = PhaseContext(
            platform=attempt.platform,
            access=runtime.access,
            store=runtime.images,
            known=attempt.known,
            security_versions=attempt.security_versions,
            allows_downgrade=attempt.allows_downgrade,
            converges=attempt.converges,
            clock=attempt.clock,
            guard=guard,
            upload_slots=runtime.urgent_upload_slots if is_out else runtime.upload_slots,
            values={
                "id": attempt.rollout,
                "bundle": attempt.bundle,
                "pod": attempt.pod,
                "platform": attempt.platform.name,
            },
            keeps_power=attempt.keeps_power,
            pod_trains=attempt.mode is Mode.REPAIR,
            peers=attempt.peers,
            may_power_on=attempt.policy.power_on_if_found_off,
            only_inspects=attempt.mode is Mode.VERIFY,
            tainted=attempt.tainted,
            is_repairing=attempt.purpose in (Purpose.FIX, Purpose.RECOVERY),
            is_recovering=attempt.purpose is Purpose.RECOVERY,
            powered_off=attempt.powered_off,
            blames_suspects=attempt.blames_suspects,
            record_unchecked=overall.record_unchecked,
            pod_has_failed=lambda: overall.has_failed,
            uninterrupted=runner.uninterrupted,
        )
        upgrades = []
        for device in attempt.devices:
            progress = attempt.progress[device.name]
            release = attempt.whole if progress.suspect else attempt.wanted
            upgrades.append(
                DeviceUpgrade(
                    context,
                    device,
                    progress,
                    release,
                    force=attempt.forced or device.name in attempt.repairs,
                )
            )
        if leaves:
            await leaves.read()
        tasks = [asyncio.create_task(Procedure(runner, context, upgrades, left_out).run())]
        tasks += [asyncio.create_task(leaves.follow(runner.changed, guard.save))] if leaves else []
        try:
            first = asyncio.FIRST_COMPLETED
            while not (
                done := (await asyncio.wait(tasks, timeout=_FLUSH_EVERY, return_when=first))[0]
            ):
                if activity.is_worker_shutdown():
                    runner.request_stop()
                await guard.flush()
            done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
        has_work = any(progress.has_work for progress in overall.devices)
        if leaves and self._phase is Phase.CHECK and not has_work:
            has_work = (await leaves.await_result()).have_work
        summary = _summary(self._phase, overall)
        batch = await guard.last_batch()
        if runner.is_stopping:
            await self._runtime.database.run_locked(
                batch.locks(attempt.pod), journal.write_batch, attempt, batch
            )
            raise worker_stopping_error()
        await self._runtime.database.run_locked(
            batch.locks(attempt.pod), journal.end_attempt, attempt, batch, summary
        )
        return PhaseResult(summary, _next_phase(attempt, overall, has_work))

    async def _release(self, attempt: PhaseAttempt) -> PhaseResult:
        """Reserve the healthy nodes, keep the others held, and record the pod's verdict.

        The planner later frees the reserved nodes that no replica needs.
        """
        link, database = self._runtime.scheduler(attempt.scheduler), self._runtime.database
        conclusion = await database.run_read(pod_results.conclude, attempt, self._request.failure)
        agents_down: set[str] = set()
        for label, nodes in conclusion.inherited.items():
            agents_down |= await link.to_change.release(nodes, label)
        healthy = [node for node in conclusion.healthy if node not in agents_down]
        agents_down |= await link.to_change.hold(healthy, reserved_label(attempt.holder))
        for device in (device for device in attempt.devices if device.node in agents_down):
            progress = attempt.progress[device.name]
            progress.fail(AGENT_DOWN, Cause.FIRMWARE if progress.attempted else Cause.DEVICE)
        conclusion.healthy = [node for node in healthy if node not in agents_down]
        conclusion.unhealthy += sorted(agents_down)
        if conclusion.unhealthy:
            unhealthy = await database.run_locked(
                self._with_site, pod_results.record_unhealthy, attempt, conclusion
            )
            for label, nodes in unhealthy.items():
                await link.to_change.hold(nodes, label)
        summary, step = await database.run_locked(
            self._with_site, pod_results.record_conclusion, attempt, conclusion
        )
        return PhaseResult(summary, _RESUMES_AT.get(step), outcome=step)


def _drained_details(attempt: PhaseAttempt, snapshot: Snapshot) -> dict[str, object]:
    """List, for the audit, the devices that may now be disturbed and those that others hold."""
    theirs = [d.name for d in attempt.devices if attempt.other_holder(d.node, snapshot.holds)]
    held = [
        device.name
        for device in attempt.devices
        if attempt.mode is Mode.LIVE or device.node is None or device.node in snapshot.holds
    ]
    return {"devices": [name for name in held if name not in theirs], "held_by_others": theirs}


def _next_phase(attempt: PhaseAttempt, overall: ProgressSummary, has_work: bool) -> Phase:
    if overall.has_failed:
        return Phase.RELEASE
    match attempt.phase:
        case Phase.CHECK if not has_work:
            return Phase.VERIFY
        case Phase.CHECK if attempt.step is PodStep.RECHECKING:
            return Phase.RELEASE
        case Phase.CHECK if attempt.policy.stage_while_running and attempt.mode is Mode.OUTAGE:
            return Phase.STAGE
        case Phase.FLASH:
            return Phase.ACTIVATE
        case Phase.ACTIVATE:
            return Phase.VERIFY
    return Phase.RELEASE


def _summary(phase: Phase, overall: ProgressSummary) -> str:
    if phase is Phase.STAGE:
        done, verb = sum(bool(progress.staged) for progress in overall.devices), "staged"
    else:
        step = {
            Phase.CHECK: DeviceStep.CHECKED,
            Phase.FLASH: DeviceStep.ARMED,
            Phase.ACTIVATE: DeviceStep.ACTIVATED,
        }.get(phase, DeviceStep.VERIFIED)
        done, verb = overall.at(step), step.name.lower()
    failed = f", {overall.failed} failed" if overall.failed else ""
    return f"{done} of {count(len(overall.devices), 'device')} {verb}{failed}"
