"""Who runs what, what has drifted, and what is not known."""

from datetime import timedelta

import pytest
from sqlalchemy import delete, update

from rollout.clock import utc_now
from rollout.db.database import Database
from rollout.db.tables import ComponentRow, DeviceRow
from rollout.emulator.firmware import FIX, NEW, OLD, RELEASE_NAMES
from rollout.files.home import Home

from sites import ONE_TRAY

OLD_BMC = "GB3-2509-02.0"
TWO_TRAYS = "extends: clemente\ncompute_trays: 2\nswitch_trays: 1\ngpus_needed: 8\n"


@pytest.fixture
def site(make_site):
    return make_site(2, profile=TWO_TRAYS).load_both()


def in_sql(site, statement):
    with Database.open(Home(site.path).database_url).write() as session:
        session.execute(statement)


def versions(site, *options):
    return site.ok("inventory", "versions", *options)


def running(site, *options):
    return {
        (v["component"], v["version"]): v["devices"] for v in versions(site, *options)["versions"]
    }


def checked(site, *options):
    return site("inventory", "drift", "--check", *options)


@pytest.mark.usefixtures("each_database")
def test_a_replaced_tray_is_unknown_until_it_is_read(site):
    assert (checked(site).code, checked(site).out) == (0, "No drift, as of the last scan.\n")
    before = utc_now().isoformat()
    site.do(lambda: site.emulated.replace("pod-01-c02", 1))
    site("inventory", "scan")
    between = utc_now().isoformat()

    drift = checked(site)
    assert (drift.code, site("inventory", "drift").code) == (4, 0)
    assert "No drift" not in drift.out
    assert "pod-01-c02  other hardware answers in its slot" in drift.out
    nobody = versions(site, "--version", "no-such")
    assert (nobody["versions"], list(nobody["unknown"])) == ([], ["pod-01-c02"])
    said = site("inventory", "versions", "--version", "no-such").out
    assert "0 of 6 devices seen with no-such, and 1 unknown, which may run it." in said

    site.ok("inventory", "replace", "pod-01-c02")
    assert checked(site, "--json").json["unknown"] == {"pod-01-c02": "replaced, and not read since"}
    site("inventory", "scan")
    drift = checked(site, "--json").json
    assert (drift["unknown"], drift["replaced"]) == ({}, ["pod-01-c02"])
    for moment, unknown in ((before, []), (between, ["pod-01-c02"])):
        then = versions(site, "--as-of", moment, "--version", OLD_BMC)
        assert list(then["unknown"]) == unknown
        assert then["versions"][0]["count"] == 4 - len(unknown)


@pytest.mark.both_ways
def test_who_ran_a_version_then_and_who_runs_it_now(site):
    before = utc_now().isoformat()
    site.devices["pod-02-c01"].parts["FW_BMC_0"].active.version = "[red]1.10\x1b"
    site("inventory", "scan")
    asked = ("--component", "fw_bmc_*", "--version", OLD_BMC.lower())
    rest = ["pod-01-c01", "pod-01-c02", "pod-02-c02"]
    assert running(site, *asked) == {("FW_BMC_0", OLD_BMC): rest}
    assert len(running(site, *asked, "--as-of", before)["FW_BMC_0", OLD_BMC]) == 4
    assert running(site, "--component", "manager:*")["manager:BMC_0", OLD_BMC] == rest
    assert "[red]1.10\\x1b" in site("inventory", "versions").out
    assert (
        site("inventory", "versions", "--as-of", "2020-01-01").out == "The inventory was empty.\n"
    )
    for bad in (("--as-of", "soon"), ("--version", " "), ("--select", "device=no-such")):
        refused = site("inventory", "versions", *bad)
        assert (refused.code, bad[0] in refused.err) == (2, True)


def test_a_device_that_shows_no_version_is_unknown_unless_it_has_no_such_part(site):
    gpu = ComponentRow.name.like("HGX_FW_GPU_%")
    in_sql(site, delete(ComponentRow).where(gpu).filter_by(device="pod-01-c01"))
    in_sql(
        site, update(ComponentRow).where(gpu).filter_by(device="pod-02-c01").values(version=None)
    )
    for options in ((), ("--component", "HGX_FW_GPU_0")):
        assert list(versions(site, *options)["unknown"]) == ["pod-01-c01", "pod-02-c01"]
    alone = ("--component", "HGX_FW_GPU_0", "--select", "device=pod-01-c01")
    assert list(versions(site, *alone)["unknown"]) == ["pod-01-c01"]
    assert versions(site, "--component", "FW_BMC_0")["unknown"] == {}
    assert len(versions(site, "--component", "FW_BCM_0")["unknown"]) == 6


