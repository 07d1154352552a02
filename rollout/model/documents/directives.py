"""Documents about targets, pins and freezes, and about converging on the targets."""

from typing import Literal

from pydantic import Field

from rollout.model.documents.base import Document, SwitchNames, Timestamp


class Directive(Document):
    """What a target, a pin and a freeze all have."""

    id: int
    state: Literal["upcoming", "in force", "expired", "lifted"]
    selectors: list[str]
    pods: list[str]  # that it applies to now, or will when it begins
    switches: SwitchNames = Field(default_factory=list)  # likewise
    by: str
    reason: str | None
    created_at: Timestamp
    until: Timestamp | None
    lifted_at: Timestamp | None
    lifted_by: str | None


class Target(Directive):
    """A target. Its `pods` leave out those where a later one wins."""

    bundle: str


class Pin(Directive):
    pass


class Freeze(Directive):
    name: str
    starts_at: Timestamp


class ConvergeStep(Document):
    """One rollout or repair that converging starts, or would start."""

    id: str | None  # None until it is started
    bundle: str
    pods: list[str]
    switches: SwitchNames = Field(default_factory=list)
    devices: list[str]  # that it repairs; none in a rollout
    hours_p50: float
    lost_gpu_hours: float


class Convergence(Document):
    """What converging did or would do, and what it leaves alone."""

    on_target: int = 0  # pods
    rollouts: list[ConvergeStep] = Field(default_factory=list)
    repairs: list[ConvergeStep] = Field(default_factory=list)
    under_way: list[str] = Field(default_factory=list)  # rollouts that already have the work
    # These two give a reason for each pod or device.
    waiting: dict[str, str] = Field(default_factory=dict)  # on purpose, or it clears by itself
    needs_a_person: dict[str, str] = Field(default_factory=dict)

    @property
    def started(self) -> list[str]:
        return [step.id for step in (*self.rollouts, *self.repairs) if step.id]
