"""Whole rollouts, through Temporal, on hardware that is not our emulator's own."""

import re

import pytest
import yaml

from rollout.emulator.bmcweb import Bmcweb
from rollout.emulator.faults import Fault
from rollout.emulator.files import SiteFiles
from rollout.files.home import Home
from rollout.model.platform import Kind

from captures import probe, replaying
from fleets import job
from forking import forked
from sites import ONE_TRAY, POLICY, REPAIR_SPEED, rollout, states

pytestmark = pytest.mark.slow
BMCWEB = {Kind.COMPUTE: Bmcweb()}


def test_pods_of_supermicro_trays_and_n5110_switches(make_site, capture):
    services = replaying(
        compute=capture("supermicro-gb300"), switch=capture("nvidia-nvswitch-n5110")
    )
    jobs = [job("train", "pod-02")]
    site = make_site(2, jobs, platform="gb300-nvl72", speed=400, services=services)
    plan = site.load_both().serve().plan()
    assert any("can't stage compute bmc," in warning for warning in plan["warnings"])
    assert site.roll_out().json["state"] == "complete"
    site.assert_clean()


def test_a_site_rehearses_on_what_it_saved_from_its_own_server(tmp_path, capture):
    saved, home = tmp_path / "saved.json", tmp_path / "rehearsal"
    assert probe(tmp_path / "site", capture("dell-idrac9"), "--save", saved).code == 0
    site = ["--pods=2", "--platform=hgx-h100", f"--capture=compute={saved}", "--no-random-faults"]
    with (
        forked(["--home", str(home), "emulate", "--speed=500", *site], tmp_path / "a") as (_, said),
        forked(["--home", str(home), "serve", "--port=0", "--ui-port=0"], tmp_path / "b"),
    ):
        assert said.startswith(b"ready")
        files = SiteFiles.of(Home(home))
        rollout(home, "inventory", "import", files.inventory)
        rollout(home, "bundle", "add", files.bundle)
        (home / "policy.yaml").write_text(yaml.safe_dump(POLICY))
        plan = rollout(home, "plan", files.bundle_name, "--policy", home / "policy.yaml", "--json")
        done = rollout(home, "start", plan.json["id"], "--yes", "--wait", "--json")
    assert states(done) == {"pod-01": "upgraded", "pod-02": "upgraded"}
    firmware = rollout(home, "inventory", "list", "--json").json["devices"][0]["firmware"]
    assert firmware["manager:iDRAC.Embedded.1"] == "7.10.30.00-next"
    assert "Installed-25227-7.10.30.00-next__iDRAC.Embedded.1-1" in firmware


def test_catalina_on_upstream_bmcweb_is_upgraded_and_rolled_back(make_site):
    site = make_site(2, [job("train", "pod-02")], platform="catalina", speed=400, services=BMCWEB)
    plan = site.load_both().serve().plan()
    cost = next(w for w in plan["warnings"] if "can't stage compute bmc, compute hgx" in w)
    staged, unstaged = map(
        float, re.search(r"would be ([\d.]+) min and not (\d+(?:\.\d+)?)", cost).groups()
    )
    assert (unstaged, unstaged > staged + 15) == (plan["forecast"]["pod_p90_minutes"], True)
    assert any("leaks are unchecked" in note for note in plan["unchecked"])
    rollout_id = site.start()
    assert site.wait(rollout_id).json["state"] == "complete"
    site.assert_clean()
    undone = site("rollback", rollout_id, "--yes", "--wait", "--json")
    assert set(states(undone).values()) == {"rolled_back"}
    site.assert_as_it_was()


def test_on_bmcweb_each_regulator_gets_an_upload_of_its_own_and_a_tray_is_repaired(make_site):
    site = make_site(
        1, profile=ONE_TRAY, services=BMCWEB, whole_rack=True, shelves=0, speed=REPAIR_SPEED
    )
    assert site.load_both().serve().roll_out().json["state"] == "complete"
    site.assert_clean()
    site.do(lambda: site.emulated.replace("pod-01-c01", 0))
    assert site("repair", "pod-01-c01", "--yes", "--wait").code == 0
    site.assert_clean()


def test_an_id_that_the_tray_never_had_is_tried_on_one_pod_and_bans_nothing(make_site, capture):
    site = make_site(3, profile=ONE_TRAY, services=replaying(compute=capture("supermicro-gb300")))
    site.edit(site.files.bundle, lambda b: b["images"][0]["expect"].update(FW_ERoT_BMC_0="01.04"))
    plan = site.load_both().serve().plan(approve_after=[1], on_failure="rollback")
    assert any("3 devices without FW_ERoT_BMC_0" in warning for warning in plan["warnings"])
    assert ([len(wave["pods"]) for wave in plan["waves"]], plan["approve_after"]) == ([1, 2], [2])
    result = site("start", plan["id"], "--yes", "--wait", "--json")
    assert (result.code, site.standing()) == (3, "candidate")
    assert "The manifest of emulated-2026.12 expects that" in result.json["reason"]
    assert site.record["counts"]["power_cycles"] == 1
    site("abort", plan["id"], "--yes", "--wait")
    assert site.standing() == "candidate"

    site.edit(site.files.bundle, lambda b: b["images"][0]["expect"].pop("FW_ERoT_BMC_0"))
    site.edit(site.files.bundle, lambda b: b.update(name="corrected"))
    site.ok("bundle", "add", site.files.bundle)
    assert list(site.record["holds"]) == ["pod-01-c01"]
    site.ok("pod", "verify", "pod-01", "--bundle=corrected", "--yes", "--wait")
    assert not site.record["holds"]


@pytest.mark.parametrize(
    ("staging", "state", "way_out"),
    [
        (False, "quarantined", ("repair", "pod-01-c01")),
        (True, "blocked", ("pod", "retry", "pod-01")),
    ],
)
def test_a_write_that_hangs_has_a_way_out(make_site, staging, state, way_out):
    faults = {"pod-01-c01": "hangs_until_reset"}
    site = make_site(1, profile=ONE_TRAY, faults=faults, speed=REPAIR_SPEED)
    stuck = site.load_both().serve().roll_out(stage_while_running=staging)
    assert states(stuck) == {"pod-01": state}
    site("resume", stuck.json["id"], "--yes", "--wait")
    assert site(*way_out, "--yes", "--wait").code == 0
    site.assert_clean()


def test_a_rollback_goes_on_without_force_where_a_device_doesnt_know_it(make_site):
    site = make_site(1, profile=ONE_TRAY).load_both().serve()
    site.devices["pod-01-c01"].add_fault(Fault.REFUSES_FORCE)
    site("rollback", site.roll_out().json["id"], "--yes", "--wait")
    site.assert_as_it_was()


def test_servers_with_no_aux_power_wait_for_their_hmc(make_site):
    site = make_site(6, platform="hgx-h100", has_scheduler=False, speed=300).load_both().serve()
    assert site.roll_out(stage_while_running=False).json["state"] == "complete"
    site.assert_clean()
