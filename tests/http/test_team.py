"""Several people, with different tokens, at one site."""

import hashlib
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest import mock

import pytest
import yaml

from rollout import Unauthenticated, connect
from rollout.emulator.faults import Fault
from rollout.files.home import Home
from rollout.http.routes import ROUTES
from rollout.service.roles import Principal

from fleets import job
from sites import ONE_TRAY, rollout, until, web_server

pytestmark = pytest.mark.slow

NEW = "emulated-2026.12"


def person(site, name, role, *fabrics):
    """Return a function that runs a command as this person, from a machine with no home."""
    limits = [f"--fabric={fabric}" for fabric in fabrics]
    token = site.ok("token", "create", name, "--role", role, *limits)["token"]

    def run(*arguments):
        with site.api.from_a_laptop(token):
            return rollout(site.path.with_name("laptop"), *arguments, "--json")

    run.token = token
    return run


def refused(result, why):
    assert (result.code, why in result.err) == (2, True), result


def test_a_token_for_one_fabric_changes_nothing_outside_it(team):
    lead, root = person(team, "lead", "admin", "hall-1"), person(team, "everywhere", "admin")
    fabric_of = {d["pod"]: d["fabric"] for d in team.ok("inventory", "list")["devices"]}
    ours, theirs = (min(p for p in fabric_of if fabric_of[p] == f) for f in ("hall-1", "hall-2"))
    other = "--select=fabric=hall-2"
    plan = root("plan", NEW, other).json["id"]
    root("freeze", "add", "x", "--from=1d", "--until=2d", other)
    root("schedule", "create", "x", "--cron=0 2 1 1 *", other)
    root("pin", "add", other)
    root("target", "set", NEW, other)
    before = team.ok("log")["commands"]

    names = {"rollout_id": plan, "pod": theirs, "device": f"{theirs}-c01", "name": "x"}
    file, select = {"name": "f", "sha256": hashlib.sha256().hexdigest()}, ["fabric=hall-2"]
    team.api(lead.token, "PUT", f"/v1/files/{file['sha256']}", data=b"")
    bodies = {
        "inventory.import_file": {"source": file},
        "inventory.probe": {"device": names["device"]},
        "inventory.retire": {"names": [f"{ours}-c01", names["device"]]},
        "pods.repair_many": {"devices": [f"{ours}-c01", names["device"]]},
        "bundles.add": {"manifest": file},
        "interruptions.import_file": {"file": file},
        "plans.create": {"bundle": NEW},
        "rollouts.start": {"plan": plan},
        "rollouts.resume": {"revision": 1},
        "rollouts.approve": {"revision": 1},
        "targets.set": {"bundle": NEW},
        "pins.add": {"select": select},
        "freezes.add": {"name": "y", "until": "2999-01-01T00:00Z", "select": select},
        "schedules.create": {"name": "y", "cron": "0 2 * * *"},
        "tokens.create": {"name": "wider", "role": "admin"},
    }
    changes = [r for r in ROUTES if not r.only_reads and r.action != "system.doctor"]
    for route in (route for route in changes if not route.action.startswith("jobs.")):
        path, body = route.path.format_map(names), bodies.get(route.action, {})
        reply = team.api(lead.token, "POST", path, json=body)
        assert (reply.status_code, "limited to hall-1" in reply.text) == (403, True), route
    added = team.ok("log")["commands"][len(before) :]
    assert {(each["by"], each["command"].split()[0]) for each in added} == {("lead", "refused")}

    refused(lead("pin", "add", "--select=fabric=*-1"), "added later")
    refused(lead("inventory", "replace", f"{ours}-c01", "--bmc=127.0.0.1:1"), "whole site")
    refused(lead("inventory", "list", f"--select=pod={theirs}"), "pods in hall-2")
    refused(lead("report", plan, "--html", team.path / "r.html"), "pods in hall-2")
    assert {d["fabric"] for d in lead("inventory", "list").json["devices"]} == {"hall-1"}
    assert lead("plan", NEW, "--select=fabric=hall-1").json["pods"] == 2
    assert lead("pin", "add", f"--select=pod={ours}").code == 0
    assert lead("pin", "lift", f"--select=pod={ours}").code == 0
    for undo in (("pin", "lift"), ("target", "clear"), ("schedule", "delete", "x")):
        assert root(*undo).code == 0


