"""How careful a rollout is. Every field has a default."""

from itertools import count, pairwise
from typing import Annotated

from pydantic import Field, field_validator

from rollout.model.values import (
    Amount,
    CountOrShare,
    Duration,
    FileModel,
    Name,
    PositiveAmount,
    only_default,
    written,
)
from rollout.model.windows import Window

Rate = Annotated[float, Field(ge=0.001, allow_inf_nan=False)]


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

    def reserve_of(self, spares: int) -> int:
        """A share is rounded down, but keeps one of two or three spares."""
        amount = self.spare_reserve
        if not amount.is_share:
            return min(amount.of(spares), spares)
        return max(int(amount.value * spares), 1 if amount.value and spares >= 2 else 0)

    def spares_for(self, usable: int) -> int:
        """The fewest that leave this many above the reserve. With a reserve of 100%, none do."""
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
        """How long this many bytes take up a fabric's share."""
        return size * 8 / (self.upload_gbps * 1e9) if self.upload_gbps else 0.0


class Canary(FileModel):
    pods: list[Name] = written([])
    soak: Duration = written("1h")
    rule_out: Annotated[int | None, only_default(None)] = None
    max_soak: Duration = written("7d")


class Policy(FileModel):
    waves: Annotated[list[PositiveAmount], Field(min_length=1)] = written(
        ["1", "2%", "10%", "100%"]
    )
    approve_after: Annotated[list[int], only_default([])] = written([])
    stage_while_running: bool = False
    reset_controllers_while_running: bool = False
    power_on_if_found_off: bool = False
    on_failure: Annotated[str, only_default("pause")] = "pause"
    deadline: Duration | None = None
    max_wait: Duration = written("7d")
    windows: list[Window] = written([])
    budget: Budget = written({})
    training: Training = written({})
    limits: Limits = written({})
    canary: Canary = written({})

    @field_validator("waves")
    @classmethod
    def _cumulative(cls, waves: list[CountOrShare]) -> list[CountOrShare]:
        for earlier, later in pairwise(waves):
            if earlier.is_share == later.is_share and later.value < earlier.value:
                raise ValueError(
                    f"{later} follows {earlier}. Sizes are cumulative, as in [1, 10%, 100%]."
                )
        return waves
