"""A month of a fleet under a converge schedule, judged by what the emulator saw."""

import pytest
from upgrade_paths import add_bundle

from rollout.emulator.firmware import NEW, OLD

from fleets import job
from sites import until

pytestmark = pytest.mark.slow

DAY = 24 * 3600
STONE, SPRING, FIX = 3, 4, 5  # releases; the fix's BMC is newer than the later bundle's
PINNED = "pod-03"


class Witness:
    """Replaces trays, and checks each job's start from inside the emulator's scheduler."""

    def __init__(self, site):
        self.site, self.wrongs = site, []
        self.unverified = {}  # the trays that a scan has seen replaced, with their power changes
        occupy = site.scheduler._occupy

        def start(replica, pods, nodes):
            self.wrongs += [f"a job started on {n}" for n in nodes if not self.is_verified(n)]
            occupy(replica, pods, nodes)

        site.scheduler._occupy = start

    def is_verified(self, name):
        tray = self.site.devices[name]
        was_restarted = tray.power_changes > self.unverified.get(name, -1)
        peers = [other for other in tray.pod.trays if other.name not in self.unverified]
        return was_restarted and all(firmware(tray) == firmware(other) for other in peers)

    def replace(self, name):
        """Swap a tray for one on the oldest firmware, and wait until a scan has seen it."""
        site, tray = self.site, self.site.devices[name]
        power_changes = tray.power_changes
        site.do(lambda: site.emulated.replace(name, OLD))
        until(lambda: name in site.scheduler.holds or tray.power_changes > power_changes)
        self.unverified[name] = power_changes


def firmware(device):
    """Return the versions that a pod may not be mixed in."""
    return {name: p.active.version for name, p in device.parts.items() if name != "FW_BMC_0"}


@pytest.mark.timeout(900)
def test_a_month_under_a_converge_schedule(make_site):
    jobs = [job(f"j{n}", f"pod-0{n}") for n in (1, 2, 3)]
    site = make_site(4, jobs, speed=20_000).load_both()
    witness, devices, winter = Witness(site), site.devices, site.files.bundle_name
    unpinned = [name for name, device in devices.items() if device.pod.name != PINNED]
    policy = site.policy(
        waves=[1, "100%"],
        reset_controllers_while_running=True,
        budget={"p90": "1000d"},
        max_wait="1000d",
    )
    site.configure(policy=str(policy), accept_new_serials=True)
    site.serve().ok("schedule", "create", "converge", "--cron", "*/3 * * * * * *", "--converge")

    def day(number):
        until(lambda: site.do(lambda: site.emulated.world.timeline.now) >= number * DAY)

    def settle(release):
        def is_settled():
            record = site.record
            is_live = any(r["state"] == "running" for r in site.ok("list")["rollouts"])
            return not (is_live or record["holds"] or set(record["off_target"]) & set(unpinned))

        site.emulated.target = release
        until(is_settled, timeout=300)

    def without_the_fix():
        trays = (name for name in unpinned if "FW_BMC_0" in devices[name].parts)
        return [name for name in trays if devices[name].parts["FW_BMC_0"].active.stamp != FIX]

    def work_done():
        return site.do(lambda: {n: (d.power_changes, firmware(d)) for n, d in devices.items()})

    site.ok("pin", "add", "--select", f"rack={PINNED}-r1", "--reason", "a benchmark")
    site.ok("target", "set", winter)
    settle(NEW)
    day(5)
    witness.replace("pod-01-c09")
    witness.replace(f"{PINNED}-c09")
    settle(NEW)

    day(10)
    site.ok("freeze", "add", "launch", "--until", "30d")
    add_bundle(site, "stone", STONE)
    site.ok("target", "set", add_bundle(site, "spring", SPRING, requires=("stone", STONE)))
    witness.replace("pod-04-c09")
    before, stops = work_done(), site.record["counts"].get("replica_stops")
    fix = site.ok("plan", add_bundle(site, "urgent", FIX, fixes=winter))["id"]
    assert site("start", fix, "--yes").code == 2
    site("start", fix, "--yes", "--wait", "--override-freeze", "--reason", "CVE-2027-0001")
    assert without_the_fix() == ["pod-04-c09"]  # which is held
    last_run = site.ok("schedule", "list")["schedules"][0]["last_run_at"]
    until(lambda: site.ok("schedule", "list")["schedules"][0]["last_run_at"] != last_run)
    day(17)
    assert (work_done(), site.record["counts"].get("replica_stops")) == (before, stops)
    assert list(site.record["holds"]) == ["pod-04-c09"]

    site.ok("freeze", "lift", "launch")
    settle(SPRING)
    day(25)
    busy = next(node for node in site.scheduler._busy if not node.startswith(PINNED))
    taken = {devices[node].pod.name for node in site.scheduler._busy}
    (idle,) = site.emulated.pods.keys() - taken
    witness.replace(f"{idle}-c01")
    site.do(lambda: site.scheduler.submit(job("late", idle)))  # on its first free trays
    site.do(lambda: site.scheduler.end("late"))  # which leaves a spare to move the next job to
    witness.replace(busy)
    settle(SPRING)
    day(30)

    assert witness.wrongs == []
    assert len(witness.unverified) == 5
    site.assert_clean(site.devices_of(PINNED), held=[])
    pinned = (p for n in site.devices_of(PINNED) for p in devices[n].parts.values())
    assert {part.active.stamp for part in pinned} == {OLD}
    assert (without_the_fix(), site.record["counts"].get("fixes_undone", 0)) == ([], 0)
    assert site("inventory", "drift", "--check").code == 0
    assert site.ok("converge", "--yes")["rollouts"] == []
