"""The sequential test, what counts towards it, and the soak that waits for it."""

import pytest

from rollout.model.states import PodStep
from rollout.planning.forecast.request import Scenario
from rollout.planning.gates.canary import SequentialTest, gpu_hours_to_rule_out
from rollout.planning.gates.exposure import Change, PodExposure, compare, incidents_of, sweep
from rollout.planning.gates.rates import compare_rates, poisson_interval, rate_of, share_interval
from rollout.planning.plan import make_plan

from fleets import PLATFORMS, job, pods, policy, request
from playing import AuditedSimulation, play

HOUR = 3600
BUSY = [job(f"j{n}", f"p{n}") for n in range(2, 10)]


def test_it_follows_the_formula_and_an_alarm_is_not_forgotten():
    test = SequentialTest()
    test.observe(0.02, True)
    assert test.evidence == pytest.approx((2 / 1.02 + 3 / 1.04 + 5 / 1.08 + 10 / 1.18) / 4)
    assert not test.alarm
    for hit in [True] + [False] * 500 + [True] * 2000:
        test.observe(0.02, hit)
        assert test.alarm


@pytest.mark.parametrize(("ratio", "gpu_hours"), [(10, 12_800), (2, 115_100)])
def test_clean_hours_to_rule_a_rise_out(ratio, gpu_hours):
    assert gpu_hours_to_rule_out(ratio, 0.0001, 50_000) == pytest.approx(gpu_hours, rel=0.01)


def compared(reports, changes=(), other_platform=()):
    fleet = {name: PodExposure("b" if name in other_platform else "a", 64) for name in pods(10)}
    changes = [Change(HOUR, "p0", layers=("new",)), *changes]
    return compare(sweep(fleet, changes, incidents_of(reports), 0, 3 * HOUR), "new")


def test_hours_and_hits_go_to_the_side_that_a_pod_was_on_at_the_time():
    found = compared(
        [(10, "before", "p0"), (2 * HOUR, "after", "p0")], [Change(2 * HOUR, "p9", gpus=0)]
    )
    assert (found.canary_interruptions, found.control_interruptions) == (1, 1)
    assert (found.canary_gpu_hours, found.control_gpu_hours) == (2 * 64, 27 * 64)


def test_an_incident_counts_once_however_many_pods_it_hits_and_not_at_all_on_both_sides():
    wide = [(5000 + n, "wide", f"p{n}") for n in range(1, 9)]
    found = compared([*wide, (6000, "both", "p0"), (6000, "both", "p1")])
    assert (found.canary_interruptions, found.control_interruptions) == (0, 1)


def test_what_the_rollout_caused_and_other_platforms_are_left_out():
    ours = [Change(4000, "p1", begins="out"), Change(5000, "p1", ends="out")]
    found = compared([(4500, "ours", "p1"), (4500, "other", "p9")], ours, other_platform=["p9"])
    assert (found.control_interruptions, found.evidence, found.ruled_out) == (0, 1, None)


def test_with_no_control_pods_left_nothing_is_evidence():
    rest = [Change(HOUR, f"p{n}", layers=("new",)) for n in range(1, 10)]
    assert compared([(5000 + n, str(n), "p0") for n in range(50)], rest).evidence == 1


def test_an_idle_canary_is_set_only_against_idle_pods():
    hits = [(5000 + n, str(n), "p0") for n in range(9)]
    assert compared(hits, [Change(HOUR, "p0", gpus=0)]).evidence == 1
    assert compared(hits, [Change(HOUR, f"p{n}", gpus=0) for n in range(5)]).alarm


def test_if_the_first_wave_is_let_go_with_no_result_the_next_one_soaks():
    rules = policy(waves=[1, 2, "100%"], canary={"soak": "9h"})
    run = AuditedSimulation(Scenario(request(pods(4), [], rules)))
    run.pod("p0").step = PodStep.BLOCKED
    run.run()
    first, second, _ = (gate["t"] / HOUR for gate in run.happened("gate"))
    assert first < 1 < 9 < second


def test_intervals_match_the_published_tables():
    assert poisson_interval(0) == pytest.approx((0, 3.689), abs=1e-3)
    assert poisson_interval(10) == pytest.approx((4.795, 18.390), abs=1e-3)
    assert share_interval(2, 10) == pytest.approx((0.0252, 0.5561), abs=1e-4)


@pytest.mark.parametrize(("hits", "verdict"), [(0, "better"), (15, "unclear"), (60, "worse")])
def test_a_bundle_is_called_better_or_worse_only_beyond_doubt(hits, verdict):
    old, new = rate_of("old", "a", 1e6, 20), rate_of("new", "a", 1e6, hits)
    compare_rates(new, old)
    assert (new.verdict, new.rate_ratio) == (verdict, hits / 20)
    assert (old.gpu_hours_between, old.per_day_per_8000_gpus) == (50_000, 3.84)


def before_the_first_gate(run, name):
    return [e for e in run.happened(name) if e["t"] < run.happened("gate")[0]["t"]]


def test_work_is_moved_onto_the_canary_only_where_a_rise_must_be_ruled_out():
    plain = play(pods(10), BUSY, waves=[1, "100%"], canary={"soak": "1h"})
    assert before_the_first_gate(plain, "replica_stop") == []
    strict = play(pods(10), BUSY, waves=[1, "100%"], canary={"rule_out": 10, "max_soak": "99d"})
    assert [e["pods"] for e in before_the_first_gate(strict, "replica_start")] == [["p0"]]
    assert (strict.outcome, strict.happened("paused")) == ("complete", [])


def test_after_max_soak_it_asks_for_approval():
    run = play(pods(10), BUSY, waves=[1, "100%"], canary={"rule_out": 2, "max_soak": "5h"})
    (paused,) = run.happened("paused")
    assert (paused["cause"], 5 < paused["t"] / HOUR < 6) == ("approval", True)


def test_the_plan_says_what_its_soak_can_rule_out_and_what_more_would_take():
    def plan(**canary):
        return make_plan("id", request(pods(10), BUSY, policy(waves=[1, "100%"], canary=canary)))[0]

    idle, loaded = plan(soak="30d").canary, plan(soak="30d", rule_out=10, max_soak="30d").canary
    assert (idle.running_gpus, idle.rules_out) == (0, None)
    assert (loaded.running_gpus, loaded.rules_out) == (64, 5)
    assert loaded.pod_hours_to_rule_out[5] < 30 * 24 < loaded.pod_hours_to_rule_out[3]
    assert "not expected to rule out a 2-fold" in plan(rule_out=2).warnings[0]


@pytest.mark.parametrize(("budget", "minutes"), [(0.5, 30), (2, 30), (6, 60), (2400, 120)])
def test_a_longer_budget_stretches_a_deadline_and_a_shorter_one_never_cuts_it(budget, minutes):
    assert PLATFORMS["clemente"].within(budget * HOUR).deadlines.restart == minutes * 60
