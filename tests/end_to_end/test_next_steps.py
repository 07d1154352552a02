"""From each kind of stuck state, following `Next` leads to a finished rollout."""

import shlex

import pytest

from rollout.emulator.faults import BadBundle

from fleets import job
from sites import ONE_TRAY, PATIENT, REPAIR_SPEED, until

pytestmark = pytest.mark.slow

A_CANARY = {"waves": [1, "100%"]}


def follow_next(site, rollout_id):
    """Run the first command offered until the rollout ends. Returns those commands' names."""
    followed = []
    while (result := site.wait(rollout_id)).code == 3:
        words = shlex.split(result.json["next"][0])[1:]
        followed.append(words[0])
        assert len(followed) < 6, followed
        flags = {"bundle": [], "halt": [], "repair": ["--yes", "--wait"]}.get(words[0], ["--yes"])
        ran = site(*words, *flags)
        assert ran.code == 0, ran
        if words[0] == "repair":
            until(lambda: "is stopped" not in site.status(rollout_id)["reason"])
    return followed


def test_from_a_replica_that_is_stranded_by_a_quarantined_pod(make_site):
    big = job("big", "pod-02", "pod-03", min_replicas=1)
    faults = {"pod-03-c01": "refuses_cycle"}
    site = make_site(3, [big], faults, profile=ONE_TRAY, speed=REPAIR_SPEED).load().serve()
    rollout_id = site.start("--select", "pod=pod-0[23]", **A_CANARY, limits={"failed_pods": "100%"})
    site.scheduler.holds["pod-01-c01"] = "technician"
    site.wait(rollout_id)
    site.ok("resume", rollout_id, "--yes", "--reason", "one bad tray")
    until(lambda: site.status(rollout_id)["pause_cause"] == "stuck")
    status = site.wait(rollout_id).json
    assert ("is stopped" in status["reason"], status["hours_left"]) == (True, None)
    assert f"rollout resume {rollout_id}" not in status["next"]

    site.devices["pod-03-c01"].faults.clear()
    assert follow_next(site, rollout_id) == ["repair", "resume"]
    del site.scheduler.holds["pod-01-c01"]
    site.assert_clean(["pod-01-c01"], held=())


def test_from_too_few_slots_for_a_quarantine(make_site):
    site = make_site(
        2, faults={"pod-01-c01": "refuses_cycle"}, profile=ONE_TRAY, speed=REPAIR_SPEED
    )
    rollout_id = site.load().serve().start(**A_CANARY, limits={"pods_out": 1})
    site.wait(rollout_id)
    site.ok("resume", rollout_id, "--yes")
    assert "limits.pods_out" in site.wait(rollout_id).json["reason"]
    site.devices["pod-01-c01"].faults.clear()
    assert follow_next(site, rollout_id)[0] == "repair"
    site.assert_clean()


def test_from_an_approval_under_a_halt_and_a_pause(make_site):
    site = make_site(2, profile=ONE_TRAY).load().serve()
    site.ok("halt")
    rollout_id = site.start(**A_CANARY, approve_after=[1])
    site.ok("pause", rollout_id)
    assert follow_next(site, rollout_id) == ["halt", "resume", "approve"]
    site.assert_clean()


def test_from_a_ban_by_a_person(make_site):
    site = make_site(2, profile=ONE_TRAY + PATIENT).load_both().serve()
    with site.restarts_held() as restarts:
        rollout_id = site.start(**A_CANARY)
        until(lambda: site.do(lambda: restarts))
        site.ok("bundle", "ban", site.files.bundle_name)
        until(lambda: site.status(rollout_id)["state"] == "paused")
    offered = site.wait(rollout_id).json["next"]
    assert [command.split()[1] for command in offered] == ["rollback", "abort", "bundle"]

    site.ok("bundle", "ban", "emulated-2026.09")
    assert "rollback" not in " ".join(site.status(rollout_id)["next"])
    assert "bundle ban --lift emulated-2026.09" in site("rollback", rollout_id, "--yes").err
    assert follow_next(site, rollout_id) == ["abort"]


def test_a_rollback_is_not_offered_with_no_earlier_bundle(make_site):
    site = make_site(2, bad_bundle=BadBundle.KILLS_SWITCHES).load().serve()
    status = site.roll_out(**A_CANARY).json
    assert [command.split()[1] for command in status["next"]] == ["resume", "abort"]