def test_a_token_for_one_fabric_sees_and_frees_only_its_jobs(make_site, start_api):
    site = make_site(2, profile=ONE_TRAY, fabrics=2).load()
    pods = {d["fabric"]: d["pod"] for d in site.ok("inventory", "list")["devices"]}
    for fabric, pod in pods.items():
        site.do(lambda f=fabric, p=pod: site.scheduler.submit(job(f"ns/{f}", p, movable=False)))
    site.api = start_api(site.path)
    lead = person(site, "lead", "operator", "hall-1")
    assert [each["name"] for each in lead("job", "list").json["jobs"]] == ["ns/hall-1"]
    for command in (["ready"], ["allow", "--yes", "--reason=r"], ["ready", "--lift"]):
        refused(lead("job", *command, "ns/hall-2"), "pods in hall-2")
        assert lead("job", *command, "ns/hall-1").code == 0


def test_a_looser_policy_needs_an_approver_and_a_new_probe_or_address_an_admin(team):
    operator, approver = person(team, "oz", "operator"), person(team, "avi", "approver")
    site_policy = yaml.safe_load((team.path / "site-policy.yaml").read_text())

    def plan(who, **changes):
        body = {"bundle": NEW, "policy": site_policy | changes}
        return team.api(who.token, "POST", "/v1/plans", json=body)

    assert plan(operator, limits={"pods_out": 1}).status_code == 200
    assert "budget.p90" in plan(operator, budget={"p90": "200d"}).json()["detail"]
    assert plan(approver, budget={"p90": "200d"}).status_code == 200
    probes = {"soak": "0s", "probes": [{"name": "p", "command": ["true"]}]}
    assert plan(approver, canary=probes).status_code == 403
    looser = team.policy(budget={"p90": "200d"})
    refused(operator("schedule", "create", "s", "--cron=0 2 * * *", "--policy", looser), "looser")

    asked = []

    async def listen(request):
        asked.append(request.path)

    with web_server(listen) as address:
        refused(approver("inventory", "probe", address), "needs the role admin")
    assert asked == []
    assert operator("inventory", "probe", "pod-01-c01").code == 0


