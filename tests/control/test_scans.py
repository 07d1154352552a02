"""What a scan concludes about baselines and replaced trays, and what converging would then do."""

import pytest

from rollout.emulator.faults import Fault
from rollout.emulator.firmware import NEW as NEW_RELEASE
from rollout.emulator.firmware import OLD as OLD_RELEASE

from sites import ONE_TRAY

OLD, NEW = "emulated-2026.09", "emulated-2026.12"
TRAY = "pod-01-c02"


def scan(site):
    return site("inventory", "scan", "--json").json


def baselines(site):
    return {device["pod"]: device["baseline"] for device in site.ok("inventory", "list")["devices"]}


def replace(site, name, release=OLD_RELEASE):
    site.do(lambda: site.emulated.replace(name, release))


def flash_by_hand(site, name, release):
    serial = site.devices[name].serial
    replace(site, name, release)
    site.devices[name].serial = serial


def test_a_pod_gets_the_bundle_that_it_runs_whichever_came_first(make_site):
    site = make_site(1, profile=ONE_TRAY).load()
    scan(site)
    assert baselines(site) == {"pod-01": None}
    site.ok("bundle", "add", site.files.earlier_bundle)
    assert baselines(site) == {"pod-01": OLD}
    flash_by_hand(site, "pod-01-c01", NEW_RELEASE)
    scan(site)
    assert baselines(site) == {"pod-01": NEW}


@pytest.mark.parametrize("tls", [False, True])
def test_an_unlisted_tray_is_unknown_held_and_left_for_a_person(make_site, tls):
    site = make_site(1, tls=tls).load_both()
    replace(site, TRAY)
    found = scan(site)
    assert list(found["failed"]) == list(found["held"]) == list(site.record["holds"]) == [TRAY]
    assert site.ok("inventory", "drift")["not_scanned"] == [TRAY]
    assert [hold["rollout"] for hold in site.ok("holds")["holds"]] == [None]
    would = site.ok("converge", "--dry-run")
    assert would["repairs"] == []
    assert "rollout repair" in would["needs_a_person"][TRAY]


def test_an_accepted_tray_never_changes_its_pods_baseline(make_site):
    site = make_site(2, profile=ONE_TRAY, tls=True).load_both()
    site.configure(accept_new_serials=True)
    replace(site, "pod-01-c01", NEW_RELEASE)
    replace(site, "pod-02-c01")
    assert scan(site)["failed"] == {}
    assert baselines(site) == {"pod-01": OLD, "pod-02": OLD}
    assert sorted(site.record["holds"]) == ["pod-01-c01", "pod-02-c01"]
    would = site.ok("converge", "--dry-run")
    assert [step["devices"] for step in would["repairs"]] == [["pod-02-c01"]]
    assert "is newer than" in would["needs_a_person"]["pod-01-c01"]


def test_a_new_tray_that_refuses_our_login_is_held_too(make_site):
    site = make_site(1, profile=ONE_TRAY, tls=True).load_both()
    site.configure(accept_new_serials=True)
    replace(site, "pod-01-c01")
    site.devices["pod-01-c01"].add_fault(Fault.OTHER_PASSWORD)
    assert "seems to be replaced" in scan(site)["held"]["pod-01-c01"]


def test_swapped_addresses_are_not_taken_for_replacements(make_site):
    site = make_site(1).load_both()
    site.configure(accept_new_serials=True)
    one, other = site.devices[TRAY], site.devices["pod-01-c03"]
    one.serial, other.serial = other.serial, one.serial
    assert "serial number of pod-01-c03" in scan(site)["failed"][TRAY]


def test_a_tray_flashed_by_hand_is_held_and_a_switch_holds_its_whole_pod(make_site):
    site = make_site(2).load_both()
    flash_by_hand(site, TRAY, NEW_RELEASE)
    replace(site, "pod-02-s01")
    assert sorted(scan(site)["held"]) == [TRAY, "pod-02-s01"]
    assert sorted(site.record["holds"]) == [TRAY, *(f"pod-02-c0{n}" for n in range(1, 10))]


def test_a_whole_fleet_of_new_certificates_holds_nothing(make_site):
    site = make_site(1, tls=True).load_both()
    for name in site.devices:
        site.do(lambda name=name: site.emulated.listeners.change_identity(name))
    assert "none was held" in scan(site)["warnings"][0]
    assert not site.record["holds"]


def test_converging_leaves_alone_what_it_must(make_site):
    site = make_site(4, profile=ONE_TRAY)
    flash_by_hand(site, "pod-04-c01", NEW_RELEASE)
    site.load_both().ok("target", "set", NEW)
    site.ok("target", "set", OLD, "--select", "pod=pod-04")
    site.ok("pin", "add", "--select", "pod=pod-02")
    site.ok("freeze", "add", "launch", "--until", "1d", "--select", "pod=pod-03")
    logged = site.ok("log")
    would = site.ok("converge", "--dry-run")
    assert [(step["bundle"], step["pods"]) for step in would["rollouts"]] == [(NEW, ["pod-01"])]
    assert "pinned" in would["waiting"]["pod-02"]
    assert "freeze launch" in would["waiting"]["pod-03"]
    assert "is newer than" in would["needs_a_person"]["pod-04"]
    assert site.ok("log") == logged

    site.ok("bundle", "ban", NEW)
    would = site.ok("converge", "--dry-run")
    assert would["rollouts"] == []
    assert "banned" in would["needs_a_person"]["pod-01"]


def test_a_version_of_unknown_direction_is_replaced_only_if_it_was_ours(make_site):
    site = make_site(2, profile=ONE_TRAY).load_both()
    site.devices["pod-02-c01"].parts["FW_BMC_0"].active.version = "from-the-factory"
    site.devices["pod-02-c01"].add_fault(Fault.NO_SLOTS)  # so it shows no stamps either
    scan(site)
    site.ok("target", "set", NEW)
    would = site.ok("converge", "--dry-run")
    assert [step["pods"] for step in would["rollouts"]] == [["pod-01"]]
    assert "from-the-factory is in no earlier target" in would["needs_a_person"]["pod-02"]


def test_no_tray_is_repaired_past_a_switch_that_is_unverified_or_newer(make_site):
    site = make_site(2).load_both()
    replace(site, TRAY)
    replace(site, "pod-01-s01", NEW_RELEASE)
    scan(site)
    assert "until its switch pod-01-s01 is verified" in site("repair", TRAY, "--yes").err

    site.configure(accept_new_serials=True)
    replace(site, "pod-02-c01")
    for switch in ("pod-02-s01", "pod-02-s02"):
        flash_by_hand(site, switch, NEW_RELEASE)
    scan(site)
    would = site.ok("converge", "--dry-run")
    assert would["repairs"] == []
    assert "waits for its pod's switch" in would["waiting"][TRAY]
    assert "is newer than" in would["needs_a_person"]["pod-02-c01"]
