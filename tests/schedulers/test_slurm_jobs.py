"""Test how ordinary jobs, which say nothing to rollout, are moved under a site's rules."""

import subprocess
import time
from dataclasses import replace

import pytest

from clusters.slurm import OWNER, as_user
from rollout.model.terms import Terms
from rollout.schedulers.slurm.submissions import Submission

from rigs import NODES, SLURMS, Slurm
from sites import ONE_TRAY, until

RULES = [
    {"match": {"name": "precious*"}},
    {"match": {"name": "notebook"}, "end_after": "24h"},
    {"match": {"name": "brief"}, "movable": True, "wait": "1s", "restart": "0s"},
    {"match": {"name": "hup"}, "movable": True, "signal": "B:HUP", "restart": "0s"},
    {"match": {"partition": "tr*", "name": ["train", "chain"]}, "movable": True, "restart": "0s"},
]
LOOP = "echo run $SLURM_JOB_ID >> runs; echo started; while :; do sleep 0.1; done"


@pytest.fixture(scope="module", params=SLURMS)
def cluster(request, start_slurm):
    return start_slurm(NODES, release=request.param)


@pytest.fixture
def rig(cluster):
    with Slurm(cluster, rules=RULES) as made:
        yield made
    cluster.clear()


def submit(rig, body, *options, head="", name="train"):
    """Submit a script, and return its id."""
    script = rig.cluster.work / f"{name}.sh"
    script.write_text(f"#!/bin/bash\n{head}\n{body}\n")
    return rig.cluster.submit("-J", name, *options, script)


def lines(rig, name):
    path = rig.cluster.work / name
    return path.read_text().splitlines() if path.exists() else []


def run(rig, body, *options, **more):
    """Submit a script, and return its id once it has begun its loop."""
    job = submit(rig, body, *options, **more)
    until(lambda: f"run {job}" in lines(rig, "runs"))
    return job


def move(rig, job):
    rig.ask_to_stop(job)
    rig.await_replica(job, "stopped")
    rig.ask_to_start(job, NODES[5:])
    assert rig.await_replica(job, "running").nodes == NODES[5:]
    until(lambda: lines(rig, "runs").count(f"run {job}") == 2)


def test_the_first_rule_that_matches_applies_and_a_jobs_own_words_win(rig):
    expected = {
        run(rig, LOOP): (True, "rule 5 (partition: tr*, name: train or chain)", ""),
        run(rig, LOOP, name="precious"): (False, "rule 1 (name: precious*)", "does not make"),
        run(rig, LOOP, name="other"): (False, None, "matches no rule"),
        run(rig, LOOP, "--no-requeue", name="brief"): (False, "rule 3 (name: brief)", "requeue"),
        run(rig, LOOP, "--comment=rollout:movable wait=x", name="hup"): (
            *(False, "rule 4 (name: hup)", "can't be understood"),
        ),
        run(rig, LOOP, "--comment=rollout:movable", head="#SBATCH --signal=USR1", name="own"): (
            *(True, None, ""),
        ),
    }
    jobs = {job.name: job for job in rig.look().jobs}
    for name, (movable, rule, why) in expected.items():
        assert (jobs[name].movable, jobs[name].rule, jobs[name].owner) == (movable, rule, OWNER)
        assert why in (jobs[name].fixed_because or "")
    assert jobs[list(expected)[2]].suggested_rule == "{match: {partition: train}, movable: true}"


def test_a_job_that_saves_and_exits_on_term_runs_again_and_keeps_its_log(rig):
    (rig.cluster.work / "step").write_text(f"trap 'echo saved; exit 0' TERM; {LOOP}")
    job = run(rig, "srun bash step", "-o", "out-%j", "-e", "/dev/null")
    assert "TERM" in (effect := rig.describe_moves([job])[job])
    assert "log is kept" in effect
    move(rig, job)
    assert lines(rig, f"out-{job}")[0] == "started"
    assert "saved" in lines(rig, f"out-{job}")
    until(lambda: lines(rig, f"out-{job}.restart1") == ["started"])
    assert rig.show(job, "Admin_Comment", "RestartCnt") in ("1", "(null) 1")


