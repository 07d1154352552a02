"""When the pods of jobs that can't be moved are closed, and what that costs."""

import itertools

import pytest

from rollout.planning.audit.cost import lost_gpu_hours
from rollout.planning.forecast.request import Scenario

from fleets import pods, policy, request
from playing import AuditedSimulation, play, sharing

HOUR, DAY = 3600, 86_400


def notebook(name="notebook", **settings):
    return sharing(name, "p1", 4, movable=False, **settings)


def before_it_runs(*jobs, **settings):
    return AuditedSimulation(Scenario(request(pods(2), jobs, policy(waves=["100%"], **settings))))


def times(run, name):
    return [event["t"] for event in run.happened(name) if event.get("pod", "p1") == "p1"]


def lost(run):
    return lost_gpu_hours(run.events, run.now)


@pytest.mark.parametrize("ends_in", [None, "8d"])
def test_a_pod_with_no_end_in_sight_stays_open_and_is_blocked_after_max_wait(ends_in):
    run = play(pods(2), [notebook(ends_in=ends_in)])
    assert (run.happened("pod_closed"), lost(run)) == ([], 0)
    assert "waits for the end of notebook" in run.blocked["p1"]
    assert 7 * DAY < times(run, "pod_blocked")[0] < 7 * DAY + 2 * HOUR


def test_a_mostly_idle_pod_is_closed_shortly_before_its_job_ends():
    run = play(pods(2), [notebook(ends_in="5d")])
    assert run.outcome == "complete"
    assert 5 * DAY - 3 * HOUR < times(run, "pod_closed")[0] < 5 * DAY - HOUR
    assert lost(run) == pytest.approx(2 * 64, abs=1)


def test_a_full_pod_is_not_closed_behind_the_one_small_job_that_will_stay_for_days():
    run = play(
        pods(2), [notebook(ends_in="5d"), sharing("a", "p1", 60, movable=False, ends_in="3h")]
    )
    assert (run.outcome, lost(run) < 130) == ("complete", True)


@pytest.mark.parametrize("change", ["ends", "becomes movable"])
def test_an_open_pod_is_taken_as_soon_as_its_job_is_out_of_the_way(change):
    run = before_it_runs(notebook())
    its = run.index.jobs["notebook"]

    def happen():
        run.end(its)
        if change == "becomes movable":
            run.submit(its.model_copy(update={"movable": True}))

    run.after(2 * DAY, happen)
    run.run()
    assert (run.outcome, times(run, "pod_out"), run.violations()) == ("complete", [2 * DAY], [])
    assert times(run, "job_released") == [2 * DAY]


def test_a_closed_pod_is_reopened_when_its_jobs_time_limit_is_raised():
    run = before_it_runs(notebook(ends_in="3h"))
    its = run.index.jobs["notebook"]
    run.after(2 * HOUR, lambda: (run.end(its), run.submit(notebook(ends_in="4d"))))
    run._scheduled = [each for each in run._scheduled if each[0] != 3 * HOUR]
    run.run()
    assert (run.outcome, times(run, "pod_reopened")) == ("complete", [2 * HOUR])
    assert lost(run) < 2 * 130


def test_a_second_notebook_does_not_close_the_pod_for_days():
    run = before_it_runs(notebook(ends_in="4d"))
    run.after(3 * DAY, lambda: run.submit(notebook("second", ends_in="6d")))
    run.run()
    assert (run.outcome, lost(run) < 1500) == ("complete", True)


def with_a_hungry_queue(slots, lasts, says_when):
    """Each job's GPUs go to another as it ends, unless the pod is held."""
    run, numbers = before_it_runs(), itertools.count()

    def start(seconds):
        ends_in = f"{seconds}s" if says_when else None
        each = sharing(f"j{next(numbers)}", "p1", 64 // slots, movable=False, ends_in=ends_in)
        run.submit(each)
        run.after(seconds, lambda: (run.end(each), run.state.pods["p1"].holding or start(lasts)))

    for slot in range(slots):
        start(lasts * (slot + 1) // slots)
    run.run()
    return run


@pytest.mark.parametrize(
    ("slots", "lasts", "says_when"),
    [(4, 10 * HOUR, True), (4, 6 * DAY, True), (4, 10 * HOUR, False), (1, 3 * DAY, False)],
)
def test_a_busy_queue_does_not_keep_a_pod_for_ever(slots, lasts, says_when):
    run = with_a_hungry_queue(slots, lasts, says_when)
    assert (run.outcome, run.violations()) == ("complete", [])
    assert run.now < 2 * lasts + 2 * HOUR


def test_a_pod_closed_on_the_chance_is_reopened_if_a_new_job_stays_on():
    run = before_it_runs(sharing("first", "p1", 64, movable=False, ends_in="9d"))

    def queue_takes_it():
        run.end(run.index.jobs["first"])
        run.submit(notebook())
        run.submit(short := sharing("short", "p1", 60, movable=False))
        run.after(HOUR, lambda: run.end(short))

    run.after(5 * HOUR, queue_takes_it)
    run.run()
    assert (len(times(run, "pod_closed")), len(times(run, "pod_reopened"))) == (1, 1)
    assert (list(run.blocked), lost(run) < 1500) == (["p1"], True)


def test_a_first_wave_that_has_only_an_open_pod_waits_for_it():
    jobs = [sharing("a", "p0", 4, movable=False, ends_in="3d"), notebook(ends_in="4d")]
    run = play(pods(2), jobs, waves=[1, 2])
    assert (run.outcome, run.happened("paused")) == ("complete", [])
