"""Writing images to one device, and following each write to its end."""

import asyncio
from collections import defaultdict
from http import HTTPStatus

import structlog

from rollout.devices.checks import note_slots
from rollout.devices.errors import (
    BadPackageError,
    DeviceError,
    NoAnswerError,
    RefusedError,
    TryAgainError,
)
from rollout.devices.redfish import Resource
from rollout.devices.tasks import is_running, is_same, outcome_of, ref_of, task_in
from rollout.devices.unit import AbandonedError, Unit
from rollout.model.bundle import Image
from rollout.model.progress import TaskRef, Write
from rollout.model.values import format_duration

log = structlog.get_logger()

_ATTEMPTS = 3
_BEFORE_RETRY = 60.0
# A BMC takes up to 40 s to turn an upload into a task.
_TASK_APPEARS_WITHIN = 60.0


async def stage(unit: Unit) -> None:
    """Write the inactive slots, unarmed, so that an unplanned power cycle changes nothing."""
    progress = unit.progress
    wanted = [key for key in progress.stageable if key not in progress.staged + progress.armed]
    if wanted:
        await _Flasher(unit, stage_only=True).write_all(wanted)
        note_slots(unit, await unit.patiently(unit.reader.components))


async def arm(unit: Unit) -> None:
    """Arm what is staged, and write and arm the rest. Arming is the same upload, sent again."""
    await _Flasher(unit, stage_only=False).write_all(unit.progress.needed)


