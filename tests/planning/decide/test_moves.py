from dataclasses import replace

import pytest

from rollout.model.jobs import ReplicaState
from rollout.model.states import PauseCause, PodStep, RolloutState
from rollout.planning import actions
from rollout.planning.actions import Block
from rollout.planning.audit.cost import lost_gpu_hours
from rollout.planning.decide.decide import decide
from rollout.planning.forecast.request import Scenario
from rollout.planning.state import Move, MoveKind

from fleets import job, opening, pods, policy, request
from playing import AuditedSimulation, play, sharing


def all_ready(state):
    for pod in state.pods.values():
        pod.step = PodStep.READY
    return state


def test_a_gang_job_swaps_onto_upgraded_spares_and_loses_only_a_restart():
    run = play(pods(5), [job("gang", "p3 p4")])
    assert run.moves == ["swap"]
    assert set(run.happened("replica_start")[0]["pods"]) <= {"p0", "p1", "p2"}
    assert lost_gpu_hours(run.events, run.now) == pytest.approx(128 * 11 / 60, rel=0.01)
    assert run.outcome is RolloutState.COMPLETE


def test_its_old_pods_are_the_next_jobs_spares():
    run = play(pods(3), [job("a", "p1"), job("b", "p2")])
    assert [start["pods"] for start in run.happened("replica_start")] == [["p0"], ["p1"]]


def test_replicas_rotate_one_at_a_time():
    run = play(pods(6), [job("big", "p0 p1", "p2 p3", "p4 p5", min_replicas=2)])
    assert run.moves == ["rotate"] * 3
    stops, starts = run.happened("replica_stop"), run.happened("replica_start")
    assert all(
        stop["t"] >= start["t"] + 600 for stop, start in zip(stops[1:], starts, strict=False)
    )


def test_too_few_spares_mean_partial_swaps_or_a_pause_where_it_is_allowed_and_cheaper():
    gang = job("gang", "p1 p2 p3 p4 p5")
    assert play(pods(6), [gang]).moves == ["partial_swap"] * 4 + ["swap"]
    assert play(pods(6), [gang], training={"allow_pause": True}).moves == ["pause"]


def test_a_gang_job_with_no_spare_is_never_stopped():
    run = play(pods(2), [job("gang", "p0 p1")])
    assert run.moves == []
    assert "training.allow_pause" in run.blocked["p0"]


def test_a_job_that_is_not_movable_is_waited_for_with_its_pods_closed_together():
    run = play(pods(3), [job("fixed", "p1 p2", movable=False, ends_in="5h")])
    assert run.moves == []
    assert len({event["t"] for event in run.happened("pod_closed")}) == 1
    assert [e["t"] >= 5 * 3600 for e in run.happened("pod_out")] == [False, True, True]


def test_gpus_idle_in_a_closed_pod_are_lost():
    run = play(pods(1), [sharing("small", "p0", 8, movable=False, ends_in="2h")])
    closed_for = 2 - run.happened("pod_closed")[0]["t"] / 3600
    assert abs(lost_gpu_hours(run.events, run.now) - 56 * closed_for) < 0.5


def test_waiting_ends_at_max_wait():
    run = play(pods(2), [job("endless", "p1", movable=False)], max_wait="1d")
    assert run.outcome is RolloutState.PARTIAL
    assert "endless" in run.blocked["p1"]
    assert 24 < run.now / 3600 < 26


def test_spares_serve_only_their_own_fabric_and_platform():
    fleet = pods(1, "busy") | pods(2, "far", fabric="f2") | pods(2, "other", platform="catalina")
    run = play(fleet, [job("gang", "busy0")])
    assert list(run.blocked) == ["busy0"]


def test_the_last_old_spare_goes_only_once_an_upgraded_one_is_released():
    rules = policy(waves=["100%"], limits={"pods_out": "100%"})
    state = all_ready(opening(pods(4), [job("gang", "p2 p3")], rules))
    upgraded = state.pods["p0"]
    upgraded.step, upgraded.upgraded = PodStep.UPGRADED, True
    upgraded.holding = upgraded.reserved = True
    state.jobs[0].replicas[0].state = ReplicaState.STARTING
    decision = decide(state, rules, 0)
    assert decision.actions == [actions.Unreserve("p0")]
    assert "training.spare_reserve" in decision.waiting["p1"]
    upgraded.holding = upgraded.reserved = False
    assert decide(state, rules, 0).actions == [actions.Reserve("p1")]


def test_a_replica_that_is_down_for_any_reason_holds_back_the_next_stop():
    rules = policy(waves=["100%"])
    state = all_ready(opening(pods(3), [job("big", "p0", "p1", "p2", min_replicas=2)], rules))
    state.jobs[0].replicas[2].state = ReplicaState.STARTING
    decision = decide(state, rules, 0)
    assert decision.actions == []
    assert "another replica of big" in decision.waiting["p0"]


