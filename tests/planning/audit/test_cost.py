import pytest

from rollout.model.events import event
from rollout.planning.actions import StopReplica
from rollout.planning.audit.cost import lost_gpu_hours, stop_details

from fleets import PLATFORMS, job

BIG = job("big", "a", "b", "c", "d", min_replicas=2)


def stop(t, replica, of=BIG):
    action = StopReplica(of.name, replica, "rotate", ("f1", "clemente"), ["pod"], [])
    return event(t, "replica_stop", **stop_details(action, of, PLATFORMS["clemente"]))


def start(t, replica, of=BIG):
    return event(t, "replica_start", job=of.name, replica=replica)


def gpu_seconds(*events, until=10_000):
    return pytest.approx(lost_gpu_hours(events, until) * 3600)


def test_a_rotation_costs_its_own_time_and_stalls_the_others_twice():
    assert gpu_seconds(stop(0, "r0"), start(1200, "r0")) == 64 * 1800 + 192 * (180 + 100)


def test_stalls_that_overlap_count_once():
    events = stop(0, "r0"), start(1200, "r0"), stop(1800, "r1"), start(3000, "r1")
    assert gpu_seconds(*events) == 64 * 3600 + 192 * (180 + 180 + 100)


def test_a_job_that_needs_every_replica_stands_still_throughout():
    rigid = job("rigid", "a", "b")
    assert gpu_seconds(stop(0, "r0", rigid), start(60, "r0", rigid)) == 128 * 660


def test_a_replica_still_down_counts_until_now():
    assert gpu_seconds(stop(0, "r0"), until=1000) == 64 * 1000 + 192 * 180


def test_with_more_replicas_down_than_it_can_spare_the_whole_job_stands_still():
    assert gpu_seconds(stop(0, "r0"), stop(0, "r1"), stop(0, "r2"), until=1000) == 256 * 1000