def test_a_job_that_names_a_signal_and_no_wait_in_its_comment_may_exit_too(rig):
    terms = "--comment=rollout:movable signal=B:TERM restart=0s"
    move(rig, run(rig, f"trap 'exit 0' TERM; {LOOP}", terms, name="other"))


def test_a_script_with_no_step_and_no_handler_is_requeued(rig):
    move(rig, run(rig, LOOP))


def test_a_job_that_requeues_itself_on_its_own_signal_stays_stopped_with_no_worker(rig):
    head = "#SBATCH --signal=B:SIGUSR2@90 # to save\n#SBATCH --open-mode=append"
    job = run(rig, f"trap 'scontrol requeue $SLURM_JOB_ID' USR2; {LOOP}", head=head, name="hup")
    assert rig.describe_moves([job]) == {job: "sends B:USR2, waits up to 10m, and requeues it"}
    rig.ask_to_stop(job)
    until(lambda: rig.show(job, "State", "Reason") == "PENDING JobHeldAdmin")
    rig.state()
    assert not rig.scheduler._has_pending  # it is seen to be held, and isn't held again
    move(rig, job)
    until(lambda: lines(rig, f"slurm-{job}.out").count("started") == 2)


def test_a_rules_signal_is_for_a_job_that_names_none(rig):
    job = run(rig, f"trap 'echo hup >> runs; exit 0' HUP; {LOOP}", name="hup")
    move(rig, job)
    assert "hup" in lines(rig, "runs")


@pytest.mark.slow
def test_a_signal_on_the_command_line_is_sent_and_the_time_limit_is_unchanged(rig):
    body = f"trap 'echo saved >> runs; exit 0' USR1; {LOOP}"
    job = run(rig, body, "--signal=B:USR1@90", "-t", "1-02:00:00")
    move(rig, job)
    assert "saved" in lines(rig, "runs")
    assert rig.show(job, "TimeLimit") == "1-02:00:00"


def test_a_stop_that_we_give_up_leaves_the_job_and_its_followers_as_they_were(rig):
    job = run(rig, f"trap '' TERM; {LOOP}", "-t", "300", name="chain")
    follower = submit(rig, LOOP, "-d", "singleton", name="chain")
    rig.ask_to_stop(job)
    rig.moves.clear()
    rig.look()
    assert rig.show(job, "State", "TimeLimit") == "RUNNING 5:00:00"
    assert "0" not in (rig.show(job, "PriorityLong"), rig.show(follower, "PriorityLong"))
    assert rig.show(follower, "Dependency") == "singleton(unfulfilled)"


def test_a_job_that_ignores_the_signal_is_requeued_after_its_wait(rig):
    move(rig, run(rig, f"trap '' TERM; {LOOP}", name="brief"))


def test_the_jobs_that_follow_one_that_exits_wait_until_it_has_run_again(rig):
    body = f"trap 'exit 0' TERM; {LOOP.replace('while :', 'until [ -e done ]')}"
    job = run(rig, body, "-d", "singleton", name="chain")
    link = submit(rig, body, "-d", "singleton", name="chain")
    after = submit(rig, body, "-d", f"afterok:{job}", name="evaluate")
    theirs = submit(rig, body, "--hold", "-d", f"afterany:{job}", name="later")
    rig.ask_to_stop(job)
    until(lambda: rig.show(job, "State") == "COMPLETED")
    rig.cluster.submit("--wait", "--wrap", "true")  # so Slurm has had its chance to start them
    move(rig, job)
    assert lines(rig, "runs") == [f"run {job}"] * 2
    (rig.cluster.work / "done").touch()
    until(lambda: {f"run {link}", f"run {after}"} < set(lines(rig, "runs")))
    assert rig.show(theirs, "State", "Reason") == "PENDING JobHeldUser"


