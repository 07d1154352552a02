"""Test that a missing capability stops a pod before its drain, and how devices may differ."""

import pytest
from sqlalchemy import text

from rollout.db.database import Database
from rollout.emulator.faults import Fault
from rollout.files.home import Home

from driving import drive_each_pod
from sites import ONE_TRAY

pytestmark = pytest.mark.slow
AUX = "/redfish/v1/Chassis/BMC_0/Actions/Oem/NvidiaChassis.AuxPowerReset"


def assert_blocked_before_the_drain(site, pod, *words):
    assert (pod["state"], [w for w in words if w not in pod["reason"]]) == ("blocked", [])
    assert (site.events(site.id, "pod_drained"), site.standing()) == ([], "candidate")
    assert set(site.record["counts"]) == {"requests"}


@pytest.mark.parametrize(
    ("override", "offered"),
    [
        ("cycle: {uri: /redfish/v1/Chassis/BMC_0/Actions/Unplug, reset_type: Now}", AUX),
        ("cycle: {reset_type: AuxPowerCycleForce}", f"{AUX} (AuxPowerCycle)"),
        ("system: /redfish/v1/Systems/1", "/redfish/v1/Systems/System_0"),
        ("manager: /redfish/v1/Managers/1", "/redfish/v1/Managers/BMC_0"),
        ("targets: {hgx: {uris: [/redfish/v1/Chassis/HGX]}}", "/redfish/v1/Chassis/HGX_Chassis_0"),
        ("targets: {hgx: {uris: ['name:GPU tray']}}", "FW_BMC_0"),
        ("targets: {bmc: {via: simple_update}}", "multipart at /redfish/v1/UpdateService/"),
        ("back_when: [/redfish/v1/UpdateService/FirmwareInventory/HMC]", "compute.back_when"),
    ],
)
def test_what_the_profile_names_and_the_device_lacks(make_site, override, offered):
    site = make_site(1, profile=ONE_TRAY + f"compute: {{{override}}}").load()
    assert_blocked_before_the_drain(site, drive_each_pod(site)["pod-01"], offered)
    site.ok("inventory", "scan")
    plan = site.plan()
    assert (plan["pods"], offered in plan["blocked"][0]["reason"]) == (0, True)


def test_scan_doctor_and_plan_all_name_a_missing_cycle_and_a_fixed_profile_needs_no_scan(make_site):
    wrong = ONE_TRAY + "compute: {cycle: {action: Chassis.Reset}}"
    site = make_site(1, profile=wrong).load()
    assert AUX in site("inventory", "scan").out
    devices = site("doctor", "--json").json["checks"][-1]
    assert (devices["ok"], AUX in devices["detail"]) == (False, True)
    assert site.plan()["pods"] == 0
    (site.path / "platforms" / "small.yaml").write_text(ONE_TRAY)
    assert site.plan()["pods"] == 1


def test_a_cycle_that_the_device_takes_without_listing_it_fails_at_once_and_blames_no_bundle(
    make_site,
):
    unlisted = "compute: {cycle: {uri: /redfish/v1/Oem/Unplug, reset_type: Now, unlisted: true}}"
    pod = drive_each_pod(make_site(1, profile=ONE_TRAY + unlisted).load())["pod-01"]
    assert "Its dialect or its profile doesn't fit it" in pod["alarm"]


def test_a_tray_with_nothing_new_is_checked_for_the_restart_that_its_switches_bring(make_site):
    site = make_site(1, faults={"pod-01-c01": "leak", "pod-01-c02": "leak"})
    site.edit(site.files.bundle, lambda bundle: bundle.update(images=bundle["images"][-1:]))
    assert_blocked_before_the_drain(site, drive_each_pod(site.load())["pod-01"], "coolant leak")


def test_a_tray_that_the_pod_can_spare_is_warned_of_and_blocks_nothing(make_site):
    plan = make_site(1, faults={"pod-01-c04": "no_ac_cycle"}).load_both().plan()
    assert (plan["pods"], plan["blocked"]) == (1, [])
    assert any("pod-01-c04 will be left behind" in warning for warning in plan["warnings"])


def test_plan_and_status_say_that_leaks_are_unchecked(make_site):
    site = make_site(1, profile=ONE_TRAY, faults={"pod-01-c01": "no_leak_detectors"}).load_both()
    assert "The hook before_power_on can check" in site("plan", site.files.bundle_name).out
    drive_each_pod(site)
    assert "leaks are unchecked" in site("status", site.id).out


