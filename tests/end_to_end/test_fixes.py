"""Urgent fixes, repairs and drift."""

import asyncio
import base64
from pathlib import Path

import pytest

from rollout.emulator.firmware import FIX, FIXED_VERSION, NEW, OLD, RELEASE_NAMES
from rollout.files.home import Home
from workflows.client import connect

from fleets import job
from sites import ONE_TRAY, REPAIR_SPEED, states, until

pytestmark = pytest.mark.slow


def bmc_versions(site):
    return {
        d.parts["FW_BMC_0"].active.version for d in site.devices.values() if "FW_BMC_0" in d.parts
    }


def with_fix(site):
    for manifest in (site.files.earlier_bundle, site.files.fix):
        site.ok("bundle", "add", manifest)
    return RELEASE_NAMES[FIX]


def test_a_fix_crosses_the_fleet_under_a_slower_rollout_which_does_not_undo_it(make_site):
    site = make_site(2, [job("fixed", "pod-02", movable=False, ends_in="90d")]).load().serve()
    slow = site.start()
    until(lambda: list(states(site("status", slow, "--json")).values()) == ["upgraded", "closing"])
    before = site.record["counts"]

    fixed = site.roll_out(bundle=with_fix(site), reset_controllers_while_running=True)
    after = site.record["counts"]
    assert (fixed.code, fixed.json["lost_gpu_hours"], bmc_versions(site)) == (0, 0, {FIXED_VERSION})
    assert (after["power_cycles"], after["controller_resets"]) == (before["power_cycles"], 18)
    assert site.events(fixed.json["id"], "pod_out") == []

    site.do(lambda: site.scheduler.end("fixed"))
    assert site.wait(slow).code == 0
    assert bmc_versions(site) == {FIXED_VERSION}
    site.assert_clean()
    assert not any(site.ok("inventory", "drift").values())
    assert site.plan()["pods"] == 0


def test_without_the_opt_in_a_fix_drains_but_still_cycles_nothing(make_site):
    site = make_site(2, [job("gang", "pod-02")], profile=ONE_TRAY).load().serve()
    assert site.roll_out(bundle=with_fix(site)).code == 0
    record = site.record
    assert (record["counts"]["replica_stops"], "power_cycles" in record["counts"]) == (1, False)
    assert (bmc_versions(site), record["holds"], record["violations"]) == ({FIXED_VERSION}, {}, [])


def test_repair_brings_a_replaced_tray_up_or_down_while_its_pod_trains(make_site):
    site = make_site(1, tls=True, speed=REPAIR_SPEED).load().serve()
    assert "has no baseline yet" in site("repair", "pod-01-c09", "--yes").err
    assert site.roll_out().code == 0
    site.do(lambda: site.scheduler.submit(job("training", "pod-01", movable=False)))

    tray = site.devices["pod-01-c09"]
    for release in (OLD, FIX):
        site.scheduler.holds[tray.name] = "technician"
        site.do(lambda release=release: site.emulated.replace(tray.name, release))
        refused = site("repair", tray.name, "--yes")
        assert (refused.code, "held by technician. Pass --take-over" in refused.err) == (2, True)
        cycles = site.record["counts"]["power_cycles"]
        repaired = site("repair", tray.name, "--take-over", "--wait", typed="y\n")
        assert repaired.code == 0, repaired
        assert f"{tray.serial}, in place of" in repaired.err
        assert tray.parts["FW_BMC_0"].active.stamp == NEW
        assert site.record["counts"]["power_cycles"] == cycles + 1
        site.assert_clean()
    assert site.ok("inventory", "scan")["changes"] == 0
    assert (
        len({change["serial"] for change in site.ok("inventory", "history", tray.name)["history"]})
        == 3
    )

    # One that fails stays held, and takes nothing else out of service.
    site.do(lambda: (site.emulated.replace(tray.name, OLD), tray.add_fault("update_blocked")))
    assert site("repair", tray.name, "--yes", "--wait").code == 4
    site.assert_clean([tray.name])

    site.devices[tray.name] = site.devices["pod-01-c02"]
    assert "has the serial number of pod-01-c02" in site("repair", tray.name, "--yes").err


def test_repairing_a_switch_takes_its_pod_out_and_reboots_its_trays(make_site):
    site = make_site(1, speed=REPAIR_SPEED).load().serve()
    assert site.roll_out().code == 0
    site.do(lambda: site.emulated.replace("pod-01-s02", OLD))
    repaired = site("repair", "pod-01-s02", "--yes", "--wait")
    assert (repaired.code, "whole pod out of service" in repaired.err) == (0, True)
    assert site.record["counts"]["power_cycles"] == 11 + 1
    site.assert_clean()


def test_a_bundle_for_switches_alone_does_not_free_a_tray_on_old_firmware(make_site):
    site = make_site(1, faults={"pod-01-c03": "write_protected"}).load().serve()
    assert site.roll_out().code == 4
    site.edit(site.files.bundle, lambda b: b.update(name="switches", images=b["images"][2:]))
    site.ok("bundle", "add", site.files.bundle)
    assert site.roll_out(bundle="switches").code == 4
    site.assert_clean(["pod-01-c03"])


