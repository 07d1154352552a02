"""Each store restored alone, by the commands in docs/backup.md."""

import asyncio
import os
import re
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from clusters import CACHE
from clusters.kubernetes import workload
from rollout.files.home import Home
from workflows.client import connect, read_memos

from fleets import job
from rigs import MOVABLE
from sites import ONE_TRAY, PATIENT, SMALL_PLATFORM, until

pytestmark = pytest.mark.slow

MANUAL = (Path(__file__).parents[2] / "docs" / "backup.md").read_text()
BACK_UP, RESTORE = 0, 1


def as_documented(site, step, store=None):
    store = store or ("PostgreSQL" if "ROLLOUT_DATABASE" in os.environ else "SQLite")
    if not shutil.which("sqlite3"):
        pytest.skip("sqlite3 is not installed. Run `make clusters`.")
    script = re.findall(r"```sh\n(.*?)```", MANUAL.split(f"\n## {store}\n")[1], re.DOTALL)[step]
    (backup := site.path.parent / "backup").mkdir(exist_ok=True)
    places = {"ROLLOUT_HOME": str(site.path), "BACKUP": str(backup)}
    path = {"PATH": f"{CACHE}/postgres/bin:{os.environ['PATH']}"}
    subprocess.run(["sh", "-ec", script], env=os.environ | places | path, check=True)


def restore(site, store=None, lose_temporal=False):
    site.stop_server()
    as_documented(site, RESTORE, store)
    if lose_temporal:
        shutil.rmtree(site.path / "temporal")
    site.serve()


def memos(site):
    async def read():
        return await read_memos(await connect(Home(site.path)))

    return asyncio.run(read())


def after_wave_one(site):
    rollout_id = site.load_both().serve().start(waves=[1, "100%"], approve_after=[1])
    assert site.wait(rollout_id).code == 3
    return rollout_id


@contextmanager
def in_a_power_cycle(site, begin, *devices):
    with site.restarts_held(*devices) as restarts:
        begin()
        until(lambda: site.do(lambda: restarts))
        yield


def finish(site, rollout_id):
    """Follow `Next`, as an operator would."""
    while (result := site.wait(rollout_id)).code == 3:
        assert site(*result.json["next"][0].split()[1:], "--yes").code == 0
    return result.code


@pytest.mark.usefixtures("each_database")
@pytest.mark.parametrize("lose_temporal", [False, True])
def test_a_tray_that_was_mid_cycle_stays_held_until_recover_finishes_it(make_site, lose_temporal):
    site = make_site(3, [job("j", "pod-02")], profile=ONE_TRAY + PATIENT)
    rollout_id = after_wave_one(site)
    as_documented(site, BACK_UP)
    with in_a_power_cycle(site, lambda: site.ok("approve", rollout_id)):
        held = site.record["holds"]
        restore(site, lose_temporal=lose_temporal)
    until(lambda: "out of date" in site.status(rollout_id)["reason"])
    assert site.status(rollout_id)["next"] == ["rollout recover"]
    assert site("approve", rollout_id, "--yes").code == 2
    assert site("start", site.plan()["id"], "--yes").code == 2
    assert (site.record["violations"], held.keys() <= site.record["holds"].keys()) == ([], True)

    assert site("recover", typed="n\n").code == 1
    assert site("recover", "--yes", "--wait").code == 0
    assert (site.record["powered_off"], site.record["replicas_down"]) == ([], [])
    assert finish(site, rollout_id) == 0
    site.assert_clean()
    assert site.ok("recover")["rollouts"] == []


