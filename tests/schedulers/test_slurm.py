"""Test what is specific to Slurm, on a real cluster."""

import time
from datetime import UTC, datetime
from pathlib import Path

import pytest

from rollout.schedulers.base import StartRefusedError

from rigs import KEPT, NODES, SLURMD_TIMEOUT, SLURMS, US, Slurm
from sites import ONE_TRAY, states, until

GANG = Path(__file__).parents[2] / "examples" / "slurm" / "gang.sbatch"


@pytest.fixture(params=SLURMS)
def rig(request, make_slurm):
    with Slurm(make_slurm(NODES, timeout=SLURMD_TIMEOUT, release=request.param)) as made:
        yield made


def test_why_a_job_is_waited_for_and_no_comment_can_forge_a_row(rig):
    opt_in = "--comment=rollout:movable signal=USR1"
    reasons = {
        ("--comment=x\n99|RUNNING|root|pod-06-c01|",): "has no `rollout:movable`",
        ("--comment=rollout:movable signl=USR1",): "names no `signal=`",
        (f"{opt_in} restart=soon",): "restart='soon' can't be understood",
        (opt_in, "--no-requeue"): "--no-requeue",
        (opt_in, "-w", NODES[5]): "names its nodes",
    }
    expected = {
        rig.cluster.submit(*options, "--wrap", "sleep 99"): why for options, why in reasons.items()
    }
    until(lambda: len(rig.cluster.busy_nodes()) == 5)
    jobs = rig.look().jobs
    assert {job.name: expected[job.name] in job.fixed_because for job in jobs} == dict.fromkeys(
        expected, True
    )


def test_a_closed_pod_takes_a_short_job_and_not_a_long_one(rig):
    rig.hold(NODES[2:], US)
    first = rig.cluster.submit("-t", "30", "--wrap", "sleep 999")
    until(rig.cluster.busy_nodes)
    rig.run(rig.scheduler.reserve_until(NODES[:2], KEPT, rig.find(first).ends_in))
    assert rig.look().closed == dict.fromkeys(NODES[:2], KEPT)
    rig.cluster.submit("-t", "60", "--wrap", "sleep 999")
    short = rig.cluster.submit("-t", "5", "--wrap", "sleep 999")
    until(lambda: rig.find(short))
    assert [job.name for job in rig.look().jobs] in ([first, short], [short, first])

    rig.cluster.run("scancel", first)
    until(lambda: not rig.look().closed)
    rig.release(NODES, KEPT)
    assert "No reservations" in rig.scontrol("show reservation")


def test_a_node_that_we_left_behind_stays_held_when_its_technician_is_done(rig):
    rig.hold_as_another(NODES[0])
    rig.hold(NODES[:1], US)
    rig.lift_as_another(NODES[0])
    team = f"ReservationName=team starttime=now duration=9 users=root nodes={NODES[1]}"
    rig.scontrol(f"create reservation {team}")
    assert rig.look().holds == {NODES[0]: US, NODES[1]: "the reservation team"}


def test_a_job_that_checkpoints_after_we_have_given_up_is_not_requeued(rig):
    name, let_go = rig.submit(True), rig.linger()
    rig.ask_to_stop(name)
    rig.moves.clear()
    let_go()
    until(lambda: "checkpointed" in rig.cluster.run("squeue", "-h", "-o", "%k"))
    assert rig.find(name).replicas[0].state == "running"

    rig.linger()  # the old checkpoint must not pass for a new one
    rig.ask_to_stop(name, "stop-2")
    rig.look()
    assert rig.cluster.run("squeue", "-h", "-O", "State,RestartCnt").split() == ["RUNNING", "0"]


def test_one_task_of_an_array_is_moved_alone_and_even_if_it_exits_on_the_signal(rig):
    terms = "--comment=rollout:movable signal=B:TERM wait=9m restart=0s"
    script = 'trap "exit 0" TERM; touch up$SLURM_ARRAY_TASK_ID; while :; do sleep 0.1; done'
    array = rig.cluster.submit("--array=0-2", terms, "--wrap", script)
    until(lambda: len(list(rig.cluster.work.glob("up?"))) == 3)
    rig.ask_to_stop(array)
    rig.await_replica(array, "stopped")
    rig.ask_to_start(array, NODES[5:])
    assert rig.await_replica(array, "running").nodes == NODES[5:]
    assert sorted(rig.cluster.run("squeue", "-h", "-O", "RestartCnt").split()) == ["0", "0", "1"]


def test_a_job_is_not_put_where_it_would_run_into_someones_reservation(rig):
    name = rig.submit(True)
    later = f"starttime=now+1day duration=60 users=root flags=maint nodes={NODES[5]}"
    rig.scontrol(f"create reservation ReservationName=later {later}")
    assert rig.await_replica(name, "running").may_use == set(NODES[:5])
    rig.ask_to_stop(name)
    rig.await_replica(name, "stopped")
    with pytest.raises(StartRefusedError):
        rig.ask_to_start(name, NODES[4:])


