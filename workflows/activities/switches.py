"""Define the activity that stages or upgrades one batch of Ethernet switches."""

import asyncio
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import structlog
from sqlalchemy.orm import Session
from temporalio import activity

from rollout.clock import utc_now
from rollout.control.execution import plane_surveys, switch_journal
from rollout.control.execution.leaves import pods_of_leaf
from rollout.control.execution.switch_journal import SwitchAttempt, SwitchJournal
from rollout.control.state.restores import check_bookmark
from rollout.control.state.rollout import RolloutRecord
from rollout.db.locks import SITE
from rollout.devices.drivers.ethernet.connect import driver_for, read_switches
from rollout.devices.errors import HaltedError, NoAnswerError, SiteError
from rollout.devices.upgrade.switch_procedures import SwitchProcedure
from rollout.devices.upgrade.switch_upgrade import SwitchContext
from rollout.inventory.layout import layout_of
from rollout.model.errors import Unavailable
from rollout.model.ethernet import PodsOfLeaves, SwitchReading, SwitchWork
from rollout.model.jobs import jobs_on
from rollout.model.states import Cause, PodStep
from rollout.model.text import count
from rollout.runtime.batching import Batcher
from rollout.runtime.connections import Runtime
from workflows.activities.heartbeat import (
    SITE_ERRORS,
    heartbeating,
    site_fault_error,
    worker_stopping_error,
)
from workflows.contracts import SwitchesRef

T = TypeVar("T")
log = structlog.get_logger()

_LOOK_EVERY = 0.5  # real seconds, for the end of a halt or the worker's shutdown
_CONTROLS = 4  # several, so that one dead switch isn't taken for a dead network


class SwitchActivity:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    @activity.defn(name="switches")
    async def run(self, batch: SwitchesRef) -> str:
        """Take the batch over, wait for the previous attempt's leases, and run its procedure."""
        structlog.contextvars.bind_contextvars(rollout=batch.rollout.id, switches=batch.name)
        try:
            async with heartbeating():
                attempt = await self._runtime.database.run_locked(SITE, self._begin, batch)
                if isinstance(attempt, str):
                    raise Unavailable(attempt)
                await asyncio.sleep(attempt.lease_left)
                if attempt.work:
                    await self._drive(attempt, batch.going_out)
        except SITE_ERRORS as error:
            raise site_fault_error(error) from None
        return f"{count(len(attempt.work), 'switch', 'switches')} done"

    def _begin(self, session: Session, batch: SwitchesRef) -> SwitchAttempt | str:
        restored = check_bookmark(session, self._runtime.bookmark)
        return restored or switch_journal.begin_switches(session, batch.rollout.id, batch.name)

    async def _drive(self, attempt: SwitchAttempt, going_out: bool) -> None:
        runtime, guard = self._runtime, _Guard(self._runtime, attempt)
        slots = runtime.urgent_upload_slots if going_out else runtime.upload_slots
        context = SwitchContext(runtime.access, runtime.images, attempt.clock, guard, slots)
        procedure = SwitchProcedure(context, attempt.work)
        upgrade = (
            procedure.upgrade_plane if attempt.work[0].switch.plane else procedure.upgrade_leaves
        )
        working = asyncio.create_task(upgrade() if going_out else procedure.prepare())
        try:
            while not (await asyncio.wait([working], timeout=_LOOK_EVERY))[0]:
                if activity.is_worker_shutdown() and not guard.sending:
                    raise worker_stopping_error()
            working.result()
        finally:
            working.cancel()


