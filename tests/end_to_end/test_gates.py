"""A bad or slow bundle is stopped, and an operator can go on or give up."""

from aiohttp import web

from rollout.emulator import packages
from rollout.emulator.faults import Fault

from fleets import job
from sites import states, until


def test_a_package_that_devices_refuse_stops_everything_before_a_drain(make_site):
    site = make_site(3)
    for_other_gpus = packages.Package("H100", (packages.Entry("HGX_FW_BMC", 0x10, 1, "2"),))
    hgx = site.files.bundle.with_name("small-compute-hgx.fwpkg")
    hgx.write_bytes(packages.build(for_other_gpus, "wrong", 1000))
    result = site.load().serve().roll_out(waves=[1, "100%"])
    assert result.code == 3
    assert "No Matching Devices" in result.json["reason"]
    assert list(states(result).values()) == ["blocked", "pending", "pending"]
    site.assert_clean(site.devices, held=[])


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
    assert site.roll_out().code == 0
    site.assert_clean()


def test_a_breached_budget_stops_admission_until_someone_resumes(make_site):
    site = make_site(3, platform="hgx-h100").load().serve()
    plan = site.plan(budget={"p90": "5m"}, limits={"pods_out": 1})
    refused = site("start", plan["id"], "--yes")
    assert (refused.code, "--over-budget" in refused.err) == (2, True)

    result = site("start", plan["id"], "--yes", "--over-budget", "--wait", "--json")
    assert result.code == 3
    assert "the P90 budget of 5m is breached" in result.json["reason"]
    assert sorted(states(result).values()) == ["staged", "staged", "upgraded"]
    assert result.json["pod_p90_minutes"] > 5

    assert site("resume", plan["id"], typed="n\n").code == 1
    assert site("resume", plan["id"], "--budget", "100d", "--wait", typed="y\n").code == 0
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
    assert "big/r0 is stopped and is 1 sound pod short" in result.json["reason"]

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
