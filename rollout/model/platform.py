"""A kind of pod: its shape, its step times and where its Redfish resources are."""

import math
from enum import StrEnum
from fractions import Fraction
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from rollout.model.values import Duration, FileModel, Name, listed, written

# With fewer of its GPUs good than this, a pod is quarantined: two trays of 18 may be lost.
_LEAST_GOOD_SHARE = Fraction(8, 9)

# A longer budget stretches a deadline only so far: a dead device must be given up in the end.
_MOST_STRETCH = 4

Uri = Annotated[str, Field(pattern=r"^/redfish/v1/")]
Chance = Annotated[float, Field(ge=0, le=1)]


class Kind(StrEnum):
    COMPUTE = "compute"
    SWITCH = "switch"
    POWER = "power"


class Via(StrEnum):
    MULTIPART = "multipart"
    SIMPLE_UPDATE = "simple_update"
    RAW_PUSH = "raw_push"
    NVOS_FIRMWARE = "nvos_firmware"
    NVOS_IMAGE = "nvos_image"
    FLINT = "flint"

    @property
    def is_redfish(self) -> bool:
        return self in (Via.MULTIPART, Via.SIMPLE_UPDATE, Via.RAW_PUSH)


class Target(FileModel):
    """Where an image goes. One controller takes its images in turn; two work side by side."""

    # The first that the device offers is used. NVIDIA's BMCs force whatever comes by raw push,
    # so it is never a fallback unless a profile lists it.
    via: Annotated[list[Via], BeforeValidator(listed), Field(min_length=1)] = written("multipart")
    uris: list[Uri] = Field(default_factory=list)
    controller: Name = "bmc"
    push_uri: Uri | None = None  # for a raw push, where the service names none
    activates_itself: bool = False  # its controller restarts, so its task can't be followed
    part: Name | None = None  # NVOS's name for it
    folder: Name | None = None  # where NVOS wants the file
    unpack_as: Name | None = None  # send the package's one image, with this file extension

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if len(self.via) > 1 and not all(via.is_redfish for via in self.via):
            raise ValueError("only Redfish's ways can be alternatives. List one.")
        if Via.NVOS_FIRMWARE in self.via and not self.part:
            raise ValueError("it needs a `part`. Add it.")
        if self.via[0] in (Via.NVOS_FIRMWARE, Via.NVOS_IMAGE) and not self.folder:
            raise ValueError("it needs a `folder`. Add it.")
        return self


class VersionField(FileModel):
    """A version that a device keeps outside its firmware inventory."""

    uri: Uri
    field: Name


class Cycle(FileModel):
    """The action that activates armed firmware. A compute tray is powered off first."""

    uri: Uri
    reset_type: Name


class Dialect(FileModel):
    """A power shelf's Redfish resources. It has no power action: those would cut a rack's power."""

    identity: Uri | None = None  # by default, the first chassis with a serial number
    write_protect: Uri | None = None
    roots_of_trust: str = "*RoT*"
    version_fields: dict[Name, VersionField] = Field(default_factory=dict)
    targets: dict[Name, Target]


class TrayDialect(Dialect):
    system: Uri
    manager: Uri
    other_managers: dict[Name, Uri] = Field(default_factory=dict)  # by controller
    cycle: Cycle
    leak_detectors: Uri | None = None
    back_when: list[Uri] = Field(default_factory=list)  # these answer once a cycle is over
    booted: list[Name] = Field(default_factory=list)  # values of BootProgress.LastState
    processors: Uri | None = None
    nvlinks_per_gpu: NonNegativeInt = 0

    def manager_of(self, controller: str) -> str | None:
        return self.manager if controller == "bmc" else self.other_managers.get(controller)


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
    controller_reset: Duration
    shelf_write: Duration
    nic_write: Duration

    def write(self, kind: Kind, target: Target) -> float:
        if Via.FLINT in target.via:
            return self.nic_write
        by_kind = {Kind.SWITCH: self.switch_write, Kind.POWER: self.shelf_write}
        return by_kind.get(kind, self.tray_write)


class Deadlines(FileModel):
    """How long a device may take over a step before it is left behind."""

    busy: Duration
    drain: Duration
    write: Duration
    shelf_write: Duration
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
    compute: TrayDialect
    switch: TrayDialect | None = None
    power: Dialect | None = None

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        if self.gpus_needed > self.gpus:
            raise ValueError(f"gpus_needed is over the {self.gpus} GPUs of a {self.name} pod.")
        if self.switch_trays and self.switch is None:
            raise ValueError("it has switch trays, so it needs a `switch` section.")
        for target in self.power.targets.values() if self.power else ():
            if not target.activates_itself or not target.via[0].is_redfish:
                raise ValueError("a power shelf's target must be Redfish's, with activates_itself.")
        return self

    @property
    def gpus(self) -> int:
        return self.compute_trays * self.gpus_per_tray

    @property
    def trays_needed(self) -> int:
        """The trays that a replica uses in one pod."""
        return math.ceil(self.gpus_needed / self.gpus_per_tray)

    @property
    def megawatts(self) -> float:
        return self.kw / 1000

    @property
    def least_good_trays(self) -> int:
        return math.ceil(self.compute_trays * _LEAST_GOOD_SHARE)

    @property
    def trays_to_release(self) -> int:
        """Once this many are verified, the pod doesn't wait for the rest."""
        return max(self.trays_needed, self.least_good_trays)

    def within(self, budget: float) -> "Platform":
        """With each deadline raised to its step's share of the budget.

        None is lowered: a late pod is counted anyway, and a device given up needs a repair.
        """
        times = self.times
        typical = {
            "write": times.tray_write,
            "power_off": times.power_off,
            "restart": times.aux_cycle,
            "boot": times.host_boot,
            "verify": times.verify,
        }
        stretched = {}
        for step, seconds in typical.items():
            least = getattr(self.deadlines, step)
            share = round(budget * seconds / (sum(typical.values()) or 1) / 60) * 60
            stretched[step] = min(max(least, share), least * _MOST_STRETCH)
        return self.model_copy(update={"deadlines": self.deadlines.model_copy(update=stretched)})

    def trays(self, kind: Kind) -> int:
        return self.compute_trays if kind is Kind.COMPUTE else self.switch_trays

    def dialect(self, kind: Kind) -> Dialect | None:
        return {Kind.COMPUTE: self.compute, Kind.SWITCH: self.switch, Kind.POWER: self.power}[kind]
