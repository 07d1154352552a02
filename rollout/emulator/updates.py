"""Apply an uploaded package to an emulated tray, as NVIDIA's BMC and PLDM updater do."""

from dataclasses import dataclass, replace

from rollout.emulator.faults import BadBundle, Fault
from rollout.emulator.firmware import NEW
from rollout.emulator.hardware import Part, Slot, Task, Tray
from rollout.emulator.packages import Entry, Package
from rollout.emulator.record import Violation
from rollout.emulator.roots_of_trust import floor_of
from rollout.model.platform import Kind

Changes = dict[str, tuple[Part, Entry]]

# A failing task runs for a moment first, so that its upload is accepted before it fails.
_REFUSES_AFTER = 5.0
_NO_STAMP = 0xFFFFFFFF  # it is above every release's
_SERVICE = "Firmware Update Service"
_TRANSIENT_REASONS = {
    Fault.EROT_BUSY: "ERoT is busy",
    Fault.ALREADY_IN_UPDATE_MODE: "Device is already in update mode",
    Fault.TIMED_OUT: "Initiating firmware update timed out",
    Fault.SPI_ACCESS_ERROR: "SPI Access Error",
    Fault.GRANT_ON_HOLD: "AP request grant on hold",
}
_PERMANENT_REASONS = {
    Fault.STAMP_IS_LOWER: "Component comparison stamp is lower than the device's",
    Fault.INVALID_PACKAGE: "Invalid FW Package",
    Fault.SKU_MISMATCH: "SKU mismatch",
    Fault.SECURITY_VERSION: "Security version check failed",
    Fault.AUTHENTICATION_FAILED: "Component image authentication failed",
    Fault.KEY_REVOKED: "The image's key has been revoked",
    Fault.WRITE_PROTECTED: "Write Protect Enabled",
    Fault.WRITE_PROTECT_IN_TASK: "Write Protect Enabled",
    Fault.UPDATE_BLOCKED: "FW update blocked",
    Fault.BACKGROUND_COPY_FAILED: "FW update blocked",
}
# The task ends, with nothing written and only this message to show for it.
_BARE_ENDINGS = {
    Fault.TRANSFER_FAILED: ("Update.1.0.TransferFailed", "Critical", "Exception"),
    Fault.VERIFICATION_FAILED: ("Update.1.0.VerificationFailed", "Critical", "Exception"),
    Fault.APPLY_FAILED: ("Update.1.0.ApplyFailed", "Critical", "Exception"),
    Fault.ACTIVATE_FAILED: ("Update.1.0.ActivateFailed", "Critical", "Exception"),
    Fault.SKIPPED: ("Update.1.3.UpdateSkipped", "OK", "Completed"),
    Fault.SKIPPED_SAME_VERSION: ("Update.1.3.UpdateSkippedSameVersion", "OK", "Completed"),
    Fault.SKIPPED_VERSION_TOO_LOW: ("Update.1.3.UpdateSkippedVersionTooLow", "OK", "Completed"),
    Fault.NO_TARGETS_DETERMINED: ("Update.1.3.NoTargetsDetermined", "OK", "Completed"),
    Fault.NOT_APPLICABLE: ("Update.1.3.UpdateNotApplicable", "Warning", "Completed"),
}


@dataclass(frozen=True)
class Upload:
    package: Package | None
    controller: str
    only: frozenset[str]  # the parts named as targets, if any
    stage_only: bool
    force: bool
    any_version: bool = False  # the controller takes an older one without being forced


