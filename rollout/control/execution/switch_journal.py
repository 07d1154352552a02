"""Record the progress and intents of Ethernet switches, as `journal.py` does for a pod's devices.

Each switch has an epoch and a lease of its own. An intent is stored as a `switch_action` event, so
every function here that writes needs the site lock.
"""

import time
from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.clock import Clock
from rollout.control.execution.journal import LEASE_SECONDS, Grant, SupersededError
from rollout.control.state.binding import scheduler_of
from rollout.control.state.halts import halt_in_force
from rollout.control.state.restores import needs_recovery
from rollout.control.state.rollout import RolloutRecord
from rollout.control.state.switches import set_step
from rollout.db.database import database_time
from rollout.db.tables import FabricRow, RolloutSwitchRow, SwitchRow
from rollout.files.site import SchedulerSettings
from rollout.inventory.bans import ban_on
from rollout.inventory.bundles import catalogue
from rollout.inventory.switches import listed_switches, record_reading, switch_rows
from rollout.model.ethernet import (
    SwitchObservation,
    SwitchProgress,
    SwitchReading,
    SwitchWork,
    switch_image,
)
from rollout.model.policy import Policy
from rollout.model.states import Cause, PodStep


@dataclass
class SwitchAttempt:
    """This holds everything that one attempt at one batch of switches needs."""

    rollout: str
    work: list[SwitchWork]
    lease_left: float  # real seconds until the previous attempt's leases and commands end
    clock: Clock
    policy: Policy
    scheduler: SchedulerSettings | None


def begin_switches(session: Session, rollout_id: str, batch: str) -> SwitchAttempt:
    """Take a batch's switches over by raising their epochs, and load what their upgrade needs."""
    rollout, known, now = (
        RolloutRecord(session, rollout_id),
        catalogue(session),
        database_time(session),
    )
    query = select(RolloutSwitchRow).filter_by(rollout=rollout_id, batch=batch)
    results = {result.switch: result for result in session.scalars(query)}
    listed, work, lease_left = listed_switches(session, results), [], 0.0
    for row in switch_rows(session, results):
        result = results[row.name]
        image = switch_image(known.release([result.bundle]), row.platform)
        if image is None:
            set_step(
                rollout, result, PodStep.BLOCKED, f"{result.bundle} has no {row.platform} image"
            )
            continue
        row.epoch += 1
        progress = SwitchProgress.model_validate(result.progress)
        lease_left = max(lease_left, ((row.lease_until or now) - now).total_seconds())
        lease_left = max(lease_left, (progress.command_ends_by or 0.0) - time.time())
        has_failed = bool(row.failure) and not progress.activations
        if has_failed and row.before:
            progress.before = SwitchReading.model_validate(row.before)
        if row.drained_by and not result.progress:
            rollout.log("switch_inherited", switch=row.name)
        work.append(
            SwitchWork(
                switch=listed[row.name],
                image=image,
                progress=progress,
                pins=dict(row.pins),
                is_staged=row.staged == image.sha256,
                drain_is_ours=row.drained_by is not None,
                has_failed=has_failed,
                epoch=row.epoch,
            )
        )
    bound = scheduler_of(rollout.row)
    return SwitchAttempt(rollout_id, work, lease_left, rollout.clock, rollout.policy, bound)


