"""Downgrades, fixes that must stay, and stepping stones, through the real commands."""

import pytest
from upgrade_paths import add_bundle, bmc_releases, install

from rollout.emulator.firmware import FIX, NEW, OLD, RELEASE_NAMES

from fleets import job
from sites import ONE_TRAY, PATIENT, REPAIR_SPEED, states, until

pytestmark = pytest.mark.slow

EARLIER, LATER, THE_FIX = RELEASE_NAMES


def test_a_bundle_added_after_a_fix_replaces_it_only_if_it_is_newer(make_site):
    site = make_site(1, profile=ONE_TRAY)
    site.ok("inventory", "import", site.files.inventory)
    for manifest in (site.files.earlier_bundle, site.files.fix):
        site.ok("bundle", "add", manifest)
    assert site.serve().roll_out(bundle=THE_FIX).code == 0

    site.ok("bundle", "add", site.files.bundle)
    assert (site.roll_out().code, bmc_releases(site), site.standing()) == (0, [FIX], "candidate")
    assert "fixes_undone" not in site.record["counts"]
    site.assert_clean()

    assert (site.roll_out(bundle=add_bundle(site, "newer", 3)).code, bmc_releases(site)) == (0, [3])
    assert site.ok("inventory", "drift")["off_baseline"] == []
    assert f"undoes the fix {THE_FIX}" in site.plan()["downgrade"]


def test_a_downgrade_needs_the_flag_and_then_works_and_bans_nothing(make_site):
    site = make_site(2, [job("gang", "pod-02")], profile=ONE_TRAY).load_both().serve()
    assert site.roll_out().code == 0
    plan = site.plan(bundle=EARLIER)["id"]
    refused = site("start", plan, "--yes")
    assert (refused.code, "--allow-downgrade" in refused.err) == (2, True)
    assert site("start", plan, "--yes", "--allow-downgrade", "--wait").code == 0
    assert (bmc_releases(site), site.standing(EARLIER)) == ([OLD, OLD], "candidate")
    assert site.ok("inventory", "drift")["off_baseline"] == []
    site.assert_as_it_was()

    # No scan has seen this, so only the check can.
    stops, plan = site.record["counts"]["replica_stops"], site.plan()["id"]
    site.do(lambda: install(site, 7))
    blocked = site("start", plan, "--yes", "--wait", "--json")
    assert (set(states(blocked).values()), site.standing()) == ({"blocked"}, "candidate")
    assert site.record["counts"]["replica_stops"] == stops


def test_a_path_is_walked_in_one_outage_though_the_worker_dies_in_each_power_cycle(make_site):
    site = make_site(1, profile=ONE_TRAY + PATIENT).load()
    last = add_bundle(site, "last", 3, requires=(LATER, NEW))
    for cycles in (1, 2):
        with site.restarts_held():
            site.serve()
            if cycles == 1:
                rollout_id = site.start(bundle=last)
            until(lambda cycles=cycles: site.record["counts"].get("power_cycles") == cycles)
            site.stop_server()
    assert site.serve().wait(rollout_id).code == 0
    site.emulated.target = 3
    site.assert_clean()
    counts = site.record["counts"]
    assert (counts["writes"], counts["power_cycles"]) == (4, 2)
    assert len(site.events(rollout_id, "pod_out")) == 1


def test_a_replaced_tray_is_repaired_through_the_stone_to_its_pods_bundle_and_fix(make_site):
    site = make_site(1, profile=ONE_TRAY, speed=REPAIR_SPEED * 2).load()
    install(site, 3)
    last = add_bundle(site, "last", 3, requires=(LATER, NEW))
    fix = add_bundle(site, "fix", 4, fixes=last)
    site.serve().ok("inventory", "scan")
    assert [site.roll_out(bundle=name).code for name in (last, fix)] == [0, 0]
    site.do(lambda: site.emulated.replace("pod-01-c01", OLD))
    site("repair", "pod-01-c01", "--yes", "--wait")
    site.emulated.target = 3
    site.assert_clean()
    assert (bmc_releases(site), site.record["counts"]["power_cycles"]) == ([4], 2)
