"""Defines what the planner sees. Times are simulated seconds from the rollout's start."""

from dataclasses import dataclass, field, fields
from enum import StrEnum
from operator import attrgetter

from rollout.model.interruptions import Comparison
from rollout.model.jobs import Job
from rollout.model.plan import PodTimes
from rollout.model.platform import Platform
from rollout.model.probes import ProbeResult
from rollout.model.states import Cause, PodStep, Purpose

# A fabric and a platform. A replica never leaves its pool, and spares serve only their own.
Pool = tuple[str, str]


class MoveKind(StrEnum):
    """Names the ways to get a replica off its old pods. See "Moves" in docs/planner.md."""

    SWAP = "swap"
    ROTATE = "rotate"
    PARTIAL_SWAP = "partial_swap"
    PAUSE = "pause"


@dataclass(frozen=True)
class Tactics:
    """Controls how moves are chosen.

    Only `aim` applies to a real rollout. The other fields are for the strategies that `plan
    --compare` simulates.
    """

    aim: float | None = None  # the time to finish by
    moves: frozenset[MoveKind] = frozenset(MoveKind)
    stand_ins: bool = True  # spares replace slow pods, and not only failed ones
    together: bool = True  # a pause may take several replicas at once


@dataclass(frozen=True, slots=True)
class PowerChange:
    """Records electrical load that was switched off or on."""

    fabric: str
    at: float
    megawatts: float


@dataclass(slots=True)
class PodView:
    """Holds what the planner knows about one pod."""

    name: str
    pool: Pool
    step: PodStep | None = None  # None: not part of this rollout
    wave: int = 0

    upgraded: bool = False
    usable: bool = True  # enough trays are healthy, up and not held by others to run a replica
    usable_after: bool = True  # and still will be without those that failed their check
    failed_its_check: str = ""  # which trays did, and why, if that makes it unusable
    trays_lost: int = 0
    quarantined: bool = False
    out_elsewhere: bool = False
    other_rollout: str | None = None  # has a claim or a hold on it
    frozen: str | None = None  # the freeze that keeps new work off it
    job_on_tray: str | None = None  # that a repair of single trays must wait for
    # The pods, itself among them, that must go out together because they share leaf switches.
    peers: tuple[str, ...] = ()
    only_for_peers: bool = False  # it has nothing else to go out for

    holding: bool = False  # we reserve some of its nodes
    reserved: bool = False  # the scheduler shows that we reserve all that we can

    recheck_began_at: float | None = None
    rechecked_at: float | None = None

    wanted_at: float | None = None  # when we began to wait for jobs on it that can't be moved
    closed_at: float | None = None
    idle_gpus: int = 0
    was_loaded: bool = False  # a replica has been moved just to try it out

    # Evidence for the gates.
    out_at: float | None = None
    back_at: float | None = None
    attempted_devices: int = 0
    failed_devices: int = 0  # through the firmware's fault
    site_failures: int = 0  # devices, which are not among those attempted
    cause: Cause = Cause.FIRMWARE  # of its quarantine
    firmware_seconds: float | None = None  # of its time out; None means all of it
    alarm: str | None = None  # why every other pod would refuse the package too
    lockout: str | None = None  # why every other pod would refuse our login too
    accepted: bool = False  # an operator resumed knowing this result
    lateness_accepted: bool = False  # an operator resumed knowing only that it was late

    def copy(self) -> "PodView":
        return PodView(*_POD_FIELDS(self))


_POD_FIELDS = attrgetter(*(each.name for each in fields(PodView)))


PlaneKey = tuple[str, str, int]  # a fabric, a plane and a wave


@dataclass(slots=True)
class PlaneView:
    """Holds what the planner knows about those spines of one plane that are in one wave."""

    fabric: str
    plane: str
    wave: int
    planes: int  # that its fabric has
    staging_takes: float
    takes: float  # from the drain to the undrain
    is_canary: bool = False

    # How many spines are at each step. The upgraded ones count only if we restarted them.
    pending: int = 0
    preparing: int = 0
    ready: int = 0
    out: int = 0
    upgraded: int = 0
    drained: bool = False  # one has failed, and is still drained

    waits_for: str | None = None  # a freeze, or another rollout
    refusal: str | None = None  # what was wrong with the other planes, when last read
    refused_since: float = 0.0
    refused_at: float = 0.0

    @property
    def key(self) -> PlaneKey:
        return self.fabric, self.plane, self.wave


