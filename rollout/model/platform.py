"""Defines a platform: a kind of pod, with its shape, step times and firmware targets."""

import math
from enum import StrEnum
from fractions import Fraction
from typing import Annotated, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from rollout.model.dialect import Cycle, Dialect, Upload, Uri, Via
from rollout.model.errors import suggest
from rollout.model.values import Duration, FileModel, Name, refuse_repeats

# With fewer of its GPUs good than this, a pod is quarantined: two trays of 18 may be lost.
_LEAST_GOOD_SHARE = Fraction(8, 9)

# A longer budget stretches a deadline only so far: a dead device must be given up in the end.
_MOST_STRETCH = 4

POWER_CYCLE = "power_cycle"  # in a profile's `order`

Chance = Annotated[float, Field(ge=0, le=1)]


class Kind(StrEnum):
    COMPUTE = "compute"
    SWITCH = "switch"
    POWER = "power"
    ETHERNET = "ethernet"  # not a part of any pod; see ethernet.py


class Target(Upload):
    """Says where an image goes. The device's dialect supplies any setting that is left out."""

    controller: Name = "bmc"  # the one that takes it, and that a reset restarts
    activates_itself: bool = False  # its controller restarts, so its task can't be followed
    part: Name | None = None  # NVOS's name for it
    folder: Name | None = None  # where NVOS wants the file
    unpack_as: Name | None = None  # send the package's one image, with this file extension

    @property
    def first_via(self) -> Via:
        return self.via[0] if self.via else Via.MULTIPART

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.via and len(self.via) > 1 and not all(via.is_redfish for via in self.via):
            raise ValueError("`via` can list several methods only if all are Redfish. List one.")
        if self.first_via is Via.NVOS_FIRMWARE and not self.part:
            raise ValueError("it needs a `part`. Add it.")
        if self.first_via in (Via.NVOS_FIRMWARE, Via.NVOS_IMAGE) and not self.folder:
            raise ValueError("it needs a `folder`. Add it.")
        return self


class VersionField(FileModel):
    """Locates a version that a device reports outside its firmware inventory."""

    uri: Uri
    field: Name


class DeviceProfile(FileModel):
    """Lists the firmware targets of one kind of device.

    A power shelf has only these settings. It has no power action, which would cut a rack's power.
    Each URI is optional, and overrides what is discovered.
    """

    targets: dict[Name, Target]
    order: list[Name] = Field(default_factory=list)  # targets, with POWER_CYCLE between them
    overlap_writes: bool = False  # images for different controllers are written side by side
    allows_downgrades: bool | None = None  # by default, only switch trays do
    identity: Uri | None = None
    write_protect: Uri | None = None  # not needed: every chassis is read
    roots_of_trust: str = "*"  # a glob of the chassis whose background copies count
    version_fields: dict[Name, VersionField] = Field(default_factory=dict)

    @field_validator("order")
    @classmethod
    def _orders_its_targets(cls, order: list[str], info: ValidationInfo) -> list[str]:
        known = [*info.data.get("targets", order), POWER_CYCLE]
        for name in order:
            if name not in known:
                raise ValueError(f"no target is {name!r}. {suggest(name, known)}")
        refuse_repeats((name for name in order if name != POWER_CYCLE), "target")
        if POWER_CYCLE in order and cls is DeviceProfile:
            raise ValueError(f"a power shelf is never power cycled. Remove {POWER_CYCLE}.")
        return order

    @property
    def resources(self) -> list[str]:
        """Return the URIs that this profile names, which the device must have."""
        fields = [place.uri for place in self.version_fields.values()]
        return list(filter(None, [self.identity, *fields]))

    def round_of(self, target: str) -> int:
        """Return how many power cycles come before this target. An unlisted target goes last."""
        before = self.order[: self.order.index(target)] if target in self.order else self.order
        return before.count(POWER_CYCLE)


