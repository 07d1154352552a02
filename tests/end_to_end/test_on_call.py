"""The commands for 3 a.m.: halt, one pod at a time, and rolling back what has ended."""

import asyncio

import pytest

from rollout.emulator.faults import Fault
from rollout.emulator.firmware import FIXED_VERSION

from fleets import job
from sites import ONE_TRAY, PATIENT, REPAIR_SPEED, states, until


def work_done(site):
    return {what: times for what, times in site.record["counts"].items() if what != "requests"}


def test_a_halt_starts_nothing_even_on_a_pod_that_is_out_and_costs_it_no_lateness(make_site):
    site = make_site(2, profile=ONE_TRAY + PATIENT, speed=600).load().serve()
    with site.time_stopped():
        rollout = site.start(limits={"pods_out": 1}, stage_while_running=False)
        until(lambda: site.record["counts"].get("uploads"))
        assert site.ok("halt", "--reason", "smoke")["halted"]
    before = work_done(site)
    halted = site.wait(rollout)
    assert (halted.code, halted.json["reason"].endswith(": smoke")) == (3, True)
    assert "halt --lift" in site("resume", rollout).err

    since = site.emulated.world.timeline.now
    until(lambda: site.do(lambda: site.emulated.world.timeline.now) > since + 3600)
    assert (work_done(site), "power_cycles" in before) == (before, False)
    site.ok("halt", "--lift")
    assert site.wait(rollout).code == 0
    assert (site.record["counts"]["writes"], site.record["counts"]["power_cycles"]) == (4, 2)
    site.assert_clean()


@pytest.mark.slow
def test_pods_are_handed_off_verified_skipped_and_retried(make_site):
    faults = dict.fromkeys(["pod-01-c01", "pod-02-c01"], "health_goes_critical")
    site = make_site(4, faults=faults, profile=ONE_TRAY + PATIENT, speed=REPAIR_SPEED)
    site.load().serve()
    with site.restarts_held() as restarts:  # or the first to fail could keep the other from going
        rollout = site.start(waves=[2, "100%"], limits={"pods_out": 2})
        until(lambda: site.do(lambda: len(restarts) == 2))
    assert site.wait(rollout).code == 3
    assert [hold["reason"][:11] for hold in site.ok("holds")["holds"]] == ["quarantined"] * 2
    assert "pod handoff" in site("pod", "skip", "pod-01").err
    assert "limits.pods_out" in site("resume", rollout, "--yes", "--wait").out

    refused = site("pod", "verify", "pod-02", "--json")
    assert (refused.code, "Critical" in refused.json["pods"]["pod-02"]["reason"]) == (1, True)
    site.devices["pod-02-c01"].faults.clear()
    before = work_done(site)
    site.ok("pod", "verify", "pod-02")
    assert work_done(site) == before

    site.ok("pod", "handoff", "pod-01", "--reason", "ticket 7")
    site.ok("pod", "skip", "pod-04")
    ended = site("resume", rollout, "--pods-out", 1, "--yes", "--wait", "--json")
    assert list(states(ended).values()) == ["quarantined", "upgraded", "upgraded", "skipped"]
    assert (ended.code, "ticket 7" in site("holds").out) == (4, True)
    assert "handed to repair" in site.plan()["blocked"][0]["reason"]

    site.devices["pod-01-c01"].faults.clear()
    site.ok("pod", "verify", "pod-01")
    site.ok("pod", "retry", "pod-04", "--yes", "--wait")
    assert site.ok("holds")["holds"] == []
    site.assert_clean()

    site.ok("bundle", "add", site.files.earlier_bundle)
    undone = site("rollback", rollout, "--to", "emulated-2026.09", "--yes", "--wait", "--json")
    assert set(states(undone).values()) == {"rolled_back"}
    site.assert_as_it_was()


