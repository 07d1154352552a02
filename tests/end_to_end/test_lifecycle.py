"""Pausing, aborting, and things that die or change on the way."""

import asyncio
from contextlib import contextmanager

import pytest

from rollout.files.home import Home
from workflows.client import connect

from fleets import job
from sites import PATIENT, SMALL_PLATFORM, states, until

ONE_SERVER = "extends: hgx-h100\n" + PATIENT


def rotating():
    return [job("big", "pod-01", "pod-02", "pod-03", min_replicas=2)]


@contextmanager
def first_pod_in_flight(site):
    """Start a rollout, and keep its first pod from coming back until the block ends."""
    with site.restarts_held() as restarts:
        rollout_id = site.start()
        (device,) = until(lambda: site.do(lambda: list(restarts)))
        yield rollout_id, [name for name in site.devices if name != device.name]


@pytest.mark.both_ways
def test_start_shows_the_plan_and_asks_first(make_site):
    site = make_site(1, platform="hgx-h100").load().serve()
    plan = site.plan()["id"]
    declined, unanswered = site("start", plan, typed="no\n"), site("start", plan)
    assert (declined.code, unanswered.code) == (1, 2)
    assert "1 pod, 8 GPUs" in declined.err
    assert site.ok("list") == {"rollouts": []}
    assert site("start", plan, "--wait", typed="y\n").code == 0
    assert [entry["command"] for entry in site.ok("log")["commands"]][-1] == "start"


def test_pause_lets_the_pod_in_flight_finish_and_resume_goes_on(make_site):
    site = make_site(3, rotating(), profile=ONE_SERVER).load().serve()
    with first_pod_in_flight(site) as (rollout_id, others):
        assert site.ok("pause", rollout_id, "--reason", "lunch")["settled"] is False
    paused = site.wait(rollout_id)
    assert (paused.code, sorted(states(paused).values())) == (3, ["staged", "staged", "upgraded"])
    assert paused.json["reason"].endswith(": lunch")
    site.assert_clean(others, held=[])

    assert site("resume", rollout_id, "--wait").code == 0
    site.assert_clean()


def test_abort_starts_the_stopped_replica_and_lifts_every_hold(make_site):
    site = make_site(3, rotating(), profile=ONE_SERVER).load().serve()
    with first_pod_in_flight(site) as (rollout_id, others):
        site.ok("abort", rollout_id, "--yes")
    assert site.wait(rollout_id).code == 1
    site.assert_clean(others, held=[])
    assert "has ended (aborted)" in site("resume", rollout_id).err


def test_a_server_killed_in_the_middle_of_a_power_cycle_carries_on_without_repeating_it(make_site):
    site = make_site(2, [job("gang", "pod-02")], profile=SMALL_PLATFORM + PATIENT).load().serve()
    with site.restarts_held():
        rollout_id = site.start()
        until(lambda: site.record["counts"].get("power_cycles"))
        site.server.kill()
        site.server.join()
    assert site.ok("status", rollout_id)["state"] == "running"
    assert "rollout serve" in site.wait(rollout_id).err

    assert site.serve().wait(rollout_id).code == 0
    site.assert_clean()
    counts = site.record["counts"]
    assert (counts["writes"], counts["power_cycles"], counts["replica_stops"]) == (40, 22, 1)


def test_a_pod_whose_workflow_is_terminated_is_taken_up_again(make_site):
    site = make_site(1, profile=SMALL_PLATFORM + PATIENT).load().serve()

    async def terminate():
        client = await connect(Home(site.path))
        await client.get_workflow_handle(f"rollout-{rollout_id}-upgrade-pod-01").terminate()

    with site.time_stopped():
        rollout_id = site.start(stage_while_running=False)
        until(lambda: site.record["counts"].get("uploads"))
        asyncio.run(terminate())
    assert site.wait(rollout_id).code == 0
    site.assert_clean()
    assert (site.record["counts"]["writes"], site.record["counts"]["power_cycles"]) == (20, 11)


def test_a_scheduler_that_cant_be_read_blocks_and_status_says_so(make_site):
    site = make_site(1, platform="hgx-h100").load().serve()
    plan = site.plan()["id"]
    site.scheduler.answers = False
    site.ok("start", plan, "--yes")
    until(lambda: "503" in site.ok("status", plan)["reason"])
    assert site.record["counts"] == {}
    site.scheduler.answers = True
    assert site.wait(plan).code == 0


def test_a_tray_whose_hold_is_taken_from_us_is_not_powered_off(make_site):
    site = make_site(1).load().serve()
    tray, ended = site.devices["pod-01-c04"], site.emulated.world.timeline.after

    def when_armed(under_job):
        del tray.disturb
        ended(0, lambda: site.scheduler.holds.update({tray.name: "technician"}))

    tray.disturb = when_armed
    result = site.roll_out()
    assert "now held by technician" in result.json["pods"]["pod-01"]["failed_devices"][tray.name]
    assert (tray.power, tray.booted) == ("On", True)
    site.assert_clean([tray.name])
