"""A kind of pod: its shape, its step times and where its Redfish resources are."""

import math
from enum import StrEnum
from fractions import Fraction
from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from rollout.model.values import Duration, FileModel, Name

# With fewer of its GPUs good than this, a pod is quarantined: two trays of 18 may be lost.
_LEAST_GOOD_SHARE = Fraction(8, 9)

Uri = Annotated[str, Field(pattern=r"^/redfish/v1/")]
Chance = Annotated[float, Field(ge=0, le=1)]


class Kind(StrEnum):
    COMPUTE = "compute"
    SWITCH = "switch"
    POWER = "power"


class Target(FileModel):
    """Where an image goes. One controller takes its images in turn; two work side by side."""

    uris: list[Uri] = Field(default_factory=list)
    controller: Name = "bmc"


class Cycle(FileModel):
    """The action that activates armed firmware. A compute tray is powered off first."""

    uri: Uri
    reset_type: Name


class Dialect(FileModel):
    """The Redfish resources of one kind of tray."""

    identity: Uri
    system: Uri
    manager: Uri
    cycle: Cycle
    write_protect: Uri | None = None
    leak_detectors: Uri | None = None
    roots_of_trust: str = "*RoT*"
    back_when: list[Uri] = Field(default_factory=list)  # these answer once a cycle is over
    booted: list[Name] = Field(default_factory=list)  # values of BootProgress.LastState
    targets: dict[Name, Target]


class StepTimes(FileModel):
    """Typical times, for the forecast and for knowing when to poll."""

    tray_write: Duration
    arm: Duration
    upload_gap: Duration
    power_off: Duration
    aux_cycle: Duration
    host_boot: Duration
    switch_write: Duration
    switch_restart: Duration
    verify: Duration

    def write(self, kind: Kind) -> float:
        return self.switch_write if kind is Kind.SWITCH else self.tray_write


class Deadlines(FileModel):
    """How long a device may take over a step before it is left behind."""

    busy: Duration
    drain: Duration
    write: Duration
    power_off: Duration
    restart: Duration
    boot: Duration
    verify: Duration


class FaultRates(FileModel):
    """What the forecast assumes goes wrong."""

    stalled_write: Chance
    stall: Duration
    slow_restart: Chance
    slow_by: Duration
    dead_tray: Chance


class Platform(FileModel):
    name: Name
    gpu: Name
    racks: NonNegativeInt
    compute_trays: PositiveInt
    gpus_per_tray: PositiveInt
    switch_trays: NonNegativeInt
    gpus_needed: PositiveInt
    kw: Annotated[float, Field(gt=0)]
    times: StepTimes
    deadlines: Deadlines
    faults: FaultRates
    compute: Dialect
    switch: Dialect | None = None

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        if self.gpus_needed > self.gpus:
            raise ValueError(f"gpus_needed is over the {self.gpus} GPUs of a {self.name} pod.")
        if self.switch_trays and self.switch is None:
            raise ValueError("it has switch trays, so it needs a `switch` section.")
        return self

    @property
    def gpus(self) -> int:
        return self.compute_trays * self.gpus_per_tray

    @property
    def trays_needed(self) -> int:
        """The trays that a replica uses in one pod."""
        return math.ceil(self.gpus_needed / self.gpus_per_tray)

    @property
    def least_good_trays(self) -> int:
        return math.ceil(self.compute_trays * _LEAST_GOOD_SHARE)

    @property
    def trays_to_release(self) -> int:
        """Once this many are verified, the pod doesn't wait for the rest."""
        return max(self.trays_needed, self.least_good_trays)

    def trays(self, kind: Kind) -> int:
        return self.compute_trays if kind is Kind.COMPUTE else self.switch_trays

    def dialect(self, kind: Kind) -> Dialect | None:
        return {Kind.COMPUTE: self.compute, Kind.SWITCH: self.switch}.get(kind)
