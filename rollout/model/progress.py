"""Tracks how far each device of a pod has come, and whether the pod can go on.

A device's progress is written to the journal before every upload and power action, so that any
worker can take over from it.
"""

from collections.abc import Iterable
from enum import IntEnum

from pydantic import BaseModel, Field

from rollout.model.device import Hardware
from rollout.model.dialect import Via
from rollout.model.platform import Kind, Platform
from rollout.model.states import Cause

LOGIN_REFUSED = "can't be logged in to"  # in a pod's lockout, which is stored as text


class DeviceStep(IntEnum):
    NEW = 0
    CHECKED = 1
    ARMED = 2
    ACTIVATED = 3
    VERIFIED = 4


class TaskRef(BaseModel):
    """Identifies a Redfish task.

    The start time is included, because task numbers are reused after a controller restarts.
    """

    uri: str
    started: str | None = None


class Write(BaseModel):
    """Tracks the upload of one image to one device."""

    attempts: int = 0
    sent_at: float | None = None
    task: TaskRef | None = None
    unanswered: str | None = None
    adopted: bool = False  # we heard of no task, and took the one that appeared
    accepted: bool = False  # the device said yes to the upload
    # Where a device takes an image for one component at a time.
    uploads_done: int = 0
    uploads_left: int = 0
    done: bool = False
    may_have_written: bool = False


class Uptime(BaseModel):
    """Holds what is read before a restart, to prove afterwards that the restart happened."""

    read_at: float
    seconds: float | None
    last_reset: str | None
    version: str | None = None  # the controller's own


class PowerAction(BaseModel):
    """Tracks one power action on one device, over all of its attempts."""

    attempts: int = 0
    sent_at: float = 0.0
    acknowledged: bool = False
    refusal: str | None = None
    seen_down: bool = False
    done: bool = False
    uptime: Uptime | None = None


class Route(BaseModel):
    """Says how an image gets to a device, as found by asking the device."""

    via: Via
    uri: str = ""
    targets: list[str] = Field(default_factory=list)
    # More targets, whose URIs are looked up at each upload, since a restart can change them.
    components: list[str] = Field(default_factory=list)


class Stone(BaseModel):
    """Names a stepping stone that a device needs, and the images that it takes from it."""

    bundle: str
    images: dict[str, list[str]]  # by key: its components that are past the stone, and left alone


class Checked(BaseModel):
    """Holds the progress that devices and pods both have: commands run, and faults found."""

    suspect: bool = False  # an earlier rollout left it behind, so no fault of it is excused
    drained: bool = False  # or, where nothing is drained, its turn has come
    error: str | None = None
    cause: Cause | None = None  # of the error
    hooked: bool = False  # a hook has begun to change it, or its leaf has been restarted
    ran: list[str] = Field(default_factory=list)
    faults_before: list[str] = Field(default_factory=list)
    earlier_faults: list[str] = Field(default_factory=list)  # those that it still has
    cluster_uuid: str | None = None

    def fail(self, error: str, cause: Cause) -> None:
        """Record a failure, unless there is one already."""
        if self.error is None:
            self.error, self.cause = error, cause


class PodProgress(Checked):
    """Tracks the steps that apply to a whole pod."""

    opened: bool = False  # what comes between the drain and the first write is done
    cleared: bool = False  # what comes between verification and release is done
    unchecked: list[str] = Field(default_factory=list)  # what its hardware can't show
    firmware_seconds: float = 0.0  # spent on its devices since the drain, with the site working


