import pytest

from rollout.planning.forecast.request import Scenario
from rollout.planning.plan import make_plan

from fleets import job, pods, policy, request


def waves(fleet, jobs=(), **settings):
    return Scenario(request(fleet, jobs, policy(**settings))).waves


def test_sizes_are_cumulative_and_a_wave_that_adds_nothing_is_dropped():
    assert [len(wave) for wave in waves(pods(200))] == [1, 3, 16, 180]
    assert [len(wave) for wave in waves(pods(10))] == [1, 9]
    assert [len(wave) for wave in waves(pods(100), waves=["7%", "100%"])] == [7, 93]


def test_a_count_is_per_platform_and_spares_are_spread_over_fabrics():
    fleet = pods(3, "a") | pods(3, "b", fabric="f2") | pods(3, "c", platform="catalina")
    first, second, _ = waves(fleet, waves=[1, 2, "100%"])
    assert (sorted(first), sorted(second)) == (["a0", "c0"], ["b0", "c1"])


def test_spares_go_first_then_whole_replicas_and_jobs_that_cant_move_last():
    jobs = [job("fixed", "p0", movable=False), job("big", "p1 p2 p3", "p4 p5 p6", min_replicas=1)]
    assert waves(pods(8), jobs, waves=[1, 2, 5, "100%"]) == [
        ["p7"],
        ["p1", "p2", "p3"],
        ["p4", "p5", "p6"],
        ["p0"],
    ]


def test_named_canary_pods_are_the_first_wave():
    assert waves(pods(4), canary={"pods": ["p2", "p3"]}) == [["p2", "p3"], ["p0", "p1"]]


def test_waves_that_stop_short_say_so():
    plan, _ = make_plan("id", request(pods(10), [], policy(waves=[1, "50%"])))
    assert plan.pods == 5
    assert "leaves out 5 pods" in plan.warnings[0]


@pytest.mark.parametrize(("spares", "reserve"), [(0, 0), (1, 0), (2, 1), (3, 1), (7, 1), (8, 2)])
def test_the_default_reserve(spares, reserve):
    assert policy().training.reserve_of(spares) == reserve
