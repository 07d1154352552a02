"""Define the names and payloads that workflows and activities share.

Payloads carry ids, and the facts stay in SQL. Field names are stored in workflow histories, so they
can't be renamed.
"""

from dataclasses import dataclass, field
from typing import Any

from temporalio.common import SearchAttributeKey, SearchAttributePair, TypedSearchAttributes

from rollout.model.states import Phase

# Decisions and scheduler calls have their own queue, so they never wait behind an upload.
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
CONVERGE_WORKFLOW = "Converge"
WAKE_SIGNAL = "wake"
SITE_FAULT = "SiteFault"  # the type of an activity's error that says nothing of the pod


def fabric_queue(fabric: str) -> str:
    """Return the task queue for work on one fabric's devices."""
    return f"rollout-fabric-{fabric}"


@dataclass(frozen=True)
class RolloutRef:
    """This identifies a rollout and its workflow."""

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
    """This identifies a pod's workflow, and is that workflow's input."""

    rollout: RolloutRef
    pod: str
    fabric: str
    wave: int
    going_out: bool  # False: it is being prepared

    @property
    def workflow_id(self) -> str:
        return self.rollout.pod_workflow_id(self.pod, self.going_out)


@dataclass(frozen=True)
class SwitchesRef:
    """This identifies the workflow of a batch of Ethernet switches, and is its input."""

    rollout: RolloutRef
    name: str
    fabric: str
    wave: int
    going_out: bool  # False: they are being staged

    @property
    def workflow_id(self) -> str:
        return self.rollout.pod_workflow_id(self.name, self.going_out)


@dataclass(frozen=True)
class Reconciled:
    """This is the result of `reconcile`: the status to show, and what the workflow does next."""

    state: str
    ended: bool
    wave: int
    headline: str
    lines: list[str]
    wake_after: float  # real seconds
    launch: list[PodRef] = field(default_factory=list)
    run_probes: bool = False
    rollback: RolloutRef | None = None  # the rollback that takes over from this rollout
    memo: dict[str, Any] = field(default_factory=dict)  # see `rollout.control.state.memos`
    switches: list[SwitchesRef] = field(default_factory=list)  # to launch


@dataclass(frozen=True)
class CanaryRunRequest:
    """This asks for a run of a schedule to begin."""

    schedule: str
    due_at: float  # epoch seconds


@dataclass(frozen=True)
class CanaryRunBegun:
    """This says how a canary run began, and names the rollout to wait for, if there is one."""

    outcome: str
    rollout: RolloutRef | None = None


@dataclass(frozen=True)
class Converged:
    """This says what a schedule's converge run did, and names the rollouts to start."""

    outcome: str
    rollouts: list[RolloutRef] = field(default_factory=list)


@dataclass(frozen=True)
class PhaseRequest:
    """This is the input of a phase's activity."""

    rollout: str
    pod: str
    going_out: bool
    failure: str | None = None  # for the release: why the work stopped early


@dataclass(frozen=True)
class PhaseResult:
    """This is the result of a phase's activity, which names the phase to run next."""

    summary: str
    next_phase: str | None  # None: the workflow is done
    failure: str | None = None
    outcome: str = ""  # the pod's step, once the workflow is done
