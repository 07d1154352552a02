import pytest

from rollout.model.events import event
from rollout.model.plan import Pace
from rollout.planning.audit.cost import lost_gpu_hours
from rollout.planning.forecast.progress_curve import pauses, seconds_left
from rollout.planning.plan import make_plan
from rollout.report.html.charts import mean_gpus_lost, pod_times

from fleets import job, pods, policy, request

PACE = Pace(pods_back=[100, 200, 300, 400], end=500)


def test_time_left_follows_the_forecast_and_stretches_when_the_run_is_slow():
    assert seconds_left(PACE, 0, running=0, since_last_pod=0) == 500
    assert seconds_left(PACE, 0.5, running=250, since_last_pod=50) == 250
    assert 300 < seconds_left(PACE, 0.5, running=400, since_last_pod=0) < 600
    stuck = [seconds_left(PACE, 0.5, 200 + waited, waited) for waited in (100, 1000)]
    assert 0 < stuck[0] < stuck[1]


def test_a_pause_ends_however_the_rollout_goes_on():
    names = ["paused", "paused", "approved", "paused", "resumed", "paused"]
    assert pauses([event(t, name) for t, name in enumerate(names)], 9) == [(0, 2), (3, 4), (5, 9)]


def test_the_area_over_the_throughput_curve_is_the_cost():
    jobs = [job("a", "p0 p1", "p2 p3", min_replicas=1), job("b", "p4")]
    plan, events = make_plan("id", request(pods(6), jobs, policy()))
    end = events[-1]["t"] + 600  # the last stall outlasts the rollout
    lost = mean_gpus_lost(events, end, end / 50)
    assert 0 < max(lost) <= plan.draw.training_gpus == 5 * 64
    assert sum(lost) * end / 50 / 3600 == pytest.approx(lost_gpu_hours(events, end))


def test_pods_over_the_budget_stand_out_even_within_one_bar():
    drawing = pod_times([10, 19.2, 19.8, 35], p90=35, budget=19.5)
    bars = [(shape.style, shape.tip) for shape in drawing.shapes if shape.tag == "rect"]
    assert bars == [
        ("out", "1 pod: 9m to 10m"),
        ("out", "1 pod: 19m to 20m"),
        ("lost", "1 pod: 19m to 20m"),
        ("lost", "1 pod: 34m to 35m"),
    ]
