"""Test the outcome of every known quirk of real devices, each on a tray of its own."""

import pytest

from rollout.emulator.faults import Fault

from driving import drive_each_pod
from sites import ONE_TRAY, Site

SURVIVED = """
    stalled_write slow_restart update_running stale_pending_slot no_staging odd_model_name
    blank_version gpus_look_absent service_looks_offline stray_actions_key no_uptime no_expand
    expand_breaks paged no_members_once members_and_error sessions_full sessions_expire
    logout_refused monitor_not_found no_room not_picked_up hmc_unreachable busy_with_400
    busy_with_503 refuses_yet_runs lost_upload_reply reply_names_no_task task_only_in_location
    task_only_in_message erot_busy already_in_update_mode timed_out spi_access_error grant_on_hold
    debug_token_erase_failed critical_until_reset task_vanishes task_id_reused
    restarts_before_task_ends always_on ignores_shutdown ignores_power_on ignores_one_step_cycle
    refuses_cycle_once lingers flaps link_down_already forgot_boot background_copy_pending no_slots
    no_leak_detectors no_nvlink_ports redirects refuses_force one_update_at_a_time
    task_stays_at_100 purges_tasks refuses_login_once
"""
# Nothing was changed, so it goes back into service as it was.
BLOCKED = {
    "unreachable": "no answer (it closed the connection)",
    "other_serial": "its serial number is X",
    "powered_off": "found powered off",
    "leak": "coolant leak",
    "leak_detector_disabled": "is Critical (that detector is disabled",
    "no_ac_cycle": "no action that is known to activate its firmware. It offers /redfish/v1/",
    "write_protected": "write protection is on",
    "background_copy_failed": "background copy of ERoT_BMC_0",
    "no_members": "the list of members is missing",
    "only_simple_update": "it offers no multipart update",
    "only_raw_push": "it offers no multipart update",
    "echoes_password": "403 *** (***)",
    "stamp_is_lower": "stamp is lower",
    "write_protect_in_task": "Write Protect Enabled",
    "update_blocked": "FW update blocked",
    "transfer_failed": "TransferFailed",
    "verification_failed": "VerificationFailed",
    "apply_failed": "ApplyFailed",
    "activate_failed": "ActivateFailed",
    "skipped_version_too_low": "UpdateSkippedVersionTooLow",
}
# The same, and the whole rollout is stopped.
ALARMS = {
    "other_password": "(401)",
    "other_maker": "No Matching Devices",
    "too_large": "413",
    "no_matching_devices": "Completed/Critical: Firmware Update Service: No Matching Devices",
    "invalid_package": "Invalid FW Package",
    "sku_mismatch": "SKU mismatch",
    "security_version": "Security version check failed",
    "authentication_failed": "authentication failed",
    "key_revoked": "revoked",
    "no_targets_determined": "NoTargetsDetermined",
    "not_applicable": "UpdateNotApplicable",
}
# It may have been changed, so it stays held.
QUARANTINED = {
    "never_returns": "did not come back",
    "writes_nothing": "FW_BMC_0 is GB3-2509-02.0, not GB3-2612-01.0",
    "skipped": "failed verification",
    "skipped_same_version": "failed verification",
    "one_part_fails": "Component apply failed",
    "task_never_ends": "it is still running, and is left to run",
    "hangs_until_reset": "it is still running, and is left to run",
    "refuses_named_targets": "400 InvalidObject",
    "bios_in_system": "no component matches HGX_FW_CPU_*",
    "refuses_cycle": "ChassisPowerStateOffRequired",
    "leak_once_off": "coolant leak",
    "password_reverts": "(401)",
    "hmc_stays_pending": "HGX_FW_BMC_0 is GB200Nvl-25.09-7",
    "link_goes_down": "since the upgrade: GPU_0 NVLink_7 is down",
    "gpu_goes_missing": "since the upgrade: GPU 4 of 4 is missing",
    "health_goes_critical": "since the upgrade: the health of its system is Critical",
}
FAULTS = [*SURVIVED.split(), *BLOCKED, *ALARMS, *QUARANTINED]
# These need a whole rack, and test_whole_rack.py has them.
ELSEWHERE = """
    fabric_never_ready joins_other_cluster fabric_manager_fails nvos_install_fails burn_fails
    other_psid psus_renamed needs_if_match refuses_if_match patch_already_exists
"""


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("quirks"), len(FAULTS), profile=ONE_TRAY, speed=600) as site:
        site.load().ok("inventory", "scan")
        site.trays = dict(zip(FAULTS, site.devices.values(), strict=True))
        # This one is in place for a scan. The rest appear after it, so the check must find them.
        site.trays["no_nvlink_ports"].add_fault(Fault.NO_NVLINK_PORTS)
        site.ok("inventory", "scan", "--select", f"pod={site.trays['no_nvlink_ports'].pod.name}")
        site.do(lambda: [tray.add_fault(Fault(fault)) for fault, tray in site.trays.items()])
        pods = drive_each_pod(site)
        site.pod_with = {fault: pods[tray.pod.name] for fault, tray in site.trays.items()}
        site.final = site.record
        yield site


