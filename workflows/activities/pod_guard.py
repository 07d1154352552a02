"""Enforce the "no work under a job" rule and write the journal, for one attempt at a phase."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from temporalio import activity

from rollout.clock import utc_now
from rollout.control.execution import journal
from rollout.control.execution.journal import Grant, JournalBatch, PhaseAttempt
from rollout.db.locks import pod_locks
from rollout.devices.errors import ExcludedError, HaltedError, SiteError
from rollout.inventory.bans import ban_on
from rollout.inventory.devices import control_devices, devices_of
from rollout.model.device import Device
from rollout.model.jobs import Snapshot, jobs_on, jobs_that_may_be_on
from rollout.model.observations import CommandResult, Observation
from rollout.model.platform import Kind
from rollout.model.states import Cause, Mode, Phase, PodStep
from rollout.runtime.batching import Batcher
from rollout.runtime.connections import Runtime
from rollout.runtime.scheduler_link import SchedulerLink
from rollout.schedulers.base import SchedulerError
from workflows.activities.firmware_timer import FirmwareTimer
from workflows.activities.heartbeat import worker_stopping_error

# Real seconds. It is short because a pod may be out of service while it waits.
_BETWEEN_TRIES = 1.0
# Real seconds. Progress can be batched, because a later attempt reads from the device whatever was
# not yet written.
_PROGRESS_MAY_WAIT = 6.0
# Real seconds. A write that takes longer was held up by the database, or may have missed a halt.
_SLOW_WRITE = 0.5
# Pods to take controls from. Several, so that one dead rack isn't taken for a dead network.
_CONTROL_PODS = 4


class PodGuard:
    """This links a pod's upgrade procedure to the scheduler and the journal.

    It implements the `Guard` protocol, which documents the methods that the procedure calls.
    """

    def __init__(self, runtime: Runtime, attempt: PhaseAttempt) -> None:
        self._runtime = runtime
        self._attempt = attempt
        self._nodes = {device.node for device in attempt.devices if device.node}
        self._changed: set[str] = set()
        self._batch = JournalBatch()
        self._written_at = time.monotonic()
        self._writes: Batcher[Grant] = Batcher(self._write)
        self._timer = FirmwareTimer(attempt)
        self._faults: list[str] = []
        self._fault_is_stored = attempt.had_site_fault
        self._controls: Batcher[tuple[list[Device], list[Device]]] = Batcher(self._find_controls)
        self._on: set[str] = set()
        self.heard_again_at = 0.0  # from the scheduler, after an outage
        self._ban_can_stop_it = attempt.phase is Phase.FLASH and not self._is_touched()

    @property
    def link(self) -> SchedulerLink:
        return self._runtime.scheduler(self._attempt.scheduler)

    async def read_scheduler(self) -> Snapshot:
        """Return what the scheduler says of this pod, waiting out an outage however long."""
        began = time.time()
        try:
            return await self.link.snapshot_of(self._attempt.pod)
        except SchedulerError as error:
            with self.site_fault(str(error), began):
                while not activity.is_worker_shutdown():
                    await asyncio.sleep(_BETWEEN_TRIES)
                    with suppress(SchedulerError):
                        snapshot = await self.link.snapshot_of(self._attempt.pod)
                        self.heard_again_at = time.time()
                        return snapshot
        raise worker_stopping_error()

    @contextmanager
    def site_fault(self, reason: str, began: float | None = None) -> Iterator[None]:
        self._faults.append(reason)
        try:
            with self._timer.stopped(began):
                yield
        finally:
            self._faults.remove(reason)

    async def controls(self) -> tuple[Sequence[Device], Sequence[Device]]:
        return await self._controls.next_run()

    async def _find_controls(self) -> tuple[list[Device], list[Device]]:
        attempt, read = self._attempt, self._runtime.database.run_read
        own = [d for d in await read(devices_of, [attempt.pod]) if d.name not in attempt.progress]
        return own, await read(control_devices, attempt.pod, attempt.bundle, _CONTROL_PODS)

    async def is_called_off(self) -> bool:
        return await self._runtime.database.run_read(journal.is_called_off, self._attempt)

    def record_powered_on(self, device: Device) -> None:
        was_off = device.name in self._attempt.powered_off
        if device.name not in self._on and (was_off or self._attempt.progress[device.name].power):
            self._on.add(device.name)
            self._batch.powered_on.append(device.name)

    def devices_to_leave_out(self, snapshot: Snapshot) -> dict[str, str]:
        """Return the devices that must not be touched, each with its reason."""
        reasons = {}
        for device in self._attempt.devices:
            label = self._attempt.other_holder(device.node, snapshot.holds)
            if device.excluded is not None:
                reasons[device.name] = f"it is excluded: {device.excluded}"
            elif label is not None:
                reasons[device.name] = f"it is held by {label}"
            elif device.kind is Kind.POWER and device.rack in self._attempt.shared_racks:
                reasons[device.name] = "its rack powers other pods too"
            elif self._attempt.keeps_power and self._attempt.progress[device.name].suspect:
                reasons[device.name] = "an earlier rollout left it behind. Run `rollout repair`."
        return reasons

    def jobs_in_the_way(self, snapshot: Snapshot, nodes: set[str]) -> list[str]:
        """Return the jobs that may still be running on these nodes, or on the pod if it is out."""
        attempt = self._attempt
        leaving = [name for node in sorted(nodes) for name in snapshot.leaving.get(node, ())]
        if attempt.step is PodStep.OUT:
            return jobs_on(snapshot, attempt.pod, self._nodes) + leaving
        return jobs_that_may_be_on(snapshot, attempt.pod, nodes, attempt.drained_nodes) + leaving

    async def agent_is_down(self, device: Device) -> bool:
        if device.node is None or not self.link.client.has_agents:
            return False
        return device.node in (await self.read_scheduler()).down

    async def confirm(self, device: Device | None) -> None:
        snapshot = await self.read_scheduler()
        if obstacle := self._obstacle(snapshot, device.node if device else None):
            raise SiteError(f"it was not disturbed, since {obstacle}")

    def _obstacle(self, snapshot: Snapshot, node: str | None) -> str | None:
        """Return why the node must not be disturbed, or None. With no node, check all of them."""
        if label := self._attempt.other_holder(node, snapshot.holds):
            return f"it is now held by {label}"
        if self._attempt.mode is Mode.LIVE:
            return None
        nodes = {node} if node else self._nodes
        if jobs := self.jobs_in_the_way(snapshot, nodes):
            return f"{jobs[0]} is running on its pod"
        # A job could start on any node that nobody holds.
        free = sorted(node for node in nodes if node not in snapshot.holds)
        return f"our hold on {free[0]} was lifted" if free else None

    async def journal(self, device: Device | None, action: str) -> float:
        self._batch.intents.append((device.name if device else None, action))
        if device:
            self.changed(device)
        self._on.discard(device.name if device else "")
        grant = await self._writes.next_run()
        if device and device.name in grant.refused:
            raise ExcludedError(f"it is excluded: {grant.refused[device.name]}")
        if not (grant.may_send or journal.is_allowed_during_halt(action)):
            raise HaltedError
        return grant.lease_until

    async def ban(self) -> str | None:
        return await self._runtime.database.run_read(
            ban_on, self._attempt.goal or [self._attempt.bundle]
        )

    async def await_end_of_halt(self) -> None:
        with self._timer.stopped():
            while await self._runtime.halts.next_run():
                await asyncio.sleep(_BETWEEN_TRIES)

    def changed(self, device: Device) -> None:
        self._changed.add(device.name)

    def raise_alarm(self, reason: str, blames_bundle: bool) -> None:
        if blames_bundle:
            self._batch.alarm = self._batch.alarm or reason
        else:
            self._batch.lockout = self._batch.lockout or reason

    def record_event(self, event: str, device: Device, **details: object) -> None:
        self._batch.events.append((event, {"device": device.name, **details}))
        self.changed(device)

    async def await_bandwidth(self, size: int) -> None:
        """Wait until the bandwidth limit allows an upload of `size` bytes to start.

        The limit spaces out the starts, because slowing each upload would hit a BMC's time-outs.
        """
        if seconds := self._attempt.policy.limits.upload_seconds(size):
            begins = await self._runtime.database.run_locked(
                pod_locks(self._attempt.pod), journal.book_link, self._attempt, seconds
            )
            with self._timer.stopped():  # the policy's limit is not the firmware's doing
                await asyncio.sleep((begins - utc_now()).total_seconds())

    def observe(self, observation: Observation) -> None:
        self._batch.observations.append(observation)

    def record_command(self, result: CommandResult) -> None:
        self._batch.outputs.append(result)
        self._changed.update([result.device] if result.device else [])

    async def flush(self) -> None:
        """Write the batch if it is urgent, or if its progress has waited long enough."""
        self._timer.tick()
        is_due = time.monotonic() > self._written_at + _PROGRESS_MAY_WAIT
        has_news = self._changed or self._batch.observations or self._timer.is_over_budget
        if (
            self._batch.is_urgent
            or bool(self._faults) != self._fault_is_stored
            or (is_due and has_news)
        ):
            await self._writes.next_run()

    async def save(self) -> None:
        """Write the batch now."""
        await self._writes.next_run()

    async def last_batch(self) -> JournalBatch:
        """Wait for every earlier write to finish, and return what is left to write."""
        await self._writes.idle()
        return self._take_batch()

    def _take_batch(self) -> JournalBatch:
        batch, self._batch = self._batch, JournalBatch()
        changed, self._changed = self._changed, set()
        self._timer.tick()
        if bool(self._faults) != self._fault_is_stored:
            batch.site_fault = self._faults[0] if self._faults else ""
            self._fault_is_stored = bool(self._faults)
        return batch.add_progress(self._attempt, changed)

    async def _write(self) -> Grant:
        """Write the pending changes of all the pod's devices in one transaction."""
        self._written_at, began = time.monotonic(), time.time()
        batch = self._take_batch()
        # A ban may have come while the devices were being checked.
        is_first = self._ban_can_stop_it and bool(batch.intents) and self._is_touched()
        grant = await self._runtime.database.run_locked(
            batch.locks(self._attempt.pod), journal.write_intents, self._attempt, batch, is_first
        )
        if time.time() - began > _SLOW_WRITE:
            self._timer.discount(began)
            if batch.intents and await self._runtime.halts.next_run():
                grant = replace(grant, may_send=False)
        if is_first and grant.may_send:
            self._ban_can_stop_it = False
        elif is_first and (ban := await self.ban()):
            self._attempt.pod_progress.fail(ban, Cause.SITE)
        return grant

    def _is_touched(self) -> bool:
        """Return whether the pod has been changed, counting intents about to be journalled."""
        attempt = self._attempt
        return attempt.pod_progress.hooked or any(p.touched for p in attempt.progress.values())
