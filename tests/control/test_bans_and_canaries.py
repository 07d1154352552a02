"""Interruptions on record, bans, the way back, and what a schedule would try."""

from datetime import datetime, timedelta

import pytest

from rollout.clock import Clock, utc_now
from rollout.control.operations import canary_runs, lifecycle
from rollout.db.command_log import Operator
from rollout.db.database import Database
from rollout.db.tables import ScheduleRow
from rollout.files.home import Home
from rollout.model.jobs import Snapshot
from rollout.model.plan import Plan
from rollout.model.policy import Policy

from driving import drive_each_pod
from sites import ONE_TRAY

pytestmark = pytest.mark.usefixtures("each_database")

OLD, NEW = "emulated-2026.09", "emulated-2026.12"


@pytest.fixture
def site(make_site):
    return make_site(3, profile=ONE_TRAY).load_both()


def imported(site, text, *options):
    (site.path / "seen").write_text(text)
    return site("interruptions", "import", site.path / "seen", "--json", *options)


def like(site, manifest, name, change=lambda document: None):
    site.edit(manifest, lambda document: (document.update(name=name), change(document)))
    site.ok("bundle", "add", manifest)


def test_csv_and_json_lines_give_the_same_record_and_a_repeat_adds_nothing(site):
    csv = "Time;Node;id\n2026-01-01 07:00;pod-01-c01;7\n2026-01-11T12:00:00Z;pod-02-c01;\n"
    assert imported(site, csv, "--timezone", "America/New_York").json["imported"] == 2
    lines = '{"id": 7, "time": "2026-01-01T13:00+01:00", "pod": "pod-01"}\n'
    assert imported(site, lines).json == {"imported": 0, "known": 1}
    (rate,) = site.ok("reliability")["bundles"]
    assert (rate["bundle"], rate["interruptions"]) == (None, 2)
    assert rate["gpu_hours"] == 3 * 4 * 240 * site.emulated.speed
    assert site.ok("reliability", "--since", "2026-01-06")["bundles"][0]["interruptions"] == 1


def test_an_import_names_every_bad_line_and_takes_none(site):
    rows = [
        "time,pod",
        "2026-01-01,pod-01",
        "1/2/26,pod-01",
        "2026-01-01,pod-1",
        "2999-01-01,pod-01",
    ]
    result = imported(
        site, "\n".join([*rows, "2025-11-02 01:30,pod-01"]), "--timezone", "America/New_York"
    )
    problems = [
        ":3: '1/2/26' doesn't show which number is the year",
        ":4: the inventory has no pod",
        "future",
        "clock change",
    ]
    assert (result.code, [each in result.err for each in problems]) == (2, [True] * 4)
    assert site.ok("interruptions", "list")["interruptions"] == []


def test_a_ban_stops_plans_starts_and_bundles_that_extend_it_until_it_is_lifted(site):
    plan = site.plan()["id"]
    site.ok("bundle", "promote", NEW)
    like(site, site.files.bundle, "patched", lambda document: document.update(extends=NEW))
    site.ok("bundle", "ban", NEW, "--reason", "CVE")
    for command in (("start", plan, "--yes"), ("plan", "patched"), ("bundle", "promote", NEW)):
        assert ": CVE)" in site(*command).err
    assert site.ok("bundle", "ban", "--lift", NEW)["status"] == "promoted"
    assert site.plan(bundle="patched")["pods"] == 3


def test_the_plan_says_why_there_is_no_way_back(make_site):
    site = make_site(1, profile=ONE_TRAY).load()
    site.ok("inventory", "scan")
    like(site, site.files.earlier_bundle, "half", lambda document: document["images"].pop())
    like(site, site.files.bundle, "next", lambda document: document.update(rollback_to="half"))
    plan = site.plan(bundle="next", on_failure="rollback")
    assert "half has no compute image for hgx" in plan["rollback"]["reason"]
    assert "not possible" in plan["warnings"][0]