@pytest.mark.parametrize("lose_temporal", [False, True])
def test_a_backup_from_before_the_plan_shows_our_holds_and_takes_them_over(
    make_site, lose_temporal
):
    big = job("big", "pod-01", "pod-02", min_replicas=1)
    site = make_site(2, [big], profile=ONE_TRAY + PATIENT).load().serve()
    as_documented(site, BACK_UP)
    with in_a_power_cycle(site, lambda: site.start("--select", "pod=pod-01")):
        restore(site, lose_temporal=lose_temporal)
    assert [(h["node"], h["recorded"]) for h in site.ok("holds")["holds"]] == [
        ("pod-01-c01", False)
    ]
    assert "Run `rollout recover`" in site("doctor").out

    found = site("recover", "--yes", "--wait", "--json")
    assert (found.code, found.json["replicas"]) == (0, ["big/r0"])
    assert found.json["assumed"] == ["big/r0"] * lose_temporal
    site.assert_clean(["pod-02-c01"], held=())
    assert site.roll_out().code == 0
    site.assert_clean()


def test_a_late_tray_is_finished_while_its_pod_trains(make_site):
    site = make_site(
        2, [job("big", "pod-01", "pod-02", min_replicas=1)], profile=SMALL_PLATFORM + PATIENT
    )
    as_documented(site.load_both().serve(), BACK_UP)
    with site.restarts_held("pod-01-c03"):
        rollout_id = site.start(waves=[1, "100%"])
        until(lambda: site.events(rollout_id, "replica_running"))
        restore(site)
    found = site("recover", "--yes", "--wait", "--json")
    assert (found.code, list(found.json["trays"]), found.json["pods"]) == (0, ["pod-01-c03"], {})
    assert site.scheduler.replicas["big"][0].stops == 1
    site.assert_clean(site.devices_of("pod-02"), held=())


def test_a_ban_a_halt_and_an_abort_outlast_a_restore(make_site):
    site = make_site(2, profile=ONE_TRAY)
    rollout_id = after_wave_one(site)
    as_documented(site, BACK_UP)
    site.ok("bundle", "ban", site.files.bundle_name, "--reason", "it corrupts data")
    site.ok("halt", "--reason", "a leak")
    site.ok("abort", rollout_id, "--yes")
    until(lambda: site.status(rollout_id)["state"] == "aborted")
    until(lambda: any(memo.orders.aborting for memo in memos(site)))
    restore(site)
    assert (site.standing(), site("approve", rollout_id, "--yes").code) == ("candidate", 2)
    found = site.ok("recover", "--yes")
    assert (site.standing(), "a leak" in found["halt"]) == ("banned", True)
    until(lambda: site.status(rollout_id)["state"] == "aborted")
    assert "The halt is lifted" in site("halt", "--lift").out
    site.assert_clean(["pod-02-c01"], held=())


def test_an_older_temporal_needs_no_recovery(make_site):
    site = make_site(3, [job("j", "pod-02")], profile=ONE_TRAY + PATIENT).load().serve()
    started = []
    with in_a_power_cycle(site, lambda: started.append(site.start(waves=[1, "100%"]))):
        as_documented(site, BACK_UP, "Temporal")
    with in_a_power_cycle(site, lambda: None, "pod-02-c01"):
        restore(site, "Temporal")
    assert site.wait(started[0]).code == 0
    site.assert_clean()


def test_recover_powers_on_a_tray_that_is_off_under_our_hold_unless_it_leaks(make_site):
    faults = {"pod-01-c03": "powered_off", "pod-02-c03": "leak_once_off"}
    site = make_site(2, faults=faults).load().serve()
    assert site.roll_out(limits={"failed_devices": "100%"}).code == 4
    found = site("recover", "--yes", "--wait", "--json")
    assert (found.json["out_of_date"], found.json["powered_off"]) == (None, sorted(faults))
    assert (found.code, site.record["powered_off"]) == (4, ["pod-02-c03"])
    site.assert_clean(["pod-02-c03"])


def restore_with_the_job_stopped(site, lose_temporal):
    """The one job may pause, so it is stopped until its own pods are back."""
    as_documented(site.load().serve(), BACK_UP)
    with in_a_power_cycle(site, lambda: site.start(training={"allow_pause": True})):
        restore(site, lose_temporal=lose_temporal)
    found = site("recover", "--yes", "--wait", "--json")
    assert (found.code, len(found.json["replicas"]), found.json["assumed"]) == (0, 1, [])
    site.assert_clean()


