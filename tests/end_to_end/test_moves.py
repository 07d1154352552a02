"""Whole rollouts under running jobs, on a real Temporal server."""

import asyncio
import json

import pytest

from rollout.files.home import Home
from workflows.client import connect

from fleets import job
from sites import Site, states, until

JOBS = [
    job("gang", "pod-02"),
    job("big", "pod-03 pod-04", "pod-05 pod-06", min_replicas=1),
    job("fixed", "pod-07", movable=False, ends_in="90d"),
]


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    """One spare, a job that swaps, one that rotates and one that is waited for."""
    with Site(tmp_path_factory.mktemp("moves"), 7, JOBS) as site:
        site.load().serve().ok("inventory", "scan")
        site.id = site.start(waves=[1, "50%", "100%"])
        until(lambda: site.ok("status", site.id)["pods"]["pod-07"]["state"] == "closing")
        until(lambda: len(site.events(site.id, "replica_start")) == 3)
        site.while_closed = site.ok("status", site.id), site.record
        site.do(lambda: site.scheduler.end("fixed"))
        site.result = site.wait(site.id)
        yield site


def test_every_device_is_on_target_with_no_violation(done):
    assert (done.result.code, done.result.json["state"]) == (0, "complete")
    assert set(states(done.result).values()) == {"upgraded"}
    done.assert_clean()


def test_each_image_is_written_once_and_each_device_cycled_once(done):
    counts = done.record["counts"]
    assert (counts["writes"], counts["power_cycles"]) == (7 * (9 * 2 + 2), 7 * 11)


def test_the_spare_goes_first_then_a_swap_and_two_rotations(done):
    assert done.events(done.id, "pod_out")[0]["pod"] == "pod-01"
    stops = [(e["job"], e["move"]) for e in done.events(done.id, "replica_stop")]
    assert sorted(stops) == [("big", "rotate"), ("big", "rotate"), ("gang", "swap")]
    # Whichever replica's pods finish staging first gets the spare.
    assert "pod-01" in done.events(done.id, "replica_start")[0]["pods"]


def test_the_job_that_cant_move_is_closed_and_status_says_why(done):
    status, record = done.while_closed
    assert "waits for the end of fixed" in (status["pods"]["pod-07"]["reason"] or "")
    assert set(done.devices_of("pod-07")) <= set(record["off_target"])


def test_status_has_every_pods_time_and_the_cost(done):
    status = done.result.json
    assert status["pod_p90_minutes"] == max(pod["minutes"] for pod in status["pods"].values())
    assert status["lost_gpu_hours"] > 64 * 11 / 60 + 2 * 128 * 25 / 60
    phases = [phase["phase"] for phase in status["pods"]["pod-01"]["phases"]]
    assert phases[:8] == [
        *("check", "stage", "release"),
        *("drain", "flash", "activate", "verify", "release"),
    ]


def test_events_are_in_order_and_end_with_the_end(done):
    events = done.events(done.id)
    assert [e["t"] for e in events] == sorted(e["t"] for e in events)
    assert (events[0]["event"], events[-1]["event"]) == ("started", "ended")


def test_the_inventory_has_the_new_versions_and_whose_doing_they_were(done):
    tray = done.ok("inventory", "list")["devices"][0]
    assert (tray["firmware"]["FW_BMC_0"], tray["baseline"]) == ("GB3-2612-01.0", "emulated-2026.12")
    history = done.ok("inventory", "history", tray["name"])["history"]
    before, after = (change for change in history if change["component"] == "FW_BMC_0")
    image = done.ok("bundle", "show", "emulated-2026.12")["images"][0]
    assert (before["rollout"], after["rollout"]) == (None, done.id)
    assert (after["image_sha256"], after["serial"]) == (image["sha256"], tray["serial"])
    assert after["changed_by"] == done.result.json["started_by"]
    assert done.ok("inventory", "scan")["changes"] == 0


def test_the_same_bundle_again_touches_nothing(done):
    before = done.record["counts"]
    again = done.roll_out()
    assert (again.code, again.json["pods"]) == (0, {})
    assert done("start", done.id, "--wait").code == 0
    assert done.record["counts"] == before


def test_pods_are_found_by_search_attribute_and_every_step_has_a_summary(done):
    async def look():
        client = await connect(Home(done.path))
        query = (
            f"Rollout='{done.id}' AND Bundle='emulated-2026.12' AND Wave=1 AND Fabric='hall-1' "
            "AND Pod='pod-01' AND Phase='upgraded'"
        )
        (found,) = [workflow async for workflow in client.list_workflows(query)]
        history = await client.get_workflow_handle(found.id).fetch_history()
        steps = [
            e for e in history.events if e.HasField("activity_task_scheduled_event_attributes")
        ]
        return [json.loads(step.user_metadata.summary.data) for step in steps]

    summaries = asyncio.run(look())
    assert summaries[0] == "hold the nodes, and wait for jobs to go"
    assert "devices armed" in summaries[2]


def test_logs_are_json_with_the_rollout_and_pod_bound_and_no_password(done):
    text = (done.path / "serve.log").read_text()
    entries = [json.loads(line) for line in text.splitlines()]
    assert any(e.get("rollout") == done.id and e.get("pod") == "pod-01" for e in entries)
    assert done.emulated.password not in text


def test_a_hungry_queue_never_gets_a_pod_that_a_replica_needs(make_site):
    site = make_site(3, [job("big", "pod-01", "pod-02", min_replicas=1)]).load().serve()

    def queue_at_the_first_stop(body):
        del site.scheduler._stop
        site.scheduler._stop(body)
        site.scheduler.queue.extend(job(f"queued{n}", "anywhere", movable=False) for n in range(5))

    site.scheduler._stop = queue_at_the_first_stop
    assert site.roll_out().code == 0
    site.assert_clean()
    assert len(site.scheduler.queue) == 4


def test_a_fleet_with_no_scheduler_unstaged_and_with_the_reference_faults(make_site):
    site = make_site(2, platform="catalina", has_scheduler=False, random_faults=True, seed=3)
    result = site.load().serve().roll_out(stage_while_running=False)
    left_behind = [name for pod in result.json["pods"].values() for name in pod["failed_devices"]]
    assert result.code == (4 if left_behind else 0)
    site.assert_clean(left_behind, held=[])
    assert site.record["counts"]["writes"] > 2 * (36 * 2 + 18), "no write stalled and was retried"


def test_two_rollouts_share_the_limit_on_pods_out(make_site):
    site = make_site(4, platform="hgx-h100").load().serve()
    plans = [site.plan("--select", f"pod=pod-0[{n}]", limits={"pods_out": 1}) for n in ("12", "34")]
    ids = [site.ok("start", plan["id"], "--yes")["id"] for plan in plans]
    assert [site.wait(each).code for each in ids] == [0, 0]
    events = [event for each in ids for event in site.events(each, "pod_out", "pod_back")]
    in_order = [event["event"] for event in sorted(events, key=lambda event: event["at"])]
    assert in_order == ["pod_out", "pod_back"] * 4
    site.assert_clean()


def test_a_pod_never_scanned_that_has_the_bundle_already_is_not_drained(make_site):
    site = make_site(1, [job("fixed", "pod-01", movable=False)], platform="catalina").load().serve()
    site.ok("bundle", "add", site.files.earlier_bundle)
    result = site.roll_out(bundle="emulated-2026.09")
    assert (result.code, result.json["pods"]["pod-01"]["minutes"]) == (0, None)
    assert list(site.record["counts"]) == ["requests"]
