"""Test discovery through `inventory probe`, against real devices' replies and not the emulator."""

import json
import re
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from captures import PASSWORD, ROOT, X86_SERVERS, Renamer, copy_of, move_leak_detectors, probe
from sites import ONE_TRAY, rollout

AUX = ("Chassis/BMC_0/Actions/Oem/NvidiaChassis.AuxPowerReset", "AuxPowerCycle")
# From the captures, and the makers' own tools: dialect, serial, system, manager, upload, cycle.
FOUND = {
    "nvidia-gb200": ("nvidia", "SN000005", "System_0", "BMC_0", "update-multipart", *AUX),
    "supermicro-gb300": (
        "supermicro-gb300", "SN000006", "System_0", "BMC_0", "update-multipart", *AUX,
    ),
    "nvidia-nvswitch-n5110": (
        "nvidia", "SN000003", "System_0", "BMC_0", "update-multipart",
        "Systems/System_0/Actions/ComputerSystem.Reset", "PowerCycle",
    ),
    "nvidia-dgx-h100": (
        "ami-dgx", "SN000011", "DGX", "BMC", "upload",
        "Managers/BMC/Actions/Manager.Reset", "ForceRestart",
    ),
    "supermicro-gpu-server": (
        "supermicro-x86", "SN000002", "1", "1", "upload",
        "Managers/1/Actions/Manager.Reset", "GracefulRestart",
    ),
    "lenovo-xcc": (
        "lenovo", "SN000003", "1", "1", "mfwupdate",
        "Systems/1/Actions/Oem/LenovoComputerSystem.SystemReset", "ACPowerCycle",
    ),
    "dell-idrac9": (
        "dell", "SN000002", "System.Embedded.1", "iDRAC.Embedded.1", "MultipartUpload",
        "Chassis/System.Embedded.1/Actions/Oem/DellOemChassis.ExtendedReset", "PowerCycle",
    ),
    "hpe-ilo5": (
        "hpe", "SN000002", "1", "1", "uploadFile",
        "Systems/1/Actions/Oem/Hpe/HpeComputerSystemExt.SystemReset", "AuxCycle",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", FOUND)
def test_each_real_device_is_discovered(tmp_path, capture, name):
    result = probe(tmp_path, capture(name), "--json")
    found = result.json
    assert (
        found["dialect"],
        found["serial"],
        found["system"].removeprefix(f"{ROOT}/Systems/"),
        found["manager"].removeprefix(f"{ROOT}/Managers/"),
        found["upload"]["uri"].rpartition("/")[2],
        found["cycle"]["uri"].removeprefix(f"{ROOT}/"),
        found["cycle"]["reset_type"],
    ) == FOUND[name]
    assert len(found["leak_detectors"]) == (
        0 if name in X86_SERVERS else 7 if "switch" in name else 4
    )
    assert (result.code, len(found["problems"])) == ((4, 1) if name == "nvidia-gb200" else (0, 0))
    assert not (tmp_path / "inventory.db").exists()


@pytest.mark.parametrize(
    ("name", "component", "version"),
    [
        ("gb200-compute-tray", "HGX_FW_GPU_1", "97.00.72.00.00"),
        ("nvlink-switch-bmc", "manager:BMC_0", "88.0002.1950"),
        ("dell-idrac9", "manager:iDRAC.Embedded.1", "7.10.30.00"),
        ("dell-idrac9", "name:BIOS", "1.13.2"),  # and not Previous-159's 1.6.5
        ("hpe-ilo5", "name:iLO 5", "2.72 Sep 04 2022"),
        ("hpe-ilo5", "bios:1", "A42 v2.60 (08/11/2022)"),
        ("lenovo-xcc", "name:Firmware:BMC", "42S-2.83"),  # and not the pending slot's `-*`
        ("nvidia-dgx-h100", "manager:HGX_BMC_0", "HGX-22.10-1-rc57"),
    ],
)
def test_components_answer_to_stable_names(tmp_path, capture, name, component, version):
    assert probe(tmp_path, capture(name), "--json").json["firmware"][component] == version


def test_a_name_that_several_parts_share_is_on_target_only_when_all_are(tmp_path, capture):
    bodies = capture("hpe-ilo5")
    bodies[f"{ROOT}/UpdateService/FirmwareInventory/6"]["Version"] = "2.01"
    firmware = probe(tmp_path, bodies, "--json").json["firmware"]
    assert firmware["name:Power Supply Firmware"] == "2.00 / 2.01"


@pytest.mark.parametrize("name", FOUND)
@settings(max_examples=3, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(seed=st.integers(0, 2**32))
def test_renaming_every_id_and_moving_every_uri_changes_nothing(tmp_path, capture, name, seed):
    renamer, bodies = Renamer(seed), capture(name)
    before = probe(tmp_path, bodies, "--json").json
    after = probe(tmp_path, renamer.bodies(bodies), "--json").json
    for key in ("vendor", "product", "serial", "kind", "dialect", "booted", "unchecked"):
        assert after[key] == before[key]
    for key in ("system", "manager"):
        assert after[key] == renamer.uri(before[key])
    for key in ("upload", "cycle"):
        assert after[key] == before[key] | {"uri": renamer.uri(before[key]["uri"])}
    assert sorted(after["leak_detectors"]) == sorted(map(renamer.uri, before["leak_detectors"]))
    assert len(after["problems"]) == len(before["problems"])
    own = before["manager"].rpartition("/")[2]
    assert after["firmware"][f"manager:{renamer.name(own)}"] == before["firmware"][f"manager:{own}"]
    for target, found in before["targets"].items():
        moved = [renamer.uri(uri) if uri.startswith("/") else uri for uri in found["targets"]]
        if (name, target) != ("nvidia-dgx-h100", "hgx"):  # no resource has that name to rename
            assert after["targets"][target]["targets"] == moved


@pytest.mark.parametrize("chassis", ["PDB_0", "StorageBackplane_1", "HGX_GPU_3"])
def test_a_leak_is_found_wherever_its_detector_is_listed(tmp_path, capture, chassis):
    result = probe(tmp_path, move_leak_detectors(capture("nvidia-gb200"), chassis), "--json")
    assert result.code == 4
    assert "LeakDetector_1_ColdPlate is Critical" in result.json["problems"][0]


def test_a_listed_detector_that_cant_be_read_is_not_taken_to_be_dry(tmp_path, capture):
    bodies = capture("nvidia-nvswitch-n5110")
    del bodies[next(uri for uri in bodies if uri.endswith("leakage3"))]
    assert "leakage3 gives no reading" in probe(tmp_path, bodies, "--json").json["problems"][0]


def test_a_tray_with_no_aux_cycle_is_refused_with_what_it_offers(tmp_path, capture):
    bodies = capture("supermicro-gb300")
    del bodies[f"{ROOT}/Chassis/BMC_0"]["Actions"]["Oem"]
    found = probe(tmp_path, bodies, "--json").json
    assert found["cycle"] is None
    assert f"It offers {ROOT}/Systems/System_0/Actions/ComputerSystem.Reset" in found["problems"][0]


def test_two_hosts_that_nothing_tells_apart_are_not_guessed_between(tmp_path, capture):
    bodies, second = capture("lenovo-xcc"), f"{ROOT}/Systems/2"
    bodies[second] = bodies[f"{ROOT}/Systems/1"] | {"@odata.id": second, "Id": "2"}
    bodies[f"{ROOT}/Systems"]["Members"].append({"@odata.id": second})
    found = probe(tmp_path, bodies, "--json").json
    assert (found["system"], "could be its host" in found["problems"][0]) == (None, True)


@pytest.mark.parametrize("name", ["delta-powershelf", "liteon-powershelf"])
def test_a_shelf_is_known_for_one_and_is_offered_no_power_action(tmp_path, capture, name):
    found = probe(tmp_path, capture(name), "--json").json
    assert (found["kind"], found["cycle"]) == ("power", None)
    assert found["problems"] == ["it has no update service with a firmware inventory"]


def test_a_new_vendor_takes_a_yaml_file(tmp_path, capture):
    bodies = capture("hpe-ilo5")
    bodies[ROOT] |= {"Vendor": "ACME Computer", "Oem": {}}
    del bodies[f"{ROOT}/UpdateService"]["Oem"]
    cold = {"target": "/cold", "ResetType@Redfish.AllowableValues": ["Unplug"]}
    bodies[f"{ROOT}/Chassis/1"]["Actions"] = {"Oem": {"#AcmeChassis.ColdReset": cold}}
    bodies[f"{ROOT}/UpdateService"]["MultipartHttpPushUri"] = "/up"
    assert probe(tmp_path, bodies, "--json").json["dialect"] == "standard"

    (tmp_path / "dialects").mkdir()
    shutil.copy(
        Path(__file__).parents[3] / "examples/dialect.yaml", tmp_path / "dialects/acme.yaml"
    )
    found = probe(tmp_path, bodies, "--json").json
    assert (found["dialect"], found["cycle"]) == ("acme", {"uri": "/cold", "reset_type": "Unplug"})
    assert found["targets"]["bmc"]["targets"] == [f"{ROOT}/Managers/1"]
    assert "PowerState is On for the usual boot time" in found["booted"]  # it lacks the field

    (tmp_path / "dialects/acme.yaml").write_text(
        "match: {vendor: A*}\ncompute: {targets: {bcm: {}}}"
    )
    assert "settings for bcm are not used" in probe(tmp_path, bodies, "--json").json["unchecked"][0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("force_update: false", "acme.yaml:1: match: it is missing"),
        (
            "match: {vendr: Acme}",
            "acme.yaml:1: match[0].vendr: unknown key. Did you mean 'vendor'?",
        ),
        ("match: {oem: A}\nid_suffix: '('", "acme.yaml:2: id_suffix: it is not a regular"),
        ("match: {oem: A}\ncompute: {targets: {bmc: {uris: ['{managr}']}}}", "mean '{manager}'?"),
        ("match: {oem: A}\nextends: dall", "unknown dialect. Did you mean 'dell'?"),
    ],
)
def test_a_bad_dialect_is_named_with_its_line(tmp_path, text, message):
    (tmp_path / "dialects").mkdir()
    (tmp_path / "dialects" / "acme.yaml").write_text(text)
    result = probe(tmp_path, {})
    assert (result.code, message in result.err) == (2, True), result


@pytest.mark.parametrize("name", FOUND)
def test_a_saved_capture_probes_as_its_device_did(tmp_path, capture, name):
    before = probe(tmp_path, capture(name), "--json", "--save", tmp_path / "saved.json").json
    after = probe(tmp_path, json.loads((tmp_path / "saved.json").read_text()), "--json").json
    for found in (before, after):  # two of Dell's names hold a MAC address
        found["firmware"] = {k: v for k, v in found["firmware"].items() if "Adapter - " not in k}
        found["firmware"] = {k: v for k, v in found["firmware"].items() if "BCM5720 - " not in k}
    assert after | {"serial": None} == before | {"serial": None}


def test_a_saved_capture_holds_nothing_that_identifies_the_device(tmp_path, capture):
    serial, host, mac, address = (
        "CN7XK42Q",
        "gpu-node-17.corp.example",
        "b8:3f:d2:9a:11:07",
        "10.4.7.19",
    )
    unique, rack = "4c4c4544-0058-4b10-8034-b7c04f324e33", "Hall 7 Row C"
    bodies = json.loads(json.dumps(capture("dell-idrac9")).replace("SN000002", serial))
    system, chassis = bodies[f"{ROOT}/Systems/System.Embedded.1"], f"{ROOT}/Chassis/{serial}"
    system |= {"HostName": host, "UUID": unique, "Name": f"{host} at {address}, fd00::17"}
    system["Oem"] = {"Maker": {"Whatever": f"{PASSWORD} {rack}", "ExpressServiceCode": 17422390431}}
    bodies[chassis] = {"@odata.id": chassis, "Id": serial, "Name": f"{mac.upper()} {unique}"}
    bodies[chassis]["Location"] = {"PostalAddress": {"Name": rack}, "Latitude": 59.9139}
    bodies[f"{ROOT}/Chassis"]["Members"].append({"@odata.id": chassis})
    assert probe(tmp_path, bodies, "--save", tmp_path / "saved.json").code == 0
    text = (tmp_path / "saved.json").read_text()
    secrets = [serial, host, mac, address, unique, rack, PASSWORD, "17422390431", "59.91", "fd00::"]
    assert [secret for secret in secrets if secret.lower() in text.lower()] == []
    assert '"Version": "4.2.0.0"' in text  # which only looks like an address
    assert len(json.loads(text)[f"{ROOT}/Chassis"]["Members"]) == 3


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_odd_replies_give_an_answer_or_a_plain_error(tmp_path, capture, data):
    bodies = copy_of(capture("lenovo-xcc"))
    main = [uri for uri in bodies if not re.search("Inventory/|Processors/|PowerSub", uri)]
    odd = st.sampled_from([None, 7, "", "\ud800\0", [], [None], {}, {"@odata.id": 3}, [{"a": 1}]])
    for uri in data.draw(st.lists(st.sampled_from(main), min_size=4, max_size=12)):
        bodies[uri][data.draw(st.sampled_from(sorted(bodies[uri])))] = data.draw(odd)
    result = probe(tmp_path, bodies, "--json", "--save", tmp_path / "saved.json")
    assert "problems" in result.json if result.code in (0, 4) else result.err.startswith("error: ")


def test_a_device_is_probed_by_name_and_a_mistyped_name_is_not_taken_for_a_host(make_site):
    site = make_site(1, profile=ONE_TRAY, faults={"pod-01-c01": "write_protected"}).load()
    result = site("inventory", "probe", "pod-01-c01")
    assert (result.code, "write protection is on" in result.out) == (4, True)
    assert "a compute device of small" in result.out
    result = rollout(site.path, "inventory", "probe", "pod-01-c1")
    assert (result.code, "Did you mean 'pod-01-c01'?" in result.err) == (2, True)