def test_what_a_banned_bundle_staged_is_written_over_and_not_armed(site):
    plan = Plan.model_validate(site.plan())
    with Database.open(Home(site.path).database_url).write() as session:
        lifecycle.start(session, plan, Clock(site.emulated.speed), Operator("test"))
    for part in site.devices["pod-01-c01"].parts.values():
        if part.family.target:
            part.inactive.version, part.inactive.state = part.family.version(1), "Staged"
    site.ok("bundle", "ban", NEW)
    for image in site.files.bundle.parent.glob("*.fwpkg"):  # the same versions, built again
        image.write_bytes(image.read_bytes()[:-1] + b"\0")
    like(site, site.files.bundle, "respun")
    assert (
        drive_each_pod(site, "--select", "pod=pod-01", bundle="respun")["pod-01"]["state"]
        == "upgraded"
    )
    assert site.record["counts"]["writes"] == 2


@pytest.fixture
def session(site):
    database = Database.open(Home(site.path).database_url)
    with database.write() as writing:
        row = ScheduleRow(name="s", cron="", timezone="UTC", window=60, policy={}, selectors=[])
        writing.add(row)
    return database.write


def test_a_schedule_takes_the_newest_candidate_and_none_that_a_promoted_one_replaced(site, session):
    def choice():
        with session() as each:
            return canary_runs.bundle_to_try(each, "s", utc_now(), Policy())

    like(site, site.files.bundle, "newer")
    assert choice() == "newer"
    site.ok("bundle", "ban", "newer")
    assert choice() == NEW
    site.ok("bundle", "promote", NEW)
    with pytest.raises(canary_runs.NoCanaryRunError, match="no candidate"):
        choice()


def test_a_schedule_does_not_run_again_when_the_clocks_go_back(session):
    first = datetime.fromisoformat("2094-11-07T01:30:01-04:00")
    with session() as each:
        row = canary_runs.find_schedule(each, "s")
        row.cron, row.timezone = "30 1 * * *", "America/New_York"
        assert canary_runs.bundle_to_try(each, "s", first, Policy())
        with pytest.raises(canary_runs.NoCanaryRunError, match="clocks went back"):
            canary_runs.bundle_to_try(each, "s", first + timedelta(hours=1), Policy())


def test_a_schedule_never_goes_back_to_a_bundle_older_than_what_pods_run(site, session):
    drive_each_pod(site)
    with session() as each, pytest.raises(canary_runs.NoCanaryRunError, match="no candidate"):
        canary_runs.bundle_to_try(each, "s", utc_now(), Policy())


def test_a_run_that_is_late_or_outside_its_windows_does_not_begin(session):
    with session() as each:
        with pytest.raises(canary_runs.NoCanaryRunError, match="over 1m late"):
            canary_runs.bundle_to_try(each, "s", utc_now() - timedelta(seconds=61), Policy())
        hour = (utc_now().hour + 6) % 23
        window = {"from": f"{hour}:00", "to": f"{hour + 1}:00"}
        canary_runs.find_schedule(each, "s").policy = {"windows": [window]}
        with pytest.raises(canary_runs.NoCanaryRunError, match="windows"):
            canary_runs.bundle_to_try(each, "s", utc_now(), Policy())


def test_a_schedule_keeps_its_pods_and_leaves_them_to_a_rollout_that_has_them(site, session):
    def trial():
        with session() as each:
            return canary_runs.plan_canary_run(each, "s", NEW, Snapshot.of([]), Home(site.path))

    assert trial().canary_pods == ["pod-01"]
    with session() as each:
        canary_runs.find_schedule(each, "s").canary_pods = ["pod-03"]
    assert [wave.pods for wave in trial().plan.waves] == [["pod-03"]]
    other = Plan.model_validate(site.plan("--select", "pod=pod-03"))
    with session() as each:
        lifecycle.start(each, other, Clock(), Operator("test"))
    with pytest.raises(canary_runs.NoCanaryRunError, match="another rollout has"):
        trial()


def test_a_candidate_is_tried_although_the_fleets_older_bundle_was_added_after_it(make_site):
    site = make_site(1, profile=ONE_TRAY).load().load_both()
    with Database.open(Home(site.path).database_url).write() as each:
        each.add(ScheduleRow(name="s", cron="", timezone="UTC", window=60, policy={}, selectors=[]))
        assert canary_runs.bundle_to_try(each, "s", utc_now(), Policy()) == NEW
