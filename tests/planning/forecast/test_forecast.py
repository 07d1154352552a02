import pytest

from rollout.planning.forecast.sampling import PodSamples, Recorded
from rollout.planning.plan import make_plan

from fleets import job, pods, policy, request

BIG = job("big", *(" ".join(f"p{4 * r + n}" for n in range(4)) for r in range(4)), min_replicas=3)


@pytest.mark.parametrize(("staged", "low", "high"), [(True, 17, 22), (False, 27, 55)])
def test_the_forecast_is_seeded_and_near_the_reference_times(staged, low, high):
    asked = request(pods(12), [], policy(stage_while_running=staged))
    plan, timeline = make_plan("id", asked)
    assert (plan, timeline) == make_plan("id", asked)
    assert low < plan.forecast.pod_p90_minutes < high


def test_it_gives_each_jobs_restarts_and_the_spares_that_would_stop_it_once():
    jobs = [job("gang", "p2 p3 p4"), job("fixed", "p5", movable=False, ends_in="9h")]
    plan, _ = make_plan("id", request(pods(6), jobs, policy()))
    assert plan.forecast.restarts == {"gang": 3, "fixed": 0}
    assert (plan.forecast.spares_needed, plan.reserves[0].needed) == (4, 4)
    assert make_plan("id", request(pods(8), jobs, policy()))[0].forecast.restarts["gang"] == 1


@pytest.mark.parametrize(
    ("pods_seen", "source", "minutes"), [(9, "profile", 18), (10, "recorded", 40)]
)
def test_recorded_times_take_the_profiles_place_once_there_are_enough(pods_seen, source, minutes):
    work = request({}, [], policy()).work("clemente")
    recorded = [Recorded(work.name, 600, 2400, 2400)] * pods_seen
    times = PodSamples(work, 500, recorded + [Recorded("other work", 1, 1, 1)] * 20).times
    assert (times.source, times.recorded_pods) == (source, pods_seen)
    assert times.p50 / 60 == pytest.approx(minutes, abs=1)


def test_a_tail_too_rare_to_have_been_recorded_is_still_forecast():
    work = request({}, [], policy()).work("clemente")
    assert (
        PodSamples(work, 500, [Recorded(work.name, 600, 900, 900)] * 10).times.slowest(128) > 2000
    )


def test_strategies_are_set_side_by_side():
    plan, _ = make_plan("id", request(pods(18), [BIG], policy()), comparing=True)

    def row(words):
        return next(each.forecast for each in plan.comparison if words in each.name)

    assert row("this plan") == plan.forecast
    usual, pause, more = row("usual practice"), row("pause the jobs"), row("4 more spares")
    assert usual.pod_p90_minutes > 60
    assert (
        usual.lost_gpu_hours > row("without staging").lost_gpu_hours > plan.forecast.lost_gpu_hours
    )
    assert (pause.moves, pause.most_replicas_down) == ({"pause": 4}, 4)
    assert pause.hours_p50 < 2 < plan.forecast.hours_p50
    assert (more.moves, more.lost_gpu_hours < plan.forecast.lost_gpu_hours) == ({"swap": 4}, True)
    assert set(row("partial swaps alone").moves) == {"swap", "partial_swap"}
    assert all(each.pods_blocked == 0 for each in plan.comparison)


def test_too_few_spares_for_the_pods_that_will_die_is_slower_and_not_quicker():
    def plan(spares):
        replicas = (" ".join(f"p{16 * r + n}" for n in range(16)) for r in range(6))
        fleet = pods(96 + spares, platform="gb200-nvl72")
        return make_plan("id", request(fleet, [job("big", *replicas, min_replicas=5)], policy()))[0]

    none = plan(0)
    enough = plan(none.forecast.spares_needed)
    assert none.forecast.draws_needing_repairs > 15 > 3 > enough.forecast.draws_needing_repairs
    assert none.forecast.hours_p50 > enough.forecast.hours_p50
    assert any("waited for repairs" in warning for warning in none.warnings)


def test_strategies_with_no_record_are_as_slow_as_the_site_has_been():
    asked = request(pods(18), [BIG], policy())
    asked.recorded = {"clemente": [Recorded(asked.work("clemente").name, 2400, 5000, 5100)] * 50}
    plan, _ = make_plan("id", asked, comparing=True)
    unstaged = next(each for each in plan.comparison if each.name == "without staging")
    assert unstaged.forecast.hours_p50 > plan.forecast.hours_p50


def test_another_rollouts_claim_is_not_taken_to_last_for_ever():
    fleet = pods(12)
    fleet["p5"].other_rollout = "other"
    plan, _ = make_plan("id", request(fleet, [], policy()))
    assert (plan.blocked, plan.forecast.hours_p90 < 6) == ([], True)
