"""A rollout that is stopped, and an operator who goes on or gives up."""

import pytest
from aiohttp import web

from rollout.emulator.faults import Fault

from fleets import job
from sites import states, until

pytestmark = pytest.mark.slow


def test_a_quarantined_canary_fails_the_gate_and_stays_held_through_an_abort(make_site):
    site = make_site(3, faults={"pod-01-s01": "never_returns"}).load().serve()
    result = site.roll_out(waves=[1, "100%"])
    assert (result.code, states(result)["pod-01"]) == (3, "quarantined")
    assert "first wave" in result.json["reason"]

    aborted = site(
        "abort", result.json["id"], "--yes", "--wait", "--json", "--reason", "bad switch"
    )
    assert (aborted.code, aborted.json["state"]) == (1, "aborted")
    assert aborted.json["reason"].endswith(": bad switch")
    record = site.record
    assert sorted(record["holds"]) == [name for name in site.devices_of("pod-01") if "-c" in name]
    assert record["violations"] == []
    assert set(site.devices_of("pod-02", "pod-03")) <= set(record["off_target"])

    # The switch comes up after all. Its trays booted without it, so they must boot again.
    switch = site.devices["pod-01-s01"]
    site.do(lambda: (switch._start_bmc(switch.armed_parts()), switch._finish_cycle()))
    assert "is banned" in site("plan", site.files.bundle_name).err
    site.ok("bundle", "ban", "--lift", site.files.bundle_name)
    assert site.roll_out().code == 0
    site.assert_clean()


def test_a_replica_short_of_pods_is_named_and_started_as_soon_as_it_can_be(make_site):
    big = job("big", "pod-02", "pod-03", min_replicas=1)
    site = (
        make_site(3, [big], faults=dict.fromkeys(["pod-02-c01", "pod-02-c02"], "leak_once_off"))
        .load()
        .serve()
    )
    site.scheduler.holds |= dict.fromkeys(["pod-01-c01", "pod-01-c02"], "technician")
    result = site.roll_out("--select", "pod=pod-0[23]")
    assert (result.code, result.json["replicas_down"]) == (3, ["big/r0"])
    assert "big/r0 is stopped and is 1 healthy pod short" in result.json["reason"]

    site.do(lambda: site.scheduler.holds.pop("pod-01-c01"))
    assert site("abort", result.json["id"], "--yes", "--wait").code == 1
    assert site.scheduler.replicas["big"][0].pods == ["pod-01"]
    assert (site.record["violations"], site.record["replicas_down"]) == ([], [])


def test_resuming_tries_a_blocked_canary_again(make_site):
    site = make_site(2, platform="hgx-h100", faults={"pod-01-c01": "write_protected"})
    result = site.load().serve().roll_out(waves=[1, "100%"])
    assert (result.code, "untested" in result.json["reason"]) == (3, True)
    site.devices["pod-01-c01"].faults.clear()
    assert site("resume", result.json["id"], "--yes", "--wait").code == 0
    site.assert_clean()


def test_an_abandoned_bundle_that_is_still_armed_keeps_its_pod_held(make_site):
    site = make_site(1, platform="hgx-h100").load().serve()
    tray = site.devices["pod-01-c01"]
    tray.disturb = lambda _: tray.faults.add(Fault.UNREACHABLE)  # so it is armed, and never cycled
    first = site.roll_out()
    assert site("abort", first.json["id"], "--yes", "--wait").code == 1
    tray.faults.clear()
    site.ok("bundle", "add", site.files.earlier_bundle)
    back = site.roll_out(bundle="emulated-2026.09")
    assert back.code == 4
    assert "other firmware is armed" in back.json["pods"]["pod-01"]["reason"]
    site.assert_clean([tray.name])


def test_a_start_that_keeps_failing_pauses_the_rollout_and_holds_up_no_other(make_site):
    jobs = [
        job("a", "pod-01", "pod-02", min_replicas=1),
        job("b", "pod-03", "pod-04", min_replicas=1),
    ]
    site = make_site(4, jobs, platform="hgx-h100").load().serve()
    start = site.scheduler._start

    def start_all_but_a(body):
        if body["job"] == "a":
            raise web.HTTPInternalServerError(text="no licence")
        start(body)

    site.scheduler._start = start_all_but_a
    paused = site.roll_out()
    assert (paused.code, [name[0] for name in paused.json["replicas_down"]]) == (3, ["a"])
    assert "no licence" in paused.json["reason"]
    del site.scheduler._start
    until(lambda: not site.ok("status", paused.json["id"])["replicas_down"])
    assert site("resume", paused.json["id"], "--wait").code == 0
    site.assert_clean()
