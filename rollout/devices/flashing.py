"""Writing images to one device, and following each write to its end."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

import structlog

from rollout.devices import power, senders
from rollout.devices.api import Resource
from rollout.devices.checks import copies_under_way, note_slots, shows_slots, wait_until_idle
from rollout.devices.errors import (
    BadPackageError,
    DeviceError,
    HaltedError,
    LoginError,
    NeedsResetError,
    NoAnswerError,
    RefusedError,
    TryAgainError,
)
from rollout.devices.reading import versions_of
from rollout.devices.tasks import is_running, is_same, meaning_of, outcome_of, ref_of
from rollout.devices.unit import AbandonedError, Unit, taking_back
from rollout.model.bundle import Image
from rollout.model.platform import Kind, Via
from rollout.model.progress import TaskRef, Write
from rollout.model.text import some
from rollout.model.values import format_duration

log = structlog.get_logger()

_ATTEMPTS = 3
_BEFORE_RETRY = 60.0
# A BMC takes up to 40 s to turn an upload into a task.
_TASK_APPEARS_WITHIN = 60.0
# Staging holds no job up, so it is looked at once nearly every write will have ended.
_STAGING_SLACK = 1.15


async def stage(unit: Unit) -> None:
    """Write the inactive slots, unarmed, so that an unplanned power cycle changes nothing."""
    progress = unit.progress
    wanted = [key for key in progress.stageable if key not in progress.staged + progress.armed]
    if wanted:
        with suppress(NeedsResetError):  # that must wait for the drain
            await _Flasher(unit, stage_only=True).write_all(wanted)
        note_slots(unit, await unit.patiently(unit.components))


async def arm(unit: Unit) -> None:
    """Arm what is staged, and write and arm the rest. Arming is the same upload, sent again."""
    progress = unit.progress
    if not any(name.startswith("unstick") for name in progress.power):
        try:
            return await _Flasher(unit, stage_only=False).write_all(progress.needed)
        except NeedsResetError as error:
            if unit.device.kind is Kind.POWER:
                raise
            log.warning("resetting a controller that is stuck", error=str(error))
    stuck = [i for i in unit.needed if not progress.writes.get(i.key, Write()).done]
    if await power.reset_controllers(unit, stuck, "unstick"):
        await wait_until_idle(unit, for_copies=True)
        note_slots(unit, await unit.patiently(unit.components))
    return await _Flasher(unit, stage_only=False).write_all(progress.needed)


class _Flasher:
    def __init__(self, unit: Unit, stage_only: bool) -> None:
        self._unit = unit
        self._progress = unit.progress
        self._stage_only = stage_only
        # One upload at a time, so that a task that nobody owns can only be that upload's.
        self._turn = asyncio.Lock()
        self._failed = False

    async def write_all(self, keys: list[str]) -> None:
        unit = self._unit
        in_turn = bool(unit.release.order(unit.device.kind))
        lanes: dict[str, list[Image]] = defaultdict(list)
        for image in unit.images:
            if image.key in keys:
                lanes["" if in_turn else unit.target(image).controller].append(image)
        # An earlier attempt may have died between journalling an upload and hearing back.
        for write in self._progress.writes.values():
            if write.sent_at is not None and write.task is None and not write.done:
                await self._adopt_task(write, write.sent_at)
        # Every lane is followed to its end, so that we know what a failed device was left with.
        results = await asyncio.gather(*map(self._lane, lanes.values()), return_exceptions=True)
        errors = [result for result in results if result is not None]
        if errors:
            raise min(errors, key=_seriousness)

    async def _lane(self, images: list[Image]) -> None:
        try:
            for image in images:
                await self._write(image)
        except DeviceError:
            self._failed = True
            raise

    def _is_there(self, image: Image) -> bool:
        staged = self._stage_only and image.key in self._progress.staged
        return staged or image.key in self._progress.armed

    async def _write(self, image: Image) -> None:
        unit = self._unit
        write = self._progress.writes.get(image.key) or Write()
        while not write.done and not self._is_there(image):
            try:
                await self._attempt(image, write)
                await senders.tidy_up(unit, image)
                break
            except TryAgainError as error:
                write.sent_at = write.task = None
                unit.changed()
                log.warning("a write failed", image=image.file, error=str(error))
                if write.attempts >= _ATTEMPTS:
                    raise DeviceError(f"{image.file}, tried {_ATTEMPTS} times: {error}") from None
                await self._look_again()
        write.done = write.may_have_written = True
        self._progress.writes[image.key] = write
        unit.changed()

    async def _attempt(self, image: Image, write: Write) -> None:
        unit = self._unit
        if self._progress.routes[image.key].via is Via.FLINT:
            if write.may_have_written:
                await self._look_again()
            write.attempts += 1
            try:
                await self._await_bandwidth(image)
                await self._get_ready(image)
                return await senders.burn_cards(unit, image, write)
            except NoAnswerError as error:
                raise TryAgainError(str(error)) from None
        while write.sent_at is None:
            await self._upload(image, write)
        await self._follow(image, write)
        if write.adopted:  # it may have been someone else's task
            components = await unit.patiently(unit.components)
            note_slots(unit, components)
            if shows_slots(image, components) and not self._is_there(image):
                raise TryAgainError("the task that ran did not write it")
        return None

    async def _look_again(self) -> None:
        """Never send again blindly: what seemed to fail may be running, or may have worked."""
        unit = self._unit
        await unit.clock.sleep(_BEFORE_RETRY)
        deadline = unit.platform.deadlines.write
        trouble = ""
        async for _ in unit.clock.polls(unit.clock.now(), 0, deadline):
            try:
                ours = [w.task for w in self._progress.writes.values() if w.task]
                tasks = [t for t in await self._tasks() if not _among(ref_of(t), ours)]
                busy = [f"{task['@odata.id']} is running" for task in tasks if is_running(task)]
                if trouble := some(busy or await copies_under_way(unit), 1):
                    continue
                self._progress.known_tasks = ours + [ref_of(task) for task in tasks]
                note_slots(unit, await unit.components())
                return
            except NoAnswerError as error:
                trouble = str(error)
        raise DeviceError(f"a write can't be retried after {format_duration(deadline)}: {trouble}")

    async def _tasks(self) -> list[Resource]:
        return await self._unit.link.tasks(self._unit.sources)

    async def _await_bandwidth(self, image: Image) -> None:
        await self._unit.setting.warden.await_bandwidth(await self._unit.size_of(image))

    async def _get_ready(self, image: Image) -> None:
        unit = self._unit
        if self._failed or unit.setting.pod_is_doomed():
            raise AbandonedError
        await unit.confirm_identity()
        if not self._progress.routes[image.key].via.is_redfish:
            await unit.confirm_os()
        await unit.patiently(lambda: senders.get_ready(unit, image))

    async def _upload(self, image: Image, write: Write) -> None:
        unit = self._unit

        def note() -> Callable[[], None]:
            take_back = taking_back(write, self._progress.writes, image.key)
            write.attempts += 1
            write.sent_at, write.adopted = unit.clock.now(), False
            self._progress.writes[image.key] = write
            return take_back

        action = f"{'stage' if self._stage_only else 'arm'} {image.key}"
        async with self._turn:
            await self._leave_a_gap()
            await self._await_bandwidth(image)
            async with unit.setting.upload_slots:
                await self._get_ready(image)
                async with unit.sending(action, note, disruptive=not self._stage_only) as lease:
                    try:
                        write.task = await senders.send(unit, image, self._stage_only, lease)
                    except (RefusedError, LoginError) as error:
                        write.sent_at = None
                        raise meaning_of(error) from None
                    except NoAnswerError as error:
                        log.warning("an upload got no clear answer", error=str(error))
                        write.unanswered = str(error)
                    write.sent_at = unit.clock.now()
                    self._progress.known_tasks += [write.task] if write.task else []
            if write.sent_at is not None and write.task is None:
                await self._adopt_task(write, unit.clock.now())

    async def _leave_a_gap(self) -> None:
        sent = [w.sent_at for w in self._progress.writes.values() if w.sent_at and not w.done]
        if sent:
            since = self._unit.clock.since(max(sent))
            await self._unit.clock.sleep(max(self._unit.platform.times.upload_gap - since, 0))

    async def _adopt_task(self, write: Write, since: float) -> None:
        async for _ in self._unit.clock.polls(since, 0, _TASK_APPEARS_WITHIN):
            try:
                refs = [
                    ref_of(task) for task in await self._tasks() if task["@odata.id"] != "flint"
                ]
            except NoAnswerError:
                continue
            if new := [ref for ref in refs if not _among(ref, self._progress.known_tasks)]:
                self._progress.known_tasks += new
                write.task, write.adopted = new[-1], True
                return

    async def _follow(self, image: Image, write: Write) -> None:
        unit = self._unit
        target, kind = unit.target(image), unit.device.kind
        if write.sent_at is None or (write.task is None and not target.activates_itself):
            write.may_have_written = True
            raise TryAgainError(write.unanswered or "the upload led to no task")
        times, deadlines = unit.platform.times, unit.platform.deadlines
        deadline = deadlines.shelf_write if kind is Kind.POWER else deadlines.write
        typical = times.arm if image.key in self._progress.staged else times.write(kind, target)
        typical *= _STAGING_SLACK if self._stage_only else 1
        if write.task and not write.task.started:
            with suppress(NoAnswerError):  # task numbers are reused, so learn which this one is
                task = await unit.link.task(write.task.uri)
                write.task.started = ref_of(task).started if task else None
        trouble = ""
        async for _ in unit.clock.polls(write.sent_at, typical, deadline):
            try:
                if not (trouble := await self._not_written_yet(image, write)):
                    return
            except NoAnswerError as error:
                trouble = str(error)
        raise DeviceError(
            f"{image.file} is not written after {format_duration(deadline)}: {trouble}"
        )

    async def _not_written_yet(self, image: Image, write: Write) -> str:
        unit = self._unit
        task = await unit.link.task(write.task.uri) if write.task else None
        if task and write.task and is_same(write.task, ref_of(task)):
            if is_running(task):
                return "it is still running, and is left to run"
            outcome = outcome_of(task)
            write.may_have_written |= outcome.may_have_written
            if outcome.error:
                write.sent_at = None
                raise type(outcome.error)(f"{image.file}: {outcome.error}")
        elif not unit.target(image).activates_itself:
            write.may_have_written = True
            raise TryAgainError("its task vanished")
        if not unit.target(image).activates_itself:
            return ""
        wrong = list(image.off_target(versions_of(await unit.components())))
        return f"{some(wrong)} did not report the new version" if wrong else ""


def _among(ref: TaskRef, refs: list[TaskRef]) -> bool:
    return any(is_same(known, ref) for known in refs)


def _seriousness(error: BaseException) -> int:
    """Lowest first. An error that is no device's is ours, and must not be hidden."""
    ranks = {
        BadPackageError: 0,
        LoginError: 0,
        NeedsResetError: 2,
        DeviceError: 1,
        HaltedError: 3,
        AbandonedError: 4,
    }
    return next((rank for kind, rank in ranks.items() if isinstance(error, kind)), -1)
