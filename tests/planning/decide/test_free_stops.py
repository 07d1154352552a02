"""Waiting for interruptions, and what a stop costs when one has come."""

import pytest

from rollout.model.events import event
from rollout.model.jobs import ReplicaState
from rollout.model.states import PodStep, Purpose
from rollout.planning.actions import PassGate, StopReplica, Unreserve
from rollout.planning.audit.cost import lost_gpu_hours
from rollout.planning.decide.decide import decide
from rollout.planning.gates.exposure import FreeStop, before_their_stops, incidents_of
from rollout.planning.plan import make_plan

from fleets import job, opening, pods, policy, request
from playing import play

HOUR = 3600
EVERY_POD = {"pods_out": "100%", "pods_staging": "100%"}


def big():
    return job("big", "p2 p3", "p4 p5", "p6 p7", min_replicas=2)


def stops(restarting, patience="12h", waves=("100%",), purpose=Purpose.UPGRADE, since=7.0, **more):
    rules = policy(waves=list(waves), limits=EVERY_POD, training={"patience": patience}, **more)
    state = opening(pods(8), [big()], rules)
    state.purpose = purpose
    for name, pod in state.pods.items():
        pod.step, pod.holding, pod.reserved = PodStep.READY, True, True
        if name in ("p0", "p1") and pod.wave == state.waves:
            pod.step, pod.upgraded = PodStep.UPGRADED, True
    for replica in state.jobs[0].replicas:
        if replica.name in restarting:
            replica.state, replica.starting_for = ReplicaState.STARTING, since
    decision = decide(state, rules, 60.0)
    found = [each for each in decision.actions if isinstance(each, StopReplica)]
    return [(each.replica, each.late_by) for each in found], decision


def test_only_a_restarting_replica_is_stopped_while_there_is_patience():
    none, decision = stops([])
    assert (none, decision.awaits_interruptions) == ([], True)
    assert "training.patience" in decision.waiting["p2"]
    assert stops(["r2"])[0] == [("r2", 7.0)]


def test_a_free_stop_never_adds_to_the_replicas_that_are_down():
    assert stops(["r1", "r2"])[0] == []


def test_a_replica_that_still_lacks_some_of_its_nodes_is_left_alone():
    assert stops(["r2"], since=None)[0] == []


def test_with_no_patience_a_restarting_replica_is_waited_for():
    assert stops(["r2"], patience="0s")[0] == []


@pytest.mark.parametrize(
    "options", [{"waves": [4, "100%"]}, {"canary": {"rule_out": 10}}, {"purpose": Purpose.ROLLBACK}]
)
def test_a_canary_and_a_rollback_do_not_wait(options):
    assert not stops([], **options)[1].awaits_interruptions


def test_the_waves_share_the_patience_and_then_stop_the_replicas_themselves():
    settings = {"waves": [1, "50%", "100%"]}
    eager = play(pods(8), [big()], **settings)
    patient = play(pods(8), [big()], training={"patience": "12h"}, **settings)
    assert (patient.outcome, patient.moves) == ("complete", eager.moves)
    assert 12 * HOUR < patient.now <= eager.now + 12 * HOUR  # staging goes on meanwhile


def plan_of(mtbi=1e12, compare=False, patience="12h", **settings):
    rules = policy(waves=[1, "100%"], limits=EVERY_POD, training={"patience": patience}, **settings)
    asked = request(pods(8), [big()], rules)
    asked.mtbi = mtbi
    return make_plan("id", asked, compare)[0]


def test_a_deadline_cuts_the_patience_short_but_not_to_nothing():
    assert plan_of().forecast.hours_p50 > 12
    assert 5 < plan_of(deadline="8h").forecast.hours_p90 <= 8


def test_the_comparison_trades_hours_for_gpu_hours():
    trade = plan_of(mtbi=600, compare=True).patience_trade
    assert list(trade) == [0, 6, 12, 24]
    assert (trade[0].free_stops, trade[24].free_stops > 2.5) == (0, True)
    assert trade[24].hours_p50 > trade[0].hours_p50
    assert trade[24].lost_gpu_hours < trade[0].lost_gpu_hours / 2


@pytest.mark.parametrize(("slack", "gpus"), [(1, 100), (0, 400)])
def test_a_free_stop_costs_the_upgrade_and_the_lateness_but_no_restart_or_stall(slack, gpus):
    terms = {"gpus": 100, "job_gpus": 400, "restart": 600, "leave_stall": 180, "join_stall": 100}
    stop = event(0, "replica_stop", job="j", replica="r", spare_replicas=slack, **terms)
    events = [
        stop | {"free": True, "late_by": 30},
        event(1200, "replica_start", job="j", replica="r"),
    ]
    assert lost_gpu_hours(events, 9999) == pytest.approx(gpus * 1230 / HOUR)
    assert lost_gpu_hours(events[:1], 100) == 0


def test_an_interruption_that_is_dated_after_its_free_stop_is_put_before_it():
    reports = [(1300, "cause", "p1"), (1400, "ours", "p1"), (1350, "elsewhere", "p2")]
    dated = before_their_stops(incidents_of(reports), [FreeStop(1000, 20, ["p0", "p1"])])
    assert [round(each.at) for each in dated] == [980, 1350, 1400]


@pytest.mark.parametrize(
    ("down", "patience", "hours", "passes"),
    [
        (ReplicaState.STARTING, "12h", 1, False),
        (ReplicaState.STOPPED, "12h", 1, False),
        (ReplicaState.STOPPED, "12h", 13, True),
        (ReplicaState.STARTING, "0s", 0.2, False),
        (ReplicaState.STARTING, "0s", 1, True),
    ],
)
def test_an_interruption_in_a_later_wave_does_not_end_this_one(down, patience, hours, passes):
    rules = policy(waves=[2, 4, "100%"], limits=EVERY_POD, training={"patience": patience})
    state = opening(pods(8), [big()], rules)
    state.wave = 2
    for pod in state.pods.values():
        pod.step = PodStep.READY
        if pod.wave == 1:
            pod.step, pod.upgraded, pod.holding, pod.reserved = PodStep.UPGRADED, True, True, True
            pod.out_at, pod.back_at = 0.0, 60.0
    later = next(r for r in state.jobs[0].replicas if state.pods[r.pods[0]].wave == 3)
    later.state = down
    for each in decide(state, rules, hours * HOUR).actions:
        if isinstance(each, Unreserve):
            state.pods[each.pod].holding = state.pods[each.pod].reserved = False
    decision = decide(state, rules, hours * HOUR)
    assert any(isinstance(each, PassGate) for each in decision.actions) == passes
