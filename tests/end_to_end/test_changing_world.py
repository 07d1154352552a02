"""The planner's limits and a world that changes under it, on a real Temporal server."""

from datetime import UTC, datetime, timedelta
from itertools import pairwise

from rollout.db.database import Database
from rollout.db.tables import EventRow, IntentRow
from rollout.files.home import Home

from fleets import job
from playing import sharing
from sites import ONE_TRAY, states, until


def reasons(site, rollout_id):
    return {
        name: pod["reason"] or "" for name, pod in site.ok("status", rollout_id)["pods"].items()
    }


def test_small_jobs_that_share_a_pod_move_to_one_spare_on_nodes_of_their_own(make_site):
    jobs = [sharing("a", "pod-02", 8), sharing("b", "pod-02", 24), sharing("c", "pod-02", 32)]
    site = make_site(2, jobs).load().serve()
    assert site.roll_out().code == 0
    site.assert_clean()
    replicas = [site.scheduler.replicas[name][0] for name in "abc"]
    assert [(r.pods, len(r.nodes), r.stops) for r in replicas] == [
        (["pod-01"], trays, 1) for trays in (1, 3, 4)
    ]
    assert len({node for replica in replicas for node in replica.nodes}) == 8


def test_it_says_that_it_is_stuck_and_goes_on_when_the_world_changes(make_site):
    jobs = [job("gang", "pod-01"), job("other", "pod-02")]
    site = make_site(3, jobs, profile=ONE_TRAY).load().serve()
    site.scheduler.holds["pod-03-c01"] = "technician"
    rollout_id = site.start()
    until(lambda: "nothing can start: 2 pods" in site.ok("status", rollout_id)["reason"])
    assert "training.allow_pause" in reasons(site, rollout_id)["pod-01"]
    assert "pod-01, pod-02: its job can't run with a pod out" in site("status", rollout_id).out

    def change():
        site.scheduler.end("other")
        site.scheduler.submit(job("newcomer", "pod-02", movable=False))

    site.do(change)
    until(lambda: "waits for the end of newcomer" in reasons(site, rollout_id)["pod-02"])
    site.do(lambda: site.scheduler.end("newcomer"))
    result = site.wait(rollout_id)
    assert list(states(result).values()) == ["upgraded", "upgraded", "blocked"]
    site.assert_clean(["pod-03-c01"])


def window_in_five_hours():
    opens = datetime.now(UTC) + timedelta(hours=5)
    return {"from": f"{opens:%H:%M}", "to": f"{opens + timedelta(hours=12):%H:%M}"}


def test_a_pod_says_that_it_waits_for_its_window(make_site):
    """In real time, so that the window can't open before we have looked."""
    site = make_site(1, profile=ONE_TRAY, speed=1).load().serve()
    rollout_id = site.start(windows=[window_in_five_hours()], stage_while_running=False)
    until(lambda: "waits for a window" in reasons(site, rollout_id)["pod-01"])


def test_pods_wait_for_their_window_and_keep_to_the_ramp_and_the_bandwidth(make_site):
    site = make_site(3, profile=ONE_TRAY).load().serve()
    # Each image of 2 KiB takes five minutes of the link, and each pod 13.5 of the ramp.
    limits = {"power_mw_per_minute": 0.01, "upload_gbps": 2048 * 8 / 300 / 1e9}
    rollout_id = site.start(windows=[window_in_five_hours()], limits=limits)
    assert site.wait(rollout_id).code == 0
    site.assert_clean()
    out = [event["t"] for event in site.events(rollout_id, "pod_out")]
    assert out[0] > 4.5 * 3600
    assert min(later - earlier for earlier, later in pairwise(out)) >= 13.5 * 60 - 1
    sent = [e["t"] for e in site.events(rollout_id, "device_action") if e["does"] == "stage"]
    assert sent[-1] - site.events(rollout_id, "pod_preparing")[0]["t"] >= 5 * 300


def test_the_next_forecast_takes_its_times_from_this_one_and_the_audit_reads_the_journal(make_site):
    site = make_site(11, profile=ONE_TRAY).load().serve()
    assert site.plan()["step_times"]["small"]["source"] == "profile"
    done = site.roll_out("--select", "pod=pod-0*", "--select", "pod=pod-10").json
    plan = site.plan()
    assert (plan["pods"], plan["step_times"]["small"]["source"]) == (1, "recorded")
    took = [pod["minutes"] for pod in done["pods"].values()]
    assert min(took) / 2 < plan["forecast"]["pod_p90_minutes"] <= max(took) * 1.5
    assert "from 10 similar upgrades recorded here" in site("start", plan["id"], typed="n\n").err
    assert site.plan(stage_while_running=False)["step_times"]["small"]["source"] == "profile"

    assert site("audit", done["id"]).out.startswith("No rule was broken, in ")
    with Database.open(Home(site.path).database_url).write() as session:
        ended = session.query(EventRow).filter_by(name="ended").one().at
        late = {"pod": "pod-01", "device": "pod-01-c01", "action": "off: ForceOff", "epoch": 1}
        session.add(IntentRow(rollout=done["id"], at=ended, **late))
    audited = site("audit", done["id"])
    assert (audited.code, "while it was not drained and held" in audited.out) == (1, True)
