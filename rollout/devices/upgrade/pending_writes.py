"""Waiting for a device's updates to end, and telling a task that never will."""

from collections.abc import Iterable, Sequence

from rollout.devices.drivers.tasks import among, is_running, is_task, ref_of
from rollout.devices.drivers.write_protection import copies_under_way
from rollout.devices.errors import DeviceError
from rollout.devices.transport.http import Resource, objects_at
from rollout.devices.upgrade.device_upgrade import DeviceUpgrade
from rollout.devices.upgrade.inactive_slots import is_writing
from rollout.model.platform import Kind
from rollout.model.text import some
from rollout.model.values import format_duration

# How long a task may stay at 100% before the device's own state is believed over it: briefly if
# the slots show the image, and else for longer than a write goes between reports of progress.
SETTLES_WITHIN = 120.0
STUCK_AFTER = 600.0
_WAY_OUT = ". If that is hung, `rollout repair` resets it, as does `pod retry` after the rollout"


class TaskWatch:
    """Remembers when each task last showed progress."""

    def __init__(self, upgrade: DeviceUpgrade) -> None:
        self._upgrade = upgrade
        self._seen: dict[str, tuple[object, float]] = {}

    def has_stood_still(self, task: Resource, seconds: float) -> bool:
        """Call it at every look."""
        shown = (
            task.get("StartTime"),
            task.get("PercentComplete"),
            len(objects_at(task, "Messages")),
        )
        uri, clock = task["@odata.id"], self._upgrade.clock
        if uri not in self._seen or self._seen[uri][0] != shown:
            self._seen[uri] = shown, clock.now()
        return clock.since(self._seen[uri][1]) >= seconds

    def is_at_its_end(self, task: Resource, seconds: float = STUCK_AFTER) -> bool:
        return self.has_stood_still(task, seconds) and task.get("PercentComplete") == 100

    async def still_running(self, tasks: Iterable[Resource], may_reset: bool = False) -> list[str]:
        """Describe the tasks that must be waited for, and record those that never will end."""
        upgrade, tasks = self._upgrade, running(self._upgrade, tasks)
        for task in filter(is_task, tasks):
            if self.is_at_its_end(task) and not is_writing(
                await upgrade.with_retries(upgrade.components)
            ):
                upgrade.progress.finished_tasks.append(ref_of(task))
            elif may_reset and self.has_stood_still(task, upgrade.platform.deadlines.write):
                upgrade.progress.hung_tasks.append(ref_of(task))
        return [f"{task['@odata.id']} is running" for task in running(upgrade, tasks)]


def running(upgrade: DeviceUpgrade, tasks: Iterable[Resource]) -> list[Resource]:
    """Those that may be writing. One that we have found to be over, or hung, is not waited for."""
    over = upgrade.progress.finished_tasks + upgrade.progress.hung_tasks
    return [task for task in tasks if is_running(task) and not among(ref_of(task), over)]


async def wait_until_idle(
    upgrade: DeviceUpgrade, for_copies: bool, chassis: Sequence[Resource] | None = None
) -> bool:
    """Wait out any running task, and any background copy. True if there was one.

    `chassis` may be given if they have just been read.
    """
    deadlines, progress, watch = upgrade.platform.deadlines, upgrade.progress, TaskWatch(upgrade)
    # Only a repair resets a controller under a task, and only once no write could last so long.
    may_reset = (
        upgrade.context.is_repairing
        and not progress.writes
        and upgrade.device.kind is not Kind.POWER
    )
    deadline = deadlines.write + deadlines.busy if may_reset else deadlines.busy
    busy: list[str] = []
    async for _ in upgrade.clock.polls(upgrade.clock.now(), 0, deadline):
        waited = bool(busy)
        tasks = await upgrade.with_retries(lambda: upgrade.link.tasks(upgrade.sources))
        busy = await watch.still_running(tasks, may_reset)
        if for_copies:
            fresh = (
                await upgrade.with_retries(upgrade.link.chassis)
                if waited or not chassis
                else chassis
            )
            busy += copies_under_way(upgrade.controller, fresh)
        if not busy:
            progress.known_tasks = [ref_of(task) for task in tasks]
            return waited
    hint = "" if may_reset or not running(upgrade, tasks) else _WAY_OUT
    raise DeviceError(f"it is still busy after {format_duration(deadline)}: {some(busy, 2)}{hint}")