class TrayProfile(DeviceProfile):
    """Lists a compute or switch tray's firmware targets, and how to power and check it.

    Each URI is optional, and overrides what is discovered.
    """

    needs_ac_cycle: bool = False  # a restart of its BMC doesn't activate everything
    nvlinks_per_gpu: NonNegativeInt = 0
    system: Uri | None = None
    manager: Uri | None = None
    other_managers: dict[Name, Uri] = Field(default_factory=dict)  # by controller
    cycle: Cycle | None = None
    leak_detectors: Uri | None = None  # a collection that no chassis links to
    back_when: list[Uri] = Field(default_factory=list)  # these answer once a cycle is over
    booted: list[Name] = Field(default_factory=list)  # values of BootProgress.LastState
    processors: Uri | None = None

    @property
    def resources(self) -> list[str]:
        own = [self.system, self.manager, self.processors, *self.other_managers.values()]
        return [*super().resources, *filter(None, own), *self.back_when]

    def can_reset(self, controller: str) -> bool:
        return controller in ("bmc", "hmc", *self.other_managers)


class StepTimes(FileModel):
    """Gives the typical time of each step, for the forecast and for deciding when to poll."""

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
        if target.first_via is Via.FLINT:
            return self.nic_write
        by_kind = {Kind.SWITCH: self.switch_write, Kind.POWER: self.shelf_write}
        return by_kind.get(kind, self.tray_write)


class Deadlines(FileModel):
    """Sets how long a device may take over each step before it is left behind."""

    busy: Duration
    drain: Duration
    write: Duration
    shelf_write: Duration
    power_off: Duration
    restart: Duration
    boot: Duration
    verify: Duration


class FaultRates(FileModel):
    """Sets the faults that the forecast assumes."""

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
    liquid_cooled: bool = True
    times: StepTimes
    deadlines: Deadlines
    faults: FaultRates
    compute: TrayProfile
    switch: TrayProfile | None = None
    power: DeviceProfile | None = None
    # From their own files. They are stored with the profile, so every worker has the plan's.
    dialects: list[Dialect] = Field(default_factory=list)

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        if self.gpus_needed > self.gpus:
            raise ValueError(f"gpus_needed is over the {self.gpus} GPUs of a {self.name} pod.")
        if self.switch_trays and self.switch is None:
            raise ValueError("it has switch trays, so it needs a `switch` section.")
        for target in self.power.targets.values() if self.power else ():
            if not target.activates_itself or not target.first_via.is_redfish:
                raise ValueError(
                    "a power shelf's target must use Redfish and set activates_itself."
                )
        return self

    @property
    def gpus(self) -> int:
        return self.compute_trays * self.gpus_per_tray

    @property
    def trays_needed(self) -> int:
        """Return how many trays a replica uses in one pod."""
        return math.ceil(self.gpus_needed / self.gpus_per_tray)

    @property
    def megawatts(self) -> float:
        return self.kw / 1000

    @property
    def least_good_trays(self) -> int:
        """Return the fewest good trays that a pod can have without being quarantined."""
        return math.ceil(self.compute_trays * _LEAST_GOOD_SHARE)

    @property
    def trays_to_release(self) -> int:
        """Return how many trays must be verified for the pod to go back without the rest."""
        return max(self.trays_needed, self.least_good_trays)

    def within(self, budget: float) -> "Platform":
        """Return this platform with each deadline raised to its step's share of the budget.

        No deadline is lowered: a late pod is counted anyway, while a device that is given up needs
        a repair.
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

    def allows_downgrades(self, kind: Kind) -> bool:
        """Return whether these devices go back to older firmware without an operator's say-so."""
        profile = self.profile_of(kind)
        said = profile.allows_downgrades if profile else None
        return kind is Kind.SWITCH if said is None else said

    def profile_of(self, kind: Kind) -> DeviceProfile | None:
        profiles = {Kind.COMPUTE: self.compute, Kind.SWITCH: self.switch, Kind.POWER: self.power}
        return profiles.get(kind)
