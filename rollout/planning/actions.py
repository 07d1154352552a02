"""Defines the actions that the planner can ask for.

A simulation and a real rollout each carry them out in their own way.
"""

from dataclasses import dataclass, field

from rollout.model.states import PauseCause, RolloutState
from rollout.planning.state import MoveKind, PlaneKey, Pool


@dataclass(frozen=True)
class Prepare:
    """Check a pod while it trains, and stage its images if the policy allows."""

    pod: str


@dataclass(frozen=True)
class Recheck:
    """Check a pod once more, because a replica is about to be stopped for it."""

    pod: str


@dataclass(frozen=True)
class Close:
    """Close a pod to new work that would outlast the jobs already on it."""

    pod: str


@dataclass(frozen=True)
class Reopen:
    """Let a closed pod take new work again."""

    pod: str


@dataclass(frozen=True)
class RecordIdle:
    """Record that the number of idle GPUs in a closed pod has changed."""

    pod: str
    gpus: int


@dataclass(frozen=True)
class WantPod:
    """Record that we have begun to wait for the jobs on a pod."""

    pod: str


@dataclass(frozen=True)
class WantJob:
    """Tell a job's owner that we want these pods."""

    job: str
    pods: list[str]


@dataclass(frozen=True)
class ReleaseJob:
    """Withdraw the notice to a job's owner, because the job is no longer in our way."""

    job: str


@dataclass(frozen=True)
class EndJob:
    """End a job for good, to free these pods."""

    job: str
    pods: list[str]


@dataclass(frozen=True)
class TakeOut:
    """Take a pod out of service and upgrade it."""

    pod: str


@dataclass(frozen=True)
class Patch:
    """Upgrade a pod while it stays in service."""

    pod: str


@dataclass(frozen=True)
class Block:
    """Give up on a pod until an operator retries or skips it."""

    pod: str
    reason: str


@dataclass(frozen=True)
class Reserve:
    """Hold a pod's nodes in the scheduler, so that no queued job lands on them."""

    pod: str


@dataclass(frozen=True)
class Unreserve:
    """Lift our reservation of a pod."""

    pod: str


@dataclass(frozen=True)
class StopReplica:
    """Stop a replica that runs on `origin`. The `promised` pods are kept for its restart."""

    job: str
    replica: str
    kind: MoveKind
    pool: Pool
    origin: list[str]
    promised: list[str]
    trays: int | None = None
    late_by: float | None = None  # of a free stop: how long the replica had been restarting


@dataclass(frozen=True)
class RepeatStop:
    """Send a stop again. The scheduler never acknowledged it, and it is still allowed."""

    move: int


@dataclass(frozen=True)
class StartReplica:
    """Start a stopped replica on these pods."""

    move: int
    pods: list[str]


@dataclass(frozen=True)
class EndMove:
    """Stop tracking a move."""

    move: int
    running: bool  # False: its job has ended, or it never stopped


@dataclass(frozen=True)
class RecordPowerChange:
    """Count load that is switched on or off against its fabric's power ramp."""

    fabric: str
    megawatts: float


@dataclass(frozen=True)
class BookUploads:
    """Book a fabric's upload bandwidth for the pod that the next action names."""

    fabric: str
    until: float


@dataclass(frozen=True)
class RecordLoaded:
    """Record that a replica was moved onto this canary pod to test it."""

    pod: str


@dataclass(frozen=True)
class BlockLeaves:
    """Give up on the leaf switches that these pods share, so that the pods can go out singly."""

    pods: tuple[str, ...]
    reason: str


@dataclass(frozen=True)
class PreparePlane:
    """Check and stage these spines while they carry traffic."""

    plane: PlaneKey


@dataclass(frozen=True)
class TakePlaneOut:
    """Drain and upgrade these spines, if their fabric's other planes turn out to be healthy."""

    plane: PlaneKey


@dataclass(frozen=True)
class RecordSlowdown:
    """Record that the cost of the drained planes, in GPUs, has changed."""

    gpus: int


@dataclass(frozen=True)
class Soak:
    """Record that the wave has reached its gate. Only the canary wave waits there to soak."""

    until: float


@dataclass(frozen=True)
class PassGate:
    """Pass a wave's gate, and open the next wave if there is one."""

    wave: int
    evidence: str
    has_results: bool


@dataclass(frozen=True)
class Pause:
    cause: PauseCause
    reason: str
    blames_bundle: bool = False


@dataclass(frozen=True)
class Finish:
    state: RolloutState


Action = (
    Prepare
    | Recheck
    | Close
    | Reopen
    | RecordIdle
    | WantPod
    | WantJob
    | ReleaseJob
    | EndJob
    | TakeOut
    | Patch
    | Block
    | Reserve
    | Unreserve
    | StopReplica
    | RepeatStop
    | StartReplica
    | EndMove
    | RecordPowerChange
    | BookUploads
    | RecordLoaded
    | BlockLeaves
    | PreparePlane
    | TakePlaneOut
    | RecordSlowdown
    | Soak
    | PassGate
    | Pause
    | Finish
)


@dataclass
class Decision:
    """Holds the planner's answer: the actions to take now, and why the other pods wait."""

    actions: list[Action] = field(default_factory=list)
    waiting: dict[str, str] = field(default_factory=dict)  # pod: why
    planes_waiting: dict[PlaneKey, str] = field(default_factory=dict)
    stalled: str | None = None  # nothing can start, and nothing is on its way to change that
    reasons_to_pause: list[str] = field(default_factory=list)  # even if it is paused already
    failure: str | None = None  # of the bundle, whether or not that pauses it
    inconclusive: str | None = None  # why the wave's gate can't answer yet
    wants_probes: bool = False
    awaits_interruptions: bool = False  # so the scheduler should be read every few seconds
    wake_at: float | None = None  # when time alone could change the answer
    in_flight: bool = False  # pods or replicas are on their way, and need nobody's help