def test_a_replica_that_could_not_come_back_is_not_stopped():
    rules = policy(waves=["100%"])
    state = all_ready(opening(pods(2), [job("big", "p0", "p1", min_replicas=1)], rules))
    state.pods["p0"].usable_after = state.pods["p1"].usable_after = False
    decision = decide(state, rules, 0)
    assert [(type(action), action.pod) for action in decision.actions] == [
        (Block, "p0"),
        (Block, "p1"),
    ]


def test_a_replica_is_stopped_only_just_after_all_its_pods_were_checked_together():
    rules = policy(waves=["100%"], limits={"pods_out": 2})
    state = all_ready(opening(pods(4), [job("big", "p0 p1", "p2 p3", min_replicas=1)], rules))
    state.recheck_lasts = 120
    for pod in (first := state.pods["p0"], second := state.pods["p1"]):
        pod.holding = pod.reserved = True

    def kinds(now):
        return {type(action).__name__ for action in decide(state, rules, now).actions}

    assert kinds(0) == {"Recheck"}
    first.recheck_began_at, first.rechecked_at = 0, 10
    second.recheck_began_at, second.rechecked_at = 0, 900
    assert ("StopReplica" in kinds(901), kinds(1100)) == (True, {"Recheck"})
    second.recheck_began_at = 890
    assert kinds(901) == {"Recheck"}


def test_quarantines_that_leave_too_few_slots_pause_and_name_the_setting():
    rules = policy(waves=["100%"], limits={"pods_out": 2})
    state = all_ready(opening(pods(5), [job("big", "p1 p2", "p3 p4", min_replicas=1)], rules))
    lost = state.pods["p0"]
    lost.step, lost.quarantined, lost.usable = None, True, False
    (pause,) = decide(state, rules, 1000).actions
    assert pause.cause is PauseCause.STUCK
    assert "limits.pods_out" in pause.reason


def test_a_stopped_replica_short_of_pods_pauses_the_rollout_and_starts_when_it_can():
    rules = policy(waves=["100%"])
    state = opening(pods(3), [job("big", "p0", "p1", min_replicas=1)], rules)
    stopped = state.jobs[0].replicas[0]
    stopped.state, stopped.pods = ReplicaState.STOPPED, []
    state.moves = [Move(1, "big", "r0", MoveKind.ROTATE, ("f1", "clemente"), ["p0"], [], 0)]
    state.pods["p0"].usable = state.pods["p2"].usable = False
    (pause,) = decide(state, rules, 1000).actions
    assert "big/r0 is stopped and is 1 healthy pod short" in pause.reason

    state.paused, state.pods["p2"].usable = True, True
    assert decide(state, rules, 2000).actions == [actions.StartReplica(1, ["p2"])]


def test_deciding_changes_nothing_in_the_state():
    rules = policy()
    state = all_ready(opening(pods(6), [job("gang", "p4 p5")], rules))
    before = repr(state)
    assert decide(state, rules, 0) == decide(state, rules, 0)
    assert repr(state) == before


def test_the_second_wave_waits_for_the_soak():
    run = play(pods(4), [], canary={"soak": "3h"})
    first_back = run.happened("pod_back")[0]["t"]
    assert run.happened("pod_out")[1]["t"] >= first_back + 3 * 3600


def stopped_once(replica_state, **progress):
    state = opening(pods(2), [job("big", "p0", "p1", min_replicas=1)], policy())
    state.paused, state.jobs[0].replicas[0].state = True, replica_state
    move = Move(
        1, "big", "r0", MoveKind.ROTATE, ("f1", "clemente"), ["p0"], [], 0, True, **progress
    )
    state.moves = [move]
    return state


def test_a_start_that_the_scheduler_does_not_show_yet_is_not_sent_again():
    state = stopped_once(ReplicaState.STOPPED, destination=["p0"], started_at=1000)
    assert decide(state, policy(), 1010).actions == []
    assert decide(state, policy(), 1200).actions == [actions.StartReplica(1, ["p0"])]


def test_a_replica_that_someone_else_started_again_is_no_longer_ours():
    state = stopped_once(ReplicaState.RUNNING, seen_stopped=True)
    assert decide(state, policy(), 100).actions == [actions.EndMove(1, running=True)]


def test_a_stop_that_never_happens_is_dropped_once_an_operator_has_seen_it():
    state = stopped_once(ReplicaState.RUNNING)
    assert "was asked to stop" in decide(state, policy(), 2000).reasons_to_pause[0]
    state.steered_at = 2100
    assert decide(state, policy(), 2200).actions == [actions.EndMove(1, running=False)]