def test_a_tray_that_we_never_touched_is_not_down_for_showing_no_boot(make_site):
    site = make_site(1, faults={"pod-01-c01": "forgot_boot"})
    site.edit(site.files.bundle, lambda bundle: bundle.update(images=bundle["images"][:1]))
    for part in site.devices["pod-01-c01"].parts.values():
        part.active.version = part.family.versions[-1]
    pod = drive_each_pod(site.load())["pod-01"]
    assert (pod["state"], pod["failed_devices"]) == ("upgraded", {})
    assert site.record["counts"]["power_cycles"] == 8


def test_like_devices_share_one_discovery_and_a_rollout_does_not_repeat_it(make_site):
    site = make_site(1).load_both()
    with Database.open(Home(site.path).database_url).read() as session:
        assert session.scalar(text("SELECT count(*) FROM discoveries")) == 2
    paths, handle = [], site.emulated._handle_device
    site.emulated._handle_device = lambda r, name: paths.append(r.path) or handle(r, name)
    assert drive_each_pod(site, stage_while_running=True)["pod-01"]["state"] == "upgraded"
    assert len(paths) > 100
    assert [path for path in paths if path.endswith(("/v1", "/Systems", "ThermalSubsystem"))] == []


def test_a_stable_name_works_where_ids_are_stable_too_and_is_not_listed(make_site):
    site = make_site(1, profile=ONE_TRAY)

    def by_manager(bundle):
        bundle["images"][0]["expect"] = {"manager:BMC_0": bundle["images"][0]["expect"]["FW_BMC_0"]}

    site.edit(site.files.bundle, by_manager)
    site.load_both()
    drift = site.ok("inventory", "drift", site.files.bundle_name)["off_baseline"]
    assert [d["version"] for d in drift if d["component"] == "manager:BMC_0"] == ["GB3-2509-02.0"]
    assert drive_each_pod(site, stage_while_running=True)["pod-01"]["state"] == "upgraded"
    assert site.plan()["pods"] == 0
    assert "manager:BMC_0" not in site.ok("inventory", "list")["devices"][0]["firmware"]
    history = site.ok("inventory", "history", "pod-01-c01")["history"]
    assert [c for c in history if c["component"] == "FW_BMC_0"][-1]["image_sha256"]


def test_waiting_for_our_own_other_write_is_no_attempt(make_site):
    overlapping = ONE_TRAY + "compute: {overlap_writes: true}"
    site = make_site(
        1, profile=overlapping, faults={"pod-01-c01": "one_update_at_a_time"}, speed=600
    )
    site.devices["pod-01-c01"].add_fault(Fault.STALLED_WRITE)
    assert drive_each_pod(site.load())["pod-01"]["state"] == "upgraded"
    assert 1 <= site.record["counts"]["uploads_refused_as_busy"] <= 2
    assert site.record["violations"] == []


@pytest.mark.parametrize("slots", ["no_staging", "no_slots"])
def test_a_task_that_stays_at_100_percent_is_outranked_by_the_device(make_site, slots):
    site = make_site(1, profile=ONE_TRAY, faults={"pod-01-c01": "task_stays_at_100"})
    site.devices["pod-01-c01"].add_fault(Fault(slots))
    assert drive_each_pod(site.load())["pod-01"]["state"] == "upgraded"
    assert (site.record["counts"]["uploads"], site.record["violations"]) == (2, [])


def test_a_profile_can_put_a_power_cycle_between_two_images(make_site):
    profile = "extends: clemente\ncompute_trays: 2\ngpus_needed: 8\nswitch_trays: 1\n"
    site = make_site(1, profile=profile).load_both()
    in_one = site.plan()["forecast"]["pod_p90_minutes"]
    (site.path / "platforms" / "small.yaml").write_text(
        profile + "compute: {order: [hgx, power_cycle, bmc]}"
    )
    assert site.plan()["forecast"]["pod_p90_minutes"] > in_one + 20
    site.configure(hooks={"before_power_on": {"command": ["true"]}})
    assert drive_each_pod(site, stage_while_running=True)["pod-01"]["state"] == "upgraded"
    story = site.ok("status", site.id, "--pod", "pod-01")
    actions = [a["event"].partition(":")[0] for a in story["devices"][0]["actions"]]
    boot = ["off", "cycle", "run before_power_on", "on"]
    assert actions == ["stage hgx", "arm hgx", *boot, "arm bmc", *boot]
    assert len(site.events(site.id, "pod_drained")) == 1
    assert (site.record["off_target"], site.record["violations"]) == ([], [])
