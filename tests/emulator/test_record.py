"""Provoke each violation once, to show that a clean record means something."""

import pytest

from rollout.emulator import bmc, packages, sessions, updates
from rollout.emulator.faults import Fault
from rollout.emulator.firmware import FIX
from rollout.emulator.layout import lay_out
from rollout.emulator.record import Violation
from rollout.emulator.site import EmulatedSite
from rollout.emulator.timeline import Timeline

from fleets import PLATFORMS, job

NEW_BMC = packages.Package("GB300", (packages.Entry("FW_BMC", 0x10, 1, "GB3-2612-01.0"),))
LATER_BMC = packages.Package("GB300", (packages.Entry("FW_BMC", 0x10, 3, "GB3-2612-01.0-r3"),))
NEW_PMC = packages.Package("GB300", (packages.Entry("FW_PMC", 0x10, 1, "3.3.0"),))


class Bench:
    """pod-01 is held and idle; pod-02 and pod-03 run a job. Time passes only when told to."""

    def __init__(self, seed=0):
        self.site = EmulatedSite(
            lay_out(3, [PLATFORMS["clemente"]]),
            seed=seed,
            random_faults=False,
            whole_rack=True,
            planes=2,
        )
        self.time = 0
        self.site.world.timeline = Timeline(1, lambda: self.time)
        self.scheduler = self.site.scheduler
        self.scheduler.submit(job("big", "pod-02", "pod-03", min_replicas=1))
        self.scheduler.holds |= {tray.name: "us" for tray in self.site.pods["pod-01"].trays}
        self.idle, self.busy = self.site.devices["pod-01-c01"], self.site.devices["pod-02-c01"]

    def wait(self, minutes):
        self.time += minutes * 60
        self.site.world.timeline.catch_up()

    def upload(self, tray, stage_only=False, package=NEW_BMC, wait=20):
        task = updates.begin(tray, updates.Upload(package, "bmc", frozenset(), stage_only, False))
        self.wait(wait)
        return task

    def off(self, tray):
        tray.power_off(graceful=False)
        self.wait(2)

    def release(self, tray):
        self.scheduler._release({"nodes": [tray.name], "holder": "us"})

    def stop(self, replica):
        self.scheduler._stop({"job": "big", "replica": replica})

    def restart(self, switch):
        self.site.switches[switch].next_version = "9"
        self.site.switches[switch].restart()

    def drain(self, spine, is_drained=True):
        self.site.switches[f"hall-1-spine-{spine}"].set_drain(is_drained)
        self.wait(5)

    @property
    def violations(self):
        return {entry["violation"] for entry in self.site.report()["violations"]}