@dataclass(slots=True)
class Move:
    """Tracks a replica that we have asked to stop, until it is running again."""

    id: int
    job: str
    replica: str
    kind: MoveKind
    pool: Pool
    origin: list[str]
    promised: list[str]  # pods reserved for it before the stop
    stopped_at: float
    stop_acknowledged: bool = False
    seen_stopped: bool = False
    destination: list[str] | None = None
    start_failure: str | None = None
    failing_since: float | None = None
    started_at: float | None = None  # when the scheduler acknowledged the start
    trays: int | None = None  # in each pod, where it shares them


@dataclass(slots=True)
class Wanted:
    """Tracks a job that can't be moved, for as long as we want its nodes."""

    since: float
    end_after: float | None  # as our notice states it
    told_at: float | None = None  # when that notice was first seen in the job's own record
    end_requested_at: float | None = None  # the last time
    end_requests: int = 0
    end_failure: str | None = None


@dataclass(slots=True)
class GateInputs:
    """Holds a gate's evidence other than the pods' own results: interruptions and probes."""

    comparison: Comparison | None = None
    unreadable: str | None = None  # why the scheduler's interruptions can't be read
    probes: list[ProbeResult] = field(default_factory=list)  # of this wave
    probed_at: float | None = None


@dataclass(slots=True)
class FleetState:
    """Holds everything that one decision depends on, apart from the policy and the time."""

    # At least its own pools, and every pod that is out. Its own pods are in the plan's order.
    pods: dict[str, PodView]
    platforms: dict[str, Platform]
    jobs: list[Job]
    reserves: dict[Pool, int]
    waves: int  # of pods
    times: dict[str, PodTimes]  # by platform
    began: float = 0.0  # epoch seconds, for the windows
    tactics: Tactics = field(default_factory=Tactics)
    in_place: bool = False  # no pod is drained, so jobs and spares play no part
    wave: int = 1
    wave_opened_at: float = 0.0
    purpose: Purpose = Purpose.UPGRADE
    gate_inputs: GateInputs = field(default_factory=GateInputs)
    soak_until: float | None = None  # set while this wave waits at its gate
    canary_wave: int = 1  # the first to have a result
    approved_wave: int = 0
    accepted_wave: int = 0  # an operator let this wave pass with no result
    stalled_since: float | None = None
    last_progress: float = 0.0
    steered_at: float = 0.0  # when an operator last resumed or aborted
    paused: bool = False
    may_still_fail: bool = False  # it is paused, but the bundle has not been blamed
    site_fault: str | None = None  # why nothing may be admitted for now
    # How long a recheck stays good. None in a simulation, whose devices never change unseen.
    recheck_lasts: float | None = None
    aborting: bool = False
    moves: list[Move] = field(default_factory=list)
    wanted: dict[str, Wanted] = field(default_factory=dict)  # by job
    moved_elsewhere: set[tuple[str, str]] = field(default_factory=set)  # (job, replica)
    power_changes: list[PowerChange] = field(
        default_factory=list
    )  # the recent ones, of every rollout
    uploads_until: dict[str, float] = field(default_factory=dict)  # by fabric; what is admitted
    pods_not_listed: int = 0
    spine_waves: int = 0  # which follow those of the pods
    planes: list[PlaneView] = field(default_factory=list)
    slowed_gpus: int = 0
    switches_in_flight: bool = False
    switch_failure: tuple[str, Cause] | None = None  # that no pod's result has shown

    @property
    def last_wave(self) -> int:
        return self.waves + self.spine_waves

    @property
    def fleet_size(self) -> int:
        return len(self.pods) + self.pods_not_listed
