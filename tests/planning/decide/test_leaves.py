"""Pods that share a leaf switch go out together, or the leaf is blocked and they go singly."""

import random

import pytest

from rollout.model.states import RolloutState

from fleets import job, pods
from playing import play, share_leaves


def run(size, jobs, **settings):
    settings = {"waves": ["100%"], "training": {"spare_reserve": 0}} | settings
    return play(share_leaves(pods(size), 2), jobs, **settings)


def blocked(played):
    return [(event["pods"], event["reason"]) for event in played.happened("leaves_blocked")]


def test_a_replica_that_has_whole_leaves_is_stopped_once():
    played = run(8, [job("big", "p0 p1 p2 p3", "p4 p5 p6 p7", min_replicas=1)])
    assert (played.outcome, played.moves) == (RolloutState.COMPLETE, ["rotate", "rotate"])
    assert blocked(played) == []


def test_two_replicas_on_one_leaf_leave_it_one_at_a_time_for_spares():
    played = run(4, [job("big", "p0", "p1", min_replicas=1)])
    assert (played.outcome, blocked(played)) == (RolloutState.COMPLETE, [])
    first, second = played.happened("replica_stop")
    assert second["t"] >= played.happened("replica_running")[0]["t"] > first["t"]


@pytest.mark.parametrize(
    ("jobs", "settings", "why"),
    [
        ([job("big", "p0", "p1", min_replicas=1)], {}, "more replicas of big than it can spare"),
        ([], {"limits": {"pods_out": 1}}, "limits.pods_out is 1"),
    ],
)
def test_a_leaf_that_the_rules_forbid_is_blocked_and_named(jobs, settings, why):
    played = run(2, jobs, **settings)
    ((which, reason),) = blocked(played)
    assert (which, why in reason) == (["p0", "p1"], True)
    first, second = played.happened("pod_out")
    assert first["t"] < second["t"]


def test_an_idle_pod_waits_for_the_end_of_its_peers_job():
    played = run(2, [job("fixed", "p0", movable=False, ends_in="5h")])
    assert [event["t"] >= 5 * 3600 for event in played.happened("pod_out")] == [True, True]


def to_be_ended(*placements):
    return [job(name, on, movable=False, end_after="3h") for name, on in placements]


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("limit", ["10%", 3, 4])
def test_closed_pods_never_fill_the_limit_while_their_peers_are_open(size, limit):
    names = random.Random(1).sample(range(12), 12)  # the names decide which is closed first
    jobs = to_be_ended(*((f"j{name:02}", f"p{n}") for n, name in enumerate(names)))
    limits = {"pods_out": "100%", "pods_closing": limit}
    played = play(share_leaves(pods(12), size), jobs, waves=["100%"], limits=limits)
    assert (played.outcome, blocked(played)) == (RolloutState.COMPLETE, [])
    assert played.now < 24 * 3600


@pytest.mark.parametrize("limit", [2, 3, 4, 5, "10%", "100%"])
def test_jobs_that_straddle_leaves_cost_at_worst_some_leaves(limit):
    jobs = to_be_ended(*((f"j{n}", f"p{n} p{(n + 1) % 12}") for n in range(1, 12, 2)))
    played = run(12, jobs, limits={"pods_out": "100%", "pods_closing": limit})
    assert (len(played.happened("pod_out")), played.now < 24 * 3600) == (12, True)
    assert all("limits.pods_closing" in why for _, why in blocked(played))
    assert bool(blocked(played)) == (limit in (2, 3))


@pytest.mark.parametrize("limit", ["pods_out", "pods_closing"])
def test_no_job_is_ended_for_a_leaf_that_can_never_go_out(limit):
    fleet = share_leaves(pods(2), 2)
    for pod in fleet.values():
        pod.only_for_peers = True
    jobs = to_be_ended(("a", "p0"), ("b", "p1"))
    played = play(fleet, jobs, waves=["100%"], limits={"pods_out": "100%", limit: 1})
    ((_, why),) = blocked(played)
    assert f"limits.{limit} is 1" in why
    assert played.happened("pod_closed") == played.happened("job_ending") == []


def test_an_emptied_pod_does_not_hold_up_the_wave_that_its_peers_wait_for():
    jobs = [job("a", "p3 p9 p1"), job("b", "p2 p8 p4")]
    jobs += to_be_ended(("c", "p0 p5 p7"), ("d", "p6"))
    training = {"spare_reserve": 0, "allow_pause": True}
    played = play(share_leaves(pods(10), 4), jobs, waves=[1, "50%", "100%"], training=training)
    assert (played.outcome, played.now < 24 * 3600) == (RolloutState.COMPLETE, True)
