"""Faults at the site blame no bundle and stop no job, and a bad bundle is still caught."""

import re
import sqlite3
from contextlib import closing

import pytest
from aiohttp import web

from rollout.emulator.faults import Fault

from fleets import job
from sites import ONE_TRAY, REPAIR_SPEED, states, until

pytestmark = pytest.mark.slow

ONE_AT_A_TIME = {"waves": [1, "100%"], "limits": {"pods_out": 1}}


def site_fault(site, rollout_id):
    return until(lambda: site.status(rollout_id)["site_fault"])


def test_no_replica_is_stopped_while_the_bmcs_are_cut_off_and_it_goes_on_afterwards(make_site):
    site = make_site(3, [job("a", "pod-02"), job("b", "pod-03")], profile=ONE_TRAY).load().serve()
    with site.restarts_held("pod-01-c01"):  # so that the others are staged, and wait for the spare
        rollout_id = site.start()
        until(lambda: len(site.events(rollout_id, "pod_staged")) == 3)
        site.do(lambda: site.emulated.cut_off(["pod-02-c01", "pod-03-c01"]))
    assert "BMC network" in site_fault(site, rollout_id)
    status = site.status(rollout_id)
    assert (status["state"], status["hours_left"]) == ("running", None)
    assert site.record["counts"].get("replica_stops", 0) == 0
    assert "admits nothing" in site("doctor").out
    site.do(lambda: site.emulated.cut_off(site.devices, False))
    assert site.wait(rollout_id).code == 0
    assert site.record["stopped_for_nothing"] == []
    site.assert_clean()


def test_no_deadline_runs_while_the_network_is_down_in_a_power_cycle(make_site):
    site = make_site(2).load_both().serve()
    rollout_id = site.start(**ONE_AT_A_TIME, on_failure="rollback")
    until(lambda: site.record["powered_off"])
    with site.bmcs_cut_off():
        site_fault(site, rollout_id)
        began = site.status(rollout_id)["hours"]
        until(lambda: site.status(rollout_id)["hours"] > began + 6)  # past every deadline
        assert "Powered off" in site("status", rollout_id).out
    assert (site.wait(rollout_id).code, site.standing()) == (0, "candidate")
    site.assert_clean()


def test_an_abort_does_not_wait_for_the_network(make_site):
    site = make_site(2, profile=ONE_TRAY).load().serve()
    with site.bmcs_cut_off():
        rollout_id = site.start()
        site_fault(site, rollout_id)
        assert site("abort", rollout_id, "--yes", "--wait", "--json").json["state"] == "aborted"
    site.assert_as_it_was()


def test_a_bundle_that_kills_every_trays_bmc_is_banned_at_the_first_pod(make_site):
    faults = {f"pod-01-c0{n}": "never_returns" for n in range(1, 10)}
    site = make_site(2, faults=faults).load().serve()
    result = site.roll_out(**ONE_AT_A_TIME)
    assert (states(result)["pod-01"], site.standing()) == ("quarantined", "banned")
    assert set(result.json["pods"]["pod-01"]["causes"].values()) == {"firmware"}
    assert site.events(result.json["id"], "site_fault") == []


def test_a_server_that_dies_alone_is_the_firmwares_fault(make_site):
    site = make_site(2, faults={"pod-01-c01": "never_returns"}, profile=ONE_TRAY).load().serve()
    result = site.roll_out(**ONE_AT_A_TIME)
    assert result.json["pods"]["pod-01"]["causes"]["pod-01-c01"] == "firmware"
    assert site.standing() == "banned"


def test_a_whole_rack_that_is_silent_after_its_upgrade_pauses_and_bans_nothing(make_site):
    site = make_site(2).load_both()
    for name in site.devices_of("pod-01"):
        site.devices[name].add_fault(Fault.NEVER_RETURNS)
    site.devices["pod-01-c09"].add_fault(Fault.UNREACHABLE)  # which is no control, being dead
    result = site.serve().roll_out(**ONE_AT_A_TIME, on_failure="rollback")
    assert (result.code, states(result)) == (3, {"pod-01": "quarantined", "pod-02": "pending"})
    assert (site.standing(), result.json["rollback"]) == ("candidate", None)
    assert result.json["pods"]["pod-01"]["causes"]["pod-01"] == "site"


def scheduler_is_away(site):
    site.scheduler.answers = False
    yield
    site.scheduler.answers = True


