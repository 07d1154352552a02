"""Whole rollouts on a fleet that fails: free stops, and suspect trays."""

from datetime import UTC, datetime, timedelta

import pytest

from clusters.kubernetes import workload

from fleets import job
from rigs import MOVABLE, NODES, Kubernetes, Slurm
from sites import ONE_TRAY, until

pytestmark = pytest.mark.slow

PATIENCE = {"patience": "100d"}
# At speed 300 this is 20 real seconds, which is long enough to be caught on a busy machine.
RESTART = "100m"


def await_patience(site, rollout_id):
    def reasons():
        pods = site.status(rollout_id)["pods"].values()
        return {pod["reason"] for pod in pods if pod["state"] != "upgraded"}

    until(lambda: reasons() == {"waits for its replica to be interrupted (training.patience)"}, 120)


def test_an_interrupted_job_is_moved_for_free_and_its_failure_counts_for_the_old_firmware(
    make_site,
):
    jobs = [job("gang", "pod-01", restart="8h"), job("other", "pod-03", movable=False)]
    site = make_site(3, jobs, profile=ONE_TRAY).load().serve()
    rollout_id = site.start("--select=pod=pod-0[12]", waves=[1, "100%"], training=PATIENCE)
    await_patience(site, rollout_id)
    site.emulated.interruptions.restart_jobs = True
    site.do(lambda: site.emulated.interruptions.interrupt(site.devices["pod-01-c01"]))
    status = site.wait(rollout_id).json
    (stop,) = site.events(rollout_id, "replica_stop")
    assert (status["state"], stop["free"], site.record["violations"]) == ("complete", True, [])
    assert 0 < status["lost_gpu_hours"] < 4 * 8  # which is what the restart alone costs
    canary = status["canary"]
    assert (canary["control_interruptions"], canary["canary_interruptions"]) == (1, 0)
    assert site.ok("reliability", "--suspects=5")["suspects"][0]["device"] == "pod-01-c01"


def test_a_job_that_slurm_has_requeued_is_moved_for_free(make_slurm, make_site):
    slurm = make_slurm(NODES[:4])
    site = make_site(4, profile=ONE_TRAY, speed=300, has_scheduler=False)
    comment = f"--comment=rollout:movable signal=B:USR1 restart={RESTART}"
    gang = slurm.submit("-N2", comment, "--wrap", Slurm.SAVES)
    site.couple(slurm, kind="slurm", command_prefix=slurm.prefix).load().serve()
    until(lambda: site.ok("job", "list")["jobs"][0]["replicas"][0]["state"] == "running")
    rollout_id = site.start(waves=[2, "100%"], training=PATIENCE)
    await_patience(site, rollout_id)
    # Unless it is paused, the rollout may take the nodes while the job is in the queue.
    site.ok("pause", rollout_id)
    slurm.run("scontrol", "requeue", gang)
    until(lambda: slurm.run("squeue", "-h", "-O", "State,RestartCnt").split() == ["RUNNING", "1"])
    site.ok("resume", rollout_id)
    assert site.wait(rollout_id).code == 0
    (stop,) = site.events(rollout_id, "replica_stop")
    assert (stop["free"], 0 < stop["late_by"] < 6000) == (True, True)
    site.assert_clean()
    assert slurm.run("squeue", "-h", "-O", "State,RestartCnt").split() == ["RUNNING", "2"]


def test_a_job_whose_pod_kubernetes_has_replaced_is_moved_for_free(make_kubernetes, make_site):
    with Kubernetes(make_kubernetes(NODES[:4])) as rig:
        notes = MOVABLE | {"rollout/restart": RESTART}
        rig.cluster.create(workload("Job", "j", 2, 4, notes, backoffLimit=3))
        site = make_site(4, profile=ONE_TRAY, speed=300, has_scheduler=False)
        kubeconfig = str(rig.cluster.kubeconfig)
        site.couple(rig.cluster, kind="kubernetes", kubeconfig=kubeconfig).load().serve()
        until(lambda: site.ok("job", "list")["jobs"][0]["replicas"][0]["state"] == "running")
        rollout_id = site.start(waves=[2, "100%"], training=PATIENCE)
        await_patience(site, rollout_id)
        rig.cluster.end_pod(min(rig.running("j")), 1)
        result = site.wait(rollout_id)
        (stop,) = site.events(rollout_id, "replica_stop")
        assert (result.code, stop["free"], len(rig.running("j"))) == (0, True, 2)
        site.assert_clean()


def report_faults(site, faults):
    now = datetime.now(UTC)
    rows = [
        f"{(now - timedelta(days=n + 1)).isoformat()},{tray},{tray}-{n}"
        for tray, times in faults.items()
        for n in range(times)
    ]
    (site.path / "faults.csv").write_text("\n".join(["time,device,id", *rows]))
    site.ok("interruptions", "import", site.path / "faults.csv")


def test_suspects_become_spare_trays_and_the_worst_is_held_if_the_pod_can_spare_it(make_site):
    site = make_site(2, [job("gang", "pod-02")]).load().serve()
    report_faults(site, {"pod-01-c02": 1, "pod-02-c03": 4, "pod-02-c04": 3})
    result = site.roll_out(waves=[1, "100%"], hold_suspects=2)
    assert (result.code, result.json["state"]) == (0, "complete")
    nodes = site.do(lambda: site.scheduler.replicas["gang"][0].nodes)
    assert sorted(nodes) == [f"pod-01-c0{n}" for n in range(1, 10) if n != 2]
    (hold,) = site.ok("holds")["holds"]
    assert (hold["node"], hold["in_scheduler"]) == ("pod-02-c03", True)
    assert "a suspect, with a score of 3.7: 4 interruptions" in hold["reason"]
    site.assert_clean(held=["pod-02-c03"])
    site.ok("pod", "verify", "pod-02")
    site.assert_clean()
