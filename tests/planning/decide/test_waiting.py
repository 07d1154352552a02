"""What waits, for how long, and what goes another way instead."""

import pytest

from rollout.model.jobs import ReplicaState
from rollout.planning.audit.cost import lost_gpu_hours
from rollout.planning.forecast.request import Scenario

from fleets import job, pods, policy, request
from playing import AuditedSimulation, play

HOUR = 3600


def on(first, last):
    return " ".join(f"p{n}" for n in range(first, last))


def fixed(number, ends_in):
    return [job(f"j{n}", f"p{n}", movable=False, ends_in=ends_in) for n in range(2, number)]


def test_max_wait_runs_from_when_nothing_could_start():
    big = job("big", *(on(2 + 2 * n, 4 + 2 * n) for n in range(8)), min_replicas=7)
    run = AuditedSimulation(Scenario(request(pods(18), [big], policy(max_wait="1h"))))
    first = run.index.jobs["big"].replicas[0]
    run.after(2.5 * HOUR, lambda: setattr(first, "state", ReplicaState.STARTING))
    run.after(3.3 * HOUR, lambda: setattr(first, "state", ReplicaState.RUNNING))
    run.run()
    assert (run.outcome, run.blocked) == ("complete", {})


@pytest.mark.parametrize(
    "settings", [{"limits": {"pods_out": 4}}, {"windows": [{"from": "09:00", "to": "09:25"}]}]
)
def test_a_pause_that_could_never_start_gives_way_to_partial_swaps(settings):
    run = play(pods(11), [job("g", on(3, 11))], training={"allow_pause": True}, **settings)
    assert (run.outcome, run.moves[0]) == ("complete", "partial_swap")


def test_allow_pause_goes_on_beside_a_replica_that_someone_has_stopped():
    three = job("g", "p0", "p1", "p2", min_replicas=2)
    three.replicas[0].state, three.replicas[0].pods = ReplicaState.STOPPED, []
    assert play(pods(3), [three], training={"allow_pause": True}).outcome == "complete"


def test_pods_are_not_closed_to_idle_until_a_distant_window():
    thursday = [{"days": ["thu"], "from": "09:00", "to": "17:00"}]
    run = play(pods(12), fixed(12, "1h"), windows=thursday, waves=["100%"])
    assert (run.outcome, lost_gpu_hours(run.events, run.now)) == ("complete", 0)


def test_jobs_that_never_end_do_not_each_take_a_max_wait_in_turn():
    run = play(pods(42), fixed(42, None), waves=["100%"])
    assert (len(run.blocked), run.now < 8 * 24 * HOUR) == (40, True)


def test_the_first_wave_is_no_spare_that_the_reserve_would_keep():
    run = play(pods(6), [job("g", "p2 p3", "p4 p5", min_replicas=1)], training={"spare_reserve": 2})
    assert (run.happened("paused"), run.happened("pod_out")[0]["pod"]) == ([], "p2")
