"""Test NVOS, network cards, power shelves, hooks and health commands, over real SSH and SFTP."""

import asyncio
import json
import sys

import pytest

from rollout.devices.transport.access import Access
from rollout.devices.transport.commands import run_command
from rollout.files.home import Home
from rollout.model.errors import InputError

from driving import drive_each_pod
from fleets import job
from sites import Site

pytestmark = pytest.mark.slow

FAULTS = {
    "pod-01-p01": "needs_if_match",
    "pod-01-p02": "refuses_if_match",
    "pod-01-p03": "patch_already_exists",
    "pod-02-c01": "fabric_never_ready",
    "pod-02-p02": "psus_renamed",
    "pod-03-c01": "joins_other_cluster",
    "pod-04-c01": "burn_fails",
    "pod-05-s01": "fabric_manager_fails",
    "pod-06-s02": "nvos_install_fails",
    "pod-07-c01": "other_psid",
}


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    with Site(
        tmp_path_factory.mktemp("rack"), 7, faults=FAULTS, whole_rack=True, shelves=3
    ) as site:
        site.pods = drive_each_pod(site.load(), stage_while_running=True)
        yield site


def test_every_part_of_a_pod_is_upgraded_with_one_power_cycle_and_no_violation(done):
    assert (done.pods["pod-01"]["state"], done.pods["pod-01"]["failed_devices"]) == ("upgraded", {})
    assert set(done.record["off_target"]).isdisjoint(done.devices_of("pod-01"))
    assert done.record["violations"] == []
    firmware = {d["name"]: d["firmware"] for d in done.ok("inventory", "list")["devices"]}
    assert firmware["pod-01-s01"]["nvos:image"] == "nvos-25.02.2579"
    assert firmware["pod-01-s01"]["nvos:CPLD3"] == "CPLD000370_REV0700"
    assert firmware["pod-01-c01"]["nic:ConnectX8_1"] == "40.46.3006"
    assert firmware["pod-01-c01"]["nic:BlueField3_0"] == "32.46.3048"
    assert firmware["pod-01-p03"]["FW_PSU_6"] == "01050105"


def test_no_image_is_left_on_a_devices_disk(done):
    for name in ("pod-01-s01", "pod-01-c01"):
        disk = done.emulated.listeners.disk(done.devices[name])
        assert [path for path in disk.rglob("*") if path.is_file()] == []


@pytest.mark.parametrize(
    ("device", "state", "reason"),
    [
        ("pod-02-c01", "degraded", "since the upgrade: the fabric of GPU 0 is In Progress/N/A"),
        ("pod-02-p02", "degraded", "FW_PSU_* did not report the new version"),
        ("pod-02-p03", "degraded", "it was not tried, since pod-02-p02 failed in its rack"),
        ("pod-03-c01", "degraded", "its GPUs are in the cluster"),
        ("pod-04-c01", "degraded", "flint exited with 1: -E- Burning"),
        ("pod-05-s01", "quarantined", "since the upgrade: its fabric manager is not ok"),
        ("pod-06-s02", "quarantined", "Failed to install"),
        ("pod-07-c01", "degraded", "is for the PSID MT_ConnectX8"),
    ],
)
def test_what_fails_is_named(done, device, state, reason):
    pod = done.pods[device[:6]]
    assert reason in pod["failed_devices"][device]
    assert pod["state"] == state


def test_the_plan_says_what_is_checked_and_blocks_what_it_cant_reach(make_site):
    site = make_site(1, whole_rack=True, shelves=3).load()
    plan = site.plan()
    assert "each GPU's fabric state and cluster UUID, on 9 of 9 trays" in plan["checks"]
    assert plan["forecast"]["pod_p90_minutes"] > 3 * 2 * 20
    site.configure(nvos=None)
    plan = site.plan()
    assert "not the switches' fabric manager: site.yaml has no `nvos`" in plan["checks"]
    assert "needs `nvos` in site.yaml" in plan["blocked"][0]["reason"]


RECORDER = """
import json, os, pathlib, sys
step, who = os.environ["ROLLOUT_STEP"], os.environ.get("ROLLOUT_DEVICE", os.environ["ROLLOUT_POD"])
print(json.dumps({"arguments": sys.argv[1:], "nodes": os.environ["ROLLOUT_NODES"]}))
failing = pathlib.Path("failing").read_text().splitlines()
if f"hang {step} {who}" in failing:
    os.execvp("sleep", ["sleep", "600"])
sys.exit(f"{step} {who}" in failing)
"""


def with_commands(site, *failing, only=None):
    (site.path / "recorder.py").write_text(RECORDER)
    (site.path / "failing").write_text("\n".join(failing))
    command = {"command": [sys.executable, "-SI", "recorder.py", "--node={node}", "{pod}"]}
    hooks = ("after_drain", "before_power_on", "after_boot", "burn_in")
    site.configure(
        hooks={name: command for name in hooks if only in (None, name)},
        health={} if only else {"dcgm": command, "nccl": command | {"per": "pod"}},
    )
    return site