def begin(tray: Tray, upload: Upload) -> Task:
    """Start an update, and return its task."""
    task = tray.new_task(upload.controller)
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
            return self._fail(_SERVICE, "Invalid FW Package")
        matched = self._matched(upload.package)
        if not matched or tray.has(Fault.NO_MATCHING_DEVICES):
            # The task itself "completes": only a message says that nothing was done.
            return self._fail(_SERVICE, "No Matching Devices", "Completed")
        is_new = any(entry.stamp == NEW for entry in upload.package.entries)
        defect = tray.world.bad_bundle if is_new else None
        tray.slowdown = 3 if defect is BadBundle.SLOW else 1
        if defect is BadBundle.REFUSED:
            return self._fail(next(iter(matched)), _PERMANENT_REASONS[Fault.AUTHENTICATION_FAILED])
        if reason := self._reason_to_fail():
            return self._fail(next(iter(matched)), reason)
        for fault, (message_id, severity, state) in _BARE_ENDINGS.items():
            if tray.has(fault):
                tray.faked_success |= state == "Completed"
                self._task.messages.append((message_id, severity, [next(iter(matched))]))
                return self._end(_REFUSES_AFTER, state, {}, None)
        if tray.has(Fault.CRITICAL_UNTIL_RESET):
            self._task.status = "Critical"
            return self._end(tray.pod.platform.faults.stall, "Completed", {}, None)
        if tray.has(Fault.DEBUG_TOKEN_ERASE_FAILED):
            self._add_message("NvidiaUpdate.1.0.DebugTokenEraseFailed", _SERVICE, "no token")

        changes = {}
        for name, (part, entry) in matched.items():
            if entry.version == part.active.version and not upload.force:
                identical = "Component image is identical"
                self._add_message("NvidiaUpdate.1.0.ComponentUpdateSkipped", name, identical)
            elif entry.stamp < part.active.stamp and not (upload.force or upload.any_version):
                return self._fail(name, _PERMANENT_REASONS[Fault.STAMP_IS_LOWER])
            elif entry.stamp < floor_of(tray, name):
                return self._fail(name, _PERMANENT_REASONS[Fault.SECURITY_VERSION])
            elif _skips_a_stone(tray, part, entry):
                tray.violate(Violation.STEPPING_STONE_SKIPPED)
                return self._fail(name, "The running version is too old for this image")
            else:
                changes[name] = (part, entry)
                self._add_message("Update.1.0.TargetDetermined", name, entry.version)
                self._add_message("Update.1.0.TransferringToComponent", entry.version, name)
        return self._write(changes)

    def _reason_to_fail(self) -> str | None:
        tray = self._tray
        if tray.world.timeline.now < tray.copying_until:
            return "ERoT is busy"
        transient = (
            reason for fault, reason in _TRANSIENT_REASONS.items() if tray.has(fault, once=True)
        )
        permanent = (reason for fault, reason in _PERMANENT_REASONS.items() if tray.has(fault))
        return next(transient, None) or next(permanent, None)

    def _matched(self, package: Package) -> Changes:
        """Pair each part that the upload applies to with its image in the package."""
        upload = self._upload
        if package.sku != self._tray.sku:
            return {}
        if upload.controller != owner_of(self._tray, package):
            return {}
        entries = {entry.part: entry for entry in package.entries}
        return {
            name: (part, entry)
            for name, part in self._tray.parts.items()
            if (entry := entries.get(part.family.name) or entries.get(part.family.in_package or ""))
            and part.controller == upload.controller
            if (not upload.only or name in upload.only)
            and (part.family.stageable or not upload.stage_only)
        }

    def _write(self, changes: Changes) -> None:
        tray, upload = self._tray, self._upload
        platform = tray.pod.platform
        states = {
            part.inactive.state if part.inactive.version == entry.version else None
            for part, entry in changes.values()
        }
        goal = "Staged" if upload.stage_only else "PendingActivation"
        if not upload.force and states <= {goal, "PendingActivation"}:
            tray.violate(Violation.NEEDLESS_REFLASH)
        if not upload.stage_only and not _is_fix(tray, changes):
            tray.disturb(Violation.ARMED_UNDER_JOB)
        neighbours = [s for s in tray.pod.shelves if s.rack == tray.rack and s is not tray]
        if tray.kind is Kind.POWER and any(s.is_writing() or not s.bmc_up for s in neighbours):
            tray.violate(Violation.TWO_SHELVES_AT_ONCE)

        only_arms = states == {"Staged"} and not upload.stage_only and not upload.force
        took = tray.draw_duration(
            platform.times.arm if only_arms else tray.write_time(upload.controller)
        )
        if not only_arms:
            tray.world.record.counts["writes"] += 1
            for part, _ in changes.values():
                part.inactive = Slot(part.active.version, part.active.stamp, "WriteInProgress")
            if tray.fault_occurs(Fault.STALLED_WRITE, platform.faults.stalled_write, once=True):
                return self._end(platform.faults.stall, "Cancelled", changes, None)
        if tray.has(Fault.TASK_VANISHES, once=True) or tray.has(Fault.TASK_ID_REUSED):
            return tray.world.timeline.after(took * 0.9, lambda: self._vanish(changes))
        self._task.is_hung = tray.has(Fault.TASK_NEVER_ENDS) or tray.has(Fault.HANGS_UNTIL_RESET)
        return None if self._task.is_hung else self._end(took, "Completed", changes, goal)

    def _vanish(self, changes: Changes) -> None:
        tray, task = self._tray, self._task
        tray.tasks.pop(task.id, None)
        _abandon(changes)
        if tray.has(Fault.TASK_ID_REUSED, once=True):
            tray.tasks[task.id] = Task(
                task.id, task.controller, tray.world.timeline.now, "Completed"
            )

    def _end(self, delay: float, state: str, changes: Changes, goal: str | None) -> None:
        def end() -> None:
            _abandon(changes)
            # The task is gone if its controller has restarted.
            if self._tray.tasks.get(self._task.id) is self._task:
                self._finish(state, changes, goal)

        self._tray.world.timeline.after(delay, end)

    def _finish(self, state: str, changes: Changes, goal: str | None) -> None:
        tray, task = self._tray, self._task
        if goal and len(changes) > 1 and tray.has(Fault.ONE_PART_FAILS):
            self._add_error(changes.popitem()[0], "Component apply failed")
            state = "Exception"
        for name, (part, entry) in changes.items() if goal else ():
            tray.faked_success |= tray.has(Fault.WRITES_NOTHING)
            if goal and not tray.has(Fault.WRITES_NOTHING):
                part.inactive = Slot(entry.version, entry.stamp, goal)
            if goal == "Staged":
                self._add_message("NvidiaUpdate.1.0.StageSuccessful", name, entry.version)
            else:
                tray.unverified |= not _is_fix(tray, changes)
                self._add_message("Update.1.0.UpdateSuccessful", name, entry.version)
                self._add_message("Update.1.0.AwaitToActivate", entry.version, name)
        task.state, task.says_running = state, tray.has(Fault.TASK_STAYS_AT_100)
        if tray.has(Fault.PURGES_TASKS):
            del tray.tasks[task.id]
        if state == "Completed":
            self._add_message("TaskEvent.1.0.3.TaskCompletedOK", task.id)
        else:
            task.messages.append(("TaskEvent.1.0.3.TaskAborted", "Critical", [task.id]))
        is_armed = goal == "PendingActivation" and task.controller == "bmc"
        if is_armed and (
            tray.applies_at_once or tray.has(Fault.RESTARTS_BEFORE_TASK_ENDS, once=True)
        ):
            tray.reset_controller("bmc", asked=False)

    def _fail(self, part: str, reason: str, state: str = "Exception") -> None:
        self._add_error(part, reason)
        self._end(_REFUSES_AFTER, state, {}, None)

    def _add_error(self, part: str, reason: str) -> None:
        detected = "ResourceEvent.1.0.ResourceErrorsDetected"
        self._task.messages.append((detected, "Critical", [part, reason]))

    def _add_message(self, message_id: str, *arguments: str) -> None:
        self._task.messages.append((message_id, "OK", list(arguments)))


def owner_of(tray: Tray, package: Package | None) -> str:
    """Return the controller that a package is for, judging by its first image."""
    first = package.entries[0].part if package else None
    owners = (f.controller for f in tray.families if first and first in (f.name, f.in_package))
    return next(owners, "bmc")


def _is_fix(tray: Tray, changes: Changes) -> bool:
    """Return whether this is a BMC fix, the one kind of release that may go in under a job."""
    return bool(changes) and all(entry.stamp in tray.world.fixes for _, entry in changes.values())


def _skips_a_stone(tray: Tray, part: Part, entry: Entry) -> bool:
    stone = tray.world.stones.get(entry.stamp)
    if stone is None or part.active.version == part.family.version(stone):
        return False
    return part.active.stamp < stone


def _abandon(changes: Changes) -> None:
    for part, _ in changes.values():
        if part.inactive.state == "WriteInProgress":
            part.inactive.state = "Inactive"


def unsigned(tray: Tray, entry: Entry, controller: str, only: str | None = None) -> Upload:
    """Make an upload for NVOS or flint, which install anything, even an older version."""
    newest = replace(entry, stamp=_NO_STAMP)
    return Upload(
        Package(tray.sku, (newest,)), controller, frozenset([only] if only else []), False, False
    )
