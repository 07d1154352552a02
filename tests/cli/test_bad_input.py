"""One clear message, exit 2, and nothing changed."""

import sqlite3
from contextlib import closing

import pytest

from sites import rollout


@pytest.fixture
def site(make_site):
    return make_site(2).load()


def everything(site):
    with closing(sqlite3.connect(site.path / "inventory.db")) as database:
        return list(database.iterdump()), sorted((site.path / "images").iterdir())


def assert_refused(site, message, *arguments):
    before = everything(site)
    result = site(*arguments)
    assert (result.code, result.out) == (2, "")
    assert message in result.err
    assert result.err.count("\n") == 1
    assert everything(site) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("plan emulated-2026.21", "Did you mean 'emulated-2026.12'?"),
        ("plan emulated-2026.12 --policy nowhere.yaml", "nowhere.yaml: No such file"),
        ("plan emulated-2026.12 --select pod=pod-9*", "matches nothing"),
        ("plan emulated-2026.12 --select rak=a", "Did you mean 'rack'?"),
        ("plan emulated-2026.12 --select pod", "write KEY=VALUE"),
        ("plan emulated-2026.12 --timeline /nowhere/t", "--timeline /nowhere/t: No such file"),
        ("start nothing --yes", "Make one with `rollout plan BUNDLE`"),
        ("status nothing --json", "No rollout has the id 'nothing'"),
        ("events nothing", "No rollout has the id"),
        ("abort nothing --yes", "No rollout has the id"),
        ("resume nothing --budget soon", "--budget: 'soon' is not a duration"),
        ("inventory import nowhere.csv", "nowhere.csv: No such file"),
        ("inventory exclude pod-01-c1", "Did you mean 'pod-01-c0"),
        ("emulate --platform clement", "Did you mean 'clemente'?"),
        ("emulate --pods 1 --fault pod-01-c01=leek", "Did you mean 'leak'?"),
        ("rollback nothing --yes", "No rollout has the id"),
        ("pod skip pod-1", "Did you mean 'pod-0"),
        ("pod retry pod-01", "not in any rollout"),
        ("pod verify pod-01", "No node of pod-01 is held"),
        ("pod handoff pod-01", "No node of pod-01 is held"),
        ("bundle ban emulated-2026.21", "Did you mean 'emulated-2026.12'?"),
        ("schedule create a --cron x --timezone Europe/Pariss", "Did you mean 'Europe/Paris'"),
        ("schedule trigger a", "Make one with `rollout schedule create`"),
        ("reliability --since yesterday", "--since: 'yesterday' is not a date and time"),
        ("worker", "Start one with `rollout serve`"),
    ],
)
def test_mistakes_on_the_command_line(site, arguments, message):
    assert_refused(site, message, *arguments.split())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("small-switch-bmc.fwpkg", "gone.fwpkg", "images[2].file: "),
        ("target: hgx", "target: hmc", "has no target 'hmc'"),
        ("- small\n", "- smal\n", ":4: images[0].platforms: unknown 'smal'"),
        ("kind: switch", "kind: power", "power device has no target 'bmc'"),
        ("kind: switch\n  target: bmc", "kind: switch\n  target: nvos", "ids begin with `nvos:`"),
        ("images:", "order: {compute: [hmc]}\nimages:", "order.compute: no target is 'hmc'"),
        ("images:", "extends: older\nimages:", "no bundle is named 'older'"),
        ("target: hgx", "target: hgx\n  sha256: " + "0" * 64, "Fetch it again"),
        ("images:", "rollback_to: older\nimages:", "no bundle is named 'older'"),
        ("2026.09", "2026.12", "bundles never change"),
    ],
)
def test_mistakes_in_a_manifest(site, old, new, message):
    manifest = site.files.earlier_bundle
    manifest.write_text(manifest.read_text().replace(old, new, 1))
    assert_refused(site, message, "bundle", "add", manifest)


@pytest.mark.both_ways
def test_start_with_no_server(site):
    assert_refused(site, "Start one with `rollout serve`", "start", site.plan()["id"], "--yes")


@pytest.mark.both_ways
def test_start_with_a_damaged_image_until_the_bundle_is_added_again(site):
    plan = site.plan()["id"]
    next((site.path / "images").iterdir()).write_bytes(b"damaged")
    assert_refused(site, "has changed in the store", "start", plan, "--yes")
    site.ok("bundle", "add", site.files.bundle)
    assert "No server" in site("start", plan, "--yes").err


@pytest.mark.both_ways
def test_planning_needs_the_scheduler_or_a_jobs_file(site):
    site.scheduler.answers = False
    assert_refused(site, "or plan with --jobs", "plan", site.files.bundle_name)
    jobs = site.path / "jobs.yaml"
    jobs.write_text("jobs: [{name: a, movable: true, replicas: [{name: r, pods: [pod-2]}]}]")
    assert_refused(site, "Did you mean 'pod-02'?", "plan", site.files.bundle_name, "--jobs", jobs)
    jobs.write_text(jobs.read_text().replace("pod-2", "pod-02"))
    good = jobs.read_text()
    for extra, message in (("nodes: [pod-02-c1]", "Did you mean"), ("gpus: 800", "have only 72")):
        jobs.write_text(good.replace("pods:", f"{extra}, pods:"))
        assert_refused(site, message, "plan", site.files.bundle_name, "--jobs", jobs)
    jobs.write_text(good)
    timeline = site.path / "timeline.jsonl"
    assert site.plan("--jobs", jobs, "--timeline", timeline)["forecast"]["moves"] == {"swap": 1}
    assert '"event": "replica_stop"' in timeline.read_text()
    assert site.record["counts"] == {}


def test_there_is_no_default_scheduler(site):
    (site.path / "site.yaml").write_text("")
    assert_refused(site, "no scheduler is set", "plan", site.files.bundle_name)


def test_the_emulator_never_overwrites_a_real_sites_settings(tmp_path):
    (tmp_path / "site.yaml").write_text("scheduler: {kind: none}")
    assert "home of another site" in rollout(tmp_path, "emulate").err
    assert (tmp_path / "site.yaml").read_text() == "scheduler: {kind: none}"


@pytest.mark.parametrize(
    ("written", "text", "message"),
    [
        ("{file}", "{}", "write KIND=FILE"),
        ("tray={file}", "{}", "unknown kind"),
        ("compute={file}", "{\n,", "capture.json:2: not valid JSON"),
        ("compute={file}", "[1]", "it should map each URI to its reply"),
        ("compute={file}", '{"/redfish/v1": {}}', "it shows no firmware to upgrade"),
        ("compute={file}.missing", "{}", "No such file"),
    ],
)
def test_a_capture_that_cant_be_played(tmp_path, written, text, message):
    (file := tmp_path / "capture.json").write_text(text)
    result = rollout(tmp_path / "home", "emulate", "--capture", written.format(file=file))
    assert (result.code, message in result.err) == (2, True), result
    assert not (tmp_path / "home").exists()