class _Guard:
    """This implements `SwitchGuard`, which documents its methods."""

    def __init__(self, runtime: Runtime, attempt: SwitchAttempt) -> None:
        self._runtime, self._database, self._attempt = runtime, runtime.database, attempt
        self._first = attempt.work[0].switch  # they all have the same plane, or the same pods
        self.sending = 0
        self._pods: Batcher[PodsOfLeaves] = Batcher(
            lambda: self._database.run_read(pods_of_leaf, attempt.rollout, self._first.pods)
        )
        self._outages: Batcher[bool] = Batcher(self._are_controls_silent)
        self._surveys: Batcher[tuple[str, bool] | None] = Batcher(self._survey)

    async def _write(self, work: SwitchWork, write: Callable[[SwitchJournal], T]) -> T:
        return await self._database.run_locked(
            SITE, lambda session: write(SwitchJournal(session, self._attempt.rollout, work))
        )

    async def record(
        self,
        work: SwitchWork,
        phase: str,
        reading: SwitchReading | None = None,
        event: str | None = None,
        note: str | None = None,
    ) -> None:
        await self._write(work, lambda journal: journal.record(phase, reading, event, note))

    async def journal(self, work: SwitchWork, action: str) -> float:
        if action in ("arm", "restart"):
            await self._confirm_pods_are_empty()
        grant = await self._write(work, lambda journal: journal.intend(action))
        if grant.refused:
            raise SiteError(grant.refused[work.switch.name])
        if not grant.may_send:
            raise HaltedError
        return grant.lease_until

    async def _confirm_pods_are_empty(self) -> None:
        """Raise unless the scheduler shows a leaf's pods held, and with no job on them."""
        if not self._first.pods:
            return
        link = self._runtime.scheduler(self._attempt.scheduler)
        trays = (await self._database.run_read(layout_of)).trays
        snapshots = await asyncio.gather(*map(link.snapshot_of, self._first.pods))
        for pod, snapshot in zip(self._first.pods, snapshots, strict=True):
            nodes = set(trays[pod])
            leaving = [job for node in sorted(nodes) for job in snapshot.leaving.get(node, ())]
            if jobs := jobs_on(snapshot, pod, nodes) + leaving:
                raise SiteError(f"{jobs[0]} is running on {pod}")
            if free := sorted(nodes - snapshot.holds.keys()):
                raise SiteError(f"our hold on {free[0]} was lifted")

    async def conclude(
        self, work: SwitchWork, step: PodStep, reason: str | None = None, cause: Cause | None = None
    ) -> None:
        await self._write(work, lambda journal: journal.conclude(step, reason, cause))

    async def hand_back(self, work: SwitchWork, reason: str, is_impaired: bool) -> None:
        await self._write(work, lambda journal: journal.hand_back(reason, is_impaired))

    async def why_not_this_plane(self) -> tuple[str, bool] | None:
        return await self._surveys.next_run()

    async def _survey(self) -> tuple[str, bool] | None:
        rollout = self._attempt.rollout
        others = await self._database.run_read(plane_surveys.spines_to_survey, rollout, self._first)
        found = await read_switches(self._runtime.access, others)
        # One lost reply among thousands must not look like a dead switch.
        silent = [each for each in others if isinstance(found[each[0].name], str)]
        found |= await read_switches(self._runtime.access, silent[:_CONTROLS])
        return await self._database.run_locked(
            SITE, plane_surveys.admit_plane, rollout, self._first, found
        )

    async def pods(self) -> PodsOfLeaves:
        return await self._pods.next_run()

    async def is_outage(self) -> bool:
        is_outage, rollout = await self._outages.next_run(), self._attempt.rollout
        if is_outage and await self._database.run_read(
            lambda session: RolloutRecord(session, rollout).row.aborting
        ):
            raise SiteError("the rollout was aborted while it and its fabric's spines were silent")
        return is_outage

    async def _are_controls_silent(self) -> bool:
        others = await self._database.run_read(plane_surveys.controls_for, self._first)
        controls = random.sample(others, min(len(others), _CONTROLS))
        reads = (driver_for(self._runtime.access, *control).read() for control in controls)
        found = await asyncio.gather(*reads, return_exceptions=True)
        return bool(found) and all(isinstance(each, NoAnswerError) for each in found)

    async def await_end_of_halt(self) -> None:
        while await self._runtime.halts.next_run():
            await asyncio.sleep(_LOOK_EVERY)

    async def await_bandwidth(self, work: SwitchWork, size: int) -> None:
        if seconds := self._attempt.policy.limits.upload_seconds(size):
            begins = await self._write(work, lambda journal: journal.book_link(seconds))
            await asyncio.sleep((begins - utc_now()).total_seconds())

    @contextmanager
    def uninterrupted(self) -> Iterator[None]:
        self.sending += 1
        try:
            yield
        finally:
            self.sending -= 1
