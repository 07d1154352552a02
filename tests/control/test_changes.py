"""What a plan says that it changes, and which bundles can be removed."""

import pytest
from sqlalchemy import select
from upgrade_paths import add_bundle, install

from rollout.clock import Clock, utc_now
from rollout.control.operations import lifecycle
from rollout.control.plans import plans
from rollout.db.command_log import Operator
from rollout.db.database import Database
from rollout.db.tables import BundleRow, PodRow, RolloutRow, TargetRow
from rollout.emulator.firmware import FIX, NEW, OLD, RELEASE_NAMES
from rollout.files.home import Home
from rollout.inventory.bundles import catalogue, set_layers
from rollout.model.jobs import Snapshot
from rollout.model.policy import Policy
from rollout.model.states import Purpose

from sites import ONE_TRAY

EARLIER, LATER, THE_FIX = RELEASE_NAMES
TRAY_AND_SWITCH = "extends: clemente\ncompute_trays: 1\nswitch_trays: 1\ngpus_needed: 4\n"


def writing(site):
    return Database.open(Home(site.path).database_url).write()


def bmc_changes(plan):
    changes = (each for each in plan["changes"] if each["component"] == "FW_BMC_0")
    return [(each["from"], each["devices"], each["direction"]) for each in changes]


def test_a_plan_counts_each_change_and_takes_its_direction_from_devices_or_packages(make_site):
    site = make_site(4, profile=ONE_TRAY, faults={"pod-04-c01": "no_slots"}).load()
    assert bmc_changes(site.plan()) == [(None, 4, "unknown")]
    install(site, 7, "pod-03-c01")
    install(site, 8, "pod-04-c01")
    site.ok("inventory", "scan")
    plan = site.plan()
    assert plan["changes"][0] == {
        "component": "FW_BMC_0",
        "from": "GB3-2509-02.0",
        "to": "GB3-2612-01.0",
        "devices": 2,
        "direction": "up",
    }
    later = [("GB3-2612-01.0-r7", 1, "down"), ("GB3-2612-01.0-r8", 1, "unknown")]
    assert bmc_changes(plan)[1:] == later
    assert "on pod-03-c01, FW_BMC_0 would go back" in plan["downgrade"]
    assert site.plan("--select", "pod=pod-04")["downgrade"] is None
    site.scheduler.holds["pod-03-c01"] = "technician"
    assert site.plan()["downgrade"] is None
    site.scheduler.holds.clear()

    add_bundle(site, "eight", 8)
    assert bmc_changes(site.plan())[2] == ("GB3-2612-01.0-r8", 1, "down")
    shown = " ".join(site("plan", LATER).out.split())
    assert "FW_BMC_0 GB3-2509-02.0 GB3-2612-01.0 2 up" in shown
    assert "`start` needs --allow-downgrade" in shown


def test_a_canary_run_leaves_out_a_pod_that_it_would_downgrade(make_site):
    site = make_site(2, profile=ONE_TRAY)
    install(site, 7, "pod-02-c01")
    site.load_both()
    with writing(site) as session:
        inputs = (Policy(), ["pod-01", "pod-02"], Snapshot.of([]), Home(site.path), Purpose.TRIAL)
        request = plans.gather(session, LATER, *inputs)
    assert (list(request.unfit), request.downgrade) == (["pod-02"], None)


def test_a_bundle_that_an_earlier_release_stored_gets_its_stamps_from_the_store(make_site):
    site = make_site(1, profile=ONE_TRAY, faults={"pod-01-c01": "no_slots"}).load_both()
    with writing(site) as session:
        for row in session.scalars(select(BundleRow)):
            row.manifest = {
                k: v for k, v in row.manifest.items() if k not in ("stamps", "requires")
            }
    assert bmc_changes(site.plan()) == [("GB3-2509-02.0", 1, "up")]
    assert "was already added" in site("bundle", "add", site.files.bundle).out
    with writing(site) as session:
        known = catalogue(session)
    assert known.stamps.of(known.bundles[EARLIER].images[0], "FW_BMC_0") == OLD


def test_a_pod_with_a_fix_and_no_baseline_keeps_the_fix_and_can_be_rolled_back(make_site):
    site = make_site(1, profile=ONE_TRAY)
    install(site, FIX)
    for manifest in (site.files.earlier_bundle, site.files.fix):
        site.ok("bundle", "add", manifest)
    site.load().ok("inventory", "scan")
    plan = site.plan()
    assert (bmc_changes(plan), plan["downgrade"], plan["rollback"]["to"]) == ([], None, [EARLIER])
    assert f"The fix {THE_FIX} stays on 1 device" in plan["warnings"][0]
    assert bmc_changes(site.plan(bundle=add_bundle(site, "newer", 3))) == [
        ("GB3-2612-01.1", 1, "up")
    ]


@pytest.mark.parametrize(("allows", "needs_flag"), [("", False), ("false", True)])
def test_a_switch_goes_down_without_the_flag_unless_its_profile_says(make_site, allows, needs_flag):
    site = make_site(1, profile=TRAY_AND_SWITCH + f"switch:\n  allows_downgrades: {allows}\n")
    install(site, NEW, "pod-01-s01")
    plan = site.load_both().plan(bundle=EARLIER)
    assert {change["direction"] for change in plan["changes"]} == {"down"}
    assert bool(plan["downgrade"]) == needs_flag