class SwitchJournal:
    """This writes one switch's journal in one transaction, and first stores its progress.

    It raises SupersededError if another attempt has taken the switch over.
    """

    def __init__(self, session: Session, rollout_id: str, work: SwitchWork) -> None:
        self._session, self._work = session, work
        self._row = session.get_one(SwitchRow, work.switch.name)
        if self._row.epoch != work.epoch or self._row.claimed_by != rollout_id:
            raise SupersededError(f"{self._row.name} has been taken over since epoch {work.epoch}")
        self._rollout = RolloutRecord(session, rollout_id)
        self._result = session.get_one(RolloutSwitchRow, (rollout_id, self._row.name))
        self._result.progress = work.progress.model_dump(mode="json", exclude_defaults=True)

    def record(
        self, phase: str, reading: SwitchReading | None, event: str | None, note: str | None
    ) -> None:
        """Store the switch's phase, and any reading and event."""
        row, work = self._row, self._work
        self._result.phase, self._result.reason = phase, note
        if reading:
            by = (self._rollout.row, work.image) if work.progress.activations else None
            record_reading(self._session, SwitchObservation(row.name, reading, work.pins), by)
        if work.is_staged and not work.progress.activations:
            row.staged = work.image.sha256
        if event:
            self._rollout.log(f"switch_{event}", switch=row.name)
        if event == "verified":
            row.failure = row.before = None
            self._result.back_at = self._rollout.now
        if not work.drain_is_ours:
            row.drained_by = None

    def intend(self, action: str) -> Grant:
        """Store an intent, unless a halt, an exclusion or a ban refuses it.

        Once a switch has been restarted, finishing is safer than stopping, so only a halt counts.
        """
        lease_until = time.monotonic() + LEASE_SECONDS
        session, rollout, row, work = self._session, self._rollout, self._row, self._work
        if reason := needs_recovery(session):
            raise SupersededError(reason)
        if halt_in_force(session):
            return Grant(lease_until, may_send=False)
        if action != "undrain" and not work.progress.activations:
            excluded = None if row.excluded is None else f"it is excluded: {row.excluded}"
            if refusal := excluded or ban_on(session, [self._result.bundle]):
                return Grant(lease_until, may_send=False, refused={row.name: refusal})
        row.lease_until = database_time(session) + timedelta(seconds=LEASE_SECONDS)
        if action == "drain":
            row.drained_by = rollout.id
        if action == "restart":
            self._record_restart()
        switch = work.switch
        place = {"plane": switch.plane} if switch.plane else {"pods": list(switch.pods)}
        rollout.log("switch_action", switch=row.name, action=action, fabric=switch.fabric, **place)
        return Grant(lease_until, may_send=True)

    def _record_restart(self) -> None:
        row, result, progress = self._row, self._result, self._work.progress
        counted = progress.model_copy(
            update={"activations": progress.activations + 1, "activated_at": time.time()}
        )
        result.progress = counted.model_dump(mode="json", exclude_defaults=True)
        result.previous = result.previous or row.version
        result.out_at, result.back_at = self._rollout.now, None
        row.failure = f"rollout {self._rollout.id} restarted it, and has not verified it"
        row.before, row.staged = progress.before.model_dump() if progress.before else None, None

    def conclude(self, step: PodStep, reason: str | None, cause: Cause | None) -> None:
        """Store the switch's result, or that its pods may go back before it has one."""
        row, result = self._row, self._result
        if step is PodStep.UPGRADED:
            row.baseline = result.bundle
        if step is PodStep.QUARANTINED:
            row.failure = f"it failed in rollout {self._rollout.id}: {reason}"
            # The gates count the quarantine of a leaf's pods instead, if they are still out.
            result.accepted = not result.plane and result.step is PodStep.OUT
        if step is PodStep.READY:
            result.progress = {}
        row.lease_until = result.refused_at = result.refused_since = None
        set_step(self._rollout, result, step, reason, cause)

    def hand_back(self, reason: str, is_impaired: bool) -> None:
        """Return a spine that may not be drained now to those that wait."""
        result, now = self._result, self._rollout.now
        since = result.refused_since or now
        self.conclude(PodStep.READY, reason, None)
        if is_impaired:
            result.refused_since, result.refused_at = since, now

    def book_link(self, seconds: float) -> datetime:
        """Reserve `seconds` of the fabric's upload bandwidth, and return when they begin."""
        locked = {"key_share": True}
        fabric = self._session.get_one(FabricRow, self._row.fabric, with_for_update=locked)
        begins = max(self._rollout.now, fabric.link_busy_until or self._rollout.now)
        fabric.link_busy_until = self._rollout.clock.after(begins, seconds)
        return begins