PROVOCATIONS = {
    Violation.LEAF_UNDER_JOB: lambda b: b.restart("pod-02-leaf"),
    Violation.SPINE_RESTARTED_WITH_TRAFFIC: lambda b: b.restart("hall-1-spine-1-1"),
    Violation.TWO_PLANES_IMPAIRED: lambda b: (b.drain("1-1"), b.drain("2-1")),
    Violation.WRONGLY_UNDRAINED: lambda b: (
        b.drain("1-1"),
        b.restart("hall-1-spine-1-1"),
        b.drain("1-1", False),
    ),
    Violation.POWER_CUT_UNDER_JOB: lambda b: b.site.devices["pod-02-s01"].power_off(False),
    Violation.ARMED_UNDER_JOB: lambda b: b.upload(b.busy),
    Violation.DISTURBED_WITHOUT_HOLD: lambda b: (b.release(b.idle), b.off(b.idle)),
    Violation.NEEDLESS_REFLASH: lambda b: (b.upload(b.idle), b.upload(b.idle)),
    Violation.NEEDLESS_POWER_CYCLE: lambda b: (b.off(b.idle), b.idle.cycle()),
    Violation.RESET_DURING_WRITE: lambda b: (b.upload(b.idle, wait=1), b.off(b.idle)),
    Violation.UNVERIFIED_NODE_RELEASED: lambda b: (b.upload(b.idle), b.release(b.idle)),
    Violation.JOB_ON_UNVERIFIED_FIRMWARE: lambda b: (
        b.upload(b.idle),
        b.scheduler.holds.clear(),
        b.scheduler.submit(job("rash", "pod-01")),
    ),
    Violation.LEAKING_TRAY_POWERED_ON: lambda b: (
        b.idle.add_fault(Fault.LEAK),
        b.off(b.idle),
        b.idle.power_on(),
    ),
    Violation.TWO_SHELVES_AT_ONCE: lambda b: [
        b.upload(shelf, package=NEW_PMC, wait=1) for shelf in b.site.pods["pod-01"].shelves[:2]
    ],
    Violation.SHELF_POWER_CONTROL_USED: lambda b: bmc._reset(
        b.site.devices["pod-01-p01"], "/Chassis/PowerShelf_0/Actions/Chassis.Reset", "ForceOff"
    ),
    Violation.ACCOUNT_LOCKED: lambda b: [
        sessions.accepts(b.idle, "admin", "no") for _ in range(10)
    ],
    Violation.STEPPING_STONE_SKIPPED: lambda b: (
        b.site.world.stones.update({3: 1}),
        b.upload(b.idle, package=LATER_BMC),
    ),
    Violation.TOO_MANY_REPLICAS_DOWN: lambda b: (b.stop("r0"), b.stop("r1")),
}


@pytest.mark.parametrize("violation", Violation)
def test_each_violation_is_caught(violation):
    bench = Bench()
    PROVOCATIONS[violation](bench)
    assert bench.violations == {violation}


def test_a_skipped_stepping_stone_is_refused_and_an_undone_fix_is_counted():
    bench = Bench()
    bench.site.world.stones[3] = 1
    assert bench.upload(bench.idle, package=LATER_BMC).state == "Exception"
    bench.idle.install_hardware(FIX)
    updates.begin(bench.idle, updates.Upload(NEW_BMC, "bmc", frozenset(), False, True))
    bench.wait(20)
    bench.idle.reset_controller("bmc")
    bench.wait(10)
    assert bench.site.report()["counts"]["fixes_undone"] == 1


def test_a_staged_image_is_harmless_under_a_job_and_is_armed_in_a_minute_or_so():
    bench = Bench()
    bench.upload(bench.busy, stage_only=True)
    bench.upload(bench.idle, stage_only=True)
    assert bench.upload(bench.idle, wait=2).state == "Completed"
    assert bench.violations == set()


def test_a_version_changes_only_with_the_power_cycle():
    bench = Bench()
    part = bench.idle.parts["FW_BMC_0"]
    bench.upload(bench.idle)
    bench.off(bench.idle)
    assert (part.active.version, part.inactive.state) == ("GB3-2509-02.0", "PendingActivation")
    bench.idle.cycle()
    bench.wait(1)
    assert not bench.idle.answers
    bench.wait(5)
    assert (part.active.version, bench.idle.tasks) == ("GB3-2612-01.0", {})


def test_a_package_for_other_hardware_completes_with_nothing_written():
    bench = Bench()
    task = bench.upload(bench.idle, package=packages.Package("H100", NEW_BMC.entries))
    assert (task.state, bench.idle.parts["FW_BMC_0"].inactive.state) == ("Completed", "Inactive")
    assert "No Matching Devices" in str(task.messages)


def test_the_seed_decides_the_times():
    first, again, other = (Bench(seed).idle.draw_duration(600) for seed in (1, 1, 2))
    assert first == again != other


def test_a_package_is_read_back_unless_it_is_cut_short():
    built = packages.build(NEW_BMC, "release", 1000)
    assert packages.read(built, len(built)) == NEW_BMC
    assert packages.read(built, len(built) - 1) is None
