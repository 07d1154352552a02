"""A plan: what is frozen before a rollout starts, and what it is expected to cost."""

from pydantic import BaseModel

from rollout.model.states import Mode


class Wave(BaseModel):
    pods: list[str]


class BlockedPod(BaseModel):
    pod: str
    reason: str


class Reserve(BaseModel):
    fabric: str
    platform: str
    spares: int
    reserve: int


class Forecast(BaseModel):
    hours_p50: float
    hours_p90: float
    pod_p90_minutes: float
    lost_gpu_hours: float
    moves: dict[str, int]


class Plan(BaseModel):
    id: str
    bundle: str
    mode: Mode
    repairs: str | None = None  # the device
    pods: int
    gpus: int
    waves: list[Wave]
    blocked: list[BlockedPod]
    up_to_date: list[str]
    reserves: list[Reserve]
    staging: bool
    checks: list[str]
    budget_minutes: float
    forecast: Forecast
    warnings: list[str]

    @property
    def over_budget(self) -> bool:
        return self.forecast.pod_p90_minutes > self.budget_minutes