@pytest.mark.slow
def test_a_blocked_pod_is_retried_and_a_finished_rollout_is_undone_under_its_jobs(make_site):
    faults = {"pod-02-c01": "write_protected"}
    site = make_site(3, [job("j", "pod-03")], faults=faults, profile=ONE_TRAY).load().serve()
    waiting = site.roll_out(approve_after=[1])
    rollout = waiting.json["id"]
    assert states(waiting)["pod-02"] == "blocked"
    site.devices["pod-02-c01"].faults.clear()
    assert site.ok("pod", "retry", "pod-02")["pods"]["pod-02"]["state"] == "pending"
    assert site("approve", rollout, "--wait").code == 0

    assert "no earlier bundle is known" in site("rollback", rollout, "--yes").err
    site.ok("bundle", "add", site.files.earlier_bundle)
    site.devices["pod-02-c01"].faults.add(Fault.WRITE_PROTECTED)
    stuck = site("rollback", rollout, "--to", "emulated-2026.09", "--yes", "--wait", "--json")
    assert (stuck.code, "pod-02 could not be rolled back" in stuck.json["reason"]) == (3, True)
    site.devices["pod-02-c01"].faults.clear()
    site.ok("bundle", "add", site.files.fix)
    fix = {"bundle": "emulated-2026.09-bmc-fix", "reset_controllers_while_running": True}
    assert site.roll_out("--select", "pod=pod-02", **fix).code == 0
    done = site("resume", rollout, "--wait", "--json")
    assert (done.code, set(states(done).values())) == (1, {"rolled_back"})
    assert "nothing to undo" in site("rollback", rollout, "--yes").err
    firmware = [device["firmware"] for device in site.ok("inventory", "list")["devices"]]
    assert [each["FW_BMC_0"] == FIXED_VERSION for each in firmware] == [False, True, False]
    assert {each["HGX_FW_FPGA_0"] for each in firmware} == {"1.44"}
    site.assert_clean(site.devices, held=[])


def test_a_bundle_banned_during_a_halt_is_not_armed_on_a_pod_that_was_already_out(make_site):
    jobs = [job("j", "pod-01", "pod-02", min_replicas=1)]
    site = make_site(2, jobs, profile=ONE_TRAY + PATIENT).load()
    vacate, site.scheduler._vacate = site.scheduler._vacate, lambda replica: None
    rollout = site.serve().start()
    pod = until(lambda: site.events(rollout, "pod_out"))[0]["pod"]
    until(lambda: site.record["counts"].get("replica_stops"))
    (site.path / "site.yaml").write_text(
        (settings := (site.path / "site.yaml").read_text()) + "typo: 1"
    )
    site.ok("halt")
    (site.path / "site.yaml").write_text(settings)
    site.do(lambda: [vacate(r) for r in site.scheduler.replicas["j"] if pod in r.pods])
    until(lambda: site.ok("status", rollout)["pods"][pod]["phase"] == "flash")
    site.ok("bundle", "ban", site.files.bundle_name)
    site.ok("halt", "--lift")
    assert states(site.wait(rollout))[pod] == "blocked"
    site.assert_as_it_was()


def test_a_bundle_banned_between_a_pods_drain_and_its_first_write_is_not_armed(make_site):
    site = make_site(1).load().serve()
    answer, kept_waiting, is_banned = site.emulated._handle_device, [], asyncio.Event()

    async def answer_once_banned(request, name):
        if site.scheduler.holds:
            kept_waiting.append(name)
            await is_banned.wait()
        return await answer(request, name)

    site.emulated._handle_device = answer_once_banned
    rollout = site.start()
    until(lambda: kept_waiting)
    site.ok("bundle", "ban", site.files.bundle_name)
    site.do(is_banned.set)
    pod = site.wait(rollout).json["pods"]["pod-01"]
    assert (pod["state"], "is banned" in (pod["reason"] or "")) == ("blocked", True)
    site.assert_as_it_was()


def test_a_canary_that_fails_during_a_pause_still_bans_its_bundle(make_site):
    faults = {"pod-01-c01": "health_goes_critical"}
    site = make_site(2, faults=faults, profile=ONE_TRAY + PATIENT).load().serve()
    with site.restarts_held():
        rollout = site.start(waves=[1, "100%"])
        until(lambda: site.events(rollout, "pod_out"))
        site.ok("pause", rollout)
    paused = site("pause", rollout, "--wait", "--json").json
    assert (paused["pause_cause"], paused["gates"][0]["verdict"]) == ("operator", "fail")
    assert site("resume", rollout, "--yes", "--wait", "--json").json["pause_cause"] == "gate"
    assert site.standing() == "banned"
