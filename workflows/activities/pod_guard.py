"""Enforce the "no work under a job" rule and write the journal, for one attempt at a phase."""

import asyncio
import time

from temporalio import activity

from rollout.clock import utc_now
from rollout.control.execution import journal
from rollout.control.execution.journal import JournalBatch, PhaseAttempt
from rollout.devices.errors import DeviceError, HaltedError
from rollout.inventory.bans import ban_on
from rollout.model.device import Device
from rollout.model.jobs import Snapshot, jobs_on, jobs_that_may_be_on
from rollout.model.observations import CommandResult, Observation
from rollout.model.platform import Kind
from rollout.model.states import Mode, Phase, PodStep
from rollout.runtime.batching import Batcher
from rollout.runtime.connections import Runtime
from rollout.schedulers.base import SchedulerError
from workflows.activities.heartbeat import worker_stopping_error

# Real seconds to wait for the scheduler. The "unknown blocks" rule stops work meanwhile, but a
# scheduler's restart shouldn't fail a pod.
_SCHEDULER_OUTAGE = 1800.0
# Real seconds. It is short because a pod may be out of service while it waits.
_BETWEEN_TRIES = 1.0
# Real seconds. Progress can be batched, because a later attempt reads from the device whatever was
# not yet written.
_PROGRESS_MAY_WAIT = 6.0


async def read_scheduler(runtime: Runtime) -> Snapshot:
    """Return a snapshot of the scheduler, retrying for up to `_SCHEDULER_OUTAGE` seconds."""
    deadline = time.monotonic() + _SCHEDULER_OUTAGE
    while True:
        try:
            return await runtime.snapshot()
        except SchedulerError:
            if activity.is_worker_shutdown():
                raise worker_stopping_error() from None
            if time.monotonic() > deadline:
                raise
            await asyncio.sleep(_BETWEEN_TRIES)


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
        self._writes: Batcher[tuple[float, bool]] = Batcher(self._write)
        self._ban_can_stop_it = attempt.phase is Phase.FLASH and not self._is_touched()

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
        if device.node is None or not self._runtime.connections.scheduler.has_agents:
            return False
        return device.node in (await read_scheduler(self._runtime)).down

    async def confirm(self, device: Device | None) -> None:
        try:
            snapshot = await read_scheduler(self._runtime)
        except SchedulerError as error:
            raise DeviceError(f"our hold on it can't be confirmed: {error}") from None
        if obstacle := self._obstacle(snapshot, device.node if device else None):
            raise DeviceError(f"it was not disturbed, since {obstacle}")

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
        lease_until, may_go_on = await self._writes.next_run()
        if not (may_go_on or journal.is_allowed_during_halt(action)):
            raise HaltedError
        return lease_until

    async def ban(self) -> str | None:
        return await self._runtime.database.run_read(
            ban_on, self._attempt.goal or [self._attempt.bundle]
        )

    async def await_end_of_halt(self) -> None:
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
            begins = await self._runtime.database.run_write(
                journal.book_link, self._attempt, seconds
            )
            await asyncio.sleep((begins - utc_now()).total_seconds())

    def observe(self, observation: Observation) -> None:
        self._batch.observations.append(observation)

    def record_command(self, result: CommandResult) -> None:
        self._batch.outputs.append(result)
        self._changed.update([result.device] if result.device else [])

    async def flush(self) -> None:
        """Write the batch if it is urgent, or if its progress has waited long enough."""
        is_due = time.monotonic() > self._written_at + _PROGRESS_MAY_WAIT
        if self._batch.is_urgent or (is_due and (self._changed or self._batch.observations)):
            await self._writes.next_run()

    async def last_batch(self) -> JournalBatch:
        """Wait for every earlier write to finish, and return what is left to write."""
        await self._writes.idle()
        return self._take_batch()

    def _take_batch(self) -> JournalBatch:
        batch, self._batch = self._batch, JournalBatch()
        changed, self._changed = self._changed, set()
        return batch.add_progress(self._attempt, changed)

    async def _write(self) -> tuple[float, bool]:
        """Write the pending changes of all the pod's devices in one transaction.

        Return when the lease ends, and whether the intents may be sent.
        """
        self._written_at = time.monotonic()
        lease_until = self._written_at + journal.LEASE_SECONDS
        database, batch = self._runtime.database, self._take_batch()
        if not (self._ban_can_stop_it and batch.intents and self._is_touched()):
            return lease_until, await database.run_write(
                journal.write_intents, self._attempt, batch
            )
        # A ban may have come while the devices were being checked.
        if await database.run_write(journal.write_first_intents, self._attempt, batch):
            self._ban_can_stop_it = False
            return lease_until, True
        self._attempt.pod_progress.error = self._attempt.pod_progress.error or await self.ban()
        return lease_until, False

    def _is_touched(self) -> bool:
        """Return whether the pod has been changed, counting intents about to be journalled."""
        attempt = self._attempt
        return attempt.pod_progress.hooked or any(p.touched for p in attempt.progress.values())
