"""Follow one write to its end, by its task if it has one and otherwise by the device's state."""

from contextlib import suppress

from rollout.devices.drivers.components import Components, versions_of
from rollout.devices.drivers.tasks import among, is_running, is_same, outcome_of, ref_of
from rollout.devices.errors import DeviceError, NoAnswerError, TryAgainError
from rollout.devices.transport.http import Resource
from rollout.devices.upgrade import pending_writes
from rollout.devices.upgrade.device_upgrade import DeviceUpgrade
from rollout.devices.upgrade.inactive_slots import is_writing, record_slots, slot_lacks_image
from rollout.model.bundle import Image
from rollout.model.progress import Write
from rollout.model.text import some
from rollout.model.values import format_duration

# Staging holds up no job, so it is first polled a little late, when nearly every write will have
# ended. That saves requests.
_STAGING_SLACK = 1.15
# A write that shows no sign of itself gets this many times its usual time. The margin is wide,
# because the next step cuts the power.
_UNSEEN_SLACK = 1.5


def is_in_slots(upgrade: DeviceUpgrade, image: Image, stage_only: bool) -> bool:
    """Return whether the last read of the slots showed the image."""
    staged = stage_only and image.key in upgrade.progress.staged
    return staged or image.key in upgrade.progress.armed


class WriteMonitor:
    """A monitor polls one write until it ends."""

    def __init__(
        self, upgrade: DeviceUpgrade, image: Image, write: Write, stage_only: bool
    ) -> None:
        self._upgrade = upgrade
        self._image = image
        self._write = write
        self._stage_only = stage_only
        self._target = upgrade.target(image)
        self._watch = pending_writes.TaskWatch(upgrade)
        self._saw_it_running = False
        times = upgrade.platform.times
        is_staged = image.key in upgrade.progress.staged
        self._typical = times.arm if is_staged else times.write(upgrade.device.kind, self._target)

    async def follow(self) -> None:
        """Return once the image is written. Raise if the write fails or passes its deadline."""
        upgrade, write = self._upgrade, self._write
        is_unheard = write.task is None and not (write.accepted or self._target.activates_itself)
        if write.sent_at is None or is_unheard:
            write.may_have_written = True
            raise TryAgainError(write.unanswered or "the upload led to no task")
        if write.task and not write.task.started:
            with suppress(NoAnswerError):  # task numbers are reused, so learn which this one is
                task = await upgrade.link.task(write.task.uri)
                write.task.started = ref_of(task).started if task else None
                self._saw_it_running = bool(task)
        typical = self._typical * (_STAGING_SLACK if self._stage_only else 1)
        problem, early = "", not self._stage_only
        async for _ in upgrade.clock.polls(write.sent_at, typical, upgrade.write_deadline, early):
            try:
                if not (problem := await self._not_written_yet()):
                    return
            except NoAnswerError as error:
                problem = str(error)
        raise DeviceError(
            f"{self._image.file} is not written after {format_duration(upgrade.write_deadline)}: "
            f"{problem}"
        )

    async def _not_written_yet(self) -> str:
        """Poll once, and say why the image is not written yet. An empty string means that it is."""
        upgrade, write = self._upgrade, self._write
        task = await upgrade.link.task(write.task.uri) if write.task else None
        if task and write.task and is_same(write.task, ref_of(task)):
            if is_running(task):
                self._saw_it_running = True
                return await self._still_running(task)
            outcome = outcome_of(task, upgrade.force)
            write.may_have_written |= outcome.may_have_written
            if outcome.error:
                write.sent_at = None
                raise type(outcome.error)(f"{self._image.file}: {outcome.error}")
        elif not self._target.activates_itself:
            write.may_have_written = True
            return await self._without_a_task()
        if not self._target.activates_itself:
            return ""
        wrong = list(self._image.off_target(versions_of(await upgrade.components())))
        return f"{some(wrong)} did not report the new version" if wrong else ""

    async def _still_running(self, task: Resource) -> str:
        """Judge a running task. If it has stopped making progress, believe the device's state."""
        watch = self._watch
        is_stuck = watch.is_stalled(task, pending_writes.STUCK_AFTER)
        if is_stuck or watch.is_stalled_at_100(task, pending_writes.SETTLES_WITHIN):
            components = await self._read_slots()
            if not is_writing(components) and (
                self._is_in_slots() or watch.is_stalled_at_100(task)
            ):
                self._upgrade.progress.finished_tasks.append(ref_of(task))
                self._write.may_have_written = True
                self._refuse_if_lacking(components, "its task stays at 100% with nothing written")
                return ""
        return "it is still running, and is left to run"

    async def _without_a_task(self) -> str:
        """Judge a write by the slots, since some devices purge finished tasks or start none.

        If no slot says otherwise, the write counts as done, and verification decides later.
        """
        upgrade, write = self._upgrade, self._write
        components = await self._read_slots()
        if self._is_in_slots():
            return ""
        ours = [other.task for other in upgrade.progress.writes.values() if other.task]
        tasks = pending_writes.running(upgrade, await upgrade.link.tasks(upgrade.sources))
        if is_writing(components) or any(not among(ref_of(task), ours) for task in tasks):
            return "it is still writing"
        if write.task:
            self._refuse_if_lacking(components, "its task vanished")
        waited = upgrade.clock.since(write.sent_at or 0)
        if not self._saw_it_running and waited < self._typical * _UNSEEN_SLACK:
            return "it shows no task"
        self._refuse_if_lacking(components, "the upload led to no task")
        return ""

    async def _read_slots(self) -> Components:
        components = await self._upgrade.components()
        record_slots(self._upgrade, components)
        return components

    def _is_in_slots(self) -> bool:
        return is_in_slots(self._upgrade, self._image, self._stage_only)

    def _refuse_if_lacking(self, components: Components, why: str) -> None:
        state = "Staged" if self._stage_only else "PendingActivation"
        if not self._is_in_slots() and slot_lacks_image(self._image, components, state):
            raise TryAgainError(why)
