"""Defines interruptions of training, and the statistics that judge a bundle by them."""

from datetime import datetime

from pydantic import AwareDatetime, BaseModel, ConfigDict

from rollout.model.jobs import Remark
from rollout.model.text import count


class Interruption(BaseModel):
    """Records an interruption on one pod. Those close in time with one id are one incident."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    id: str
    time: AwareDatetime
    pod: str
    node: Remark = None  # of the tray that failed, if that is known


class NodeFailure(BaseModel):
    """Records an interruption on one node, for a scheduler that doesn't know about pods."""

    id: str
    time: AwareDatetime
    node: str


class Comparison(BaseModel):
    """Compares interruptions on upgraded pods with those on other pods of the same platforms."""

    canary_interruptions: int = 0
    canary_gpu_hours: float = 0.0
    control_interruptions: int = 0
    control_gpu_hours: float = 0.0
    evidence: float = 1.0  # the most that it has been
    alarm: bool = False
    ruled_out: int | None = None  # the smallest rise
    is_on_record: bool = True  # something reports interruptions for these hours

    @property
    def figures(self) -> str:
        if not self.is_on_record:
            return "nothing reports interruptions"
        return (
            f"{count(self.canary_interruptions, 'interruption')} in {self.canary_gpu_hours:,.0f} "
            f"GPU-hours on upgraded pods, against {self.control_interruptions:,} in "
            f"{self.control_gpu_hours:,.0f} on the rest"
        )

    @property
    def summary(self) -> str:
        if self.alarm:
            return (
                f"interruptions have risen: {self.figures} (evidence {self.evidence:,.0f}, of 20)"
            )
        if not self.ruled_out:
            return f"{self.figures}, too little to rule out a rise"
        return f"{self.figures}, which rules out a {self.ruled_out}-fold rise"


class Rate(BaseModel):
    """Gives one bundle's rate of interruption on one platform.

    Intervals are at 95%, and a bound of None means unbounded.
    """

    bundle: str | None  # None: what pods ran before their first rollout
    platform: str
    gpu_hours: float
    interruptions: int
    gpu_hours_between: float | None
    gpu_hours_between_interval: tuple[float, float | None]
    per_day_per_8000_gpus: float | None
    per_day_per_8000_gpus_interval: tuple[float, float | None]
    # Against the bundle that most of its pods had before it.
    replaced: str | None = None
    rate_ratio: float | None = None
    rate_ratio_interval: tuple[float, float | None] | None = None
    verdict: str | None = None


class Goodput(BaseModel):
    """Gives the share of training GPU-hours that one rollout left running."""

    id: str
    bundle: str
    hours: float
    training_gpu_hours: float
    lost_gpu_hours: float
    goodput: float | None


class Suspect(BaseModel):
    """Ranks a tray by its faults. One today scores 1, and it halves every three weeks."""

    device: str
    pod: str
    node: str | None
    score: float
    reason: str


class Reliability(BaseModel):
    periods: list[tuple[datetime, datetime]]
    bundles: list[Rate]
    left_out: int  # incidents that a rollout caused, or that fell on more than one bundle
    rollouts: list[Goodput]
    suspects: list[Suspect] = []  # only if they were asked for
