"""A rollout acts only on what is true now, and on what it was planned with."""

import shutil

import pytest

from rollout.emulator.faults import BadBundle, Fault

from fleets import job
from sites import ONE_TRAY, PATIENT, SMALL_PLATFORM, states, until

pytestmark = pytest.mark.slow

NEEDS_EVERY_TRAY = SMALL_PLATFORM + "gpus_needed: 72\n"


def paused_for(site, rollout_id, words):
    return until(lambda: words in (status := site.status(rollout_id))["reason"] and status)


def test_a_change_of_scheduler_pauses_it_and_work_in_flight_keeps_the_old_one(make_site):
    site = make_site(3, [job("a", "pod-02"), job("b", "pod-03")], profile=ONE_TRAY + PATIENT)
    settings = (site.path / "site.yaml").read_text()
    with site.load().serve().restarts_held("pod-02-c01") as restarts:
        rollout_id = site.start(waves=[1, "100%"])
        until(lambda: site.do(lambda: restarts))
        site.configure(scheduler={"kind": "none"})
        paused_for(site, rollout_id, "now names the scheduler `none`")
    result = site.wait(rollout_id)
    assert (result.code, list(states(result).values())[:2]) == (3, ["upgraded", "upgraded"])
    assert site("resume", rollout_id, "--yes").code == 2
    assert "can't move to `none`" in site("resume", rollout_id, "--yes", "--rebind").err
    assert (site.record["violations"], site.record["replicas_down"]) == ([], [])

    (site.path / "site.yaml").write_text(settings)
    until(lambda: site.status(rollout_id)["state"] == "complete")
    site.assert_clean()


def test_a_plan_for_other_settings_is_refused(make_site):
    site = make_site(1, profile=ONE_TRAY).load()
    plan = site.plan()["id"]
    (site.path / "platforms" / "small.yaml").write_text(ONE_TRAY + PATIENT)
    assert "out of date: the profile of small" in site("start", plan, "--yes").err
    site.configure(scheduler={"kind": "none"})
    assert "out of date: site.yaml now names" in site("start", plan, "--yes").err


def test_an_edited_profile_pauses_a_live_rollout_which_keeps_its_own(make_site):
    site = make_site(2, profile=ONE_TRAY + PATIENT).load().serve()
    with site.restarts_held() as restarts:
        rollout_id = site.start(waves=[1, "100%"])
        until(lambda: site.do(lambda: restarts))
        broken = ONE_TRAY + "compute: {system: /redfish/v1/Systems/Nowhere}\n"
        (site.path / "platforms" / "small.yaml").write_text(broken)
        site.plan()
        status = paused_for(site, rollout_id, "the profile of small has changed")
    assert status["next"][0] == f"rollout resume {rollout_id}"
    assert site("resume", rollout_id, "--wait").code == 0
    site.assert_clean()


def test_a_plan_is_refused_once_its_pods_have_other_firmware(make_site):
    site = make_site(1, profile=ONE_TRAY).load_both().serve()
    stale = site.plan(bundle="emulated-2026.09")["id"]
    assert site.roll_out().code == 0
    refused = site("start", stale, "--yes")
    assert (refused.code, "out of date" in refused.err) == (2, True)
    assert site.ok("inventory", "list")["devices"][0]["baseline"] == site.files.bundle_name


def test_a_live_rollout_blocks_a_pod_that_another_has_upgraded_since(make_site):
    site = make_site(1, profile=ONE_TRAY).load().serve()
    newer = shutil.copy(site.files.bundle, site.files.bundle.with_name("newer.yaml"))
    site.edit(newer, lambda manifest: manifest.update(name="newer"))
    site.ok("bundle", "add", newer)
    site.ok("halt")
    first = site.start()
    site.ok("pause", first)
    site.ok("halt", "--lift")
    assert site.roll_out(bundle="newer").code == 0
    site("resume", first, "--wait")
    pod = site.status(first)["pods"]["pod-01"]
    assert (pod["state"], "has changed its firmware" in pod["reason"]) == ("blocked", True)
    assert site.ok("inventory", "list")["devices"][0]["baseline"] == "newer"


@pytest.mark.parametrize("when", ["at its check", "after staging"])
def test_a_pod_that_would_come_back_too_small_keeps_training(make_site, when):
    site = make_site(2, [job("a", "pod-02")], profile=NEEDS_EVERY_TRAY + PATIENT).load().serve()
    tray = site.devices["pod-02-c04"]
    if when == "at its check":
        tray.add_fault(Fault.WRITE_PROTECTED)
    with site.restarts_held():
        rollout_id = site.start()
        until(lambda: len(site.events(rollout_id, "pod_staged")) == 2)
        tray.add_fault(Fault.WRITE_PROTECTED)
    result = site.wait(rollout_id)
    assert states(result) == {"pod-01": "upgraded", "pod-02": "blocked"}
    assert "pod-02-c04: write protection" in result.json["pods"]["pod-02"]["reason"]
    assert site.scheduler.replicas["a"][0].stops == 0
    site.assert_clean(site.devices_of("pod-02"), held=())


def test_nothing_is_sent_to_a_tray_that_is_excluded_after_its_drain(make_site):
    site = make_site(1, profile=SMALL_PLATFORM + PATIENT).load()
    waits = "touch drained; until [ -e go ]; do sleep 0.05; done"
    site.configure(hooks={"after_drain": {"command": ["sh", "-c", waits], "deadline": "9d"}})
    rollout_id = site.serve().start(stage_while_running=False)
    until((site.path / "drained").exists)
    assert site.ok("inventory", "exclude", "pod-01-c03", "--reason", "RMA")["already_sent"] == []
    with site.restarts_held("pod-01-c05") as restarts:
        (site.path / "go").touch()
        until(lambda: site.do(lambda: restarts))
        assert "too late" in site("inventory", "exclude", "pod-01-c05").out
        site.ok("inventory", "exclude", "pod-01-c05", "--lift")
    pod = site.wait(rollout_id).json["pods"]["pod-01"]
    assert (pod["failed_devices"], pod["causes"]) == (
        {"pod-01-c03": "it is excluded: RMA"},
        {"pod-01-c03": "device"},
    )
    assert "pod-01-c03" not in {e["device"] for e in site.events(rollout_id, "device_action")}
    site.assert_clean(["pod-01-c03"])


def test_a_repeated_resume_does_not_set_aside_a_gate_that_has_failed_since(make_site):
    site = make_site(2, profile=ONE_TRAY, bad_bundle=BadBundle.REFUSED).load().serve()
    site.ok("halt")
    rollout_id = site.start(waves=[1, "100%"])
    seen = site.ok("pause", rollout_id)
    site.ok("halt", "--lift")
    resume = ("resume", rollout_id, "--yes", "--wait", "--revision")
    assert site(*resume, seen["revision"]).code == 2
    revision = site.status(rollout_id)["revision"]
    assert (site(*resume, revision).code, site.standing()) == (3, "banned")
    again = site(*resume, revision)
    assert (again.code, "has changed since you looked" in again.err) == (2, True)
    assert site.standing() == "banned"
    assert site("audit", rollout_id).code == 0
