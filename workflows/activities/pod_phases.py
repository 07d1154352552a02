"""One activity for each phase of a pod. Any of them may die at any line and run again."""

import asyncio
from collections.abc import Awaitable, Callable

import structlog
from temporalio import activity

from rollout.clock import Clock, utc_now
from rollout.control.execution import journal, pod_results
from rollout.control.execution.journal import Entry, Shift
from rollout.devices.transport.read_limiter import is_urgent
from rollout.devices.upgrade.device_upgrade import Setting, Unit
from rollout.devices.upgrade.phase_runner import Crew
from rollout.devices.upgrade.procedure import Procedure
from rollout.devices.upgrade.verifying import AGENT_AWAY
from rollout.model.jobs import Snapshot, reserved_label
from rollout.model.progress import DeviceStep, PodProgress, Tally
from rollout.model.states import Mode, Phase, PodStep
from rollout.model.text import count, some
from rollout.model.values import format_duration
from rollout.runtime.connections import Services
from workflows.activities.heartbeat import handing_over, heartbeating
from workflows.activities.pod_guard import PodWarden, read_scheduler
from workflows.contracts import PhaseRequest, PhaseResult

log = structlog.get_logger()
PhaseActivity = Callable[[PhaseRequest], Awaitable[PhaseResult]]

_FLUSH_EVERY = 2.0
# Where a replacement workflow finds its pod further on than it expects.
_RESUMES_AT = {PodStep.FINISHING: Phase.LATE_TRAYS}


def pod_activity(services: Services, phase: Phase) -> PhaseActivity:
    @activity.defn(name=phase.value)
    async def run(request: PhaseRequest) -> PhaseResult:
        structlog.contextvars.bind_contextvars(
            rollout=request.rollout, pod=request.pod, phase=phase.value
        )
        work = _PhaseWork(services, request, phase)
        attempt = (request.rollout, request.pod, request.going_out)
        services.at_work.append(attempt)
        try:
            async with heartbeating(work.describe):
                result = await work.run()
        finally:
            services.at_work.remove(attempt)
        log.info(result.summary)
        return result

    return run


