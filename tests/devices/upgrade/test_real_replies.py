"""Test the procedure, with the shipped profiles, on devices that answer as real ones did."""

import pytest

from captures import X86_SERVERS, Renamer, dried, move_leak_detectors, replaying
from driving import drive_each_pod
from sites import ONE_TRAY

pytestmark = pytest.mark.slow


def assert_upgraded(site, pods):
    assert [(p["state"], p["reason"]) for p in pods.values()] == [("upgraded", None)] * len(pods)
    assert (site.record["off_target"], site.record["violations"]) == ([], [])
    assert site.ok("inventory", "drift")["off_baseline"] == []
    assert site.plan()["pods"] == 0


@pytest.mark.parametrize("name", X86_SERVERS)
def test_each_x86_server_is_scanned_and_upgraded(make_site, capture, name):
    site = make_site(2, platform="hgx-h100", services=replaying(compute=capture(name))).load_both()
    assert site.plan()["blocked"] == []
    assert_upgraded(site, drive_each_pod(site, stage_while_running=True))
    assert site.record["counts"]["power_cycles"] == 2


@pytest.mark.parametrize("name", ["supermicro-gb300", *X86_SERVERS])
def test_a_renamed_device_is_upgraded_too(make_site, capture, name):
    bodies = Renamer(7).bodies(capture(name))
    where = {"platform": "hgx-h100"} if name in X86_SERVERS else {"profile": ONE_TRAY}
    site = make_site(1, services=replaying(compute=bodies), **where).load_both()
    assert_upgraded(site, drive_each_pod(site, stage_while_running=True))


@pytest.mark.parametrize("chassis", [None, "PDB_0"])
@pytest.mark.parametrize("is_scanned", [False, True])
def test_the_leaking_gb200_is_refused_before_its_drain(make_site, capture, chassis, is_scanned):
    bodies = capture("nvidia-gb200")
    bodies = move_leak_detectors(bodies, chassis) if chassis else bodies
    site = make_site(1, profile=ONE_TRAY, services=replaying(compute=bodies)).load()
    if is_scanned:
        assert "coolant leak" in site.ok("inventory", "scan")["problems"]["pod-01-c01"]
        assert "ColdPlate is Critical" in site.plan()["blocked"][0]["reason"]
    pod = drive_each_pod(site)["pod-01"]
    assert (pod["state"], "ColdPlate is Critical" in pod["reason"]) == ("blocked", True)
    assert (site.events(site.id, "pod_drained"), site.standing()) == ([], "candidate")
    assert set(site.record["counts"]) == {"requests"}


def test_a_leak_whose_detector_has_moved_since_the_scan_is_found(make_site, capture):
    services = replaying(compute=dried(capture("nvidia-gb200")))
    site = make_site(1, profile=ONE_TRAY, services=services).load_both()
    services |= replaying(compute=move_leak_detectors(capture("nvidia-gb200"), "HGX_GPU_0"))
    assert "ColdPlate is Critical" in drive_each_pod(site)["pod-01"]["reason"]
    assert site.events(site.id, "pod_drained") == []


def test_a_dry_gb200_which_shows_no_slots_and_purges_its_tasks_is_written_once(make_site, capture):
    services = replaying(compute=dried(capture("nvidia-gb200")))
    faults = {"pod-01-c01": "purges_tasks"}
    site = make_site(1, profile=ONE_TRAY, faults=faults, services=services).load_both()
    assert any("NVLinks are unchecked" in note for note in site.plan()["unchecked"])
    pods = drive_each_pod(site)
    assert_upgraded(site, pods)
    assert (site.record["counts"]["uploads"], pods["pod-01"]["earlier_faults"]) == (2, {})


