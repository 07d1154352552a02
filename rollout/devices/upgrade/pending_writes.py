"""Wait for a device's updates to end, and recognise tasks that never will."""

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

# How long a task may stay at 100% before the device's own state is believed instead. The short wait
# applies if the slots show the image. The long one applies otherwise, and exceeds the 4 minutes
# that NVIDIA's updater leaves between reports of progress.
SETTLES_WITHIN = 120.0
STUCK_AFTER = 600.0
_HUNG_TASK_HINT = (
    ". If that task is hung, run `rollout repair` to reset its controller. "
    "`pod retry` does so too, once the rollout has ended"
)


class TaskWatch:
    """A watch remembers when each task last showed progress."""

    def __init__(self, upgrade: DeviceUpgrade) -> None:
        self._upgrade = upgrade
        self._seen: dict[str, tuple[object, float]] = {}

    def is_stalled(self, task: Resource, seconds: float) -> bool:
        """Return whether the task has shown no progress for so long. Call this at every poll."""
        shown = (
            task.get("StartTime"),
            task.get("PercentComplete"),
            len(objects_at(task, "Messages")),
        )
        uri, clock = task["@odata.id"], self._upgrade.clock
        if uri not in self._seen or self._seen[uri][0] != shown:
            self._seen[uri] = shown, clock.now()
        return clock.since(self._seen[uri][1]) >= seconds

    def is_stalled_at_100(self, task: Resource, seconds: float = STUCK_AFTER) -> bool:
        """Return whether the task has stayed at 100% for so long."""
        return self.is_stalled(task, seconds) and task.get("PercentComplete") == 100

    async def still_running(self, tasks: Iterable[Resource], may_reset: bool = False) -> list[str]:
        """Describe the tasks that must be waited for, and record those that never will end."""
        upgrade, tasks = self._upgrade, running(self._upgrade, tasks)
        for task in filter(is_task, tasks):
            if self.is_stalled_at_100(task) and not is_writing(
                await upgrade.with_retries(upgrade.components)
            ):
                upgrade.progress.finished_tasks.append(ref_of(task))
            elif may_reset and self.is_stalled(task, upgrade.platform.deadlines.write):
                upgrade.progress.hung_tasks.append(ref_of(task))
        return [f"{task['@odata.id']} is running" for task in running(upgrade, tasks)]


def running(upgrade: DeviceUpgrade, tasks: Iterable[Resource]) -> list[Resource]:
    """Return the tasks that may be writing, without those already found to be finished or hung."""
    over = upgrade.progress.finished_tasks + upgrade.progress.hung_tasks
    return [task for task in tasks if is_running(task) and not among(ref_of(task), over)]


async def wait_until_idle(
    upgrade: DeviceUpgrade, for_copies: bool, chassis: Sequence[Resource] | None = None
) -> bool:
    """Wait for running tasks, and background copies if `for_copies`. Return True if it had to.

    Pass `chassis` if they have just been read, to save requests.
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
    hint = "" if may_reset or not running(upgrade, tasks) else _HUNG_TASK_HINT
    raise DeviceError(f"it is still busy after {format_duration(deadline)}: {some(busy, 2)}{hint}")