def test_no_fault_is_left_out():
    assert sorted(FAULTS + ELSEWHERE.split()) == sorted(Fault)


def test_nothing_unsafe_was_done_and_no_session_was_opened(done):
    assert done.final["violations"] == []
    assert "sessions" not in done.final["counts"]


def test_every_success_is_one_by_the_emulators_own_record(done):
    upgraded = {
        done.trays[f].name for f, pod in done.pod_with.items() if pod["state"] == "upgraded"
    }
    assert upgraded.isdisjoint(done.final["off_target"])


@pytest.mark.parametrize("fault", SURVIVED.split())
def test_survived(done, fault):
    assert (done.pod_with[fault]["state"], done.pod_with[fault]["reason"]) == ("upgraded", None)


@pytest.mark.parametrize(("fault", "reason"), (BLOCKED | ALARMS).items())
def test_left_as_it_was(done, fault, reason):
    pod, tray = done.pod_with[fault], done.trays[fault]
    assert reason in pod["reason"]
    assert (pod["state"], tray.armed_parts(), tray.upgraded) == ("blocked", [], False)
    assert (pod["alarm"] is not None) == (fault in ALARMS)


@pytest.mark.parametrize(("fault", "reason"), QUARANTINED.items())
def test_held(done, fault, reason):
    assert reason in done.pod_with[fault]["reason"]
    assert done.pod_with[fault]["state"] == "quarantined"
    assert done.final["holds"][done.trays[fault].name] == f"rollout:{done.id}"


def test_a_refused_login_stops_the_rollout_and_is_tried_again_only_after_a_restart(done):
    for fault, tries in (("other_password", 1), ("password_reverts", 3)):
        assert done.trays[fault].bad_logins == tries
        assert "can't be logged in to" in done.pod_with[fault]["alarm"]


def test_what_a_tray_cant_show_is_said_to_be_unchecked_and_is_no_old_fault(done):
    status = done.ok("status", done.id)
    leaks, nvlinks = sorted(status["unchecked"], key=lambda note: "NVLink" in note)
    assert "leaks are unchecked" in leaks
    assert "The hook before_power_on can check" in leaks
    assert "NVLinks are unchecked" in nvlinks
    assert done.pod_with["no_nvlink_ports"]["earlier_faults"] == {}


def test_a_refused_cycle_is_asked_for_three_times_and_no_more(done):
    assert done.final["counts"]["cycles_refused"] == 3 + 1  # the one that gives way


def test_a_fault_that_was_there_before_is_named_and_not_blamed_on_the_bundle(done):
    tray = done.trays["link_down_already"].name
    assert done.pod_with["link_down_already"]["earlier_faults"] == {
        tray: ["GPU_0 NVLink_3 is down"]
    }
