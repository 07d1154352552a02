"""`rollout status` with no id, the fleet's metrics and the command log. None needs Temporal."""

import io
import shlex
from datetime import UTC, datetime, timedelta
from importlib.metadata import version

import pytest
from prometheus_client import CollectorRegistry
from rich.console import Console
from sqlalchemy import update

from rollout.clock import Clock, utc_now
from rollout.control.operations import lifecycle
from rollout.control.operations.converging import outcome_of
from rollout.control.state import transitions, workers
from rollout.control.state.rollout import RolloutRecord
from rollout.db.command_log import Operator
from rollout.db.database import Database
from rollout.db.tables import CommandRow, DeviceRow, PodRow, ScheduleRow
from rollout.emulator.firmware import NEW, OLD, RELEASE_NAMES
from rollout.files.home import Home
from rollout.model.documents.directives import Convergence
from rollout.model.documents.fleet import FleetStatus
from rollout.model.plan import Plan
from rollout.model.states import PauseCause
from rollout.queries.fleet import fleet_status
from rollout.report.fleet import fleet_view
from workflows.worker.metrics import _FromSql

from sites import ONE_TRAY, rollout

NASTY = '[red]"x"\n\x1b[2J'
SCHEDULE = {"cron": "0 2 * * *", "timezone": "UTC", "window": 60, "policy": {}, "selectors": []}


@pytest.fixture
def site(make_site):
    return make_site(4, profile=ONE_TRAY).load_both()


def writing(site):
    return Database.open(Home(site.path).database_url).write()


def attention(site):
    return {a["kind"]: (a["subjects"], a["command"]) for a in site.ok("status")["attention"]}


def begin(site, *arguments):
    plan = Plan.model_validate(site.plan(*arguments))
    with writing(site) as session:
        lifecycle.start(session, plan, Clock(), Operator("ada"))
    return plan.id


def test_an_empty_home_and_flags_that_need_an_id(tmp_path):
    assert "The inventory is empty" in rollout(tmp_path, "status").out
    assert rollout(tmp_path, "status", "--json").json["pods"] == 0
    for flag in (["--watch"], ["--wait"], ["--pod", "p"]):
        refused = rollout(tmp_path, "status", *flag)
        assert (refused.code, f"{flag[0]} needs a rollout's id" in refused.err) == (2, True)
    assert rollout(tmp_path, "--version").out == f"rollout {version('rollout')}\n"


@pytest.mark.usefixtures("each_database")
def test_targets_pins_and_freezes_in_the_status_and_the_metrics(site):
    assert "nothing needs a person" in site("status").out
    site.ok("target", "set", RELEASE_NAMES[OLD])
    site.ok("target", "set", RELEASE_NAMES[NEW], "--select", "pod=pod-0[12]")
    site.ok("pin", "add", "--select", "pod=pod-02", "--reason", NASTY)
    site.ok("freeze", "add", "launch", "--from", "1d", "--until", "2d", "--reason", "CHG-1")
    site.ok("inventory", "replace", "pod-04-c01")
    with writing(site) as session:
        hour_ago = utc_now() - timedelta(hours=1)
        session.execute(update(DeviceRow).filter_by(name="pod-03-c01").values(scanned_at=hour_ago))

    status = site.ok("status")
    assert status["baselines"][0]["layers"] == [RELEASE_NAMES[OLD]]
    states = ("on_target", "off_target", "unknown", "pinned")
    assert [[target[state] for state in states] for target in status["targets"]] == [
        [["pod-03"], [], ["pod-04"], []],
        [[], ["pod-01"], [], ["pod-02"]],
    ]
    assert attention(site)["off_target"] == (["pod-01"], "rollout converge")
    text = site("status").out
    assert "0 of 2 pods on it, 1 off, 1 pinned" in text
    assert "1h old (pod-03-c01)" in text
    assert "launch, from " in text
    assert '[red]"x"\\n\\x1b[2J' in text

    registry = CollectorRegistry()
    registry.register(_FromSql(Database.open(Home(site.path).database_url)))
    names = ("devices", "devices_off_target", "devices_off_baseline", "devices_unknown")
    *counts, age = (
        registry.get_sample_value(f"rollout_{name}", {"fabric": "hall-1"})
        for name in (*names, "scan_age_seconds")
    )
    assert (counts, age >= 3600) == ([4, 1, 0, 1], True)