class _PhaseWork:
    def __init__(self, services: Services, request: PhaseRequest, phase: Phase) -> None:
        self._services = services
        self._request = request
        self._phase = phase
        self._tally: Tally | None = None

    def describe(self) -> str:
        return _summary(self._phase, self._tally) if self._tally else "starting"

    async def run(self) -> PhaseResult:
        request = self._request
        try:
            shift = await self._services.database.writing(
                journal.take_over, request.rollout, request.pod, self._phase, request.going_out
            )
        except journal.MovedOnError as moved:
            resumes_at = _RESUMES_AT.get(moved.step) if request.going_out else None
            return PhaseResult(str(moved), resumes_at, outcome=moved.step)
        if shift.lease_until:
            await asyncio.sleep(max((shift.lease_until - utc_now()).total_seconds(), 0))
        self._tally = shift.tally()
        if self._phase is Phase.DRAIN:
            return await self._drain(shift)
        if self._phase is Phase.RELEASE:
            return await self._release(shift)
        return await self._drive_devices(shift, self._tally)

    async def _drain(self, shift: Shift) -> PhaseResult:
        """Drained means that the work is gone, not that it was asked to go."""
        database = self._services.database
        entry = Entry()
        if not shift.pod_progress.drained:
            drained = await self._hold_and_wait(shift)
            if isinstance(drained, str):
                await database.writing(journal.end_shift, shift, entry, drained)
                return PhaseResult(drained, Phase.RELEASE, drained)
            entry.events.append(("pod_drained", _whose(shift, drained)))
            # The check may be days old, so every device is looked at afresh.
            shift.progress = {name: p.afresh() for name, p in shift.progress.items()}
            shift.pod_progress = PodProgress(suspect=shift.pod_progress.suspect, drained=True)
        summary = "not needed" if shift.mode is Mode.LIVE else "held, with no job on it"
        entry.add_progress(shift, shift.progress)
        await database.writing(pod_results.note_drained, shift, entry, summary)
        return PhaseResult(summary, Phase.FLASH)

    async def _hold_and_wait(self, shift: Shift) -> Snapshot | str:
        """The look at the scheduler that found the work gone, or why there was none."""
        services, clock = self._services, Clock(shift.speed)
        if shift.mode is Mode.LIVE:
            return await read_scheduler(services)
        for label, nodes in (
            await services.database.writing(pod_results.note_drain, shift)
        ).items():
            await services.scheduler.hold(nodes, label)
        warden, deadline = PodWarden(services, shift), shift.platform.deadlines.drain
        held = {device.node for device in shift.devices if device.node}
        jobs: list[str] = []
        async for _ in clock.polls(clock.now(), 0, deadline):
            snapshot = await read_scheduler(services)
            if not (jobs := warden.jobs_in_the_way(snapshot, held)):
                return snapshot
            if activity.is_worker_shutdown():
                raise handing_over()
            await services.tend()
        return f"{some(jobs)} had not left it after {format_duration(deadline)}"

    async def _drive_devices(self, shift: Shift, tally: Tally) -> PhaseResult:
        warden = PodWarden(self._services, shift)
        left_out = {}
        if any(
            progress.step is DeviceStep.NEW and not progress.error for progress in tally.devices
        ):
            left_out = warden.not_ours(await read_scheduler(self._services))
        services, is_out = self._services, shift.step is PodStep.OUT
        is_urgent.set(is_out)
        crew = Crew(tally, self._phase, on_the_clock=is_out)
        setting = Setting(
            platform=shift.platform,
            access=services.connections.access,
            store=services.images,
            clock=Clock(shift.speed),
            warden=warden,
            upload_slots=services.urgent_upload_slots if is_out else services.upload_slots,
            values={
                "id": shift.rollout,
                "bundle": shift.bundle,
                "pod": shift.pod,
                "platform": shift.platform.name,
            },
            keeps_power=shift.keeps_power,
            pod_trains=shift.mode is Mode.REPAIR,
            peers=shift.peers,
            may_power_on=shift.policy.power_on_if_found_off,
            only_inspects=shift.mode is Mode.VERIFY,
            tainted=shift.tainted,
            is_mending=shift.is_mending,
            note_unchecked=tally.note_unchecked,
            pod_is_doomed=lambda: tally.doomed,
            uninterrupted=crew.uninterrupted,
        )
        units = []
        for device in shift.devices:
            progress = shift.progress[device.name]
            release = shift.whole if progress.suspect else shift.wanted
            units.append(
                Unit(
                    setting,
                    device,
                    progress,
                    release,
                    force=shift.forced or device.name == shift.repairs,
                )
            )
        working = asyncio.create_task(Procedure(crew, setting, units, left_out).run())
        try:
            while not (await asyncio.wait([working], timeout=_FLUSH_EVERY))[0]:
                if activity.is_worker_shutdown():
                    crew.knock_off()
                await warden.flush()
            working.result()
        finally:
            working.cancel()
        summary = _summary(self._phase, tally)
        entry = await warden.last_entry()
        if crew.is_knocking_off:
            await self._services.database.writing(journal.write_entry, shift, entry)
            raise handing_over()
        await self._services.database.writing(journal.end_shift, shift, entry, summary)
        return PhaseResult(summary, _next_phase(shift, tally))

    async def _release(self, shift: Shift) -> PhaseResult:
        """Sound nodes become reserved, and the planner frees those that no replica needs."""
        services, database = self._services, self._services.database
        conclusion = await database.reading(pod_results.conclude, shift, self._request.failure)
        away: set[str] = set()
        for label, nodes in conclusion.inherited.items():
            away |= await services.scheduler.release(nodes, label)
        sound = [node for node in conclusion.sound if node not in away]
        away |= await services.scheduler.hold(sound, reserved_label(shift.holder))
        for device in (device for device in shift.devices if device.node in away):
            shift.progress[device.name].error = shift.progress[device.name].error or AGENT_AWAY
        conclusion.sound = [node for node in sound if node not in away]
        conclusion.unsound += sorted(away)
        unsound = await database.writing(pod_results.note_unsound, shift, conclusion)
        for label, nodes in unsound.items():
            await services.scheduler.hold(nodes, label)
        summary, step = await database.writing(pod_results.record_conclusion, shift, conclusion)
        return PhaseResult(summary, _RESUMES_AT.get(step), outcome=step)


def _whose(shift: Shift, snapshot: Snapshot) -> dict[str, object]:
    """For the audit: the devices that may now be disturbed."""
    theirs = [d.name for d in shift.devices if shift.other_holder(d.node, snapshot.holds)]
    held = [
        device.name
        for device in shift.devices
        if shift.mode is Mode.LIVE or device.node is None or device.node in snapshot.holds
    ]
    return {"devices": [name for name in held if name not in theirs], "held_by_others": theirs}


def _next_phase(shift: Shift, tally: Tally) -> Phase:
    if tally.doomed:
        return Phase.RELEASE
    match shift.phase:
        case Phase.CHECK if not any(progress.has_work for progress in tally.devices):
            return Phase.VERIFY
        case Phase.CHECK if shift.policy.stage_while_running and shift.mode is Mode.OUTAGE:
            return Phase.STAGE
        case Phase.FLASH:
            return Phase.ACTIVATE
        case Phase.ACTIVATE:
            return Phase.VERIFY
    return Phase.RELEASE


def _summary(phase: Phase, tally: Tally) -> str:
    if phase is Phase.STAGE:
        done, verb = sum(bool(progress.staged) for progress in tally.devices), "staged"
    else:
        step = {
            Phase.CHECK: DeviceStep.CHECKED,
            Phase.FLASH: DeviceStep.ARMED,
            Phase.ACTIVATE: DeviceStep.ACTIVATED,
        }.get(phase, DeviceStep.VERIFIED)
        done, verb = tally.at(step), step.name.lower()
    failed = f", {tally.failed} failed" if tally.failed else ""
    return f"{done} of {count(len(tally.devices), 'device')} {verb}{failed}"
