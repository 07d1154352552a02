"""Defines the policy, which sets how careful a rollout is. Every field has a default."""

from itertools import count, pairwise
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from rollout.model.probes import Probe
from rollout.model.values import (
    Amount,
    CountOrShare,
    Duration,
    FileModel,
    Name,
    PositiveAmount,
    refuse_repeats,
    written,
)
from rollout.model.windows import Window, next_start

# The rises in interruptions that the canary test looks for.
RATIOS = (2, 3, 5, 10)

Rate = Annotated[float, Field(ge=1e-9, allow_inf_nan=False)]


class Budget(FileModel):
    p90: Duration = written("2h")

    @field_validator("p90")
    @classmethod
    def _above_zero(cls, seconds: float) -> float:
        if not seconds:
            raise ValueError("no pod could meet a budget of zero. Write a time such as 2h.")
        return seconds


class Training(FileModel):
    spare_reserve: Amount = written("25%")
    allow_pause: bool = False
    headroom: NonNegativeInt = 0
    patience: Duration = written("0s")

    def most_down(self, spare_replicas: int) -> int:
        """Return how many replicas of a job with this much slack may be down once we stop one.

        It is never under one, since no job can be moved without stopping a replica.
        """
        return max(spare_replicas - self.headroom, 1)

    def reserve_of(self, spares: int) -> int:
        """Return how many of these spares to keep free for real failures.

        A share rounds down, but at least one is kept if there are two or more spares.
        """
        amount = self.spare_reserve
        if not amount.is_share:
            return min(amount.of(spares), spares)
        return max(int(amount.value * spares), 1 if amount.value and spares >= 2 else 0)

    def spares_for(self, usable: int) -> int:
        """Return the fewest spares that leave `usable` of them above the reserve.

        No number does with a reserve of 100%, so the result is then `usable` itself.
        """
        amount = self.spare_reserve
        if not usable or not amount.is_share or amount.value == 1:
            return usable + (amount.of(0) if usable else 0)
        least = max(int((usable - 1) / (1 - amount.value)), usable)
        return next(n for n in count(least) if n - self.reserve_of(n) >= usable)


class Limits(FileModel):
    pods_out: PositiveAmount = written("10%")
    pods_staging: PositiveAmount = written("10%")
    pods_closing: PositiveAmount = written("10%")
    failed_pods: Amount = written("2%")
    failed_devices: Amount = written("2%")
    power_mw_per_minute: Rate | None = None
    upload_gbps: Rate | None = None

    def upload_seconds(self, size: int) -> float:
        """Return how long this many bytes take at `upload_gbps`, or 0 with no limit."""
        return size * 8 / (self.upload_gbps * 1e9) if self.upload_gbps else 0.0


class Canary(FileModel):
    pods: list[Name] = written([])
    soak: Duration = written("1h")
    rule_out: int | None = None
    max_soak: Duration = written("7d")
    probes: list[Probe] = written([])
    probe_every: Duration = written("10m")

    @field_validator("rule_out")
    @classmethod
    def _is_tested_for(cls, ratio: int | None) -> int | None:
        if ratio is not None and ratio not in RATIOS:
            raise ValueError(f"the test doesn't look for a {ratio}-fold rise. Use 2, 3, 5 or 10.")
        return ratio

    @field_validator("probes")
    @classmethod
    def _distinct(cls, probes: list[Probe]) -> list[Probe]:
        refuse_repeats((probe.name for probe in probes), "probe")
        return probes

    @model_validator(mode="after")
    def _can_be_kept(self) -> Self:
        if "max_soak" in self.model_fields_set and self.max_soak < self.soak:
            raise ValueError("its `max_soak` is under its `soak`. Raise it.")
        self.max_soak = max(self.max_soak, self.soak)
        if not (self.probe_every and all(probe.deadline for probe in self.probes)):
            raise ValueError(
                "`probe_every` or a probe's `deadline` is zero. Write a time like 10m."
            )
        return self


class Ethernet(FileModel):
    links_down: Amount = written("0")  # that a plane may lack, and still count as healthy
    exposed_share: Amount = written("20%")  # of a training step, spent waiting for the network

    @field_validator("exposed_share")
    @classmethod
    def _is_a_share(cls, amount: CountOrShare) -> CountOrShare:
        if amount.value and not amount.is_share:
            raise ValueError(f"{amount} is not a share. Write it like 20%.")
        return amount

    def share_lost(self, planes: int) -> float:
        """Return the share of its speed that a job loses while one of this many planes is out."""
        longer_by = float(self.exposed_share.value) / max(planes - 1, 1)
        return longer_by / (1 + longer_by)


class Policy(FileModel):
    waves: Annotated[list[PositiveAmount], Field(min_length=1)] = written(
        ["1", "2%", "10%", "100%"]
    )
    approve_after: list[PositiveInt] = written([])
    stage_while_running: bool = False
    reset_controllers_while_running: bool = False
    power_on_if_found_off: bool = False
    hold_suspects: Rate | None = None  # the score from which a tray is kept out, to be replaced
    on_failure: Literal["pause", "rollback"] = "pause"
    deadline: Duration | None = None
    max_wait: Duration = written("7d")
    windows: list[Window] = written([])
    # The site's windows, where the plan has others. Work must fit in both.
    site_windows: SkipJsonSchema[list[Window]] = Field(default=[], exclude_if=lambda w: not w)
    budget: Budget = written({})
    training: Training = written({})
    limits: Limits = written({})
    canary: Canary = written({})
    ethernet: Ethernet = Field(default=Ethernet(), exclude_if=lambda own: own == Ethernet())

    def next_start(self, now: float, seconds: float) -> float | None:
        """Return the first instant from `now` at which the windows allow work this long."""
        return next_start(self.windows, now, seconds, self.site_windows) if self.windows else now

    def without_a_canary(self, **changes: object) -> "Policy":
        """Return a policy for fixing pods: the same limits, but one wave and no soak."""
        plain: dict[str, object] = {
            "waves": ["100%"],
            "approve_after": [],
            "on_failure": "pause",
            "deadline": None,
        }
        plain |= {"canary": {"soak": "0s"}}
        return Policy.model_validate(self.model_dump(mode="json") | plain | changes)

    def with_one_pod_first(self, pods: int) -> "Policy":
        """Return this policy with a first wave of one pod, unless it has one or names canary pods.

        Each approval stays with its wave.
        """
        if self.canary.pods or self.waves[0].of(pods) == 1:
            return self
        waves = ["1", *map(str, self.waves)]
        changes = {"waves": waves, "approve_after": [wave + 1 for wave in self.approve_after]}
        return Policy.model_validate(self.model_dump(mode="json") | changes)

    @field_validator("waves")
    @classmethod
    def _cumulative(cls, waves: list[CountOrShare]) -> list[CountOrShare]:
        for earlier, later in pairwise(waves):
            if earlier.is_share == later.is_share and later.value < earlier.value:
                raise ValueError(
                    f"{later} follows {earlier}. Sizes are cumulative, as in [1, 10%, 100%]."
                )
        return waves