def test_hooks_and_health_commands_run_in_order_with_their_values_as_plain_text(make_site):
    site = with_commands(make_site(1, has_scheduler=False))
    node = "$(touch gone); {pod} 'x'"
    site.files.inventory.write_text(
        site.files.inventory.read_text().replace(",pod-01-c01\n", f",{node}\n")
    )
    assert "the health command nccl, for each pod" in site.load().plan()["checks"]
    assert drive_each_pod(site)["pod-01"]["state"] == "upgraded"
    outputs = [
        o for o in site.ok("output", site.id)["outputs"] if o["device"] in (None, "pod-01-c01")
    ]
    names = [output["name"] for output in outputs]
    assert [
        name for name in names if "dcgm" not in name and "_on" not in name and "boot" not in name
    ] == [*("nccl (before)", "after_drain", "nccl", "burn_in")]
    own = [output for output in outputs if output["device"]]
    assert [o["name"] for o in own] == ["dcgm (before)", "before_power_on", "after_boot", "dcgm"]
    assert names.index("after_drain") < names.index("before_power_on")
    assert json.loads(own[0]["output"])["arguments"] == [f"--node={node}", "pod-01"]
    assert not (site.path / "gone").exists()


def test_a_command_that_failed_before_the_upgrade_too_is_not_blamed_on_it(make_site):
    failing = ("dcgm (before) pod-01-c01", "dcgm pod-01-c01", "dcgm pod-01-c02", "nccl pod-02")
    site = with_commands(make_site(2), *failing).load()
    pods = drive_each_pod(site)
    assert pods["pod-01"]["earlier_faults"] == {"pod-01-c01": ["the health command dcgm fails"]}
    assert pods["pod-01"]["failed_devices"] == {
        "pod-01-c02": "since the upgrade: the health command dcgm fails"
    }
    assert (pods["pod-02"]["state"], "nccl fails" in pods["pod-02"]["reason"]) == (
        "quarantined",
        True,
    )
    assert "== pod-02: nccl exited with 1\n{" in site("output", site.id, "--pod", "pod-02").out


def test_a_hook_that_runs_past_its_deadline_is_killed_and_its_pod_is_not_flashed(make_site):
    site = with_commands(make_site(1), "hang after_drain pod-01", only="after_drain").load()
    pod = drive_each_pod(site)["pod-01"]
    assert (pod["state"], pod["reason"]) == (
        "quarantined",
        "the hook after_drain ran past its deadline",
    )
    assert "uploads" not in site.record["counts"]


def test_swapped_os_addresses_are_found_before_anything_goes_through_them(make_site):
    site = make_site(2, [job("training", "pod-02", movable=False)], whole_rack=True, shelves=0)
    addresses, text = site.emulated.os_addresses, site.files.inventory.read_text()
    for slot in ("c01", "s01"):
        ours, theirs = (f"{addresses[f'pod-0{n}-{slot}']}\n" for n in (1, 2))
        text = text.replace(ours, "\0").replace(theirs, ours).replace("\0", theirs)
    site.files.inventory.write_text(text)
    scanned = site.load()("inventory", "scan", "--json").json
    assert (scanned["scanned"], len(scanned["failed"])) == (22, 4)
    pod = drive_each_pod(site, "--select", "pod=pod-01")["pod-01"]
    assert (pod["state"], "Check its `os` address" in pod["reason"]) == ("blocked", True)
    assert ("uploads" in site.record["counts"], site.record["violations"]) == (False, [])


def test_a_check_that_cant_be_made_stops_the_pod_before_its_drain(make_site):
    site = make_site(1, whole_rack=True, shelves=0)
    site.edit(site.files.bundle, lambda bundle: bundle.update(images=bundle["images"][:1]))
    site.do(lambda: [site.emulated.listeners._hosts[f"pod-01-c0{n}"].close() for n in (1, 2)])
    pod = drive_each_pod(site.load())["pod-01"]
    assert (pod["state"], "its fabric can't be checked" in pod["reason"]) == ("blocked", True)
    assert site.events(site.id, "pod_drained") == []


def test_a_health_command_that_never_ran_is_not_excused(make_site):
    site = make_site(1).load()
    site.configure(health={"nccl": {"command": ["sh", "-c", "no-such-test"], "per": "pod"}})
    pod = drive_each_pod(site)["pod-01"]
    assert (pod["state"], "exited with 127" in pod["reason"]) == ("blocked", True)
    site.configure(health={"nccl": {"command": ["./no-such-test"]}})
    with pytest.raises(InputError, match=r"health\.nccl: \./no-such-test is not a program"):
        Access(Home(site.path), None).check_commands()


@pytest.mark.parametrize(
    ("script", "failure"),
    [("sleep 5 & echo ok", None), ("echo ok; sleep 600", "ran past its deadline")],
)
def test_a_command_is_judged_by_its_own_exit(tmp_path, script, failure):
    ran = asyncio.run(run_command(["sh", "-c", script], {}, 3, tmp_path))
    assert (ran.failure, ran.output) == (failure, "ok\n")


def test_a_shelf_that_cant_be_read_stops_the_others_in_its_rack(make_site):
    site = make_site(1, faults={"pod-01-p03": "unreachable"}, whole_rack=True, shelves=3)
    site.edit(site.files.bundle, lambda bundle: bundle.update(images=bundle["images"][-1:]))
    failed = drive_each_pod(site.load())["pod-01"]["failed_devices"]
    assert failed["pod-01-p02"] == "it was not tried, since pod-01-p03 failed in its rack"
    assert "uploads" not in site.record["counts"]


def test_a_switchs_leak_detectors_are_found_by_their_link(make_site):
    pod = drive_each_pod(make_site(1, faults={"pod-01-s01": "leak"}).load())["pod-01"]
    assert (pod["state"], "leakage1 is Critical" in pod["reason"]) == ("blocked", True)
