"""Model an emulated device: its firmware slots, its power, and its effect on its pod."""

import math
import random
import uuid
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from rollout.emulator.faults import BadBundle, Fault
from rollout.emulator.firmware import FIX, FIXED_FAMILY, NEW, OLD, Family
from rollout.emulator.record import Record, Violation
from rollout.emulator.timeline import Timeline
from rollout.model.platform import Kind, Platform

if TYPE_CHECKING:
    from rollout.emulator.ethernet import EthernetSwitch

# Step times are log-normal with this spread, as in the reference scenarios.
_SIGMA = 0.1
# NVIDIA's example of a background copy takes 7 min 25 s.
_BACKGROUND_COPY = 445.0
# Someone else's update lasts long enough to be noticed, and short enough to be waited out.
_FOREIGN_TASK = 300.0
# NVIDIA's BMCs keep this many tasks.
_MOST_TASKS = 100
# With `Fault.LINGERS` a device answers for this long, which outlasts rollout's wait to resend.
_LONG_LINGER = 180.0
# The BMC answers after this share of an aux cycle, so that there is a time when the HMC doesn't.
_BMC_BEFORE_HMC = 0.85
# A BMC goes on answering for a moment after it has accepted a restart.
_BMC_LINGERS = 2.0


class Workload(Protocol):
    """This is what devices need to know from the scheduler to detect a violation."""

    def has_job(self, node: str) -> bool: ...
    def is_unheld(self, node: str) -> bool: ...


@dataclass
class World:
    """A world holds what every emulated device shares."""

    timeline: Timeline
    record: Record
    seed: int
    random_faults: bool
    whole_rack: bool
    password: str
    bad_bundle: BadBundle | None = None
    fixes: set[int] = field(default_factory=lambda: {FIX})  # releases that may go in under a job
    stones: dict[int, int] = field(default_factory=dict)  # what a part must run first, by release
    workload: Workload = field(init=False)

    def disturb(self, nodes: list[str], under_job: Violation, device: str) -> None:
        """Record a violation if a node that a device affects runs a job or is not held."""
        if any(map(self.workload.has_job, nodes)):
            self.record.violate(self.timeline.now, under_job, device)
        elif any(map(self.workload.is_unheld, nodes)):
            self.record.violate(self.timeline.now, Violation.DISTURBED_WITHOUT_HOLD, device)


@dataclass
class Pod:
    name: str
    fabric: str
    platform: Platform
    trays: list["Tray"] = field(default_factory=list)
    switches: list["Tray"] = field(default_factory=list)
    shelves: list["Tray"] = field(default_factory=list)
    leaves: list["EthernetSwitch"] = field(default_factory=list)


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
        return self.family.controller


@dataclass
class Task:
    id: str
    controller: str
    started: float
    state: str = "Running"
    status: str | None = None  # where it is worse than its messages
    monitor_spent: bool = False
    says_running: bool = False  # at 100%, though it has ended
    is_hung: bool = False
    messages: list[tuple[str, str, list[str]]] = field(default_factory=list)  # id, severity, args


