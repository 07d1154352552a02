"""Converging, freezes, pins and repairs, with a real Temporal."""

import pytest
from upgrade_paths import add_bundle

from rollout.emulator.faults import BadBundle, Fault
from rollout.emulator.firmware import OLD as OLD_RELEASE

from fleets import job
from sites import ONE_TRAY, PATIENT, SMALL_PLATFORM, states, until

pytestmark = pytest.mark.slow

OLD, NEW, FIX = "emulated-2026.09", "emulated-2026.12", "emulated-2026.09-bmc-fix"


def managed(site, **policy):
    site.load_both().configure(policy=str(site.policy(**policy)))
    return site.serve()


def converge(site, *options):
    return site("converge", "--yes", "--json", *options)


def reasons(site, rollout_id):
    return {name: pod["reason"] or "" for name, pod in site.status(rollout_id)["pods"].items()}


@pytest.mark.both_ways
def test_converging_twice_changes_nothing_more_and_never_retries_a_failure(make_site):
    site = managed(make_site(1, faults={"pod-01-c09": Fault.HEALTH_GOES_CRITICAL}))
    site.ok("target", "set", NEW)
    assert site("converge", typed="n\n").code == 1
    first = converge(site, "--wait")
    assert (first.code, [step["pods"] for step in first.json["rollouts"]]) == (4, [["pod-01"]])
    again = converge(site, "--wait")
    assert (again.code, again.json["rollouts"], again.json["repairs"]) == (4, [], [])
    assert "doesn't try again" in again.json["needs_a_person"]["pod-01-c09"]

    site.configure(accept_new_serials=True)
    site.do(lambda: site.emulated.replace("pod-01-c09", OLD_RELEASE))
    replaced = converge(site, "--wait")
    assert (replaced.code, replaced.json["on_target"]) == (0, 1)
    assert [step["devices"] for step in replaced.json["repairs"]] == [["pod-01-c09"]]
    site.assert_clean()


def test_a_live_rollout_follows_a_freeze_a_pin_an_abort_and_its_target(make_site):
    site = managed(make_site(4, profile=ONE_TRAY), waves=[1, "100%"], approve_after=[1])
    site.ok("target", "set", NEW)
    aborted = converge(site, "--wait")
    assert aborted.code == 3
    first = aborted.json["rollouts"][0]["id"]
    assert converge(site).json["under_way"] == [first]
    site("abort", first, "--yes", "--wait")
    assert "aborted" in converge(site).json["needs_a_person"]["pod-02"]

    site.ok("target", "set", NEW)
    live = converge(site, "--wait").json["rollouts"][0]["id"]
    site.ok("freeze", "add", "launch", "--until", "1d")
    site.ok("pin", "add", "--select", "pod=pod-04")
    site.ok("approve", live)
    until(lambda: "freeze launch" in reasons(site, live)["pod-03"])
    assert "pinned" in reasons(site, live)["pod-04"]
    site.ok("target", "clear")
    assert "no longer the target" in site.wait(live).json["reason"]
    site.assert_clean(site.devices_of("pod-03", "pod-04"), held=[])


def test_a_repair_of_many_moves_one_job_and_waits_for_another(make_site):
    jobs = [job("moves", "pod-01"), job("stays", "pod-02", movable=False)]
    site = managed(make_site(3, jobs=jobs, profile=ONE_TRAY))
    trays = ["pod-01-c01", "pod-02-c01"]
    for name in trays:
        site.devices[name].serial += "0"
    moving, waiting = site.ok("repair", *trays, "--yes")["rollouts"]
    assert "already repairing" in site("repair", trays[1], "--yes").err
    assert site.wait(moving).code == 0
    assert [event["pods"] for event in site.events(moving, "replica_start")] == [["pod-03"]]
    assert "waits for stays" in reasons(site, waiting)["pod-02"]
    assert trays[1] in site.record["holds"]
    site.do(lambda: site.scheduler.end("stays"))
    assert site.wait(waiting).code == 0
    site.assert_clean(site.devices, held=[])


def test_a_fix_for_one_device_leaves_the_others_and_holds_nothing(make_site):
    site = managed(make_site(1), reset_controllers_while_running=True)
    site.ok("bundle", "add", site.files.fix)
    plan = site.ok("plan", FIX, "--select", "device=pod-01-c02")
    assert site("start", plan["id"], "--yes", "--wait").code == 0
    assert site.ok("inventory", "scan")["held"] == {}
    devices = site.ok("inventory", "list")["devices"]
    usual = devices[0]["firmware"]["FW_BMC_0"]
    fixed = [d["name"] for d in devices if d["firmware"].get("FW_BMC_0", usual) != usual]
    assert (fixed, devices[0]["layers"]) == (["pod-01-c02"], [OLD])
    site("rollback", plan["id"], "--yes", "--wait")
    site.assert_as_it_was()


def test_a_tray_that_was_away_or_held_by_others_is_held_and_then_repaired(make_site):
    site, tray = managed(make_site(1)), "pod-01-c01"
    site.configure(accept_new_serials=True)
    site.scheduler.holds[tray] = "technician"
    site.ok("target", "set", NEW)
    assert converge(site, "--wait").code == 4
    site.do(lambda: site.scheduler.holds.pop(tray))
    site.ok("inventory", "scan")
    assert list(site.record["holds"]) == [tray]
    assert converge(site, "--wait").code == 0
    site.assert_clean()


def test_a_newer_switch_is_never_downgraded_and_its_trays_get_a_fix_and_stay_held(make_site):
    site = make_site(2)
    managed(site, waves=[1, "100%"], approve_after=[1], reset_controllers_while_running=True)
    site.configure(accept_new_serials=True)
    add_bundle(site, "spring", 3)
    site.ok("target", "set", NEW)
    live = converge(site, "--wait").json["rollouts"][0]["id"]
    site.do(lambda: site.emulated.replace("pod-02-s01", 3))
    site.ok("inventory", "scan")
    assert states(site("approve", live, "--wait", "--json"))["pod-02"] == "blocked"
    assert "downgrades" not in site.record["counts"]

    plan = site.ok("plan", add_bundle(site, "urgent", 4, fixes=NEW), "--select", "pod=pod-02")
    assert states(site("start", plan["id"], "--yes", "--wait", "--json")) == {"pod-02": "upgraded"}
    assert len(site.record["holds"]) == 9


def test_a_rollback_in_a_freeze_restores_the_pod_that_a_stopped_replica_waits_for(make_site):
    jobs = [job("j", "pod-01", "pod-02", min_replicas=1)]
    site = make_site(2, jobs, profile=SMALL_PLATFORM + PATIENT, bad_bundle=BadBundle.KILLS_SWITCHES)
    managed(site, waves=[1, "100%"], on_failure="rollback")
    with site.restarts_held() as due:
        rollout = site.ok("start", site.ok("plan", NEW)["id"], "--yes")["id"]
        until(lambda: site.do(lambda: due))
        site.ok("freeze", "add", "launch", "--until", "14d")
    assert site.wait(rollout).json["state"] == "rolled_back"
    site.assert_as_it_was()
