"""What an emulated tray does with an uploaded package, after NVIDIA's BMC and PLDM updater."""

from dataclasses import dataclass

from rollout.emulator.faults import Fault
from rollout.emulator.hardware import Part, Slot, Task, Tray
from rollout.emulator.packages import Entry, Package
from rollout.emulator.record import Violation

_REFUSES_AFTER = 5.0
_MOST_TASKS = 100


@dataclass(frozen=True)
class Upload:
    package: Package | None
    controller: str
    only: frozenset[str]  # the parts named as targets, if any
    stage_only: bool
    force: bool


def is_busy(tray: Tray, controller: str) -> bool:
    return any(t.state == "Running" and t.controller == controller for t in tray.tasks.values())


def begin(tray: Tray, upload: Upload) -> Task:
    prefix = "HGX_" if upload.controller == "hmc" else ""
    task = Task(f"{prefix}{tray.tasks_made}", upload.controller, tray.world.timeline.now)
    tray.tasks_made += 1
    tray.tasks[task.id] = task
    if len(tray.tasks) > _MOST_TASKS:
        del tray.tasks[next(iter(tray.tasks))]
    tray.world.record.counts["uploads"] += 1
    task.messages.append(("TaskEvent.1.0.3.TaskStarted", "OK", [task.id]))
    _Update(tray, task, upload).start()
    return task


class _Update:
    def __init__(self, tray: Tray, task: Task, upload: Upload) -> None:
        self._tray = tray
        self._task = task
        self._upload = upload

    def start(self) -> None:
        tray, upload = self._tray, self._upload
        if upload.package is None:
            return self._fail("Firmware Update Service", "Invalid FW Package")
        matched = self._matched(upload.package)
        if not matched:
            # The task itself "completes": only a message says that nothing was done.
            return self._fail("Firmware Update Service", "No Matching Devices", "Completed")
        first = next(iter(matched))
        if Fault.WRITE_PROTECTED in tray.faults:
            return self._fail(first, "Write Protect Enabled")
        if Fault.BACKGROUND_COPY_FAILED in tray.faults:
            return self._fail(first, "FW update blocked")
        if tray.world.timeline.now < tray.copying_until:
            return self._fail(first, "ERoT is busy")

        changes = {}
        for name, (part, entry) in matched.items():
            if upload.force or entry.version != part.active.version:
                if not upload.force and entry.stamp < part.active.stamp:
                    return self._fail(name, "Component comparison stamp is lower than the device's")
                changes[name] = (part, entry)
                self._say("Update.1.0.TargetDetermined", name, entry.version)
                self._say("Update.1.0.TransferringToComponent", entry.version, name)
            else:
                self._say(
                    "NvidiaUpdate.1.0.ComponentUpdateSkipped", name, "Component image is identical"
                )
        return self._write(changes)

    def _matched(self, package: Package) -> dict[str, tuple[Part, Entry]]:
        upload = self._upload
        if package.sku != self._tray.pod.platform.gpu:
            return {}
        entries = {entry.part: entry for entry in package.entries}
        return {
            name: (part, entries[part.family.name])
            for name, part in self._tray.parts.items()
            if part.family.name in entries and part.controller == upload.controller
            if (not upload.only or name in upload.only)
            and (part.family.stageable or not upload.stage_only)
        }

    def _write(self, changes: dict[str, tuple[Part, Entry]]) -> None:
        tray, upload = self._tray, self._upload
        platform = tray.pod.platform
        states = {
            part.inactive.state if part.inactive.version == entry.version else None
            for part, entry in changes.values()
        }
        goal = "Staged" if upload.stage_only else "PendingActivation"
        if not upload.force and states <= {goal, "PendingActivation"}:
            tray.violate(Violation.NEEDLESS_REFLASH)
        if not upload.stage_only:
            tray.disturb(Violation.ARMED_UNDER_JOB)

        only_arms = states == {"Staged"} and not upload.stage_only and not upload.force
        took = tray.takes(platform.times.arm if only_arms else platform.times.write(tray.kind))
        if not only_arms:
            tray.world.record.counts["writes"] += 1
            for part, _ in changes.values():
                part.inactive = Slot(part.active.version, part.active.stamp, "WriteInProgress")
            if tray.strikes(Fault.STALLED_WRITE, platform.faults.stalled_write, once=True):
                return self._end(platform.faults.stall, "Cancelled", changes, None)
        if tray.strikes(Fault.TASK_VANISHES, once=True):
            tray.world.timeline.after(_REFUSES_AFTER, lambda: self._vanish(changes))
            return None
        return self._end(took, "Completed", changes, goal)

    def _vanish(self, changes: dict[str, tuple[Part, Entry]]) -> None:
        self._tray.tasks.pop(self._task.id, None)
        _abandon(changes)

    def _end(
        self, delay: float, state: str, changes: dict[str, tuple[Part, Entry]], goal: str | None
    ) -> None:
        tray, task = self._tray, self._task

        def end() -> None:
            _abandon(changes)
            if tray.tasks.get(task.id) is not task:
                return  # its controller has restarted
            for name, (part, entry) in changes.items() if goal else ():
                if goal and Fault.WRITES_NOTHING not in tray.faults:
                    part.inactive = Slot(entry.version, entry.stamp, goal)
                if goal == "Staged":
                    self._say("NvidiaUpdate.1.0.StageSuccessful", name, entry.version)
                else:
                    tray.unverified = True
                    self._say("Update.1.0.UpdateSuccessful", name, entry.version)
                    self._say("Update.1.0.AwaitToActivate", entry.version, name)
            task.state = state
            if state == "Completed":
                self._say("TaskEvent.1.0.3.TaskCompletedOK", task.id)
            else:
                task.messages.append(("TaskEvent.1.0.3.TaskAborted", "Critical", [task.id]))

        tray.world.timeline.after(delay, end)

    def _fail(self, part: str, reason: str, state: str = "Exception") -> None:
        detected = "ResourceEvent.1.0.ResourceErrorsDetected"
        self._task.messages.append((detected, "Critical", [part, reason]))
        self._end(_REFUSES_AFTER, state, {}, None)

    def _say(self, message_id: str, *arguments: str) -> None:
        self._task.messages.append((message_id, "OK", list(arguments)))


def _abandon(changes: dict[str, tuple[Part, Entry]]) -> None:
    for part, _ in changes.values():
        if part.inactive.state == "WriteInProgress":
            part.inactive.state = "Inactive"