class Tray:
    """A tray is one emulated device: a compute tray, a switch tray or a power shelf."""

    def __init__(
        self, world: World, pod: Pod, kind: Kind, name: str, rack: str, fitted: list[Family]
    ) -> None:
        self.families = fitted
        self.makes_background_copies = kind is not Kind.POWER
        self.world = world
        self.pod = pod
        self.kind = kind
        self.name = name
        self.rack = rack
        # It has its own generator, so that the order of requests across the site changes nothing.
        self._random = random.Random(f"{world.seed}/{name}")
        self.password: str | None = None  # if it has one of its own
        self.install_hardware(OLD)
        self.unverified = False  # armed or replaced, and not read back since it came up
        self.power_changes = self._cycles = 0

    def install_hardware(self, release: int) -> None:
        """Put new hardware in the slot, as at the start or when a technician replaces it."""
        self.serial = f"{self._random.randrange(10**12, 10**13)}"
        self.faults: set[Fault] = set()
        self.parts = {
            name: Part(
                family,
                Slot(family.version(release), family.stamp(release), "Activated"),
                Slot(family.version(release), family.stamp(release), "Inactive"),
            )
            for family in self.families
            for name in family.ids
        }
        self.security_floor: int | None = None  # of its BMCs; None if it doesn't report one
        self.tasks: dict[str, Task] = {}
        self.sessions: dict[str, float] = {}
        self.tasks_made = self.bad_logins = 0
        self.power = "On"
        self.booted = self.bmc_up = self.hmc_up = self.gpus_report = self.unverified = True
        self.restarted_at = dict.fromkeys(("bmc", "hmc"), -1e6)
        self.copying_until = self.locked_until = 0.0
        self.applies_at_once = False  # a power shelf's setting
        self.upgraded = False  # it has activated something, and not gone back
        self.slowdown = 1
        self.faked_success = False  # it said that a write went well, and wrote nothing
        self.shows_boot = True
        self.refuses_next_login = False
        self.lost_fabric = False  # a switch has restarted since it began to boot

    def add_fault(self, fault: Fault) -> None:
        self.faults.add(fault)
        first = next(iter(self.parts.values()))
        match fault:
            case Fault.POWERED_OFF:
                self._lose_power()
            case Fault.FORGOT_BOOT:
                self.shows_boot = False
            case Fault.UPDATE_RUNNING:
                self.run_foreign_task("bmc")
            case Fault.STALE_PENDING_SLOT:
                for part in self.parts.values():
                    if part.family.target == first.family.target:
                        part.inactive = Slot("", OLD, "PendingActivation")
            case Fault.BLANK_VERSION:
                blank = Slot("    ", OLD, "Inactive")
                self.parts["FW_BMC_1"] = Part(Family("spare", 0, 1, None, ("    ",)), blank, blank)
            case Fault.GPUS_LOOK_ABSENT if "HGX_FW_GPU_1" in self.parts:
                self.parts["HGX_FW_GPU_1"].active.version = "97.00.72.00.00"

    def has(self, fault: Fault, once: bool = False) -> bool:
        """Return whether it has this fault. With `once`, the fault is also cleared."""
        present = fault in self.faults
        if once:
            self.faults.discard(fault)
        return present

    def fault_occurs(self, fault: Fault, chance: float = 0.0, once: bool = False) -> bool:
        """Return whether a fault happens now, because it was added or by chance."""
        by_chance = self._random.random() < chance and self.world.random_faults
        return self.has(fault, once) or by_chance

    def runs_bad_bundle(self, defect: BadBundle) -> bool:
        """Return whether it runs the new release, and that release has this defect."""
        return self.world.bad_bundle is defect and any(
            part.active.stamp == NEW for part in self.parts.values()
        )

    def runs_fix(self, part: Part) -> bool:
        return part.family.name == FIXED_FAMILY and part.active.stamp in self.world.fixes

    @property
    def uuid(self) -> str:
        return str(uuid.uuid5(uuid.NAMESPACE_OID, self.serial))

    @property
    def sku(self) -> str:
        return self.pod.platform.gpu + (" other" if Fault.OTHER_MAKER in self.faults else "")

    @property
    def gpus(self) -> int:
        lost = self.upgraded and Fault.GPU_GOES_MISSING in self.faults
        return self.pod.platform.gpus_per_tray - lost

    def write_time(self, controller: str) -> float:
        times = self.pod.platform.times
        by_kind = {Kind.SWITCH: times.switch_write, Kind.POWER: times.shelf_write}
        return times.nic_write if controller == "host" else by_kind.get(self.kind, times.tray_write)

    def new_task(self, controller: str) -> Task:
        prefix = "HGX_" if controller == "hmc" else ""
        task = Task(f"{prefix}{self.tasks_made}", controller, self.world.timeline.now)
        self.tasks_made += 1
        self.tasks[task.id] = task
        if len(self.tasks) > _MOST_TASKS:
            del self.tasks[next(iter(self.tasks))]
        return task

    def run_foreign_task(self, controller: str) -> None:
        """Start an update task that someone else might have started."""
        task = self.new_task(controller)
        self.world.timeline.after(_FOREIGN_TASK, lambda: setattr(task, "state", "Completed"))

    def is_writing(self, controller: str | None = None) -> bool:
        running = [task for task in self.tasks.values() if task.state == "Running"]
        return any(controller in (None, task.controller) for task in running)

    def would_cut_a_write(self, controller: str | None = None) -> bool:
        """Return whether a reset now would interrupt a write.

        A task that has hung for longer than any write may take no longer counts as one.
        """
        long_ago = self.world.timeline.now - self.pod.platform.deadlines.write
        return any(
            task.state == "Running" and not (task.is_hung and task.started < long_ago)
            for task in self.tasks.values()
            if controller in (None, task.controller)
        )

    def draw_duration(self, typical: float) -> float:
        """Draw a random duration for a step that typically takes this long."""
        return typical * self.slowdown * math.exp(self._random.gauss(0, _SIGMA))

    def violate(self, violation: Violation) -> None:
        self.world.record.violate(self.world.timeline.now, violation, self.name)

    @property
    def answers(self) -> bool:
        return self.bmc_up and Fault.UNREACHABLE not in self.faults

    @property
    def is_healthy(self) -> bool:
        """Return whether it and its switches are verified, and it has not lost its fabric."""
        is_verified = not any(tray.unverified for tray in (self, *self.pod.switches))
        has_network = not any(leaf.unverified for leaf in self.pod.leaves)
        return is_verified and has_network and not self.lost_fabric

    def visible_parts(self) -> dict[str, Part]:
        """Return the parts that Redfish shows now."""
        hidden = ["GPU"] * (not self.gpus_report) + ["CPU"] * (Fault.BIOS_IN_SYSTEM in self.faults)
        renamed = self.upgraded and Fault.PSUS_RENAMED in self.faults
        return {
            f"{zlib.crc32(name.encode()):08x}" if renamed and "PSU" in name else name: part
            for name, part in self.parts.items()
            if part.controller == "bmc" or (part.controller == "hmc" and self.hmc_up)
            if not any(word in name for word in hidden)
        }

    def armed_parts(self) -> list[Part]:
        return [
            part
            for part in self.parts.values()
            if part.inactive.state == "PendingActivation" and part.inactive.version
        ]

    def record_versions_read(self) -> None:
        """Count the device as verified, if it is up and has nothing armed."""
        if self.booted and self.gpus_report and not self.armed_parts():
            self.unverified = False

    def disturb(self, under_job: Violation) -> None:
        """Record a violation if a node that this device affects runs a job or is not held.

        A switch carries the whole pod's traffic and a shelf its power, so they affect every node.
        """
        nodes = [self.name] if self.kind is Kind.COMPUTE else [t.name for t in self.pod.trays]
        self.world.disturb(nodes, under_job, self.name)

    def power_off(self, graceful: bool) -> None:
        if self.power == "Off" or (graceful and self.has(Fault.IGNORES_SHUTDOWN)):
            return
        self._begin_power_cut()
        self.power = "PoweringOff"
        self._later(self.draw_duration(self.pod.platform.times.power_off), self._lose_power)

    def power_on(self) -> None:
        if self.power != "Off" or self.has(Fault.IGNORES_POWER_ON, once=True):
            return
        if Fault.LEAK in self.faults:
            self.violate(Violation.LEAKING_TRAY_POWERED_ON)
        self.power_changes += 1
        self.power, self.shows_boot = "On", True
        self.lost_fabric = not all(switch.booted for switch in self.pod.switches)
        times = self.pod.platform.times
        boot = self.draw_duration(times.host_boot)
        self._later(boot, lambda: setattr(self, "booted", True))
        has_gpus = any("GPU" in name and part.family.target for name, part in self.parts.items())
        self._later(
            boot + self.draw_duration(times.verify) * has_gpus,
            lambda: setattr(self, "gpus_report", True),
        )

    def reset_host(self, reset_type: str) -> None:
        if reset_type in ("ForceOff", "GracefulShutdown"):
            self.power_off(graceful=reset_type == "GracefulShutdown")
        elif reset_type in ("On", "ForceOn"):
            self.power_on()
        elif not self.has(Fault.IGNORES_ONE_STEP_CYCLE):
            self.reboot()

    def reboot(self) -> None:
        self._begin_power_cut()
        self._lose_power()
        self.power_on()

    def reset_controller(self, controller: str, asked: bool = True) -> None:
        """Restart a controller, which activates only its own firmware. The host keeps running."""
        if asked and self.would_cut_a_write(None if controller == "bmc" else controller):
            self.violate(Violation.RESET_DURING_WRITE)
        self.world.record.counts["controller_resets"] += asked
        self.faults -= {Fault.NO_ROOM, Fault.CRITICAL_UNTIL_RESET, Fault.HANGS_UNTIL_RESET}
        own = [part for part in self.armed_parts() if part.controller == controller]
        armed = [part for part in own if "BMC" in part.family.name or self.kind is Kind.POWER]
        flag = f"{controller}_up"

        def go_down() -> None:
            setattr(self, flag, False)
            self.tasks = {n: t for n, t in self.tasks.items() if t.controller != controller}
            for part in self.parts.values():
                if part.controller == controller and part.inactive.state == "WriteInProgress":
                    part.inactive.state = "Inactive"

        def come_up() -> None:
            setattr(self, flag, True)
            self._activate(armed, controller)

        self.world.timeline.after(_BMC_LINGERS if asked else 0, go_down)
        if not self.has(Fault.NEVER_RETURNS):
            self.world.timeline.after(
                self.draw_duration(self.pod.platform.times.controller_reset), come_up
            )

    def cycle(self) -> None:
        """Activate what is armed, by a compute tray's aux cycle or a switch's power cycle."""
        platform = self.pod.platform
        is_switch = self.kind is Kind.SWITCH
        was_on = self.power == "On"
        self._begin_power_cut()
        self.world.record.counts["power_cycles"] += 1
        armed = self.armed_parts()
        if not (armed or self.faked_success) and (was_on or not is_switch):
            self.violate(Violation.NEEDLESS_POWER_CYCLE)
        self._lose_power()
        if is_switch:
            for tray in self.pod.trays:
                tray.lost_fabric = True
        lingers = _LONG_LINGER if self.has(Fault.LINGERS) else _BMC_LINGERS
        self._cycles += 1
        self._in_this_cycle(lingers, self._drop_controllers)
        if self.fault_occurs(Fault.NEVER_RETURNS, 0 if is_switch else platform.faults.dead_tray):
            return
        is_deadly = self.world.bad_bundle is BadBundle.KILLS_TWO_TRAYS
        if is_deadly and self in self.pod.trays[:2] and any(p.inactive.stamp == NEW for p in armed):
            return
        took = self.draw_duration(
            platform.times.switch_restart if is_switch else platform.times.aux_cycle
        )
        if self.fault_occurs(Fault.SLOW_RESTART, platform.faults.slow_restart):
            took += platform.faults.slow_by
        if self.has(Fault.HMC_STAYS_PENDING):
            armed = [part for part in armed if part.controller != "hmc"]
        self._in_this_cycle(lingers + took * _BMC_BEFORE_HMC, lambda: self._start_bmc(armed))
        self._in_this_cycle(lingers + took, self._finish_cycle)

    def _begin_power_cut(self) -> None:
        """Begin to cut the power, and record a violation if that is unsafe."""
        self.disturb(Violation.POWER_CUT_UNDER_JOB)
        if self.would_cut_a_write():
            self.violate(Violation.RESET_DURING_WRITE)
        self.power_changes += 1
        self.booted = False

    def _later(self, delay: float, callback: Callable[[], None]) -> None:
        """Schedule an event that is dropped if the power changes again first."""
        change = self.power_changes
        self.world.timeline.after(
            delay, lambda: callback() if change == self.power_changes else None
        )

    def _in_this_cycle(self, delay: float, callback: Callable[[], None]) -> None:
        """Schedule an event that only another power cycle cancels, whatever the host is told."""
        cycle = self._cycles
        self.world.timeline.after(delay, lambda: callback() if cycle == self._cycles else None)

    def _lose_power(self) -> None:
        self.power, self.booted = "Off", False
        if Fault.LEAK_ONCE_OFF in self.faults:
            self.faults.add(Fault.LEAK)

    def _drop_controllers(self) -> None:
        self.power_changes += 1
        self._lose_power()
        self.bmc_up = self.hmc_up = self.gpus_report = False
        self.tasks, self.tasks_made = {}, 0

    def _start_bmc(self, armed: list[Part]) -> None:
        self.bmc_up = True
        self.refuses_next_login = self.has(Fault.REFUSES_LOGIN_ONCE, once=True)
        self._activate(armed, "bmc")

    def _activate(self, armed: list[Part], controller: str) -> None:
        for part in armed:
            new = part.inactive
            if new.stamp < part.active.stamp and new.version != part.active.version:
                self.world.record.counts["downgrades"] += 1
                if self.runs_fix(part):
                    self.world.record.counts["fixes_undone"] += 1
            part.active = Slot(new.version, new.stamp, "Activated")
            part.inactive = Slot(new.version, new.stamp, "Inactive")
        now = self.restarted_at[controller] = self.world.timeline.now
        if armed:
            self.upgraded = any(part.active.stamp != OLD for part in self.parts.values())
        if armed and self.makes_background_copies:
            self.copying_until = now + self.draw_duration(_BACKGROUND_COPY)

    def _finish_cycle(self) -> None:
        self.hmc_up, self.restarted_at["hmc"] = True, self.world.timeline.now
        if self.has(Fault.FLAPS):
            self.world.timeline.after(_LONG_LINGER / 4, lambda: setattr(self, "bmc_up", False))
            self.world.timeline.after(_LONG_LINGER * 2, lambda: setattr(self, "bmc_up", True))
        if self.kind is Kind.SWITCH:
            self.power, self.booted, self.gpus_report = "On", True, True
        elif Fault.ALWAYS_ON in self.faults:
            self.power_on()