class _Flasher:
    def __init__(self, unit: Unit, stage_only: bool) -> None:
        self._unit = unit
        self._progress = unit.progress
        self._stage_only = stage_only
        # One upload at a time, so that a task that nobody owns can only be that upload's.
        self._turn = asyncio.Lock()
        self._failed = False

    async def write_all(self, keys: list[str]) -> None:
        lanes: dict[str, list[Image]] = defaultdict(list)
        for image in self._unit.images:
            if image.key in keys:
                lanes[self._unit.dialect.targets[image.target].controller].append(image)
        # An earlier attempt may have died between journalling an upload and hearing back.
        for write in self._progress.writes.values():
            if write.sent_at is not None and write.task is None and not write.done:
                write.task = await self._find_task(write.sent_at)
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
                if write.sent_at is None:
                    await self._upload(image, write)
                await self._follow(image, write)
                break
            except TryAgainError as error:
                write.sent_at = write.task = None
                unit.changed()
                log.warning("a write failed", image=image.file, error=str(error))
                await self._look_again()
                if write.attempts >= _ATTEMPTS and not self._is_there(image):
                    raise DeviceError(f"{image.file}, tried {_ATTEMPTS} times: {error}") from None
        write.done = write.may_have_written = True
        self._progress.writes[image.key] = write
        unit.changed()

    async def _look_again(self) -> None:
        """Never send again blindly: what seemed to fail may be running, or may have worked."""
        unit = self._unit
        await unit.clock.sleep(_BEFORE_RETRY)
        deadline = unit.platform.deadlines.write
        trouble = ""
        async for _ in unit.clock.polls(unit.clock.now(), 0, deadline):
            try:
                ours = [w.task for w in self._progress.writes.values() if w.task]
                tasks = [t for t in await unit.reader.tasks() if not _among(ref_of(t), ours)]
                if running := [task["@odata.id"] for task in tasks if is_running(task)]:
                    trouble = f"{running[0]} is running"
                    continue
                self._progress.known_tasks = ours + [ref_of(task) for task in tasks]
                note_slots(unit, await unit.reader.components())
                return
            except NoAnswerError as error:
                trouble = str(error)
        raise DeviceError(f"a write can't be retried after {format_duration(deadline)}: {trouble}")

    async def _upload(self, image: Image, write: Write) -> None:
        unit = self._unit

        def note() -> None:
            write.attempts += 1
            write.sent_at = unit.clock.now()
            self._progress.writes[image.key] = write

        parameters: Resource = {"Targets": unit.dialect.targets[image.target].uris}
        if self._stage_only:
            parameters["Oem"] = {"Nvidia": {"UpdateOption": "StageOnly"}}
        action = f"{'stage' if self._stage_only else 'arm'} {image.key}"
        async with self._turn:
            await self._leave_a_gap()
            try:
                async with unit.upload_slots:
                    if self._failed or unit.pod_is_doomed():
                        raise AbandonedError
                    async with unit.sending(action, note, disruptive=not self._stage_only) as lease:
                        path = unit.files[image.sha256]
                        reply = await unit.redfish.upload(
                            self._progress.push_uri, parameters, path, image.file, lease
                        )
                        self._own(write, task_in(reply))
            except RefusedError as error:
                write.sent_at = None
                raise _refusal(error) from None
            except NoAnswerError as error:
                log.warning("an upload got no clear answer", image=image.file, error=str(error))
            if write.task is None:
                self._own(write, await self._find_task(unit.clock.now()))

    def _own(self, write: Write, task: TaskRef | None) -> None:
        write.sent_at = self._unit.clock.now()
        if task:
            write.task = TaskRef(uri=self._unit.redfish.path_of(task.uri), started=task.started)
            self._progress.known_tasks.append(write.task)

    async def _leave_a_gap(self) -> None:
        sent = [w.sent_at for w in self._progress.writes.values() if w.sent_at and not w.done]
        if sent:
            since = self._unit.clock.since(max(sent))
            await self._unit.clock.sleep(max(self._unit.platform.times.upload_gap - since, 0))

    async def _find_task(self, since: float) -> TaskRef | None:
        unit = self._unit
        async for _ in unit.clock.polls(since, 0, _TASK_APPEARS_WITHIN):
            try:
                refs = [ref_of(task) for task in await unit.reader.tasks()]
            except NoAnswerError:
                continue
            if new := [ref for ref in refs if not _among(ref, self._progress.known_tasks)]:
                self._progress.known_tasks += new
                return new[-1]
        return None

    async def _follow(self, image: Image, write: Write) -> None:
        unit = self._unit
        if write.task is None or write.sent_at is None:
            write.may_have_written = True
            raise TryAgainError("the upload led to no task")
        times, deadline = unit.platform.times, unit.platform.deadlines.write
        typical = times.arm if image.key in self._progress.staged else times.write(unit.device.kind)
        trouble = ""
        async for _ in unit.clock.polls(write.sent_at, typical, deadline):
            try:
                task = await unit.redfish.find(write.task.uri)
            except NoAnswerError as error:
                trouble = str(error)
                continue
            if task is None or not is_same(
                write.task, ref_of(task | {"@odata.id": write.task.uri})
            ):
                write.may_have_written = True
                raise TryAgainError("its task vanished")
            if is_running(task):
                trouble = "it is still running, and is left to run"
                continue
            outcome = outcome_of(task)
            write.may_have_written |= outcome.may_have_written
            if outcome.error:
                write.sent_at = None
                raise type(outcome.error)(f"{image.file}: {outcome.error}")
            return
        raise DeviceError(
            f"{image.file} is not written after {format_duration(deadline)}: {trouble}"
        )


def _among(ref: TaskRef, refs: list[TaskRef]) -> bool:
    return any(is_same(known, ref) for known in refs)


def _refusal(error: RefusedError) -> DeviceError:
    if "UpdateInProgress" in error.message_ids or error.status == HTTPStatus.CONFLICT:
        return TryAgainError(str(error))
    if error.status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
        return BadPackageError(str(error))
    return error


def _seriousness(error: BaseException) -> int:
    """Lowest first. An error that is no device's is ours, and must not be hidden."""
    order = (BadPackageError, DeviceError, AbandonedError)
    return next((i for i, kind in enumerate(order) if isinstance(error, kind)), -1)