def test_drift_shows_what_changed_behind_our_back(make_site):
    site = make_site(2).load()
    assert len(site.ok("inventory", "drift")["not_scanned"]) == 22
    site.ok("bundle", "add", site.files.earlier_bundle)
    site.serve().ok("inventory", "scan")
    assert site.roll_out("--select", "pod=pod-01", bundle=RELEASE_NAMES[OLD]).code == 0
    site.devices["pod-01-c04"].parts["HGX_FW_GPU_2"].active.version = "by hand"
    site.ok("inventory", "scan")
    drift = site.ok("inventory", "drift")
    for key in ("off_baseline", "unexplained_changes"):
        assert [(d["device"], d["component"], d["version"]) for d in drift[key]] == [
            ("pod-01-c04", "HGX_FW_GPU_2", "by hand")
        ]
    assert ([m["pod"] for m in drift["mixed_pods"]], drift["no_baseline"]) == (["pod-01"], [])
    assert "Changed outside a rollout" in site("inventory", "drift").out
    assert (
        len(
            {d["device"] for d in site.ok("inventory", "drift", RELEASE_NAMES[NEW])["off_baseline"]}
        )
        == 22
    )


def test_a_refused_login_stops_the_rollout_before_a_second_try(make_site):
    site = make_site(3, faults={"pod-01-c02": "other_password"}).load().serve()
    paused = site.roll_out(waves=[1, "100%"])
    assert (paused.code, "pod-01-c02 can't be logged in to" in paused.json["reason"]) == (3, True)
    assert site.events(paused.json["id"], "pod_out") == []
    assert site("resume", paused.json["id"], "--yes", "--wait").code == 4
    assert site.record["counts"]["bad_logins"] == 1
    site.assert_clean(["pod-01-c02"])


def test_no_credential_reaches_a_log_a_history_the_database_or_a_command_line(
    make_site, monkeypatch
):
    site = make_site(
        1, faults={"pod-01-c01": "echoes_password"}, whole_rack=True, shelves=0, tls=True
    )
    password = site.emulated.password
    monkeypatch.setenv("SECRET", password)
    # The hook tells all that it can find: its environment, the password's file, and `ps`.
    tell_all = "env; cat emulated/bmc-password; ps -ww -eo args > processes"
    site.configure(
        bmc={"password_env": "SECRET"},
        ssh={"password_command": ["cat", "emulated/bmc-password"]},
        hooks={"after_drain": {"command": ["sh", "-c", tell_all]}},
    )
    site.load().server = site.spawn("serve", "--port=0", "--ui-port=0", "--log-level=debug")
    result = site.roll_out()
    assert result.code == 4

    async def histories():
        client = await connect(Home(site.path))
        found = [client.get_workflow_handle(w.id) async for w in client.list_workflows()]
        return [
            e.SerializeToString() for handle in found for e in (await handle.fetch_history()).events
        ]

    output = site("output", result.json["id"]).out
    assert ("ROLLOUT_POD=pod-01" in output, "***" in output, "SECRET" in output) == (
        True,
        True,
        False,
    )
    files = [p for p in site.path.rglob("*") if p.is_file() and p.name != "bmc-password"]
    assert {"serve.log", "inventory.db", "temporal.db", "processes"} <= {
        path.name for path in files
    }
    haystacks = [
        *map(Path.read_bytes, files),
        *asyncio.run(histories()),
        (result.out + output).encode(),
    ]
    for secret in (password.encode(), base64.b64encode(f"admin:{password}".encode())):
        assert not any(secret in haystack for haystack in haystacks)


def test_a_take_over_that_fails_lapses_and_makes_no_other_hold_ours(make_site):
    site = make_site(1, speed=REPAIR_SPEED).load().serve()
    assert site.roll_out(bundle=with_earlier(site)).code == 0
    site.scheduler.holds["pod-01-c09"] = "technician"
    site.do(lambda: site.emulated.replace("pod-01-c09", FIX))
    site.devices["pod-01-c09"].add_fault("update_blocked")
    assert site("repair", "pod-01-c09", "--take-over", "--yes", "--wait").code == 4
    site.scheduler.holds["pod-01-c03"] = "technician"
    failed = site.roll_out().json["pods"]["pod-01"]["failed_devices"]
    assert failed == dict.fromkeys(("pod-01-c03", "pod-01-c09"), "it is held by technician")


def with_earlier(site):
    site.ok("bundle", "add", site.files.earlier_bundle)
    return RELEASE_NAMES[OLD]


def test_repair_does_not_free_a_tray_that_would_not_match_its_pod(make_site):
    site = make_site(1, whole_rack=True, shelves=0, speed=REPAIR_SPEED)
    site.edit(site.files.bundle, lambda bundle: bundle.update(images=bundle["images"][:1]))
    site.configure(hooks={"burn_in": {"command": ["true"]}})
    assert site.load().serve().roll_out().code == 0
    tray = site.devices["pod-01-c09"]
    site.do(lambda: site.emulated.replace(tray.name, NEW))
    refused = site("repair", tray.name, "--yes")
    assert (refused.code, "or pass --allow-mixed" in refused.err) == (2, True)

    site.do(lambda: (site.emulated.replace(tray.name, OLD), tray.add_fault("joins_other_cluster")))
    repaired = site("repair", tray.name, "--yes", "--wait", "--json").json
    assert "are in the cluster" in repaired["pods"]["pod-01"]["failed_devices"][tray.name]
    site.do(lambda: site.emulated.replace(tray.name, OLD))
    repaired = site("repair", tray.name, "--yes", "--wait", "--json")
    assert (repaired.code, site.ok("output", repaired.json["id"])["outputs"]) == (0, [])


def test_a_fix_that_only_partly_landed_is_not_undone(make_site):
    site = make_site(1, faults={f"pod-01-c0{n}": "writes_nothing" for n in (1, 2)}).load().serve()
    fixing = site.roll_out(bundle=with_fix(site), reset_controllers_while_running=True)
    assert states(fixing) == {"pod-01": "quarantined"}
    site("abort", fixing.json["id"], "--yes", "--wait")
    site.do(lambda: [device.faults.clear() for device in site.devices.values()])
    assert (site.roll_out().code, bmc_versions(site)) == (0, {FIXED_VERSION})