def test_a_follower_of_several_jobs_waits_for_each_and_only_for_as_long_as_it_should(rig):
    body = LOOP.replace("while :", "until [ -e done$SLURM_JOB_ID ]")
    first, second, other = (run(rig, f"trap 'exit 0' TERM; {body}") for _ in range(3))
    after = submit(rig, LOOP, "-d", f"afterok:{first}:{second}:{other}", name="evaluate")
    doomed = submit(rig, LOOP, "-d", f"afterok:{first},afternotok:{other}", name="evaluate")
    rig.ask_to_stop(first)
    rig.moves[second, second] = rig.moves[first, first]
    rig.stop("stop-1", second, second)
    assert rig.show(after, "Dependency") == f"afterok:{other}(unfulfilled)"
    (rig.cluster.work / f"done{other}").touch()
    until(lambda: "afterok" not in rig.show(after, "Dependency"))
    until(lambda: "failed" in rig.show(doomed, "Dependency"))
    until(lambda: rig.look() and "0" not in [rig.show(j, "PriorityLong") for j in (after, doomed)])
    waits_for = rig.show(after, "Dependency")
    assert waits_for == f"afterok:{first}(unfulfilled),afterok:{second}(unfulfilled)"
    assert "failed" in rig.show(doomed, "Dependency")


def test_an_owners_answer_keeps_what_it_leaves_out_from_the_rule(rig):
    hup, brief, other = (run(rig, LOOP, name=name) for name in ("hup", "brief", "other"))
    rig.overrides |= {hup: Terms(), brief: Terms(signal="USR2"), other: Terms()}
    moves = rig.describe_moves([hup, brief, other])
    assert moves[hup].startswith("sends B:HUP, waits up to 10m")
    assert moves[brief].startswith("sends USR2, waits up to 1s")
    assert moves[other].startswith("sends TERM, waits up to 10m")


def test_a_job_is_not_run_beside_a_link_of_its_chain_that_came_too_late_to_be_held(rig):
    link = {"head": "#SBATCH --dependency=singleton", "name": "chain"}
    job = run(rig, f"trap 'exit 0' TERM; {LOOP}", **link)
    rig.ask_to_stop(job)
    until(lambda: rig.show(job, "State") == "COMPLETED")
    later = run(rig, LOOP, **link)
    assert [each.name for each in rig.look().jobs] == [later]
    assert rig.show(job, "State") == "COMPLETED"


def test_a_job_that_submits_its_own_successor_is_not_requeued_too(make_slurm):
    # Slurm records the host that a job is submitted from, which for every node here is this one.
    with Slurm(make_slurm(["localhost"], release="24.11"), rules=RULES) as rig:
        job = run(rig, f"trap 'sbatch -J train train.sh; exit 0' TERM; {LOOP}")
        rig.ask_to_stop(job)
        until(lambda: len(lines(rig, "runs")) == 2)
        assert [f"run {each.name}" for each in rig.look().jobs] == lines(rig, "runs")[1:]
        assert rig.show(job, "State") == "COMPLETED"


def test_a_job_that_its_owner_cancels_during_the_stop_stays_cancelled(rig):
    job = run(rig, f"trap '' TERM; {LOOP}")
    follower = submit(rig, LOOP, "-d", f"afterany:{job}", name="cleanup")
    rig.ask_to_stop(job)
    rig.cluster.run("scancel", job)
    until(lambda: rig.look() and f"run {follower}" in lines(rig, "runs"))
    assert rig.show(job, "State") == "CANCELLED"


def test_submitit_is_not_signalled_when_it_would_count_that_as_a_time_out(rig):
    short, long = (run(rig, LOOP, "--wckey=submitit", "-t", limit) for limit in ("9", "600"))
    assert "submitit" in rig.find(short).fixed_because
    assert rig.find(long).movable


def test_an_owners_word_moves_a_job_with_its_own_signal(rig):
    body = f"trap 'echo saved >> runs; exit 0' USR1; {LOOP}"
    job = run(rig, body, "--no-requeue", head="#SBATCH --signal=B:USR1", name="other")
    rig.overrides[job] = Terms(wait="10m", restart="0s")
    move(rig, job)
    assert "saved" in lines(rig, "runs")


def test_an_interactive_job_is_told_in_its_record_and_can_be_ended(rig):
    command = [*rig.cluster.prefix, *as_user(OWNER), "srun", "-J", "notebook", "sleep", "999"]
    with subprocess.Popen(command, cwd="/", stderr=subprocess.DEVNULL) as srun:
        try:
            (job,) = until(lambda: rig.look().jobs)
            assert (job.end_after, job.can_restart) == (86_400, False)
            rig.scontrol(f"update job={job.name} AdminComment='billing=7'")
            for notice in ("first", "we want [n1-2]; rollout:stop@x@1@2\nsoon"):
                rig.tell_owner(job.name, notice)
            assert rig.find(job.name).notice == "we want [n1-2); rollout:stop@x@1@2 soon"
            assert not rig.look().marked_stops
            rig.tell_owner(job.name, "")
            assert rig.show(job.name, "Admin_Comment") == "billing=7"
            for _ in range(2):
                rig.end(job.name)
            until(lambda: rig.show(job.name, "State") == "CANCELLED")
        finally:
            srun.kill()


