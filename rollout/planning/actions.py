"""What the planner can ask for. The forecast and a real rollout each carry these out."""

from dataclasses import dataclass, field

from rollout.model.states import PauseCause, RolloutState
from rollout.planning.state import MoveKind, Pool


@dataclass(frozen=True)
class Prepare:
    """Check a pod, and stage it where the policy allows, while it trains."""

    pod: str


@dataclass(frozen=True)
class Close:
    pod: str


@dataclass(frozen=True)
class Reopen:
    pod: str


@dataclass(frozen=True)
class RecordIdle:
    """The number of idle GPUs in a closed pod has changed."""

    pod: str
    gpus: int


@dataclass(frozen=True)
class TakeOut:
    pod: str


@dataclass(frozen=True)
class Patch:
    """Upgrade it while it stays in service."""

    pod: str


@dataclass(frozen=True)
class Block:
    pod: str
    reason: str


@dataclass(frozen=True)
class Reserve:
    pod: str


@dataclass(frozen=True)
class Unreserve:
    pod: str


@dataclass(frozen=True)
class StopReplica:
    job: str
    replica: str
    kind: MoveKind
    pool: Pool
    origin: list[str]
    promised: list[str]
    trays: int | None = None


@dataclass(frozen=True)
class RepeatStop:
    """The scheduler never acknowledged this stop, and it is still allowed."""

    move: int


@dataclass(frozen=True)
class StartReplica:
    move: int
    pods: list[str]


@dataclass(frozen=True)
class EndMove:
    move: int
    running: bool  # False: its job has ended, or it never stopped


@dataclass(frozen=True)
class RecordPowerChange:
    fabric: str
    megawatts: float


@dataclass(frozen=True)
class BookUploads:
    """For the pod of the next action."""

    fabric: str
    until: float


@dataclass(frozen=True)
class RecordLoaded:
    pod: str


@dataclass(frozen=True)
class Soak:
    """The wave has come to its gate. Only the first waits there."""

    until: float


@dataclass(frozen=True)
class PassGate:
    """Opens the next wave, if there is one."""

    wave: int
    evidence: str
    has_results: bool


@dataclass(frozen=True)
class Pause:
    cause: PauseCause
    reason: str


@dataclass(frozen=True)
class Finish:
    state: RolloutState


Action = (
    Prepare
    | Close
    | Reopen
    | RecordIdle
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
    | Soak
    | PassGate
    | Pause
    | Finish
)


@dataclass
class Decision:
    actions: list[Action] = field(default_factory=list)
    waiting: dict[str, str] = field(default_factory=dict)  # pod: why
    stalled: str | None = None  # nothing can start, and nothing is on its way to change that
    reasons_to_pause: list[str] = field(default_factory=list)  # even if it is paused already
    failure: str | None = None  # of the bundle, whether or not that pauses it
    inconclusive: str | None = None  # why the wave's gate can't answer yet
    wants_probes: bool = False
    wake_at: float | None = None  # when time alone could change the answer
    in_flight: bool = False  # pods or replicas are on their way, and need nobody's help