def test_whoever_planned_or_started_a_rollout_cannot_pass_its_safeguards(make_site, start_api):
    site = make_site(3, platform="hgx-h100")
    policy = site.policy(waves=[1, 2, "100%"], approve_after=[1], limits={"failed_pods": 0})
    site.load_both().configure(approvals={"two_person": True}, policy=str(policy))
    site.api = start_api(site.serve().path)
    ada, bo, cy = (person(site, name, "approver") for name in ("ada", "bo", "cy"))
    operator = person(site, "oz", "operator")
    ada("freeze", "add", "launch", "--until=1d")
    planned = ada("plan", NEW).json
    plan, second_pod = planned["id"], planned["waves"][1]["pods"][0]
    site.do(lambda: site.devices[f"{second_pod}-c01"].add_fault(Fault.HEALTH_GOES_CRITICAL))
    override = ("start", plan, "--yes", "--override-freeze", "--reason=a fix")
    refused(ada(*override), f"ada planned {plan}, so someone else must override")
    refused(ada("repair", "pod-01-c01", *override[2:]), "lift the freeze")
    assert bo(*override).code == 0
    waiting = bo(*override, "--wait").json
    assert (waiting["pause_cause"], waiting["started_by"]) == ("approval", "bo")

    refused(ada("approve", plan), f"ada planned {plan}")
    refused(bo("approve", plan), f"bo started {plan}")
    refused(operator("approve", plan), "needs the role approver")
    approve, seen = f"/v1/rollouts/{plan}/approve", {"revision": waiting["revision"]}
    assert site.api(cy.token, "POST", approve, json={}).status_code == 422
    assert site.api(cy.token, "POST", approve, json=seen).status_code == 200
    assert site.api(cy.token, "POST", approve, json=seen).status_code == 409

    failed = cy("status", plan, "--wait").json
    assert failed["gates"][-1]["verdict"] == "fail"
    refused(bo("resume", plan, "--yes"), "someone else must set its failed gate aside")
    refused(operator("resume", plan, "--yes"), "needs the role approver")
    refused(cy("resume", plan), "nobody to answer")
    for verb in ("pause", "abort", "rollback"):
        stale = site.api(cy.token, "POST", f"/v1/rollouts/{plan}/{verb}", json=seen)
        assert (stale.status_code, "has changed" in stale.text) == (409, True)
    now = {"revision": failed["revision"], "reason": "one bad tray"}
    assert site.api(cy.token, "POST", f"/v1/rollouts/{plan}/resume", json=now).status_code == 200
    assert cy("status", plan, "--wait").json["state"] == "partial"
    logged = site.ok("log", "--command=refused", f"--subject={plan}")["commands"]
    assert [each["by"] for each in logged] == ["ada", "ada", "bo", "oz", "bo", "oz"]

    secrets = [each.token for each in (ada, bo, cy, operator)] + [bmc_password(site)]
    replies = [site.api(cy.token, "GET", path).content for path in readable(plan)]
    stored = [path.read_bytes() for path in site.path.rglob("*") if is_a_record(path)]
    assert any(plan.encode() in each for each in stored)
    for secret in secrets:
        assert not any(secret.encode() in each for each in [*replies, *stored])


def copy_of_bundle(site, name):
    copy = site.files.bundle.with_name(f"{name}.yaml")
    copy.write_text(yaml.safe_dump(yaml.safe_load(site.files.bundle.read_text()) | {"name": name}))
    return copy


def test_an_operator_has_no_way_around_a_gate_or_a_ban(make_site, start_api):
    site = make_site(3, platform="hgx-h100")
    policy = site.policy(waves=[1, 2, "100%"], approve_after=[2], limits={"failed_pods": 1})
    site.load_both().configure(policy=str(policy))
    site.api = start_api(site.serve().path)
    operator, approver = person(site, "oz", "operator"), person(site, "avi", "approver")
    assert operator("bundle", "add", copy_of_bundle(site, "untried")).code == 0
    planned = operator("plan", NEW).json
    plan, (_, second, third) = planned["id"], (wave["pods"][0] for wave in planned["waves"])
    site.do(lambda: site.devices[f"{second}-c01"].add_fault(Fault.HEALTH_GOES_CRITICAL))
    stopped = operator("start", plan, "--yes", "--wait").json
    assert stopped["pods"][second]["state"] == "quarantined"

    def is_set_aside():
        with closing(sqlite3.connect(site.path / "inventory.db")) as database:
            query = "SELECT accepted FROM rollout_pods WHERE pod = ?"
            return database.execute(query, [second]).fetchone() == (1,)

    assert operator("pod", "handoff", second, "--yes", "--reason=RMA").code == 0
    assert not is_set_aside()
    refused(operator("resume", plan, "--yes", "--reason=r"), "needs the role approver")
    assert approver("pod", "handoff", second, "--yes", "--reason=RMA").code == 0
    assert is_set_aside()
    refused(operator("rollback", plan, "--yes", "--to=untried"), "has never been on")

    assert operator("abort", plan, "--yes", "--wait").json["state"] == "aborted"
    approver("bundle", "ban", "--lift", NEW)
    refused(operator("pod", "retry", third, "--yes"), f"the gates ahead of {third}")
    refused(operator("rollback", plan, "--yes", "--to=untried"), "has never been on")
    refused(approver("pod", "retry", third), "nobody to answer")
    refused(approver("rollback", plan, "--to=untried"), "nobody to answer")
    refused(operator("rollback", plan, f"--to={planned['rollback']['to'][0]}"), "nobody to answer")

    assert operator("bundle", "ban", "untried", "--reason=r").code == 0
    refused(operator("bundle", "remove", "untried"), "would lift its ban")
    refused(operator("bundle", "add", copy_of_bundle(site, "renamed")), "every image of untried")
    assert approver("bundle", "remove", "untried").code == 0


