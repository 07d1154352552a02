"""Retiring and replacing devices, and asking what ran when."""

import pytest

from rollout import Principal
from rollout.clock import utc_now

from sites import ONE_TRAY

pytestmark = pytest.mark.usefixtures("each_database")


def now():
    return utc_now().isoformat()


def listed(site, *options):
    return {d["name"]: d for d in site.ok("inventory", "list", *options)["devices"]}


def test_what_a_serial_number_ran_and_who_changed_it(make_site):
    site = make_site(1, profile=ONE_TRAY)
    empty = now()
    site.load().ok("inventory", "scan")
    old, scanned = listed(site)["pod-01-c01"], now()
    rollout = site.serve().roll_out().json["id"]
    new, upgraded = listed(site)["pod-01-c01"], now()
    site.do(lambda: site.emulated.replace("pod-01-c01", 1))
    site.ok("inventory", "replace", "pod-01-c01")
    site.ok("inventory", "scan")

    def ran(when):
        return listed(site, "--as-of", when, "--serial", old["serial"]).get("pod-01-c01")

    assert listed(site, "--as-of", empty) == {}
    assert ran(scanned)["firmware"] == old["firmware"] != new["firmware"]
    assert ran(upgraded)["firmware"] == new["firmware"]
    change = ran(upgraded)["changes"]["FW_BMC_0"]
    assert (change["rollout"], change["changed_by"]) == (rollout, Principal.local().name)
    assert rollout in site("inventory", "list", "--as-of", upgraded, "--serial", old["serial"]).out
    assert ran(now()) is None
    today = listed(site, "--as-of", now()[:10])["pod-01-c01"]
    assert today["serial"] == listed(site)["pod-01-c01"]["serial"] != old["serial"]


def test_a_retired_pod_is_gone_but_for_its_history_and_can_come_back(make_site):
    site = make_site(2).load()
    site.ok("inventory", "scan")
    before, then = listed(site), now()
    assert site("inventory", "retire", "--select", "pod=pod-02", typed="n\n").code == 1
    assert len(site.ok("inventory", "retire", "--select", "pod=pod-02", "--yes")["removed"]) == 11
    away = now()
    assert {device["pod"] for device in listed(site).values()} == {"pod-01"}
    assert (site.plan()["pods"], site.ok("inventory", "scan")["scanned"]) == (1, 11)
    assert "pod-02" not in site("inventory", "export").out
    assert "taken out by" in site("inventory", "history", "pod-02-c01").out
    assert "is retired" in site("inventory", "exclude", "pod-02-c01").err

    assert site.ok("inventory", "import", site.files.inventory)["added"] == 11
    assert (len(listed(site)), len(listed(site, "--as-of", away))) == (22, 11)
    earlier = listed(site, "--as-of", then, "--select", "pod=pod-02")
    assert earlier["pod-02-c01"]["firmware"] == before["pod-02-c01"]["firmware"]


def test_a_retired_tray_leaves_a_slot_that_rollouts_keep_off(make_site):
    site = make_site(2).load()
    assert site.ok("inventory", "retire", "pod-01-s01", "--yes")["emptied"] == ["pod-01-s01"]
    assert site.plan()["blocked"][0]["pod"] == "pod-01"
    taken = listed(site)["pod-01-s02"]["bmc"]
    assert "belongs to" in site("inventory", "replace", "pod-01-s01", "--bmc", taken).err
    assert listed(site)["pod-01-s01"]["excluded"]
    site.ok("inventory", "replace", "pod-01-s01", "--serial", "NEW1")
    assert (listed(site)["pod-01-s01"]["serial"], site.plan()["blocked"]) == ("NEW1", [])


def test_a_sheet_from_before_a_replacement_does_not_undo_it(make_site):
    site = make_site(2, profile=ONE_TRAY).load()
    site.ok("inventory", "scan")
    stale = site.path / "stale.csv"
    site.ok("inventory", "export", stale)
    old, other = (device["serial"] for device in listed(site).values())
    assert "in 2 slots" in site("inventory", "replace", "pod-01-c01", "--serial", other).err
    site.ok("inventory", "replace", "pod-01-c01", "--serial", "NEW1")
    assert list(listed(site, "--serial", "NEW1")) == ["pod-01-c01"]
    assert f"{old} has left pod-01-c01" in site("inventory", "import", stale).err
    stale.write_text(stale.read_text().replace(old, "N/A"))
    assert site.ok("inventory", "import", stale)["unchanged"] == 2


def test_a_retired_node_that_returns_is_still_ours_to_verify(make_site):
    site = make_site(1, faults={"pod-01-c03": "transfer_failed"}).load().serve()
    site.roll_out(limits={"failed_devices": "50%"})
    names = list(listed(site))
    site.ok("inventory", "retire", *names[:2], "--yes")
    retired = site.ok("inventory", "retire", *names[2:], "--yes")
    assert (len(retired["removed"]), list(retired["holds_left"])) == (11, ["pod-01-c03"])
    assert site.ok("holds")["holds"] == []
    assert "is retired" in site("pod", "retry", "pod-01").err
    site.do(lambda: site.emulated.replace("pod-01-c03", 1))
    assert site.load().roll_out().json["state"] == "complete"
    assert site.record["holds"] == {}