class Progress(Checked):
    """Tracks one device's upgrade."""

    kind: Kind
    step: DeviceStep = DeviceStep.NEW
    login_refused: bool = False

    # What the last check found.
    expand_broke: bool = False
    refuses_force: bool = False  # it doesn't know the parameter ForceUpdate
    hardware: Hardware | None = None
    powered_on: bool = True
    needs_power_cycle: bool = False
    absent: list[str] = Field(default_factory=list)  # expected, and not there before the upgrade
    tainted: bool = False  # a banned image may be staged, under a version that we now want
    goes_down: bool = False  # its images are forced, since it would refuse them as older
    kept_fixes: list[str] = Field(default_factory=list)  # that it has, and its pod doesn't list
    stones: list[Stone] = Field(default_factory=list)
    needed: list[str] = Field(default_factory=list)  # with those of its stones
    routes: dict[str, Route] = Field(default_factory=dict)
    stageable: list[str] = Field(default_factory=list)
    staged: list[str] = Field(default_factory=list)
    armed: list[str] = Field(default_factory=list)
    known_tasks: list[TaskRef] = Field(default_factory=list)
    finished_tasks: list[TaskRef] = Field(default_factory=list)  # though they say Running
    hung_tasks: list[TaskRef] = Field(default_factory=list)  # a repair resets their controller

    round: int = 0  # of writes, where a stepping stone or the profile asks for several restarts
    writes: dict[str, Write] = Field(default_factory=dict)
    power: dict[str, PowerAction] = Field(default_factory=dict)
    activated_at: float | None = None
    heard_again_at: float = 0.0  # after a site fault; every deadline runs from here at the earliest
    reached_at: dict[DeviceStep, float] = Field(default_factory=dict)

    def for_another_check(self, drained: bool) -> "Progress":
        """Return fresh progress, for the check before a replica's stop or after the drain.

        A refused login is remembered, so that it is not tried again.
        """
        fresh = Progress(kind=self.kind, suspect=self.suspect, drained=drained)
        if self.login_refused and self.error:
            fresh.fail(self.error, Cause.SITE)
            fresh.login_refused = True
        fresh.expand_broke = self.expand_broke
        fresh.finished_tasks, fresh.hung_tasks = self.finished_tasks, self.hung_tasks
        return fresh

    def begin_next_round(self, hooks: Iterable[str]) -> None:
        """Forget the power actions of the last round, and that these hooks have run."""
        self.round += 1
        self.power, self.hung_tasks, self.finished_tasks = {}, [], []
        self.ran = [name for name in self.ran if name not in hooks]

    @property
    def has_work(self) -> bool:
        return self.error is None and (bool(self.needed) or self.needs_power_cycle)

    @property
    def touched(self) -> bool:
        """Return whether it may have been armed or powered, and so is unhealthy until verified."""
        written = any(w.may_have_written or w.sent_at is not None for w in self.writes.values())
        return self.drained and (written or bool(self.power))

    @property
    def attempted(self) -> bool:
        """Return whether it passed its check and was worked on, so a failure counts at gates."""
        return self.drained and bool(self.writes or self.power)

    @property
    def blame(self) -> Cause | None:
        """Return the cause of its failure. Progress stored by an earlier version records none."""
        if self.error is None:
            return None
        return self.cause or (Cause.FIRMWARE if self.attempted else Cause.DEVICE)


class ProgressSummary:
    """Counts one pod's devices against what its platform needs."""

    def __init__(self, platform: Platform, devices: Iterable[Progress], pod: PodProgress) -> None:
        self.pod = pod
        self.devices = list(devices)
        self.switches = [d for d in self.devices if d.kind is Kind.SWITCH]
        self.trays = [d for d in self.devices if d.kind is Kind.COMPUTE]
        self.shelves = [d for d in self.devices if d.kind is Kind.POWER]
        # A repair has just the one tray.
        self.least_good_trays = min(platform.least_good_trays, len(self.trays))
        self._trays_to_release = platform.trays_to_release
        self.leaves = DeviceStep.VERIFIED  # how far the slowest of its Ethernet switches has come

    @property
    def good_trays(self) -> int:
        return sum(tray.error is None for tray in self.trays)

    @property
    def has_failed(self) -> bool:
        """Return whether the pod can't pass: it or a switch has failed, or too few trays remain."""
        return (
            self.pod.error is not None
            or any(switch.error for switch in self.switches)
            or self.good_trays < self.least_good_trays
        )

    @property
    def cause(self) -> Cause:
        """Return why a pod that has failed did so: `firmware` if any fatal failure was that."""
        if self.pod.error:
            return self.pod.cause or Cause.FIRMWARE
        fatal = [s for s in self.switches if s.error] or self.trays
        causes = {device.blame for device in fatal}
        return next((c for c in (Cause.FIRMWARE, Cause.SITE) if c in causes), Cause.DEVICE)

    def reached(self, step: DeviceStep) -> bool:
        """Return whether every switch and enough trays have reached a step.

        Enough is `trays_to_release`, or all the trays that haven't failed if those are fewer.
        """
        if self.has_failed or any(switch.step < step for switch in self.switches):
            return False
        there = sum(tray.error is None and tray.step >= step for tray in self.trays)
        return there >= min(self._trays_to_release, self.good_trays)

    @property
    def passed(self) -> bool:
        return self.pod.cleared and self.reached(DeviceStep.VERIFIED)

    def at(self, step: DeviceStep) -> int:
        return sum(d.error is None and d.step >= step for d in self.devices)

    @property
    def failed(self) -> int:
        return sum(d.error is not None for d in self.devices)

    def record_unchecked(self, notes: list[str]) -> None:
        self.pod.unchecked += [note for note in notes if note not in self.pod.unchecked]

    @property
    def unfinished(self) -> int:
        return len(self.devices) - self.failed - self.at(DeviceStep.VERIFIED)