def test_what_needs_a_person_comes_with_a_command_that_runs(site):
    rollout_id = begin(site, "--select", "pod=pod-01")
    site.ok("target", "set", RELEASE_NAMES[OLD])
    site.do(lambda: site.emulated.replace("pod-02-c01", 1))
    site.devices["pod-04-c01"].parts["FW_BMC_0"].active.version = "by hand"
    site("inventory", "scan")
    site.ok("inventory", "replace", "pod-03-c01")
    site.ok("bundle", "ban", RELEASE_NAMES[OLD])
    site("halt")
    with writing(site) as session:
        session.get_one(PodRow, "pod-01").quarantined_by = rollout_id
        for name, outcome in (("bad", "it could not begin: no"), ("good", "nothing was tried: x")):
            session.add(ScheduleRow(name=name, **SCHEDULE, last_outcome=outcome))
    pods = [f"pod-0{n}" for n in range(1, 5)]
    found = attention(site)
    assert found == {
        "halt": (["everything"], "rollout halt --lift"),
        "stalled": ([rollout_id], "rollout serve"),
        "banned_target": ([RELEASE_NAMES[OLD]], "rollout target clear 1"),
        "banned_bundle": (pods, f"rollout bundle show {RELEASE_NAMES[OLD]}"),
        "schedule": (["bad"], "rollout schedule trigger bad"),
        "quarantined": (["pod-01"], f"rollout status {rollout_id} --pod pod-01"),
        "other_hardware": (["pod-02-c01"], "rollout repair pod-02-c01"),
        "replaced": (["pod-03-c01"], "rollout repair pod-03-c01"),
        "off_baseline": (["pod-04-c01"], "rollout inventory drift"),
    }
    for kind in ("halt", "banned_target", "banned_bundle", "quarantined", "off_baseline"):
        assert site(*shlex.split(found[kind][1])[1:]).code == 0
    assert not {"halt", "banned_target"} & attention(site).keys()


def test_a_paused_rollout_and_one_that_waits_for_approval(site):
    ids = [begin(site, "--select", f"pod=pod-0{n}") for n in (1, 2, 3)]
    with writing(site) as session:
        transitions.pause(RolloutRecord(session, ids[0]), PauseCause.APPROVAL, "wave 1 is done")
        transitions.pause(RolloutRecord(session, ids[1]), PauseCause.GATE, "it failed")
        workers.report(session, "w", [], None)
        status = fleet_status(session)
    assert [each.id for each in status.rollouts] == ids
    assert [(item.kind, item.command) for item in status.attention] == [
        ("approval", f"rollout approve {ids[0]}"),
        ("paused", f"rollout status {ids[1]}"),
    ]


def test_a_pod_off_target_needs_nobody_while_a_rollout_or_a_schedule_has_it(site):
    site.ok("target", "set", RELEASE_NAMES[NEW])
    begin(site, "--select", "pod=pod-01")
    site.ok("freeze", "add", "now", "--until", "1d", "--select", "pod=pod-02", "--reason", "why")
    assert attention(site)["off_target"][0] == ["pod-03", "pod-04"]
    outcome = outcome_of(Convergence(needs_a_person={"pod-03": "it would be a downgrade"}))
    with writing(site) as session:
        session.add(ScheduleRow(name="hourly", **SCHEDULE, converges=True, last_outcome=outcome))
    assert "off_target" not in attention(site)
    assert attention(site)["schedule"] == (["hourly"], "rollout converge --dry-run")


def test_a_crowded_status_fits_one_screen(site):
    site.ok("target", "set", RELEASE_NAMES[NEW])
    site.ok("pin", "add", "--select", "pod=pod-02", "--reason", "why " * 200)
    site.ok("freeze", "add", "launch", "--until", "2d", "--reason", "CHG-1")
    begin(site, "--select", "pod=pod-01")
    status = site.ok("status")
    status["attention"][0]["subjects"] *= 2000
    many = {key: value * 50 for key, value in status.items() if isinstance(value, list)}

    def drawn(fits_screen):
        console = Console(file=io.StringIO(), width=80 if fits_screen else 400, height=24)
        console.print(fleet_view(FleetStatus.model_validate(status | many), fits_screen))
        return console.file.getvalue().splitlines()

    assert (len(drawn(True)) < 24, len(drawn(False)) <= 40) == (True, True)
    labels = {line[:10].strip() for line in drawn(True)}
    assert {"Fleet", "Runs", "Target", "Pin", "Freeze", "Rollout", "Attention"} <= labels
    assert "rollout serve" in "".join(drawn(True))


@pytest.mark.usefixtures("each_database")
def test_the_log_is_filtered(tmp_path):
    logged = [
        ("ana", "inventory scan", "all"),
        ("schedule nightly", "inventory retire", "c01 c02"),
        ("ana", "halt", "everything"),
        ("bo", "halt --lift", "100%"),
    ]
    with Database.open(Home(tmp_path).database_url).write() as session:
        for day, (by, command, subject) in enumerate(logged, start=1):
            at = datetime(2026, 3, day, 12, tzinfo=UTC)
            session.add(CommandRow(at=at, actor=by, command=command, subject=subject))

    def days(*options):
        found = rollout(tmp_path, "log", *options, "--json").json["commands"]
        return [int(each["at"][8:10]) for each in found]

    assert (days(), days("--limit", 2), days("--limit", 9)) == ([1, 2, 3, 4], [3, 4], [1, 2, 3, 4])
    assert (days("--by", "ana"), days("--by", "schedule *"), days("--by", "an")) == (
        [1, 3],
        [2],
        [],
    )
    assert (days("--command", "inventory"), days("--command", "halt --lift")) == ([1, 2], [4])
    assert (days("--subject", "c02"), days("--subject", "%")) == ([2], [])
    assert days("--since", "2026-03-02", "--until", "2026-03-03") == [2, 3]
    assert days("--command", "inventory", "--limit", 1) == [2]
    for bad in (("--limit", 0), ("--since", "soon"), ("--since", "1d", "--until", "2d")):
        refused = rollout(tmp_path, "log", *bad)
        assert (refused.code, bad[0] in refused.err) == (2, True)
