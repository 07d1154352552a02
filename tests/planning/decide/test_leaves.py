"""Pods that share a leaf switch go out together, or the leaf is blocked and they go singly."""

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