def database_takes_no_write(site):
    with closing(sqlite3.connect(site.path / "inventory.db", timeout=60)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


def server_is_dead(site):
    site.stop_server()
    yield
    site.serve()


@pytest.mark.parametrize("outage", [scheduler_is_away, database_takes_no_write, server_is_dead])
def test_an_outage_that_breaches_the_budget_pauses_and_bans_nothing(make_site, outage):
    site = make_site(2, profile=ONE_TRAY, speed=REPAIR_SPEED).load_both().serve()
    rollout_id = site.start(**ONE_AT_A_TIME, budget={"p90": "90m"}, on_failure="rollback")
    until(lambda: site.record["powered_off"])
    for _ in outage(site):
        until(lambda: site.status(rollout_id)["pods"]["pod-01"]["minutes"] > 95)
    until(lambda: site.status(rollout_id)["pods"]["pod-01"]["state"] == "upgraded")
    result = site.wait(rollout_id)
    assert (result.code, site.standing(), result.json["rollback"]) == (3, "candidate", None)
    assert "the bundle is not banned" in result.json["reason"]
    assert "pod-01-c01" not in result.json["reason"]
    assert result.json["pods"]["pod-01"]["minutes"] > 95
    assert site("resume", rollout_id, "--yes", "--wait", "--reason", "an outage").code == 0
    if outage is database_takes_no_write:  # a lease that was granted late is still good
        actions = [(e["device"], e["action"]) for e in site.events(rollout_id, "device_action")]
        assert len(actions) == len(set(actions))
    site.assert_clean()


def test_trays_that_were_left_behind_do_not_ban_the_bundle_when_it_is_run_again(make_site):
    faults = {"pod-01-c03": "writes_nothing", "pod-02-c03": "writes_nothing"}
    site = make_site(2, faults=faults).load().serve()
    assert site.roll_out(limits={"failed_devices": "100%"}).code == 4
    again = site.roll_out()
    assert (again.code, site.standing()) == (4, "candidate")
    assert again.json["pods"]["pod-01"]["causes"] == {"pod-01-c03": "device"}


def test_a_tray_that_we_left_off_is_shown_as_off_and_is_ours_to_power_on(make_site):
    site = make_site(1, faults={"pod-01-c03": "refuses_cycle"}, speed=REPAIR_SPEED).load().serve()
    first = site.roll_out().json
    assert first["pods"]["pod-01"]["powered_off"] == site.record["powered_off"] == ["pod-01-c03"]
    assert [hold["powered_off"] for hold in site.ok("holds")["holds"]] == [True]
    for view in (("status", first["id"]), ("status", first["id"], "--pod", "pod-01"), ("holds",)):
        assert re.search("[Pp]owered (it )?off", site(*view).out)

    site.devices["pod-01-c03"].faults.clear()
    assert first["next"][0] == "rollout repair pod-01-c03"
    assert site("repair", "pod-01-c03", "--yes", "--wait").code == 0
    pod = site.status(first["id"])["pods"]["pod-01"]
    assert (pod["state"], pod["failed_devices"], pod["powered_off"]) == ("upgraded", {}, [])
    site.assert_clean()


def test_a_wrong_password_locks_no_account_and_the_right_one_resumes_the_rollout(make_site):
    site = make_site(2, profile=ONE_TRAY).load().serve()
    right = site.emulated.password
    (site.path / "secret").write_text("wrong")
    site.configure(bmc={"password_file": "secret"})
    for _ in range(5):
        assert (site("doctor").code, site("inventory", "scan").code) == (1, 4)
        site("inventory", "probe", "pod-01-c01")
    assert site.record["counts"]["bad_logins"] == 4
    site("inventory", "scan", "--retry-logins")
    assert site.record["counts"]["bad_logins"] == 6

    result = site.roll_out()
    assert (result.code, site.standing()) == (3, "candidate")
    (site.path / "secret").write_text(right)
    until(lambda: site.status(result.json["id"])["state"] == "complete")
    site.assert_clean()


def test_an_outage_with_no_other_pod_to_ask_bans_nothing(make_site):
    site = make_site(2, profile=ONE_TRAY).load().serve()
    with site.restarts_held() as restarts:
        rollout_id = site.start()
        until(lambda: len(site.do(lambda: restarts)) == 2)
        site.do(lambda: site.emulated.cut_off(site.devices))
    assert (site.wait(rollout_id).code, site.standing()) == (3, "candidate")


@pytest.mark.parametrize(("code", "standing"), [(255, "banned"), (127, "candidate")])
def test_a_health_command_that_stops_working_after_the_write_stops_it(make_site, code, standing):
    site = make_site(2).load()
    works_once = f'[ "$0" != pod-01-c03 ] || mkdir "$0" 2>/dev/null || exit {code}'
    site.configure(health={"gpus": {"command": ["sh", "-c", works_once, "{device}"]}})
    result = site.serve().roll_out(waves=[1, "100%"], limits={"failed_devices": 0})
    assert (result.code, states(result)) == (3, {"pod-01": "degraded", "pod-02": "pending"})
    assert site.standing() == standing


def test_a_hold_that_the_scheduler_keeps_refusing_gives_the_replica_back(make_site):
    site = make_site(2, [job("big", "pod-01", "pod-02", min_replicas=1)], profile=ONE_TRAY)
    accept = site.scheduler._hold

    def refuse_maintenance(body):
        if not body["holder"].endswith("/reserved"):
            raise web.HTTPForbidden
        accept(body)

    site.scheduler._hold = refuse_maintenance
    pod = site.load().serve().roll_out("--select", "pod=pod-01").json["pods"]["pod-01"]
    assert (pod["state"], pod["causes"]) == ("blocked", {"pod-01": "site"})
    site.assert_as_it_was()
