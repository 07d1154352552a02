import pytest

from rollout.model.events import event
from rollout.planning.audit.cost import INTERRUPTED, lost_gpu_hours, outage_details, seconds_stopped
from rollout.planning.forecast.forecast import pod_sampler
from rollout.planning.forecast.interruptions import InterruptedSimulation, all_interruptions
from rollout.planning.forecast.request import Scenario
from rollout.planning.forecast.simulation import TICK
from rollout.planning.plan import make_plan

from fleets import job, pods, policy, request

REPLICAS = [" ".join(f"p{4 * r + n}" for n in range(4)) for r in range(6)]
EVERY_POD = {"pods_out": "100%", "pods_staging": "100%"}
COST = {"job": "j", "gpus": 100, "job_gpus": 400, "restart": 600, "leave_stall": 0, "join_stall": 0}


def asked(min_replicas, mtbi=800.0, **training):
    big = job("big", *REPLICAS, min_replicas=min_replicas)
    made = request(pods(26), [big], policy(waves=["100%"], limits=EVERY_POD, training=training))
    made.mtbi = mtbi
    return made


def plan_of(*arguments, **options):
    return make_plan("id", asked(*arguments, **options))[0]


@pytest.mark.parametrize(("slack", "seconds", "gpu_seconds"), [(1, 600, 360_000), (2, 0, 240_000)])
def test_an_interruption_beside_a_rotation_stops_a_job_with_no_headroom(
    slack, seconds, gpu_seconds
):
    terms = COST | {"spare_replicas": slack}
    events = [
        event(0, "replica_stop", replica="r0", **terms),
        event(300, INTERRUPTED, replica="r1", **terms),
        event(1200, "replica_start", job="j", replica="r0"),
    ]
    assert seconds_stopped(events, 9999)["j"] == seconds
    assert lost_gpu_hours(events, 9999) == pytest.approx(gpu_seconds / 3600)


def test_the_plan_says_what_no_headroom_costs_and_its_remedy_works():
    calm, exposed, safe = plan_of(5, mtbi=1e12), plan_of(5), plan_of(4, headroom=1)
    found = exposed.forecast.with_interruptions
    assert exposed.forecast.lost_gpu_hours == calm.forecast.lost_gpu_hours
    assert calm.forecast.with_interruptions.lost_gpu_hours == calm.forecast.lost_gpu_hours
    assert found.lost_gpu_hours > calm.forecast.lost_gpu_hours
    assert found.hours_p50 > calm.forecast.hours_p50
    assert "lower its min_replicas to 4 and set training.headroom to 1" in exposed.warnings[0]
    assert not any("headroom" in warning for warning in calm.warnings + safe.warnings)
    stopped = safe.forecast.with_interruptions.minutes_training_stopped
    assert stopped < found.minutes_training_stopped / 3


@pytest.mark.parametrize(("headroom", "most_down"), [(0, 3), (1, 2), (3, 1)])
def test_headroom_is_slack_that_is_left_unused_but_one_replica_can_always_stop(headroom, most_down):
    plan = plan_of(3, mtbi=1e12, headroom=headroom)
    assert (plan.forecast.most_replicas_down, plan.blocked) == (most_down, [])


def test_no_replica_is_stopped_while_an_interrupted_one_has_taken_the_slack():
    scenario = Scenario(asked(5, mtbi=200.0))
    start = scenario.opening_state()
    replicas = [
        outage_details(start.jobs[0], f"r{n}", 4, start.platforms["clemente"]) for n in range(6)
    ]
    seen = []

    def watched():
        for each in all_interruptions(replicas, 200.0, seed=0):
            seen.append(each)
            yield each

    run = InterruptedSimulation(
        start, scenario.request.policy, pod_sampler(scenario, None), 200.0, watched()
    )
    run.run()
    stops = [each for each in run.events if each["event"] == "replica_stop"]
    moved_until = {e["replica"]: e["t"] for e in run.events if e["event"] == "replica_running"}
    assert (run.outcome, len(stops)) == ("complete", 6)
    assert len(seen) > 10
    for stop in stops:
        recent = [e for e in seen if stop["t"] - 599 < e["t"] < stop["t"] - TICK]
        # One that we had down at the time was not interrupted.
        assert all(e["t"] < moved_until[e["replica"]] <= stop["t"] for e in recent)


def test_a_gang_job_is_stopped_only_for_its_moves_however_often_it_fails():
    made = request(pods(4), [job("gang", "p0")], policy())
    made.mtbi = 640.0
    found = make_plan("id", made)[0].forecast.with_interruptions
    assert 9 < found.minutes_training_stopped <= 12  # a checkpoint and a restart
