"""Write images to one device in order, and retry the writes that fail."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

import structlog

from rollout.devices.drivers.tasks import (
    UNKNOWN_PARAMETER,
    among,
    classify_refusal,
    is_task,
    ref_of,
)
from rollout.devices.drivers.write_protection import copies_under_way
from rollout.devices.errors import (
    BadPackageError,
    BusyError,
    DeviceError,
    HaltedError,
    LoginError,
    NeedsResetError,
    NoAnswerError,
    RefusedError,
    TryAgainError,
)
from rollout.devices.transport.http import Resource
from rollout.devices.upgrade import pending_writes, power, uploaders
from rollout.devices.upgrade.device_upgrade import AbandonedError, DeviceUpgrade, make_undo
from rollout.devices.upgrade.inactive_slots import record_slots, shows_slots
from rollout.devices.upgrade.write_progress import WriteMonitor, is_in_slots
from rollout.model.bundle import Image
from rollout.model.dialect import Via
from rollout.model.platform import Kind
from rollout.model.progress import Write
from rollout.model.text import some
from rollout.model.values import format_duration

log = structlog.get_logger()

# Transient failures, such as a stalled write, usually pass on a retry. More attempts would keep the
# pod out of service for longer, for a device that is probably broken.
_ATTEMPTS = 3
# This lets a transient cause clear, and lets an upload that only seemed to fail show its task.
_BEFORE_RETRY = 60.0
# A BMC takes up to 40 s to turn an upload into a task.
_TASK_APPEARS_WITHIN = 60.0


async def stage(upgrade: DeviceUpgrade) -> None:
    """Write the inactive slots without arming them, so an unplanned power cycle changes nothing."""
    progress = upgrade.progress
    wanted = [key for key in progress.stageable if key not in progress.staged + progress.armed]
    if wanted and not progress.hung_tasks:  # resetting a controller must wait for the drain
        with suppress(NeedsResetError):
            await _Flasher(upgrade, stage_only=True).write_all(wanted)
        record_slots(upgrade, await upgrade.with_retries(upgrade.components))


async def arm(upgrade: DeviceUpgrade) -> None:
    """Arm the staged images, and write and arm the rest.

    Arming is the same upload, sent again. A stuck controller is reset once, and the write retried.
    """
    progress, due = upgrade.progress, [image.key for image in upgrade.due]
    if not (progress.hung_tasks or any(name.startswith("unstick") for name in progress.power)):
        try:
            return await _Flasher(upgrade, stage_only=False).write_all(due)
        except NeedsResetError as error:
            if upgrade.device.kind is Kind.POWER:
                raise
            log.warning("resetting a controller that is stuck", error=str(error))
    # A task that never ends may be that of an image which is written already.
    any_may_be = bool(progress.hung_tasks or progress.finished_tasks)
    stuck = [i for i in upgrade.due if any_may_be or not upgrade.is_written(i)]
    if await power.reset_controllers(upgrade, stuck, "unstick"):
        await refresh_slots(upgrade)
    return await _Flasher(upgrade, stage_only=False).write_all(due)


async def refresh_slots(upgrade: DeviceUpgrade) -> None:
    """Wait for the background copies that follow a restart, and read the slots again."""
    await pending_writes.wait_until_idle(upgrade, for_copies=True)
    record_slots(upgrade, await upgrade.with_retries(upgrade.components))


class _Flasher:
    """A flasher writes images to one device, and either stages or arms them."""

    def __init__(self, upgrade: DeviceUpgrade, stage_only: bool) -> None:
        self._upgrade = upgrade
        self._progress = upgrade.progress
        self._stage_only = stage_only
        # One upload at a time, so that an unexplained new task can only be that upload's.
        self._upload_lock = asyncio.Lock()
        self._failed = False

    async def write_all(self, keys: list[str]) -> None:
        """Write these images one at a time, or one at a time per controller if they may overlap."""
        upgrade = self._upgrade
        in_turn = not upgrade.release.overlaps_writes(upgrade.platform, upgrade.device.kind)
        queues: dict[str, list[Image]] = defaultdict(list)
        for image in upgrade.needed:
            if image.key in keys:
                queues["" if in_turn else upgrade.target(image).controller].append(image)
        # An earlier attempt may have died between journalling an upload and hearing back.
        for write in self._progress.writes.values():
            if write.sent_at is not None and write.task is None and not write.done:
                await self._adopt_task(write, write.sent_at)
        # Every queue is followed to its end, so that we know what a failed device was left with.
        results = await asyncio.gather(
            *map(self._write_in_order, queues.values()), return_exceptions=True
        )
        errors = [result for result in results if result is not None]
        if errors:
            raise min(errors, key=_error_rank)

    async def _write_in_order(self, images: list[Image]) -> None:
        try:
            for image in images:
                await self._write(image)
        except DeviceError:
            self._failed = True
            raise

    def _is_in_slots(self, image: Image) -> bool:
        return is_in_slots(self._upgrade, image, self._stage_only)

    async def _write(self, image: Image) -> None:
        upgrade, began = self._upgrade, self._upgrade.clock.now()
        write = self._progress.writes.get(image.key) or Write()
        while not write.done and not self._is_in_slots(image):
            try:
                await self._attempt(image, write)
            except TryAgainError as error:
                await self._prepare_to_retry(image, write, error, began)
                continue
            if not write.uploads_left:
                await uploaders.remove_copied_file(upgrade, image)
                break
            write = Write(uploads_done=write.uploads_done + 1, may_have_written=True)
            self._progress.writes[image.key] = write
        write.done = write.may_have_written = True
        self._progress.writes[image.key] = write
        upgrade.changed()

    async def _prepare_to_retry(
        self, image: Image, write: Write, error: TryAgainError, began: float
    ) -> None:
        """Wait until a failed write can be retried, or raise if it has had all its attempts."""
        upgrade, is_refusal = self._upgrade, isinstance(error, BusyError)
        had_a_task, write.sent_at, write.task = write.task is not None, None, None
        upgrade.changed()
        log.warning("a write failed", image=image.file, error=str(error))
        was_busy = await self._wait_and_reread()
        if is_refusal and not was_busy and self._progress.finished_tasks:
            raise NeedsResetError(f"{image.file}: {error}")
        is_free = is_refusal or (was_busy and not had_a_task)
        if is_free and not upgrade.clock.overdue(began, upgrade.write_deadline):
            write.attempts -= 1
        if write.attempts >= _ATTEMPTS and not self._is_in_slots(image):
            raise DeviceError(f"{image.file}, tried {_ATTEMPTS} times: {error}") from None

    async def _attempt(self, image: Image, write: Write) -> None:
        """Make one attempt at a write, or follow the attempt that is already under way."""
        upgrade = self._upgrade
        if self._progress.routes[image.key].via is Via.FLINT:
            if write.may_have_written:
                await self._wait_and_reread()
            write.attempts += 1
            try:
                await self._await_bandwidth(image)
                await self._get_ready(image)
                return await uploaders.burn_cards(upgrade, image, write)
            except NoAnswerError as error:
                raise TryAgainError(str(error)) from None
        while write.sent_at is None:
            await self._upload(image, write)
        await WriteMonitor(upgrade, image, write, self._stage_only).follow()
        if write.adopted:  # it may have been someone else's task
            components = await upgrade.with_retries(upgrade.components)
            record_slots(upgrade, components)
            if shows_slots(image, components) and not self._is_in_slots(image):
                raise TryAgainError(
                    "the update task ended, but the image is not in the device's slots"
                )
        return None

    async def _wait_and_reread(self) -> bool:
        """Wait until the device is idle, read its slots, and return whether it was busy.

        Nothing is resent blindly: an upload that seemed to fail may be running, or may have worked.
        """
        upgrade, problem, was_busy = self._upgrade, "", False
        with suppress(NoAnswerError):
            was_busy = bool(pending_writes.running(upgrade, await self._tasks()))
        await upgrade.clock.sleep(_BEFORE_RETRY)
        deadline, watch = upgrade.platform.deadlines.write, pending_writes.TaskWatch(upgrade)
        async for _ in upgrade.clock.polls(upgrade.clock.now(), 0, deadline):
            try:
                tasks = await self._tasks()
                causes = await watch.still_running(tasks)
                causes = causes or copies_under_way(
                    upgrade.controller, await upgrade.link.chassis()
                )
                if problem := some(causes, 1):
                    was_busy = True
                    continue
                self._progress.known_tasks = [ref_of(task) for task in tasks]
                record_slots(upgrade, await upgrade.components())
                return was_busy
            except NoAnswerError as error:
                problem = str(error)
        raise DeviceError(
            "a write failed, and the device is still not ready for a retry after "
            f"{format_duration(deadline)}: {problem}"
        )

    async def _tasks(self) -> list[Resource]:
        return await self._upgrade.link.tasks(self._upgrade.sources)

    async def _await_bandwidth(self, image: Image) -> None:
        await self._upgrade.context.guard.await_bandwidth(await self._upgrade.size_of(image))

    async def _get_ready(self, image: Image) -> None:
        upgrade = self._upgrade
        if self._failed or upgrade.context.pod_has_failed():
            raise AbandonedError
        await upgrade.confirm_identity()
        if not self._progress.routes[image.key].via.is_redfish:
            await upgrade.confirm_os()
        await upgrade.with_retries(lambda: uploaders.get_ready(upgrade, image))

    async def _upload(self, image: Image, write: Write) -> None:
        """Journal and send one upload, and record the task that it starts."""
        upgrade = self._upgrade

        def record_attempt() -> Callable[[], None]:
            undo = make_undo(write, self._progress.writes, image.key)
            write.attempts += 1
            write.sent_at, write.adopted, write.accepted = upgrade.clock.now(), False, False
            write.uploads_left = len(batches) - 1
            self._progress.writes[image.key] = write
            return undo

        action = f"{'stage' if self._stage_only else 'arm'} {image.key}"
        async with self._upload_lock:
            await self._wait_for_upload_gap()
            await self._await_bandwidth(image)
            async with upgrade.context.upload_slots:
                await self._get_ready(image)
                every = await upgrade.with_retries(lambda: uploaders.find_targets(upgrade, image))
                batches = every[min(write.uploads_done, len(every) - 1) :]
                async with upgrade.sending(
                    action, record_attempt, disruptive=not self._stage_only
                ) as lease:
                    try:
                        write.task = await uploaders.send(
                            upgrade, image, batches[0], self._stage_only, lease
                        )
                        write.accepted = True
                    except (RefusedError, LoginError) as error:
                        write.sent_at = None
                        if self._drop_force_if_unknown(error):
                            return
                        raise classify_refusal(error) from None
                    except NoAnswerError as error:
                        log.warning("an upload got no clear answer", error=str(error))
                        write.unanswered = str(error)
                    write.sent_at = upgrade.clock.now()
                    self._progress.known_tasks += [write.task] if write.task else []
            if write.sent_at is not None and write.task is None:
                await self._adopt_task(write, upgrade.clock.now())

    def _drop_force_if_unknown(self, error: DeviceError) -> bool:
        """Return True, and stop sending ForceUpdate, if the device refused it as unknown.

        Nothing tells in advance whether a device knows that parameter.
        """
        is_unknown = isinstance(error, RefusedError) and error.message_ids & UNKNOWN_PARAMETER
        if is_unknown and uploaders.sends_force(self._upgrade):
            self._progress.refuses_force = True
            return True
        return False

    async def _wait_for_upload_gap(self) -> None:
        """Space out overlapping uploads, since two at once may exhaust a BMC's memory."""
        sent = [w.sent_at for w in self._progress.writes.values() if w.sent_at and not w.done]
        if sent:
            since = self._upgrade.clock.since(max(sent))
            await self._upgrade.clock.sleep(max(self._upgrade.platform.times.upload_gap - since, 0))

    async def _adopt_task(self, write: Write, since: float) -> None:
        """Look for a new task, and assume that it belongs to an upload whose reply named none."""
        async for _ in self._upgrade.clock.polls(since, 0, _TASK_APPEARS_WITHIN):
            try:
                refs = [ref_of(task) for task in await self._tasks() if is_task(task)]
            except NoAnswerError:
                continue
            if new := [ref for ref in refs if not among(ref, self._progress.known_tasks)]:
                self._progress.known_tasks += new
                write.task, write.adopted = new[-1], True
                return


def _error_rank(error: BaseException) -> int:
    """Rank the errors of parallel writes, so that the lowest can be raised.

    An unexpected error is probably our own bug. It ranks lowest, so that it is never hidden.
    """
    ranks = {
        BadPackageError: 0,
        LoginError: 0,
        NeedsResetError: 2,
        DeviceError: 1,
        HaltedError: 3,
        AbandonedError: 4,
    }
    return next((rank for kind, rank in ranks.items() if isinstance(error, kind)), -1)