def test_a_stop_that_the_first_release_began_is_finished(rig):
    job = run(rig, f"trap 'exit 0' TERM; {LOOP}")
    rig.ask_to_stop(job)
    until(lambda: rig.show(job, "State") == "COMPLETED")
    rig.scontrol(f"requeuehold {job}")
    mark = f"rollout:stop@old@{int(time.time())}@@sent"
    rig.scontrol(f"update job={job} AdminComment={mark}")
    rig.moves[job, job] = replace(rig.moves[job, job], stop_op="old")
    move(rig, job)


@pytest.mark.parametrize(
    ("script", "line", "signal", "appends"),
    [
        ("#SBATCH --signal=SIGUSR1@90", None, "USR1", None),
        ("#SBATCH -N2 --signal RB:10 --open-mode=append\r\n", None, "B:10", True),
        ("#SBATCH --signal=R:usr2\n\n# note\n#SBATCH --signal='B:TERM@5'", None, "B:TERM", None),
        ("##SBATCH --signal=USR1\n#SBATCH -t 5 # --signal=HUP", None, None, None),
        ("set -e\n#SBATCH --signal=USR1", None, None, None),
        ("#SBATCH --signal=USR1", "sbatch --signal=HUP --open-mode=truncate", "HUP", False),
        ("#SBATCH --signal=KILL", None, None, None),
    ],
)
def test_a_jobs_options_are_read_as_sbatch_reads_them(script, line, signal, appends):
    found = Submission.parse(f"#!/bin/sh\n{script}", line)
    assert (found.signal, found.appends) == (signal, appends)


def test_a_stopped_task_is_not_lost_among_the_queued_tasks_of_its_array(rig):
    body = f"trap 'echo saved >> saves; exit 0' TERM; {LOOP}"
    array = submit(rig, body, "--array=0-4", "--hold")
    rig.scontrol(f"release {array}_[0-1]")
    until(lambda: len(lines(rig, "runs")) == 2)
    tasks = [line.split()[1] for line in lines(rig, "runs")]
    if rig.cluster.release == "22.05":
        assert "would repeat our signal" in rig.find(tasks[0]).fixed_because
        rig.cluster.run("scancel", f"{array}_[2-4]")
    for task in tasks:
        rig.ask_to_stop(task)
        rig.await_replica(task, "stopped")
    for task, node in zip(tasks, NODES[4:], strict=True):
        rig.replica = task
        rig.ask_to_start(task, [node])
        assert rig.await_replica(task, "running").nodes == [node]
    until(lambda: len(lines(rig, "runs")) == 4)
    assert {line.split()[1] for line in lines(rig, "runs")} == set(tasks)
    assert lines(rig, "saves") == ["saved"] * 2


def test_a_task_is_not_moved_while_its_array_has_another_ready_to_take_its_turn(rig):
    array = submit(rig, LOOP, "--array=0-2%1")
    (job,) = until(lambda: [j for j in rig.look().jobs if "its turn" in (j.fixed_because or "")])
    assert not job.movable
    rig.cluster.run("scancel", f"{array}_[1-2]")
    until(lambda: rig.find(job.name).movable)


def test_an_owner_may_name_a_task_as_squeue_does_and_answers_for_it_alone(rig, make_site):
    site = make_site(6, profile=ONE_TRAY, has_scheduler=False)
    site.configure(scheduler={"kind": "slurm", "command_prefix": rig.cluster.prefix})
    array = submit(rig, LOOP, "--array=0-1")
    until(lambda: len(lines(rig, "runs")) == 2)
    answered = site.load().ok("job", "ready", f"{array}_0")["job"]
    assert rig.show(answered, "ArrayTaskID") == "0"
    movable = {job["name"]: job["movable"] for job in site.ok("job", "list")["jobs"]}
    assert movable == {answered: True, array: False}
