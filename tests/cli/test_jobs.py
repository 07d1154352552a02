"""`job ready`, and what `plan` says about the jobs that can't be moved."""

import shlex

import pytest

from rollout.cli.main import main
from rollout.db.database import Database
from rollout.files.home import Home
from rollout.model.jobs import Job
from rollout.telemetry.job_overrides import scheduler_context

import fleets
from fleets import job
from playing import sharing

RULE = "{match: {partition: interactive}, end_after: 24h}"


def day_one(**notebook):
    return [
        job("pretrain", "pod-02 pod-03 pod-04 pod-05", movable=False),
        job("finetune", "pod-06 pod-07", movable=False, ends_in="3d"),
        sharing("notebook", "pod-08", 4, movable=False, can_restart=False, **notebook),
    ]


def default_plan(site, *options):
    return site("plan", site.files.bundle_name, *options)


@pytest.mark.parametrize(("ends_in", "blocked"), [(None, 5), ("5d", 4)])
def test_day_one_loses_under_1500_gpu_hours(make_site, ends_in, blocked):
    site = make_site(8, day_one(ends_in=ends_in), platform="gb200-nvl72", speed=1).load()
    plan = default_plan(site, "--json").json
    assert (plan["forecast"]["lost_gpu_hours"] < 1500, len(plan["blocked"])) == (True, blocked)
    costs = {each["job"]: each for each in plan["costly_jobs"]}
    assert list(costs) == ["pretrain", "notebook", "finetune"]
    assert [each["pods_blocked"] for each in costs.values()] == [4, blocked - 4, 0]
    assert costs["notebook"]["idle_gpu_hours"] == pytest.approx(144 if ends_in else 0, abs=1)
    assert costs["finetune"]["delay_hours"] == pytest.approx(70, abs=2)


@pytest.mark.both_ways
def test_the_plan_says_what_is_blocked_or_ended_and_what_would_free_it(make_site):
    jobs = day_one(end_after="1d", owner="ana", suggested_rule=RULE)
    site = make_site(8, jobs, speed=1).load()
    shown = " ".join(default_plan(site).out.split())
    assert "no job is stopped" not in shown
    for words in (
        "Blocked 4 pods will not be upgraded",
        "Ends 1 job, for good: notebook",
        "pretrain blocks 4 pods",
        "rollout job allow pretrain --reason WHY",
        "notebook (ana) idles",
        RULE,
        "rollout job ready notebook --end",
    ):
        assert words in shown
    assert "job allow notebook" not in shown


@pytest.mark.parametrize("name", ["it's $(mine); rm *", "--end"])
def test_the_command_in_a_plan_works_whatever_the_job_is_called(make_site, name):
    site = make_site(2, [job(name, "pod-02", movable=False)]).load()
    (costly,) = site.plan()["costly_jobs"]
    with pytest.raises(SystemExit) as stopped:
        main(["--home", str(site.path), *shlex.split(costly["owner_command"])[1:]])
    assert not stopped.value.code
    plan = site.plan()
    assert (plan["blocked"], plan["costly_jobs"], plan["forecast"]["moves"]) == (
        [],
        [],
        {"swap": 1},
    )


@pytest.fixture
def site(make_site):
    replicas = [{"name": "41", "pods": ["pod-01"]}, {"name": "42", "pods": ["pod-02"]}]
    jobs = [
        Job(name="group", replicas=replicas),
        job("ana/shell", "pod-03", movable=False, can_restart=False),
        job("bo/shell", "pod-04", movable=False),
    ]
    return make_site(4, jobs).load()


def terms(site):
    with Database.open(Home(site.path).database_url).read() as session:
        return {job: (t.signal, t.wait) for job, t in scheduler_context(session).overrides.items()}


def listed(site, key):
    return [each["name"] for each in site.ok("job", "list")["jobs"] if each[key]]


@pytest.mark.both_ways
def test_ready_is_recorded_under_the_jobs_name_and_can_be_taken_back(site):
    said = site.ok("job", "ready", "42", "--reason", "saved")
    assert (said["job"], "saved" in said["override"]) == ("group", True)
    # What the owner leaves out stays unset, so that the job's rule can supply it.
    assert (terms(site), listed(site, "movable")) == ({"group": (None, None)}, ["group"])
    site.ok("job", "ready", "group", "--signal", "B:USR1", "--wait", "2m")
    assert terms(site) == {"group": ("B:USR1", 120)}
    site.ok("job", "ready", "41", "--lift")
    assert (terms(site), listed(site, "movable")) == ({}, [])
    logged = [(c["command"], c["subject"], c["reason"]) for c in site.ok("log")["commands"]]
    assert {("job ready", "group", "saved"), ("job ready --lift", "group", None)} <= set(logged)


@pytest.mark.both_ways
def test_a_job_that_cant_restart_can_only_be_ended(site):
    refused = site("job", "ready", "ana/shell")
    assert (refused.code, "rollout job ready ana/shell --end" in refused.err) == (2, True)
    allowed = site("job", "allow", "ana/shell", "--reason", "why not", "--yes")
    assert "no permission can get it moved" in allowed.out
    assert "will be ended" in site("job", "ready", "ana/shell", "--end").out
    assert (terms(site), listed(site, "movable")) == ({}, [])
    assert listed(site, "ready_to_end") == site.plan()["jobs_ended"] == ["ana/shell"]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("shell", "could mean ana/shell, bo/shell"),
        ("gruop", "Did you mean 'group'"),
        ("group --signal KILL", "--signal"),
        ("group --wait soon", "--wait"),
        ("group --end --wait 1m", "are for a job that is moved"),
        ("group --lift", "No override is in force"),
    ],
)
def test_bad_input_changes_nothing(site, words, complaint):
    refused = site("job", "ready", *words.split())
    assert (refused.code, complaint in refused.err, listed(site, "override")) == (2, True, [])


def test_a_plan_is_forecast_at_the_given_rate_of_interruptions(make_site):
    site = make_site(3, [fleets.job("train", "pod-01", "pod-02", min_replicas=1)]).load()
    found = site.plan("--mtbi", "100")["forecast"]["with_interruptions"]
    assert (found["mtbi"], found["source"]) == (100, "given")
    assert found["minutes_training_stopped"] > 0
    assert "the assumed rate of one every 50,000" in site("plan", site.files.bundle_name).out
    for wrong in ("0", "-5", "nan", "inf"):
        assert "such as 50000" in site("plan", site.files.bundle_name, f"--mtbi={wrong}").err
