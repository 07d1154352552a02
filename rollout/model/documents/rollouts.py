"""Documents about rollouts, pods and holds. `Plan` and `Status` have modules of their own."""

from pydantic import Field

from rollout.model.device import Device
from rollout.model.documents.base import Document, Timestamp
from rollout.model.plan import Plan
from rollout.model.states import HoldPurpose, Purpose, RolloutState


class Capacity(Document):
    pods: int
    gpus: int
    active_pods: int
    spare_pods: int
    megawatts: float
    pod_gpus: int = Field(exclude=True)
    pod_gpus_training: int = Field(exclude=True)


class RolloutSummary(Document):
    id: str
    bundle: str
    state: RolloutState
    purpose: Purpose
    reason: str
    wave: int
    waves: int
    pods: dict[str, int]  # how many are in each state
    switches: dict[str, int] = Field(default={}, exclude_if=lambda found: not found)
    started_at: Timestamp
    started_by: str
    stalled: str | None  # why nothing drives it


class Violation(Document):
    t: float
    rule: str
    subject: str
    what: str


class Audit(Document):
    id: str
    events: int  # how many were checked
    clean: bool
    violations: list[Violation]


class CommandOutput(Document):
    """What one of the site's hooks or health commands printed."""

    pod: str
    device: str | None
    name: str
    failure: str | None
    output: str
    at: Timestamp


class Hold(Document):
    node: str
    pod: str
    purpose: HoldPurpose
    label: str
    rollout: str | None  # None if a scan placed it
    since: Timestamp | None  # None if it is not recorded
    reason: str
    handed_off: str | None
    powered_off: bool = False  # by us
    recorded: bool = True  # False: only the scheduler knows of it, so run `recover`
    in_scheduler: bool | None = None  # None: the scheduler was not read


class Handoff(Document):
    pod: str
    handed_off: str  # by whom, and why


class RepairPreview(Document):
    """What a repair found in the device's slot, and what it would change."""

    plan: Plan
    device: Device
    serial: str | None  # of the hardware that is in the slot now
    versions: dict[str, str | None]  # that it runs now, by component
    has_new_identity: bool  # its certificate or host key differs from the one that we trust
    changes: dict[str, list[str]]  # the versions wanted, by component
    takes_over: str | None  # someone else's hold