def test_small_jobs_that_share_a_pod_swap_together_and_cost_only_their_own_gpus():
    run = play(pods(2), [sharing(name, "p1", 8) for name in "abc"])
    assert [start["pods"] for start in run.happened("replica_start")] == [["p0"]] * 3
    assert lost_gpu_hours(run.events, run.now) == pytest.approx(24 * 11 / 60, rel=0.01)


def test_with_no_spare_they_pause_together_and_come_back_to_the_one_pod():
    run = play(pods(1), [sharing(name, "p0", 32) for name in "ab"], training={"allow_pause": True})
    assert (run.moves, run.outcome) == (["pause"] * 2, "complete")


def test_a_movable_job_stays_until_the_one_beside_it_that_cant_move_has_ended():
    jobs = [sharing("movable", "p1", 8), sharing("fixed", "p1", 8, movable=False, ends_in="3h")]
    run = play(pods(2), jobs)
    (stop,) = run.happened("replica_stop")
    assert (stop["job"], stop["t"] >= 3 * 3600, run.outcome) == ("movable", True, "complete")


def test_the_pods_that_will_be_free_soonest_are_closed_first():
    ends = {"a": ("p0", "1h"), "b": ("p0", "9h"), "c": ("p1", "5h"), "d": ("p2", "2h")}
    jobs = [sharing(n, on, 8, movable=False, ends_in=end) for n, (on, end) in ends.items()]
    run = play(pods(3), jobs, waves=["100%"], limits={"pods_closing": 1, "pods_staging": 3})
    assert [each["pod"] for each in run.happened("pod_closed")] == ["p2", "p1", "p0"]
    assert max(back.back_at - back.out_at for back in run.state.pods.values()) < 25 * 60


def test_a_job_that_needs_every_replica_pauses_them_all_at_once():
    run = play(
        pods(3), [job("rigid", "p0", "p1", "p2")], waves=["100%"], training={"allow_pause": True}
    )
    assert (run.moves, len({e["t"] for e in run.happened("replica_stop")})) == (["pause"] * 3, 1)


def test_a_spare_stands_in_for_a_rotating_replicas_slowest_pod():
    asked = request(pods(7), [job("big", "p1 p2 p3", "p4 p5 p6", min_replicas=1)], policy())
    run = AuditedSimulation(scenario := Scenario(asked))
    typical = scenario.samples["clemente"].typical
    run._draw = lambda pod: replace(typical, out=3000, finish=3000) if pod.name == "p2" else typical
    run.run()
    stop, start = run.happened("replica_stop")[0], run.happened("replica_start")[0]
    assert (sorted(start["pods"]), start["t"] - stop["t"] < 1300) == (["p0", "p1", "p3"], True)


def test_a_rollout_that_cant_go_on_says_so_long_before_max_wait():
    rules = policy(waves=["100%"])
    decision = decide(all_ready(opening(pods(1), [job("gang", "p0")], rules)), rules, 1000)
    assert "nothing can start: 1 pod can't be freed" in decision.stalled
    assert "training.allow_pause" in decision.waiting["p0"]


def test_spares_that_come_back_one_by_one_are_kept_for_the_largest_job():
    jobs = [job("small", "p2"), job("large", "p3 p4")]
    rules = policy(waves=["100%"], limits={"pods_out": "100%"}, training={"spare_reserve": 0})
    state = all_ready(opening(pods(5), jobs, rules))
    back, late = state.pods["p0"], state.pods["p1"]
    back.step, back.upgraded = PodStep.UPGRADED, True
    late.step, late.out_at, late.usable = PodStep.OUT, 0.0, False
    usual = state.times["clemente"].p90

    def reserves_the_small_job(now):
        return actions.Reserve("p2") in decide(state, rules, now).actions

    assert not reserves_the_small_job(usual)
    assert reserves_the_small_job(usual * 1.5)  # a slow pod must not keep the other idle


@pytest.mark.parametrize(
    ("wave", "may_fail", "passes"), [(2, 2, True), (2, 1, False), (1, 2, False)]
)
def test_a_gate_after_the_canary_waits_only_for_late_trays_that_could_fail_it(
    wave, may_fail, passes
):
    rules = policy(waves=[1, 2, "100%"], limits={"failed_devices": may_fail})
    state = opening(pods(3), [], rules)
    state.wave = wave
    for pod in (pod for pod in state.pods.values() if pod.wave <= wave):
        pod.out_at, pod.back_at, pod.upgraded = 0.0, 1000.0, True
        pod.step = PodStep.FINISHING if pod.wave == wave else PodStep.UPGRADED
    state.pods["p2"].step = PodStep.READY
    decided = decide(state, rules, 1100.0).actions
    assert any(isinstance(each, actions.PassGate) for each in decided) == passes