def test_a_node_that_fails_under_a_job_is_one_interruption(rig):
    began = datetime.fromtimestamp(int(time.time()), UTC)
    name = rig.submit(True)
    victim = rig.find(name).replicas[0].nodes[1]
    rig.cluster.stop_agent(victim)
    # Slurm overlooks a reboot in the same second as the node's last reply, and the job runs on.
    until(lambda: victim in rig.look().down)
    rig.cluster.start_agent(victim, rebooted=True)
    found = until(lambda: rig.look() and rig.interruptions(began))
    assert [each.node for each in found] == [victim]


@pytest.mark.slow
def test_a_gang_job_ends_with_the_result_of_an_undisturbed_run(make_slurm, make_site):
    slurm = make_slurm([*NODES, "pod-07-c01"])
    site = make_site(7, profile=ONE_TRAY, speed=300, has_scheduler=False)
    site.couple(slurm, kind="slurm", command_prefix=slurm.prefix).load().serve()
    slurm.run("scontrol", "update", "nodename=pod-07-c01", "state=drain", "reason=bad fan")
    (slurm.work / "gang").write_text(GANG.read_text())
    # The second job waits after its first step until it is asked to stop, so it can't end unmoved.
    wait = 'until [ -n "${asked:-}" ] || [ -e moved.checkpoint ]; do sleep 0.2; done; sleep "'
    (slurm.work / "waits").write_text(GANG.read_text().replace('sleep "', wait))
    slurm.submit(
        "-N2", "--wait", "--export=ALL,STEPS=40,PACE=0", slurm.work / "gang", "undisturbed"
    )
    gang = slurm.submit("-N2", "--export=ALL,STEPS=40,PACE=0.5", slurm.work / "waits", "moved")
    until((slurm.work / "moved.steps").exists)
    # It wants one node more than is ever free, so it would pounce on those that the gang leaves.
    slurm.submit("-N5", "--wrap", "ls moved.result > rival.out; touch rival.done")
    assert [job["movable"] for job in site.ok("job", "list")["jobs"]] == [True]

    result = site.roll_out(waves=[1, "100%"], limits={"failed_devices": "100%"})
    assert list(states(result).values()) == ["upgraded"] * 6 + ["blocked"]
    assert slurm.run("squeue", "-h", "-t", "all", "-j", gang, "-O", "RestartCnt") == "1"
    until((slurm.work / "moved.result").exists)
    until((slurm.work / "rival.done").exists)
    assert (slurm.work / "rival.out").read_text() == "moved.result\n"
    assert (slurm.work / "moved.steps").read_text().split() == [str(n) for n in range(1, 41)]
    assert (slurm.work / "moved.result").read_text() == (
        slurm.work / "undisturbed.result"
    ).read_text()
    assert slurm.run("sinfo", "-h", "-R", "-o", "%N %E") == "pod-07-c01 bad fan"
    assert "No reservations" in slurm.run("scontrol", "show", "reservation")
    site.assert_clean(["pod-07-c01"], held=[])


@pytest.mark.slow
def test_a_job_that_has_not_opted_in_is_waited_for_until_an_operator_allows_it(
    make_slurm, make_site
):
    slurm = make_slurm(NODES[:2])
    site = make_site(2, profile=ONE_TRAY, speed=300, has_scheduler=False)
    site.couple(slurm, kind="slurm", command_prefix=slurm.prefix).load().serve()
    job = slurm.submit("-t", "20", "--no-requeue", "--wrap", "sleep 999")
    rollout = site.start()
    until(lambda: "MAINT" in slurm.run("scontrol", "show", "reservation"))
    until(lambda: "upgraded" in states(site("status", rollout, "--json")).values())
    assert slurm.run("squeue", "-h", "-O", "State,RestartCnt").split() == ["RUNNING", "0"]
    assert "--reason" in site("job", "allow", job, "--yes").err
    site.ok("job", "allow", job, "--yes", "--reason", "its owner said so")
    assert site.ok("log")["commands"][-1]["reason"] == "its owner said so"
    assert site.wait(rollout).code == 0
    assert slurm.run("squeue", "-h", "-O", "State,RestartCnt").split() == ["RUNNING", "1"]
    assert "No reservations" in slurm.run("scontrol", "show", "reservation")
    site.assert_clean()


def test_nodes_that_differ_only_in_a_flag_are_told_apart(rig):
    rig.cluster.submit("-w", NODES[0], "--wrap", "sleep 99")
    until(rig.cluster.busy_nodes)
    rig.hold(NODES[:3], US)
    rig.hold(NODES[3:4], KEPT)
    rig.cluster.stop_agent(NODES[1])
    until(lambda: rig.look().down == {NODES[1]})
    state = rig.look()
    assert [job.replicas[0].nodes for job in state.jobs] == [NODES[:1]]
    assert state.holds == dict.fromkeys(NODES[:3], US) | {NODES[3]: KEPT}
