"""Downgrades, fixes, floors and stepping stones, on emulated devices."""

import pytest
from upgrade_paths import add_bundle, bmc_releases, install

from rollout.emulator.firmware import FIX, NEW, OLD, RELEASE_NAMES

from driving import drive_each_pod
from sites import ONE_TRAY

EARLIER, LATER, THE_FIX = RELEASE_NAMES


def assert_on(site, release, pods):
    site.emulated.target = release
    assert {pod["state"] for pod in pods.values()} == {"upgraded"}, pods
    assert (site.record["off_target"], site.record["violations"]) == ([], [])


def assert_untouched(site, pod, why):
    assert (pod["state"], why in pod["reason"], pod["alarm"]) == ("blocked", True, None), pod
    assert (set(site.record["counts"]), site.events(site.id, "pod_drained")) == ({"requests"}, [])


def test_a_planned_downgrade_is_forced_and_keeps_a_fix_that_one_tray_has(make_site):
    site = make_site(2, profile=ONE_TRAY)
    install(site, NEW)
    bmc = site.devices["pod-02-c01"].parts["FW_BMC_0"]
    bmc.active.version, bmc.active.stamp = bmc.family.version(FIX), FIX
    site.load_both().ok("bundle", "add", site.files.fix)
    assert_on(site, OLD, drive_each_pod(site, bundle=EARLIER, stage_while_running=True))
    assert bmc_releases(site) == [OLD, FIX]
    assert site.plan(bundle=EARLIER)["pods"] == 0


def test_a_downgrade_that_no_scan_showed_is_caught_by_the_check(make_site):
    site = make_site(1, profile=ONE_TRAY).load_both()
    install(site, 7)
    assert_untouched(site, drive_each_pod(site)["pod-01"], "start with --allow-downgrade")
    assert "FW_BMC_0 would go back" in site.plan()["downgrade"]


def test_a_refusal_as_older_is_not_put_down_to_the_firmware(make_site):
    site = make_site(1, profile=ONE_TRAY, faults={"pod-01-c01": "no_slots"}).load()
    install(site, 7)
    pod = drive_each_pod(site)["pod-01"]
    assert (pod["state"], pod["causes"]["pod-01-c01"], pod["alarm"]) == ("blocked", "site", None)


def test_a_floor_that_was_raised_since_the_scan_is_caught_by_the_check(make_site):
    site = make_site(1, profile=ONE_TRAY)
    tray = site.devices["pod-01-c01"]
    tray.security_floor = OLD
    site.load_both()
    install(site, NEW)
    site.ok("inventory", "scan")
    tray.security_floor = NEW
    pod = drive_each_pod(site, bundle=EARLIER)["pod-01"]
    assert_untouched(site, pod, "takes nothing below security version 1")


def test_a_refusal_below_a_floor_that_could_not_be_foreseen_blames_no_firmware(make_site):
    site = make_site(1, profile=ONE_TRAY)
    install(site, NEW)
    site.devices["pod-01-c01"].security_floor = NEW
    pod = drive_each_pod(site.load_both(), bundle=EARLIER)["pod-01"]
    assert "Security version check failed" in pod["reason"]
    assert (pod["causes"]["pod-01-c01"], bmc_releases(site)) == ("site", [NEW])


@pytest.mark.slow
def test_pods_at_different_starting_points_each_take_their_own_path(make_site):
    site = make_site(3, profile=ONE_TRAY)
    install(site, NEW, "pod-02-c01")
    install(site, 4, "pod-03-c01")
    add_bundle(site.load(), "middle", 3, requires=(LATER, NEW))
    last = add_bundle(site, "last", 5, requires=("middle", 3))
    assert_on(site, 5, drive_each_pod(site, bundle=last, stage_while_running=True))
    assert site.record["counts"]["power_cycles"] == 3 + 2 + 1
    assert len(site.events(site.id, "pod_drained")) == 3
    history = site.ok("inventory", "history", "pod-01-c01")["history"]
    versions = [each["version"] for each in history if each["component"] == "FW_BMC_0"]
    assert versions == ["GB3-2509-02.0", *(f"GB3-2612-01.0{r}" for r in ("", "-r3", "-r5"))]


@pytest.mark.slow
def test_a_stepping_stone_for_a_whole_rack(make_site):
    profile = "extends: clemente\ncompute_trays: 1\nswitch_trays: 1\ngpus_needed: 4\n"
    site = make_site(1, profile=profile, whole_rack=True, shelves=1).load()
    last = add_bundle(site, "last", 3, requires=(LATER, NEW))
    assert_on(site, 3, drive_each_pod(site, bundle=last))
    assert site.record["counts"]["power_cycles"] == 2 * 2
