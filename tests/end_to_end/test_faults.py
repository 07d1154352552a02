"""One rollout over pods that each have something different wrong with them."""

import json

import pytest

from rollout.emulator.faults import Fault

from sites import Site, states

SURVIVED = [
    "stalled_write",
    "slow_restart",
    "no_staging",
    "always_on",
    "ignores_shutdown",
    "ignores_power_on",
    "task_vanishes",
    "lost_upload_reply",
]
LEFT_BEHIND = {
    "never_returns": "did not come back from its power cycle",
    "writes_nothing": "FW_BMC_0 is GB3-2509-02.0, not GB3-2612-01.0",
    "unreachable": "no answer",
    "link_goes_down": "since the upgrade: GPU_0 NVLink_7 is down",
    "other_serial": "its serial number is X",
    "powered_off": "found powered off",
    "leak_once_off": "coolant leak",
    "write_protected": "write protection is on",
    "background_copy_failed": "background copy",
    "held": "it is held by technician",
    "excluded": "it is excluded: bent pin",
}
TRAYS = {fault: f"pod-{n:02}-c03" for n, fault in enumerate(LEFT_BEHIND, start=1)}
SURVIVORS, DEAD_SWITCH, TWO_TRAYS = "pod-12", "pod-13", "pod-14"


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("faults"), 14) as site:
        site.load().serve().ok("inventory", "scan")
        faults = {tray: fault for fault, tray in TRAYS.items() if fault in list(Fault)}
        faults |= {f"{SURVIVORS}-c0{n}": fault for n, fault in enumerate(SURVIVED, start=1)}
        faults |= {f"{SURVIVORS}-s01": "slow_restart", f"{DEAD_SWITCH}-s02": "unreachable"}
        faults |= {f"{TWO_TRAYS}-c01": "write_protected", f"{TWO_TRAYS}-c02": "powered_off"}
        site.do(lambda: [site.devices[name].add_fault(Fault(f)) for name, f in faults.items()])
        site.devices[TRAYS["leak_once_off"]].add_fault(Fault.ALWAYS_ON)
        site.scheduler.holds[TRAYS["held"]] = "technician"
        site.ok("inventory", "exclude", TRAYS["excluded"], "--reason", "bent pin")
        site.result = site.roll_out(limits={"failed_devices": "100%"})
        yield site


def test_every_device_is_on_target_or_named_and_nothing_unsound_is_free(done):
    assert (done.result.code, done.result.json["state"]) == (4, "partial")
    untouched = done.devices_of(DEAD_SWITCH, TWO_TRAYS)
    unhealthy = TRAYS["link_goes_down"]
    done.assert_clean({*TRAYS.values(), *untouched} - {unhealthy}, held=TRAYS.values())


@pytest.mark.parametrize("fault", LEFT_BEHIND)
def test_a_bad_tray_is_left_behind_and_its_pod_returns_without_it(done, fault):
    pod = done.result.json["pods"][TRAYS[fault][:6]]
    assert (pod["state"], list(pod["failed_devices"])) == ("degraded", [TRAYS[fault]])
    assert LEFT_BEHIND[fault] in pod["failed_devices"][TRAYS[fault]]


def test_passing_faults_cost_no_device(done):
    assert states(done.result)[SURVIVORS] == "upgraded"


def test_a_pod_does_not_wait_for_its_dead_tray(done):
    events = [e["event"] for e in done.events(done.result.json["id"]) if e.get("pod") == "pod-01"]
    assert events[-4:] == ["pod_back", "device_failed", "device_left_behind", "pod_degraded"]
    assert "late tray" in str(done.result.json["pods"]["pod-01"]["phases"])


def test_a_bad_switch_or_too_many_trays_block_the_pod_before_it_is_drained(done):
    pods = done.result.json["pods"]
    assert (pods[DEAD_SWITCH]["state"], pods[TWO_TRAYS]["state"]) == ("blocked", "blocked")
    assert pods[DEAD_SWITCH]["reason"].startswith(f"switch {DEAD_SWITCH}-s02")
    assert pods[TWO_TRAYS]["reason"].startswith("2 trays failed, and it can spare 1")
    out = {event["pod"] for event in done.events(done.result.json["id"], "pod_out")}
    assert out.isdisjoint({DEAD_SWITCH, TWO_TRAYS})


def test_what_is_not_ours_is_left_as_it_was(done):
    assert done.record["holds"][TRAYS["held"]] == "technician"
    assert {done.devices[TRAYS[fault]].power for fault in ("powered_off", "leak_once_off")} == {
        "Off"
    }


def test_a_devices_failure_is_logged_with_its_name(done):
    entries = map(json.loads, (done.path / "serve.log").read_text().splitlines())
    failure = next(e for e in entries if e.get("device") == TRAYS["leak_once_off"])
    assert (failure["pod"], failure["rollout"]) == (
        TRAYS["leak_once_off"][:6],
        done.result.json["id"],
    )


def test_a_later_rollout_takes_up_a_tray_that_has_been_mended(make_site):
    site = make_site(1, faults={"pod-01-c03": "write_protected"}).load().serve()
    assert site.roll_out().code == 4
    site.devices["pod-01-c03"].faults.clear()
    assert site.roll_out().code == 0
    site.assert_clean()
    assert site.record["counts"]["power_cycles"] == 11