@pytest.mark.both_ways
def test_an_old_reading_is_named(site):
    long_ago = utc_now() - timedelta(days=40, hours=1)
    in_sql(site, update(DeviceRow).filter_by(name="pod-02-s01").values(scanned_at=long_ago))
    assert versions(site)["oldest_read"] == {"device": "pod-02-s01", "at": long_ago.isoformat()}
    for command in ("versions", "drift"):
        assert "that of pod-02-s01, 40d ago" in site("inventory", command).out
        assert "40d" not in site("inventory", command, "--select", "pod!=pod-02").out


def test_drift_compares_with_the_targets_of_pods_that_are_not_pinned(site):
    site.ok("bundle", "add", site.files.fix)
    site.ok("target", "set", RELEASE_NAMES[OLD])
    assert checked(site).code == 0
    site.ok("target", "set", RELEASE_NAMES[NEW])
    site.ok("target", "set", RELEASE_NAMES[FIX])
    site.ok("pin", "add", "--select", "pod=pod-02", "--reason", "a benchmark")
    drift = checked(site, "--json")
    assert (drift.code, drift.json["off_baseline"]) == (4, [])
    assert {each["pod"] for each in drift.json["off_target"]} == {"pod-01"}
    of_tray = {e["component"]: e for e in drift.json["off_target"] if e["device"] == "pod-01-c01"}
    assert of_tray["FW_BMC_0"].items() >= {"version": OLD_BMC, "direction": "up"}.items()
    assert of_tray["FW_BMC_0"]["target"] == RELEASE_NAMES[FIX]
    assert of_tray["HGX_FW_GPU_0"]["target"] == RELEASE_NAMES[NEW]
    assert f"Differs from the target {RELEASE_NAMES[NEW]}" in checked(site).out
    assert checked(site, "--select", "pod=pod-02").code == 0
    assert checked(site, RELEASE_NAMES[OLD]).code == 0


def test_a_pod_with_nothing_to_compare_with_is_not_called_clean(make_site):
    site = make_site(1, profile=ONE_TRAY).load()
    site.ok("inventory", "scan")
    drift = checked(site, "--json")
    assert (drift.code, drift.json["not_compared"]) == (4, ["pod-01"])


def test_an_empty_slot_runs_nothing(site):
    site.ok("inventory", "retire", "pod-01-c02", "--yes")
    assert (checked(site).code, versions(site)["devices"]) == (0, 5)
    assert checked(site, "--json").json["not_scanned"] == ["pod-01-c02"]


def test_selectors_narrow_to_devices(site):
    chosen = ("--select", "device=*-c0?", "--select", "device!=*-c02", "--select", "pod!=pod-02")
    for command in ("list", "export"):
        found = site.ok("inventory", command, *chosen)["devices"]
        assert [device["name"] for device in found] == ["pod-01-c01"]
    assert set(map(tuple, running(site, *chosen).values())) == {("pod-01-c01",)}
    drift = site.ok("inventory", "drift", RELEASE_NAMES[NEW], *chosen)
    assert {each["device"] for each in drift["off_baseline"]} == {"pod-01-c01"}

    refused = site("inventory", "retire", "--select", "device!=pod-01-c01", "--yes")
    assert (refused.code, "would retire everything else" in refused.err) == (2, True)
    retired = site.ok("inventory", "retire", *chosen, "--yes")
    assert (retired["emptied"], retired["removed"]) == (["pod-01-c01"], [])


@pytest.mark.both_ways
def test_a_plans_report_has_its_versions_as_text(site):
    site.devices["pod-02-c01"].parts["FW_BMC_0"].active.version = "<b>1.10"
    site("inventory", "scan")
    site.ok("report", site.plan()["id"], "--html", site.path / "plan.html")
    page = (site.path / "plan.html").read_text()
    assert f"FW_BMC_0</td><td>{OLD_BMC}</td><td>GB3-2612-01.0</td>" in page
    assert "<td>&lt;b&gt;1.10</td>" in page
