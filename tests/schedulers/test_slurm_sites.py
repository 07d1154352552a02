"""Test Slurm as real sites set it up: with accounting, blocks, reboots and health checks."""

import time
from datetime import UTC, datetime

import pytest

from clusters.slurm import OWNER, as_user
from rollout.schedulers.base import SchedulerError, StartRefusedError

from rigs import KEPT, NODES, SLURMD_TIMEOUT, SLURMS, US, Slurm
from sites import ONE_TRAY, states, until

A, B = NODES[:2]
BLOCKS = [NODES[:2], NODES[2:4], NODES[4:]]
NEWER = SLURMS[1:]
OPERATOR = "bin"  # a user with no association
MAY_USE_QOS = "sbatch --test-only -q preempt-later --wrap true && echo yes"
TWO_TRAYS = ONE_TRAY.replace("compute_trays: 1", "compute_trays: 2").replace(
    "needed: 4", "needed: 8"
)


@pytest.fixture(params=SLURMS)
def rig(request, make_slurm):
    settings = ["RebootProgram=/bin/true"]
    with Slurm(
        make_slurm(NODES, timeout=SLURMD_TIMEOUT, release=request.param, settings=settings)
    ) as made:
        yield made


def test_a_node_that_is_silent_past_slurmd_timeout_stays_ours_and_is_released(rig):
    rig.hold([A, B], US)
    rig.cluster.stop_agent(A)
    until(lambda: "DOWN" in rig.scontrol(f"show node {A}"))
    rig.scontrol(f"update nodename={B} state=drain reason='{US} : GPU 3 has fallen off the bus'")
    assert rig.look().holds == {A: US, B: "GPU 3 has fallen off the bus"}
    assert rig.release([A], US) == {A}
    rig.cluster.start_agent(A, rebooted=True)
    until(lambda: not rig.look().down)
    assert rig.release([A, B], US) == set()
    assert rig.cluster.held_nodes() == rig.look().holds.keys() == {B}
    rig.cluster.stop_agent(A)  # a later failure is not ours, whatever reason Slurm has kept
    until(lambda: rig.look().holds.get(A) == "Not responding")


def test_a_pending_reboot_is_someone_elses_hold(rig):
    rig.cluster.submit("-N2", "-w", f"{A},{B}", "--wrap", "sleep 99")
    until(rig.cluster.busy_nodes)
    rig.hold([B], US)
    rig.scontrol(f"reboot nextstate=resume {A},{B}")
    rig.hold([A], US)
    assert rig.look().holds == dict.fromkeys([A, B], "a pending reboot")
    assert "DRAIN" not in rig.scontrol(f"show node {A}")
    assert rig.release([A, B], US) == {B}
    assert all("REBOOT_REQUESTED" in rig.scontrol(f"show node {node}") for node in (A, B))


def test_a_job_that_fails_on_a_node_which_a_health_check_drains_is_an_interruption(rig):
    began = datetime.fromtimestamp(int(time.time()), UTC)
    for nodes, code in ((f"{A},{B}", 1), (NODES[2], 1), (NODES[3], 0), (NODES[4], 1)):
        rig.cluster.submit("-w", nodes, "--wrap", f"exit {code}")
    until(lambda: not rig.cluster.run("squeue", "-h"))
    assert rig.look()
    assert rig.interruptions(began) == []
    rig.hold([NODES[4]], US)
    rig.scontrol(f"update nodename={B},{NODES[3]} state=drain reason='NHC: Xid 79'")
    rig.look()
    assert [each.node for each in rig.interruptions(began)] == [B]


@pytest.mark.parametrize("ignored", ["update", "create", "delete"])
def test_a_hold_or_release_that_slurm_accepts_and_does_not_show_is_an_error(make_slurm, ignored):
    cluster = make_slurm([A])
    deaf = ["sh", "-c", f'[ "$2" = {ignored} ] || exec "$@"', "-"]
    label = US if ignored == "update" else KEPT
    with Slurm(cluster, command_prefix=[*cluster.prefix, *deaf]) as rig:
        if ignored == "delete":
            rig.hold([A], label)
        with pytest.raises(SchedulerError, match=r"doesn't show|still has"):
            (rig.release if ignored == "delete" else rig.hold)([A], label)


@pytest.mark.parametrize("release", NEWER)
def test_blocked_nodes_are_their_jobs_and_a_start_that_cannot_be_placed_says_why(
    make_slurm, release
):
    with Slurm(make_slurm(NODES, release=release, blocks=BLOCKS)) as rig:
        gang = rig.submit(True, "--segment=2")
        alone = rig.cluster.submit("--exclusive=topo", "--wrap", "sleep 99")
        until(lambda: "blocked" in rig.cluster.run("sinfo", "-h", "-O", "StateComplete"))
        on = {job.name: job.replicas[0].nodes for job in rig.look().jobs}
        assert list(on) in ([gang, alone], [alone, gang])
        assert on[alone] in BLOCKS
        (free,) = (block for block in BLOCKS if block not in on.values())
        rig.ask_to_stop(gang)
        rig.await_replica(gang, "stopped")
        with pytest.raises(StartRefusedError):
            rig.ask_to_start(gang, [free[0], *set(on[alone]) - rig.cluster.busy_nodes()])
        rig.ask_to_start(gang, [free[0], on[gang][0]])  # two blocks, for one segment
        why = until(lambda: rig.await_replica(gang, "starting").waits_because)
        assert why.startswith("Slurm's reason is ")