@pytest.mark.parametrize("lose_temporal", [False, True])
def test_a_job_that_we_stopped_in_slurm_is_started_again(make_slurm, make_site, lose_temporal):
    slurm = make_slurm(["pod-01-c01"])
    site = make_site(1, profile=ONE_TRAY + PATIENT, speed=300, has_scheduler=False)
    site.couple(slurm, kind="slurm", command_prefix=slurm.prefix)
    slurm.submit("--comment=rollout:movable signal=none restart=0s", "--wrap", "sleep 999")
    until(slurm.busy_nodes)
    restore_with_the_job_stopped(site, lose_temporal)
    assert slurm.run("squeue", "-h", "-O", "State,RestartCnt").split() == ["RUNNING", "1"]
    assert "No reservations" in slurm.run("scontrol", "show", "reservation")


def test_a_job_that_we_suspended_in_kubernetes_is_started_again(make_kubernetes, make_site):
    cluster = make_kubernetes(["pod-01-c01"])
    site = make_site(1, profile=ONE_TRAY + PATIENT, speed=300, has_scheduler=False)
    site.couple(cluster, kind="kubernetes", kubeconfig=str(cluster.kubeconfig))
    cluster.create(workload("Job", "j", 1, 4, MOVABLE))
    until(cluster.busy_nodes)
    restore_with_the_job_stopped(site, lose_temporal=True)
    status = cluster.call("GET", "/apis/batch/v1/namespaces/default/jobs/j")["status"]
    assert (status["active"], status.get("failed", 0)) == (1, 0)
    assert cluster.node("pod-01-c01")["spec"] == {}


def test_an_excluded_tray_stays_held_and_the_site_goes_on(make_site):
    site = make_site(2).load().serve()
    as_documented(site, BACK_UP)
    site.ok("inventory", "exclude", "pod-01-c02", "--reason", "RMA")
    later = site.ok("freeze", "add", "launch", "--from", "5d", "--until", "6d")
    pin = site.ok("pin", "add", "--select", "pod=pod-02")
    assert site.roll_out("--select", "pod=pod-01").code == 4
    until(lambda: memos(site))
    restore(site)
    found = site("recover", "--yes", "--wait", "--json")
    assert (found.code, found.json["exclusions"], found.json["trays"]) == (0, ["pod-01-c02"], {})
    assert found.json["left"] == ["pod-01-c02 stays held as it is, since it is excluded."]
    assert (site.ok("freeze", "list")["freezes"], site.ok("pin", "list")["pins"]) == (
        [later],
        [pin],
    )
    site.ok("pin", "lift", "1")
    assert site.roll_out("--select", "pod=pod-02").code == 0
    site.assert_clean(["pod-01-c02"])


def test_a_pod_with_no_bundle_to_go_to_is_quarantined_and_a_later_rollout_takes_it(make_site):
    site = make_site(1, profile=ONE_TRAY + PATIENT).load().serve()
    as_documented(site, BACK_UP)
    with in_a_power_cycle(site, site.start):
        site.ok("bundle", "ban", site.files.bundle_name)
        until(lambda: site.ok("list")["rollouts"][0]["state"] == "paused")
        until(lambda: any(memo.orders.bans for memo in memos(site)))
        restore(site)
    found = site("recover", "--yes", "--wait", "--json")
    assert (found.code, "which it was getting, is banned" in found.json["left"][0]) == (4, True)
    assert [hold["recorded"] for hold in site.ok("holds")["holds"]] == [True]
    site.ok("bundle", "ban", "--lift", site.files.bundle_name)
    assert site("repair", "pod-01-c01", "--power-on", "--yes", "--wait").code == 0
    site.assert_clean()
