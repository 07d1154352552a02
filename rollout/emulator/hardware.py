"""An emulated tray: its firmware slots, its power, and what it does to its pod."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from rollout.emulator.faults import Fault
from rollout.emulator.firmware import OLD, Family, families
from rollout.emulator.record import Record, Violation
from rollout.emulator.timeline import Timeline
from rollout.model.platform import Kind, Platform

_SIGMA = 0.1
_BACKGROUND_COPY = 445.0
_BMC_BEFORE_HMC = 0.85  # of an aux cycle: the BMC answers first
_BMC_LINGERS = 2.0  # it goes on answering for a moment after it has accepted a restart


class Workload(Protocol):
    def has_job(self, node: str) -> bool: ...
    def is_unheld(self, node: str) -> bool: ...


@dataclass
class World:
    """What every emulated device shares."""

    timeline: Timeline
    record: Record
    seed: int
    random_faults: bool
    workload: Workload = field(init=False)


@dataclass
class Pod:
    name: str
    fabric: str
    platform: Platform
    trays: list["Tray"] = field(default_factory=list)
    switches: list["Tray"] = field(default_factory=list)


@dataclass(slots=True)
class Slot:
    version: str
    stamp: int
    state: str


@dataclass(slots=True)
class Part:
    family: Family
    active: Slot
    inactive: Slot

    @property
    def controller(self) -> str:
        return "hmc" if self.family.name.startswith("HGX_") else "bmc"


@dataclass
class Task:
    id: str
    controller: str
    started: float
    state: str = "Running"
    messages: list[tuple[str, str, list[str]]] = field(default_factory=list)  # id, severity, args


class Tray:
    def __init__(self, world: World, pod: Pod, kind: Kind, name: str, rack: str) -> None:
        self.world = world
        self.pod = pod
        self.kind = kind
        self.name = name
        self.rack = rack
        self.faults: set[Fault] = set()
        # Its own dice, so that the order of requests across the site changes nothing.
        self._dice = random.Random(f"{world.seed}/{name}")
        self.serial = f"{self._dice.randrange(10**12, 10**13)}"
        self.parts = {
            f"{family.name}_{index}": Part(
                family,
                Slot(family.version(OLD), OLD, "Activated"),
                Slot(family.version(OLD), OLD, "Inactive"),
            )
            for family in families(pod.platform, kind)
            for index in range(family.count)
        }
        self.tasks: dict[str, Task] = {}
        self.tasks_made = 0
        self.power = "On"
        self.booted = self.bmc_up = self.hmc_up = self.gpus_report = True
        self.restarted_at = -1e6
        self.copying_until = 0.0
        self.bad_logins = 0
        self.unverified = False  # armed, and its versions not read since it came up
        self.lost_fabric = False  # a switch has restarted since it began to boot
        self._power_changes = 0

    def add_fault(self, fault: Fault) -> None:
        self.faults.add(fault)
        if fault is Fault.POWERED_OFF:
            self._lose_power()

    def strikes(self, fault: Fault, chance: float = 0.0, once: bool = False) -> bool:
        by_chance = self._dice.random() < chance and self.world.random_faults
        forced = fault in self.faults
        if once:
            self.faults.discard(fault)
        return forced or by_chance

    def takes(self, typical: float) -> float:
        return typical * math.exp(self._dice.gauss(0, _SIGMA))

    def violate(self, violation: Violation) -> None:
        self.world.record.violate(self.world.timeline.now, violation, self.name)

    @property
    def answers(self) -> bool:
        return self.bmc_up and Fault.UNREACHABLE not in self.faults

    @property
    def is_sound(self) -> bool:
        neighbours = [self, *self.pod.switches]
        return not self.lost_fabric and not any(tray.unverified for tray in neighbours)

    def visible_parts(self) -> dict[str, Part]:
        return {
            name: part
            for name, part in self.parts.items()
            if (self.hmc_up or part.controller == "bmc")
            and (self.gpus_report or "GPU" not in part.family.name)
        }

    def armed_parts(self) -> list[Part]:
        return [part for part in self.parts.values() if part.inactive.state == "PendingActivation"]

    def note_versions_read(self) -> None:
        if self.booted and self.gpus_report and not self.armed_parts():
            self.unverified = False

    def disturb(self, under_job: Violation) -> None:
        """A switch carries the whole pod's traffic."""
        nodes = [t.name for t in self.pod.trays] if self.kind is Kind.SWITCH else [self.name]
        if any(map(self.world.workload.has_job, nodes)):
            self.violate(under_job)
        elif any(map(self.world.workload.is_unheld, nodes)):
            self.violate(Violation.DISTURBED_WITHOUT_HOLD)

    def power_off(self, graceful: bool) -> None:
        if self.power == "Off" or (graceful and self.strikes(Fault.IGNORES_SHUTDOWN)):
            return
        self._cut_in()
        self.power = "PoweringOff"
        self._later(self.takes(self.pod.platform.times.power_off), self._lose_power)

    def power_on(self) -> None:
        if self.power != "Off" or self.strikes(Fault.IGNORES_POWER_ON, once=True):
            return
        if Fault.LEAK in self.faults:
            self.violate(Violation.LEAKING_TRAY_POWERED_ON)
        self._power_changes += 1
        self.power = "On"
        self.lost_fabric = not all(switch.booted for switch in self.pod.switches)
        times = self.pod.platform.times
        boot = self.takes(times.host_boot)
        self._later(boot, lambda: setattr(self, "booted", True))
        self._later(boot + self.takes(times.verify), lambda: setattr(self, "gpus_report", True))

    def cycle(self) -> None:
        """A compute tray's aux cycle or a switch's power cycle: what is armed becomes active."""
        platform = self.pod.platform
        is_switch = self.kind is Kind.SWITCH
        was_on = self.power == "On"
        self._cut_in()
        self.world.record.counts["power_cycles"] += 1
        armed = self.armed_parts()
        if not armed and Fault.WRITES_NOTHING not in self.faults and (was_on or not is_switch):
            self.violate(Violation.NEEDLESS_POWER_CYCLE)
        self._lose_power()
        if is_switch:
            for tray in self.pod.trays:
                tray.lost_fabric = True
        self._later(_BMC_LINGERS, self._go_dark)
        if self.strikes(Fault.NEVER_RETURNS, 0 if is_switch else platform.faults.dead_tray):
            return
        took = self.takes(platform.times.switch_restart if is_switch else platform.times.aux_cycle)
        if self.strikes(Fault.SLOW_RESTART, platform.faults.slow_restart):
            took += platform.faults.slow_by
        self._later(took * _BMC_BEFORE_HMC, lambda: self._start_bmc(armed))
        self._later(took, self._finish_cycle)

    def _cut_in(self) -> None:
        self.disturb(Violation.POWER_CUT_UNDER_JOB)
        if any(task.state == "Running" for task in self.tasks.values()):
            self.violate(Violation.RESET_DURING_WRITE)
        self._power_changes += 1
        self.booted = False

    def _later(self, delay: float, happen: Callable[[], None]) -> None:
        """Unless the power changes again first."""
        change = self._power_changes
        self.world.timeline.after(
            delay, lambda: happen() if change == self._power_changes else None
        )

    def _lose_power(self) -> None:
        self.power, self.booted = "Off", False
        if Fault.LEAK_ONCE_OFF in self.faults:
            self.faults.add(Fault.LEAK)

    def _go_dark(self) -> None:
        self.bmc_up = self.hmc_up = self.gpus_report = False
        self.tasks, self.tasks_made = {}, 0

    def _start_bmc(self, armed: list[Part]) -> None:
        for part in armed:
            new = part.inactive
            part.active = Slot(new.version, new.stamp, "Activated")
            part.inactive = Slot(new.version, new.stamp, "Inactive")
        self.bmc_up, self.restarted_at = True, self.world.timeline.now
        if armed:
            self.copying_until = self.restarted_at + self.takes(_BACKGROUND_COPY)

    def _finish_cycle(self) -> None:
        self.hmc_up = True
        if self.kind is Kind.SWITCH:
            self.power, self.booted, self.gpus_report = "On", True, True
        elif Fault.ALWAYS_ON in self.faults:
            self.power_on()