def test_only_write_protection_that_would_stop_the_image_counts(make_site, capture):
    bodies = capture("supermicro-gpu-server")  # its SSDs and PSUs say so too
    bodies["/redfish/v1/UpdateService/FirmwareInventory/BMC"]["WriteProtected"] = True
    site = make_site(1, platform="hgx-h100", services=replaying(compute=bodies)).load()
    assert drive_each_pod(site)["pod-01"]["reason"].endswith("write protection is on: BMC")


def test_an_ilo_that_starts_no_task_is_not_cycled_until_it_says_that_it_is_idle(make_site, capture):
    bodies = capture("hpe-ilo5")
    services = replaying(compute=bodies)
    faults = {"pod-01-c01": "reply_names_no_task"}
    site = make_site(1, platform="hgx-h100", faults=faults, services=services)
    tray, replay = site.devices["pod-01-c01"], next(iter(services.values()))
    answer, write_time = replay.answer, tray.write_time
    tray.write_time = lambda controller: write_time(controller) * 3
    bodies["/redfish/v1/TaskService"].pop("Tasks")

    def with_its_state(request, tray, path):
        state = "Writing" if tray.is_writing() else "Idle"
        bodies["/redfish/v1/UpdateService"]["Oem"]["Hpe"]["State"] = state
        return answer(request, tray, path)

    replay.answer = with_its_state
    assert_upgraded(site, drive_each_pod(site.load_both()))
    assert site.record["counts"]["uploads"] == 1


def test_supermicros_settings_are_kept_through_an_update(make_site, capture):
    services = replaying(compute=capture("supermicro-gpu-server"))
    replay, sent = next(iter(services.values())), []
    parse_upload = replay._parse_upload
    replay._parse_upload = lambda tray, *rest: sent.append(rest[0]) or parse_upload(tray, *rest)
    drive_each_pod(make_site(1, platform="hgx-h100", services=services).load())
    keep = dict.fromkeys(("PreserveCfg", "PreserveSdr", "PreserveSsl", "BackupBMC"), True)
    assert sent[0] == {
        "Targets": ["/redfish/v1/Managers/1"],
        "@Redfish.OperationApplyTime": "Immediate",
        "Oem": {"Supermicro": {"BMC": keep}},
    }


def test_a_leak_whose_detectors_were_missing_at_the_scan_is_found(make_site, capture):
    bodies = capture("nvidia-gb200")
    del bodies["/redfish/v1/Chassis/Chassis_0/ThermalSubsystem/LeakDetection"]
    services = replaying(compute=bodies)
    site = make_site(1, profile=ONE_TRAY, services=services).load_both()
    assert site.plan()["blocked"] == []
    services |= replaying(compute=capture("nvidia-gb200"))
    assert "ColdPlate is Critical" in drive_each_pod(site)["pod-01"]["reason"]
    assert site.events(site.id, "pod_drained") == []


def test_a_leak_in_a_collection_that_was_empty_at_the_scan_is_found(make_site, capture):
    dry = dried(capture("nvidia-gb200"))
    services = replaying(compute=dry)
    site = make_site(1, profile=ONE_TRAY, services=services).load_both()
    services |= replaying(
        compute=move_leak_detectors(capture("nvidia-gb200"), "PDB_0")
        | {uri: body for uri, body in dry.items() if "/Chassis_0/" in uri}
    )
    assert "ColdPlate is Critical" in drive_each_pod(site)["pod-01"]["reason"]
    assert site.events(site.id, "pod_drained") == []


@pytest.mark.parametrize("state", ["OSBootStarted", "None"])
def test_a_sign_of_a_boot_that_the_running_host_lacks_is_not_waited_for(make_site, capture, state):
    bodies = capture("supermicro-gb300")
    bodies["/redfish/v1/Systems/System_0"]["BootProgress"]["LastState"] = state
    site = make_site(1, profile=ONE_TRAY, services=replaying(compute=bodies)).load_both()
    assert any("no sure sign of a finished boot" in note for note in site.plan()["unchecked"])
    assert_upgraded(site, drive_each_pod(site))
