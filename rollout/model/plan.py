"""Defines a plan: what is fixed before a rollout starts, and what it is expected to cost."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from rollout.model.ethernet import EthernetPlan
from rollout.model.events import Event
from rollout.model.platform import Platform
from rollout.model.stamps import Direction
from rollout.model.states import Mode, Phase, Purpose


class Wave(BaseModel):
    pods: list[str]


class BlockedPod(BaseModel):
    pod: str
    reason: str


class PlannedChange(BaseModel):
    """Counts the devices on which one component goes from one version to another."""

    model_config = ConfigDict(serialize_by_alias=True, validate_by_name=True)

    component: str
    old: str | None = Field(validation_alias="from", serialization_alias="from")  # None: not read
    to: str
    devices: int
    direction: Direction


class PlannedPath(BaseModel):
    """Lists the pods that go through the same stepping stones."""

    via: list[str]  # empty if they go straight to the bundle
    pods: list[str]


class CostlyJob(BaseModel):
    """Says what a job that can't be moved costs a plan, and what would free its nodes."""

    job: str
    owner: str | None
    pods: list[str]
    pods_blocked: int
    idle_gpu_hours: float
    delay_hours: float  # how long the rollout waits for it
    is_ended: bool
    rule: str | None  # to add to `scheduler.rules`, in YAML
    owner_command: str
    operator_command: str | None


class Reserve(BaseModel):
    """Counts the spares of one fabric and platform: how many it has, keeps free and needs."""

    fabric: str
    platform: str
    spares: int
    reserve: int
    needed: int  # for every replica to move once and wait for no slow pod, with the reserve


class PodTimes(BaseModel):
    """Holds the upgrade times and upload sizes that the planner expects for one platform."""

    source: Literal["profile", "recorded"]
    recorded_pods: int  # that did the same work here
    work: str  # equal for plans that ask the same of a pod
    out_percentiles: list[float]  # seconds, from the 1st to the 100th
    staging_bytes: int
    out_bytes: int

    @property
    def p50(self) -> float:
        return self.out_percentiles[49]

    @property
    def p90(self) -> float:
        return self.out_percentiles[89]

    def slowest(self, pods: int, stand_ins: int = 0) -> float:
        """Return how long until all but the slowest `stand_ins` of this many pods are back."""
        return self.out_percentiles[max(pods - stand_ins, 1) * 100 // (pods + 1)]


RateSource = Literal["assumed", "recorded", "given"]


class WithInterruptions(BaseModel):
    """Forecasts a rollout while jobs keep failing, leaving out what the failures cost anyway."""

    mtbi: float  # the mean GPU-hours between interruptions
    source: RateSource
    hours_p50: float
    lost_gpu_hours: float
    minutes_training_stopped: float  # the mean over the GPUs of the jobs that it stops
    free_stops: float = 0.0  # the mean number; see `training.patience`
    draws: int


class Forecast(BaseModel):
    hours_p50: float
    hours_p90: float
    pod_p90_minutes: float
    lost_gpu_hours: float
    moves: dict[str, int]
    restarts: dict[str, int]  # by job, in the median draw
    most_restarts: int  # of one job, in any draw
    most_replicas_down: int  # of one job, at once, in any draw
    spares_needed: int
    draws: int
    draws_needing_repairs: int  # pods that it had damaged held it up
    draws_unfinished: int  # faults left more pods blocked than the plan lists
    with_interruptions: WithInterruptions | None = None  # None for another strategy, or an old plan


class Strategy(BaseModel):
    """Holds the forecast for one row of `plan --compare`."""

    name: str
    forecast: Forecast
    pods_blocked: int
    patience_hours: float | None = None  # if it differs from the plan only in this, or not at all


class CanaryOutlook(BaseModel):
    """Says what the first wave's soak can rule out, if it sees no interruption."""

    soak_hours: float
    running_gpus: int
    control_gpus: int
    gpu_hours_between_interruptions: float
    source: RateSource
    rules_out: int | None
    pod_hours_to_rule_out: dict[int, float]  # by ratio; empty with no control pods
    probes: list[str]


class RollbackTargets(BaseModel):
    """Says whether a plan's pods could be rolled back, and to which bundles."""

    possible: bool
    to: list[str]
    reason: str | None = None  # why not
    below_floor: bool = False  # the earlier firmware is known, but devices would refuse it
    by_scan: dict[str, list[str]] = {}  # pods with no baseline, by the bundle that they match


class Pace(BaseModel):
    """Records when each pod came back in one draw, and when the draw ended.

    Times are in seconds, scaled so that the end is the forecast's P50.
    """

    pods_back: list[float]
    end: float


class Draw(BaseModel):
    """Holds one simulated run of the plan, to compare the real rollout with."""

    events: list[Event]
    pace: Pace
    training_gpus: int  # in the whole fleet, when the plan was made
    phase_seconds: dict[Phase, float]  # of a typical pod


class PlanBasis(BaseModel):
    """Holds the settings that a plan was made with, which its rollout is then bound to."""

    scheduler: dict[str, Any] | None  # None if site.yaml named none
    profiles: dict[str, Platform]


class Plan(BaseModel):
    id: str
    bundle: str
    mode: Mode
    purpose: Purpose = Purpose.UPGRADE
    repairs: str | None = None  # the devices, as text for people
    devices: dict[str, list[str]] = {}  # by pod: those to repair, or the only ones that get a fix
    downgrade: str | None = None  # why `start` needs --allow-downgrade
    pods: int
    gpus: int
    waves: list[Wave]
    blocked: list[BlockedPod]
    changes: list[PlannedChange] = []
    paths: list[PlannedPath] = []  # only if the bundle has stepping stones
    costly_jobs: list[CostlyJob] = []  # the costliest first
    jobs_ended: list[str] = []
    up_to_date: list[str]
    reserves: list[Reserve]
    staging: bool
    checks: list[str]
    unchecked: list[str] = []  # what this hardware can't show, by the last scan
    budget_minutes: float
    deadline_hours: float | None
    # Moves are chosen so as to end by this time, which is set for the P90 to meet the deadline.
    aim_hours: float | None
    step_times: dict[str, PodTimes]  # by platform
    forecast: Forecast
    canary: CanaryOutlook | None = None
    rollback: RollbackTargets | None = None
    on_failure: str = "pause"
    approve_after: list[int] = []
    comparison: list[Strategy] = []
    ethernet: EthernetPlan | None = Field(default=None, exclude_if=lambda part: part is None)
    warnings: list[str]
    draw: Draw | None = Field(default=None, exclude=True)  # too large for the document
    basis: PlanBasis | None = Field(default=None, exclude=True)  # likewise

    @property
    def matched_by_scan(self) -> dict[str, list[str]]:
        return self.rollback.by_scan if self.rollback else {}

    @property
    def patience_trade(self) -> dict[float, WithInterruptions]:
        """Return the forecast for each patience that was compared, by its hours, in order."""
        rows = ((row.patience_hours, row.forecast.with_interruptions) for row in self.comparison)
        found = {hours: each for hours, each in rows if hours is not None and each}
        return dict(sorted(found.items()))

    @property
    def over_budget(self) -> bool:
        return self.forecast.pod_p90_minutes > self.budget_minutes