@pytest.mark.usefixtures("each_database")
def test_a_security_floor_rules_out_a_rollback_and_blocks_a_downgrade(make_site):
    site = make_site(2, profile=ONE_TRAY)
    install(site, NEW)
    for device in site.devices.values():
        device.security_floor = NEW
    site.load_both()
    next_one = add_bundle(site, "next", 3)
    assert site.plan(bundle=next_one)["rollback"]["to"] == [LATER]
    unsure = site.plan(bundle=EARLIER)
    assert (unsure["blocked"], "may be below a security floor" in unsure["warnings"][0]) == (
        [],
        True,
    )

    install(site, OLD, "pod-02-c01")  # its floor has been raised above what it runs
    site.ok("inventory", "scan")
    rollback = site.plan(bundle=next_one)["rollback"]
    floor = "FW_BMC_0 takes nothing below security version 1, and GB3-2509-02.0 has 0"
    assert (rollback["possible"], floor in rollback["reason"]) == (False, True)
    assert "even when it is forced" in " ".join(site("plan", next_one).out.split())
    [blocked] = site.plan(bundle=EARLIER)["blocked"]
    assert (blocked["pod"], floor in blocked["reason"]) == ("pod-01", True)


def test_a_plan_shows_and_prices_each_pods_path_and_a_banned_stone_blocks(make_site):
    site = make_site(3, profile=ONE_TRAY)
    install(site, NEW, "pod-02-c01", "pod-03-c01")
    last = add_bundle(site.load_both(), "last", 3, requires=(LATER, NEW))
    assert f"Requires {LATER}" in " ".join(site("bundle", "show", last).out.split())
    plan = site.plan(bundle=last, stage_while_running=False)
    assert plan["paths"] == [
        {"via": [], "pods": ["pod-02", "pod-03"]},
        {"via": [LATER], "pods": ["pod-01"]},
    ]
    assert f"pod-01: through {LATER}, in one outage" in site("plan", last).out
    direct = site.plan("--select", "pod=pod-02", bundle=last, stage_while_running=False)
    p90, direct_p90 = (each["forecast"]["pod_p90_minutes"] for each in (plan, direct))
    assert 1.7 * direct_p90 < p90 < 2.2 * direct_p90

    site.ok("bundle", "ban", LATER)
    [blocked] = site.plan(bundle=last)["blocked"]
    assert (blocked["pod"], f"{LATER} is banned" in blocked["reason"]) == ("pod-01", True)


def test_requires_must_name_an_added_bundle_for_the_same_pods(make_site):
    site = make_site(1, profile=ONE_TRAY)
    site.edit(site.files.bundle, lambda bundle: bundle.update(requires=EARLIER))
    refused = site("bundle", "add", site.files.bundle)
    assert (refused.code, "requires: no bundle is named" in refused.err) == (2, True)
    elsewhere = {"platforms": "catalina"}
    site.edit(site.files.earlier_bundle, lambda b: [i.update(elsewhere) for i in b["images"]])
    site.ok("bundle", "add", site.files.earlier_bundle)
    assert "has images only for catalina" in site("bundle", "add", site.files.bundle).err


@pytest.mark.usefixtures("each_database")
def test_a_bundle_that_was_never_used_can_be_removed_with_its_plans_and_own_images(make_site):
    site = make_site(1, profile=ONE_TRAY).load()
    plan = site.plan()["id"]
    site.edit(site.files.bundle, lambda b: b.update(name="part", images=b["images"][:1]))
    [shared] = site.ok("bundle", "add", site.files.bundle)["images"]
    assert site.ok("bundle", "remove", LATER, "--reason", "a typo")["plans"] == [plan]
    assert [path.name for path in (site.path / "images").iterdir()] == [shared["sha256"]]
    assert [bundle["name"] for bundle in site.ok("bundle", "list")["bundles"]] == ["part"]
    assert "a typo" in site("log").out
    assert "No bundle is named" in site("bundle", "remove", LATER).err


def test_a_bundle_that_anything_refers_to_cannot_be_removed(make_site):
    site = make_site(1, profile=ONE_TRAY).load_both()
    plan = site.plan()["id"]
    for release, name in enumerate(("then", "now", "aim", "stone", "back"), start=3):
        add_bundle(site, name, release)
    add_bundle(site, "beyond", 9, requires=("stone", 6))
    with writing(site) as session:
        lifecycle.start(session, plans.find_plan(session, plan), Clock(), Operator("test"))
        session.get(RolloutRow, plan).rollback_to = "back"
        for layer in ("then", "now"):
            set_layers(session, session.get(PodRow, "pod-01"), [layer])
        session.add(TargetRow(bundle="aim", selectors=[], author="ana", created_at=utc_now()))
    stored = set((site.path / "images").iterdir())
    for name, why in {
        LATER: f"rollout {plan} used it",
        "back": f"the way back for rollout {plan}",
        "then": "was once the firmware of pod-01",
        "now": "is the firmware of pod-01",
        "aim": "a target, set by ana",
        "stone": "the manifest of beyond names it",
    }.items():
        refused = site("bundle", "remove", name)
        assert (refused.code, why in refused.err) == (2, True), name
    assert set((site.path / "images").iterdir()) == stored
