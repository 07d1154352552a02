"""What workflows and activities say to each other. Payloads are ids: the facts are in SQL."""

from dataclasses import dataclass, field

from temporalio.common import SearchAttributeKey, SearchAttributePair, TypedSearchAttributes

from rollout.model.states import Phase

# Decisions and scheduler calls. They never wait behind an upload.
CONTROL_QUEUE = "rollout-control"
CONTROL_PHASES = (Phase.DRAIN, Phase.RELEASE)

ROLLOUT = SearchAttributeKey.for_keyword("Rollout")
BUNDLE = SearchAttributeKey.for_keyword("Bundle")
WAVE = SearchAttributeKey.for_int("Wave")
FABRIC = SearchAttributeKey.for_keyword("Fabric")
POD = SearchAttributeKey.for_keyword("Pod")
PHASE = SearchAttributeKey.for_keyword("Phase")
KEYWORD_ATTRIBUTES = (ROLLOUT, BUNDLE, FABRIC, POD, PHASE)

ROLLOUT_WORKFLOW = "Rollout"
CANARY_WORKFLOW = "Canary"
WAKE_SIGNAL = "wake"


def fabric_queue(fabric: str) -> str:
    return f"rollout-fabric-{fabric}"


@dataclass(frozen=True)
class RolloutRef:
    id: str
    bundle: str

    @property
    def workflow_id(self) -> str:
        return f"rollout-{self.id}"

    def pod_workflow_id(self, pod: str, going_out: bool) -> str:
        return f"{self.workflow_id}-{'upgrade' if going_out else 'prepare'}-{pod}"

    @property
    def search_attributes(self) -> TypedSearchAttributes:
        pairs = [SearchAttributePair(ROLLOUT, self.id), SearchAttributePair(BUNDLE, self.bundle)]
        return TypedSearchAttributes(pairs)


@dataclass(frozen=True)
class PodRef:
    rollout: RolloutRef
    pod: str
    fabric: str
    wave: int
    going_out: bool  # False: it is being prepared

    @property
    def workflow_id(self) -> str:
        return self.rollout.pod_workflow_id(self.pod, self.going_out)


@dataclass(frozen=True)
class Reconciled:
    state: str
    ended: bool
    wave: int
    headline: str
    lines: list[str]
    wake_after: float  # real seconds
    launch: list[PodRef] = field(default_factory=list)
    run_probes: bool = False
    rollback: RolloutRef | None = None  # that takes over from it


@dataclass(frozen=True)
class CanaryRunRequest:
    schedule: str
    due_at: float  # epoch seconds


@dataclass(frozen=True)
class CanaryRunBegun:
    outcome: str
    rollout: RolloutRef | None = None


@dataclass(frozen=True)
class PhaseRequest:
    rollout: str
    pod: str
    going_out: bool
    failure: str | None = None  # for the release: why the work stopped short


@dataclass(frozen=True)
class PhaseResult:
    summary: str
    next_phase: str | None  # None: the workflow is done
    failure: str | None = None
    outcome: str = ""  # the pod's step, once the workflow is done
