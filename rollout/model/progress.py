"""How far each device of a pod has come, and what that makes of the pod.

A device's progress is journalled before every upload and power action, so that any worker can
take over from it.
"""

from collections.abc import Iterable
from enum import IntEnum

from pydantic import BaseModel, Field

from rollout.model.platform import Kind, Platform


class DeviceStep(IntEnum):
    NEW = 0
    CHECKED = 1
    ARMED = 2
    ACTIVATED = 3
    VERIFIED = 4


class TaskRef(BaseModel):
    """Task numbers restart with their controller, so the start time is part of the name."""

    uri: str
    started: str | None = None


class Write(BaseModel):
    """One image on its way to one device."""

    attempts: int = 0
    sent_at: float | None = None
    task: TaskRef | None = None
    done: bool = False
    may_have_written: bool = False


class PowerAction(BaseModel):
    attempts: int = 0
    sent_at: float = 0.0
    acknowledged: bool = False
    refusal: str | None = None
    seen_down: bool = False
    done: bool = False


class Uptime(BaseModel):
    """Read before a restart, to prove afterwards that there was one."""

    read_at: float
    seconds: float | None
    last_reset: str | None


class Progress(BaseModel):
    kind: Kind
    step: DeviceStep = DeviceStep.NEW
    drained: bool = False
    suspect: bool = False  # an earlier rollout left it behind, so nothing about it is assumed

    error: str | None = None

    # What the last survey found.
    expand: bool = False
    push_uri: str = ""
    powered_on: bool = True
    needed: list[str] = Field(default_factory=list)
    stageable: list[str] = Field(default_factory=list)
    staged: list[str] = Field(default_factory=list)
    armed: list[str] = Field(default_factory=list)
    known_tasks: list[TaskRef] = Field(default_factory=list)

    writes: dict[str, Write] = Field(default_factory=dict)
    power: dict[str, PowerAction] = Field(default_factory=dict)
    uptime: Uptime | None = None
    activated_at: float | None = None

    def afresh(self) -> "Progress":
        """After the drain, for the check that is made again then."""
        return Progress(kind=self.kind, suspect=self.suspect, drained=True)

    @property
    def has_work(self) -> bool:
        # A tray that was left behind may have booted before its switches, or not since them.
        must_reboot = self.suspect and self.kind is Kind.COMPUTE
        return self.error is None and (bool(self.needed) or not self.powered_on or must_reboot)

    @property
    def touched(self) -> bool:
        """It may have been armed or powered, so only verification makes it sound again."""
        written = any(w.may_have_written or w.sent_at is not None for w in self.writes.values())
        return self.drained and (written or bool(self.power))

    @property
    def attempted(self) -> bool:
        """It passed its check and was worked on, so a failure is the bundle's doing."""
        return self.drained and bool(self.writes or self.power)


class Tally:
    """The devices of one pod, counted against what its platform needs."""

    def __init__(self, platform: Platform, devices: Iterable[Progress]) -> None:
        self._platform = platform
        self.devices = list(devices)
        self.switches = [d for d in self.devices if d.kind is Kind.SWITCH]
        self.trays = [d for d in self.devices if d.kind is Kind.COMPUTE]

    @property
    def good_trays(self) -> int:
        return sum(tray.error is None for tray in self.trays)

    @property
    def doomed(self) -> bool:
        """It has a bad switch, or too few trays left."""
        return (
            any(switch.error for switch in self.switches)
            or self.good_trays < self._platform.least_good_trays
        )

    def reached(self, step: DeviceStep) -> bool:
        """Every switch is there, and either enough trays or all that still can be."""
        if self.doomed or any(switch.step < step for switch in self.switches):
            return False
        there = sum(tray.error is None and tray.step >= step for tray in self.trays)
        return there >= min(self._platform.trays_to_release, self.good_trays)

    def at(self, step: DeviceStep) -> int:
        return sum(d.error is None and d.step >= step for d in self.devices)

    @property
    def failed(self) -> int:
        return sum(d.error is not None for d in self.devices)

    @property
    def unfinished(self) -> int:
        return len(self.devices) - self.failed - self.at(DeviceStep.VERIFIED)
