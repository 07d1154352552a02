"""A job that can't be moved is ended only when that is allowed, announced and of use."""

import pytest

from rollout.planning.actions import EndJob
from rollout.planning.audit.cost import lost_gpu_hours
from rollout.planning.forecast.request import Scenario

from fleets import job, pods, policy, request
from playing import AuditedSimulation, play, sharing

HOUR, DAY = 3600, 86_400


def notebook(name="notebook", **settings):
    return sharing(name, "p1", 4, **{"movable": False, "end_after": "1d"} | settings)


def ended(run):
    return [(event["job"], event["t"]) for event in run.happened("job_ending")]


def changed_at_noon(change):
    """Run until the end, with `change` applied halfway to the notebook's deadline."""
    run = AuditedSimulation(Scenario(request(pods(2), [notebook()], policy(waves=["100%"]))))
    run.after(12 * HOUR, lambda: change(run))
    run.run()
    assert run.violations() == []
    return run


def test_it_is_ended_that_long_after_its_owner_was_told_and_its_pod_closed_late():
    run = play(pods(2), [notebook()])
    (told,), ((name, at),) = run.happened("job_told"), ended(run)
    assert (run.outcome, name) == ("complete", "notebook")
    assert DAY <= at - told["t"] < DAY + 60
    assert lost_gpu_hours(run.events, run.now) < 135


def test_one_that_ends_in_time_or_can_be_moved_is_not_ended():
    run = play(pods(3), [notebook(ends_in="20h"), job("gang", "p2", end_after="1m")])
    assert (run.outcome, ended(run)) == ("complete", [])
    assert [event["job"] for event in run.happened("job_wanted")] == ["notebook"]


@pytest.mark.parametrize(
    "change",
    [
        lambda run: setattr(run.index.jobs["notebook"], "end_after", None),
        lambda run: setattr(run.state.wanted["notebook"], "told_at", None),
        lambda run: setattr(run.pod("p1"), "usable_after", False),
        lambda run: setattr(run.pod("p1"), "other_rollout", "another"),
        lambda run: setattr(run.pod("p0"), "quarantined", True),
        lambda run: setattr(run.pod("p0"), "out_elsewhere", True),
        lambda run: run.submit(notebook("stays", end_after=None)),
    ],
    ids=["withdrawn", "untold", "unfit", "taken", "quarantine", "limit", "neighbour"],
)
def test_it_is_not_ended_if_that_is_not_allowed_or_would_free_nothing(change):
    run = changed_at_noon(change)
    assert (ended(run), list(run.blocked)) == ([], ["p1"])


@pytest.mark.parametrize("stop", ["paused", "aborting", "site_fault"])
def test_it_is_not_ended_by_a_rollout_that_stops_at_the_last_moment(stop):
    run = AuditedSimulation(Scenario(request(pods(2), [notebook()], policy(waves=["100%"]))))
    run.after(DAY, lambda: setattr(run.state, stop, True))
    run.run()
    run.now = 2 * DAY
    assert run.happened("pod_closed")
    assert (ended(run), [a for a in run.decide().actions if isinstance(a, EndJob)]) == ([], [])


def test_a_shorter_end_after_runs_from_a_new_notice():
    run = changed_at_noon(lambda run: setattr(run.index.jobs["notebook"], "end_after", 6.0 * HOUR))
    assert 18 * HOUR <= ended(run)[0][1] < 18 * HOUR + 60


def test_its_owners_word_ends_it_at_once():
    run = changed_at_noon(lambda run: setattr(run.index.jobs["notebook"], "ready_to_end", True))
    assert (ended(run), run.happened("job_ending")[0]["allowed_by"]) == (
        [("notebook", 12 * HOUR)],
        "its owner",
    )


def test_jobs_that_share_a_pod_keep_running_until_the_last_may_go():
    jobs = [
        notebook(),
        notebook("later", end_after="2d"),
        notebook("c", end_after=None, ends_in="3d"),
    ]
    assert ended(play(pods(2), jobs)) == [("later", 3 * DAY), ("notebook", 3 * DAY)]


@pytest.mark.parametrize(("spares", "is_ended"), [(1, True), (0, False)])
def test_it_is_ended_only_if_the_movable_job_beside_it_has_somewhere_to_go(spares, is_ended):
    fleet = {name: pod for name, pod in pods(2).items() if spares or name == "p1"}
    run = play(fleet, [notebook(), sharing("movable", "p1", 8)])
    assert (bool(ended(run)), run.outcome == "complete") == (is_ended, is_ended)


def test_it_is_ended_in_a_window_and_its_pod_stays_open_until_then():
    run = play(
        pods(2),
        [notebook()],
        waves=["100%"],
        windows=[{"days": ["wed"], "from": "09:00", "to": "17:00"}],
    )
    wednesday = 4 * DAY + 21 * HOUR
    assert wednesday <= ended(run)[0][1] < wednesday + HOUR
    assert lost_gpu_hours(run.events, run.now) < 170


def test_no_more_jobs_are_ended_than_there_are_places_for_pods_to_go_out():
    jobs = [job(f"j{n}", f"p{n}", movable=False, end_after="1h") for n in range(3)]
    limits = {"pods_out": 1, "pods_closing": 3, "pods_staging": 3}
    run = play(pods(3), jobs, waves=["100%"], limits=limits)
    waits = [
        out["t"] - at for (_, at), out in zip(ended(run), run.happened("pod_out"), strict=True)
    ]
    assert (len(waits), max(waits) <= 90) == (3, True)


def test_a_job_that_outlives_every_request_is_given_up_on_and_its_pod_reopened():
    run = changed_at_noon(lambda run: setattr(run, "end", lambda job: None))
    assert (len(ended(run)), len(run.happened("pod_reopened"))) == (4, 1)
    assert "has been asked to end it" in run.blocked["p1"]


def without(name):
    return lambda events: [event for event in events if event["event"] != name]


def altered(name, **changes):
    return lambda events: [e | changes if e["event"] == name else e for e in events]


@pytest.mark.parametrize(
    ("tamper", "finding"),
    [
        (without("job_told"), "its owner had not been told"),
        (altered("job_told", end_after=None), "its owner had not been told"),
        (altered("job_told", t=12 * HOUR), "its owner was told only"),
        (altered("replica_seen", end_after=None), "neither a rule nor its owner"),
        (altered("pod_seen", marks=[]), "before p1 was held"),
        (altered("pod_closed", event="paused"), "after the rollout was paused"),
        (altered("pod_closed", event="halted"), "during a halt"),
    ],
)
def test_the_audit_catches_an_end_that_was_not_allowed(tamper, finding):
    run = play(pods(2), [notebook()])
    run.events = tamper(run.events)
    assert any(finding in v.what for v in run.violations() if v.subject == "notebook")
