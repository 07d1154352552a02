"""Defines what `status` reports about a rollout."""

from collections import Counter
from datetime import datetime

from pydantic import BaseModel, Field

from rollout.model.events import Event
from rollout.model.interruptions import Comparison
from rollout.model.probes import ProbeResult
from rollout.model.states import Answer, Cause, PauseCause, Purpose, RolloutState


class PhaseStatus(BaseModel):
    phase: str
    minutes: float | None
    summary: str


class PodStatus(BaseModel):
    state: str
    wave: int
    phase: str | None
    reason: str | None
    minutes: float | None
    is_timed: bool = Field(default=False, exclude=True)  # its minutes count toward the P90
    minutes_since_check: float | None
    failed_devices: dict[str, str]
    causes: dict[str, Cause] = {}  # by failed device, and under the pod's own name
    powered_off: list[str] = []  # the trays that we have powered off, and not seen on since
    repaired: dict[str, str] = {}  # devices that had failed, and what has become of them since
    earlier_faults: dict[str, list[str]]  # by device, or under the pod's own name
    phases: list[PhaseStatus]

    @property
    def is_final(self) -> bool:
        return self.state not in ("pending", "staged", "closing", "upgrading")


class SwitchStatus(BaseModel):
    """Describes an Ethernet switch in a rollout. Its states are those of a pod."""

    state: str
    wave: int | None  # None if it was blocked from the start
    fabric: str
    plane: str | None
    pods: list[str]
    phase: str | None
    reason: str | None
    cause: Cause | None
    version: str | None  # when last read
    drained: bool  # by us, now


class DeviceStatus(BaseModel):
    name: str
    kind: str
    serial: str | None
    bmc: str
    step: str  # the last that it has reached
    error: str | None
    cause: Cause | None = None
    powered_off: bool = False
    sequel: str | None  # why it needs nothing more
    earlier_faults: list[str]
    actions: list[Event]  # each upload and power action


class PodDetail(BaseModel):
    """Describes one pod in one rollout, for `status --pod`."""

    id: str
    pod: str
    fabric: str
    platform: str
    budget_minutes: float
    rollout_has_ended: bool
    is_quarantined_now: bool
    ban: str | None = None  # on its bundle, which refuses a retry or a repair
    status: PodStatus
    events: list[Event]  # with a `phase` event for each of its phases
    devices: list[DeviceStatus]
    failed_commands: list[dict[str, object]]
    has_gone_out: bool
    temporal_ui: str | None = None


class GateStatus(BaseModel):
    wave: int
    verdict: Answer
    reason: str


class Status(BaseModel):
    id: str
    bundle: str
    state: RolloutState
    reason: str
    pause_cause: PauseCause | None
    purpose: Purpose
    rollback: str | None = None  # the id of the rollout that undoes this one
    settled: bool
    aborting: bool
    revision: int = 0  # rises with each pause, gate and command; see `if_revision`
    stalled: str | None = None  # why nothing drives it
    site_fault: str | None = None  # why it admits nothing for now
    next: list[str] = []  # commands that can work, best first
    wave: int
    waves: int
    speed: float
    started_at: datetime
    started_by: str
    ended_at: datetime | None
    hours: float
    hours_left: float | None  # an estimate, of running time
    pod_p90_minutes: float | None
    budget_minutes: float
    lost_gpu_hours: float
    forecast_lost_gpu_hours: float
    replicas_down: list[str]
    replicas_not_placed: dict[str, str] = {}  # those that we started, with the scheduler's reason
    gates: list[GateStatus]
    canary: Comparison | None
    probes: list[ProbeResult]
    unchecked: list[str] = []  # what this hardware can't show
    pods: dict[str, PodStatus]
    switches: dict[str, SwitchStatus] = Field(default={}, exclude_if=lambda found: not found)

    @property
    def at_rest(self) -> bool:
        """Return whether the rollout has ended, or is paused with nothing in flight."""
        return self.state.ended or (self.state is RolloutState.PAUSED and self.settled)

    def pods_by_state(self) -> Counter[str]:
        return Counter(pod.state for pod in self.pods.values())