@pytest.mark.parametrize("release", NEWER)
def test_with_accounting_holds_need_no_association_and_preemptions_terms_are_kept(
    make_slurm, release
):
    settings = ["PreemptType=preempt/qos", "PreemptMode=REQUEUE"]
    cluster = make_slurm(NODES, release=release, accounting=True, settings=settings)
    kinds = {"preempt": [], "preempt-cancel": ["PreemptMode=cancel"]}
    kinds["preempt-later"] = ["PreemptExemptTime=01:00:00"]
    for qos, terms in kinds.items():
        cluster.run("sacctmgr", "-i", "add", "qos", qos, *terms)
    cluster.run("sacctmgr", "-i", "modify", "user", OWNER, "set", f"qos+={','.join(kinds)}")
    until(lambda: cluster.run(*as_user(OWNER), "sh", "-c", MAY_USE_QOS, check=False))
    rules = [{"match": {"qos": "preempt*", "account": "research"}, "movable": True}]
    with Slurm(cluster, user=OPERATOR, rules=[rules[0] | {"end_after": "1m"}]) as rig:
        options = ("--signal=B:USR2", "-t", "60", "--wrap", "sleep 99")
        ids = [cluster.submit("-q", qos, *options) for qos in (*kinds, "normal")]
        until(lambda: len(cluster.busy_nodes()) == 4)
        jobs = [rig.find(each) for each in ids]
        assert [job.movable for job in jobs] == [True, False, False, False]
        assert "CANCEL" in jobs[1].fixed_because
        assert "Exempt" in jobs[2].fixed_because
        assert [job.end_after for job in jobs[1:3]] == [60, None]
        until(lambda: ids[0] in cluster.run("sacct", "-aXn", "-o", "JobID").split())
        assert rig.describe_moves(ids)[ids[0]].startswith("sends B:USR2,")
        assert [(check.ok, check.detail) for check in rig.check_settings(NODES)][1] == (
            (True, "one was made for root, and deleted")
        )
        rig.hold(NODES, KEPT)
        assert rig.look().holds == dict.fromkeys(NODES, KEPT)


def test_doctor_names_the_settings_and_rights_that_a_rollout_lacks(make_slurm, make_site):
    settings = ["MinJobAge=10", "SuspendTime=600", "SuspendProgram=/bin/true"]
    slurm = make_slurm([A], release="24.11", settings=[*settings, "ResumeProgram=/bin/true"])
    site = make_site(1, profile=ONE_TRAY, has_scheduler=False)
    rules = [{"match": {"partition": "trian"}, "movable": True}]
    prefix = [*slurm.prefix, *as_user(OPERATOR)]
    site.configure(scheduler={"kind": "slurm", "command_prefix": prefix, "rules": rules})
    site.load()
    checks = {each["check"]: each for each in site("doctor", "--json").json["checks"]}
    assert not (checks["slurm settings"]["ok"])
    assert not (checks["slurm reservations"]["ok"])
    for words in ("MinJobAge is 10 s", "SuspendExcStates", "Rule 1 matches no partition"):
        assert words in checks["slurm settings"]["detail"]
    assert "administrator's rights" in checks["slurm reservations"]["detail"]


@pytest.mark.slow
@pytest.mark.parametrize("release", ["24.11", "26.05"])
@pytest.mark.timeout(480)  # each of its three boots must take half a minute
def test_a_whole_rollout_whose_power_cycles_outlast_slurmd_timeout(make_slurm, make_site, release):
    blocks = [[f"pod-0{pod}-c0{tray}" for tray in (1, 2)] for pod in (1, 2, 3)]
    nodes = [node for block in blocks for node in block]
    slurm = make_slurm(
        nodes, timeout=SLURMD_TIMEOUT, release=release, blocks=blocks, accounting=True
    )
    boots_in_30_s = "times: {host_boot: 100m}\ndeadlines: {boot: 1d, drain: 1d}\n"
    site = make_site(3, profile=TWO_TRAYS + boots_in_30_s, speed=200, has_scheduler=False)
    rules = [{"match": {"account": "research"}, "movable": True, "wait": "2h", "restart": "0s"}]
    site.couple(slurm, kind="slurm", command_prefix=slurm.prefix, user=OPERATOR, rules=rules)
    site.load().serve()
    script = "trap 'echo saved >> log; exit 0' TERM; echo run >> log; while :; do sleep 0.1; done"
    job = slurm.submit("-N2", "--segment=2", "--wrap", script)
    until((slurm.work / "log").exists)
    (listed,) = site.ok("job", "list")["jobs"]
    assert listed["rule"] == "rule 1 (account: research)"
    assert "TERM" in listed["on_move"]

    assert set(states(site.roll_out(waves=[1, "100%"])).values()) == {"upgraded"}
    assert "not responding, setting DOWN" in (slurm.path / "slurmctld.log").read_text()
    until(lambda: (slurm.work / "log").read_text().split() == ["run", "saved", "run"])
    assert slurm.run("squeue", "-h", "-j", job, "-O", "State") == "RUNNING"
    assert not slurm.held_nodes()
    assert not slurm.run("sinfo", "-h", "-R")
    assert "No reservations" in slurm.run("scontrol", "show", "reservation")
    site.assert_clean()