def bmc_password(site):
    home = Home(site.path)
    return home.secret("bmc.password", home.site.bmc.password_env, home.site.bmc.password_file)


def readable(plan):
    names = {"rollout_id": plan, "plan_id": plan, "pod": "pod-01", "device": "pod-01-c01"}
    paths = [route.path.format_map(names | {"name": NEW}) for route in ROUTES if route.only_reads]
    return [*paths, "/", f"/rollouts/{plan}"]


def is_a_record(path):
    """The logs, our database, and Temporal's, which holds the histories."""
    return path.is_file() and (path.suffix == ".log" or ".db" in path.name)


def test_whoever_set_a_target_or_made_the_schedule_has_started_its_rollouts(make_site, start_api):
    site = make_site(2, profile=ONE_TRAY)
    policy = site.policy(waves=[1, "100%"], approve_after=[1])
    site.load_both().configure(approvals={"two_person": True}, policy=str(policy))
    site.api = start_api(site.serve().path)
    ada, bo, cy = (person(site, name, "approver") for name in ("ada", "bo", "cy"))
    ada("target", "set", NEW)
    site.ok("schedule", "create", "nightly", "--cron=0 2 1 1 *", "--converge")
    waiting = cy("schedule", "trigger", "nightly", "--wait").json
    bo("target", "set", NEW)  # which replaces hers
    refused(ada("approve", waiting["id"]), "ada set the target")
    refused(cy("approve", waiting["id"]), "cy triggered the schedule nightly")
    refused(site("approve", waiting["id"]), f"{Principal.local().name} created the schedule")
    assert bo("approve", waiting["id"], "--wait").code == 0


def test_a_wait_outlasts_a_restart_of_the_server_but_not_its_token(team, start_api):
    api, seen = start_api(team.path), []
    token, rollout_id = api.token("watcher", "viewer"), team.start()

    def watch():
        with connect(api.url, token=token) as site:
            site.rollouts.wait(rollout_id, through_pauses=True, on_status=seen.append)

    with ThreadPoolExecutor() as threads:
        watching = threads.submit(watch)
        until(lambda: seen)
        api.process.terminate()
        api.process.join()
        assert api.process.exitcode == 0
        seen.clear()
        start_api(team.path, f"--port={api.url.rpartition(':')[2]}")
        until(lambda: seen)
        team.ok("token", "revoke", "watcher")
        with pytest.raises(Unauthenticated, match="revoked"):
            watching.result(60)
    team.ok("abort", rollout_id, "--yes")
    team.wait(rollout_id)


def test_a_command_that_loses_its_token_or_its_server_says_what_it_left(team, start_api):
    api = start_api(team.path)
    token, admin = api.token("leaver", "operator"), api.token("revoker")
    rollout_id = team.start()

    def revoke(status):
        api(admin, "POST", "/v1/tokens/leaver/revoke", json={})
        return []

    with api.from_a_laptop(token):
        with mock.patch("rollout.report.status.steady_lines", revoke):
            watched = rollout(team.path, "status", rollout_id, "--watch")
        assert (watched.code, "itself is not affected" in watched.err) == (1, True), watched
        refused(rollout(team.path, "status", rollout_id, "--wait"), "revoked")
        api.process.terminate()
        api.process.join()
        refused(rollout(team.path, "halt", "--reason=r"), "Nothing was halted")
    team.ok("abort", rollout_id, "--yes")
