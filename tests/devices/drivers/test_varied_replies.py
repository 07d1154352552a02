"""Test discovery on real replies, changed as another firmware or build might change them."""

import json

import pytest

from captures import ROOT, dried, probe

DETECTION = f"{ROOT}/Chassis/Chassis_0/ThermalSubsystem/LeakDetection"


@pytest.mark.parametrize(
    ("name", "dialect"), [("dell-idrac9", "dell"), ("hpe-ilo5", "hpe"), ("lenovo-xcc", "lenovo")]
)
def test_a_service_root_need_not_name_its_vendor(tmp_path, capture, name, dialect):
    bodies = capture(name)
    del bodies[ROOT]["Vendor"]
    assert probe(tmp_path, bodies, "--json").json["dialect"] == dialect


def test_an_unknown_makers_chassis_cycle_is_said_to_be_unchecked(tmp_path, capture):
    bodies = capture("dell-idrac9")
    bodies[ROOT] |= {"Vendor": "Acme", "Oem": {}}
    reset = bodies[f"{ROOT}/Chassis/System.Embedded.1"]["Actions"]["#Chassis.Reset"]
    reset["ResetType@Redfish.AllowableValues"] = ["PowerCycle"]
    assert "taken for an AC cycle" in str(probe(tmp_path, bodies, "--json").json["unchecked"])


@pytest.mark.parametrize("system_type", ["DPU", "Physical"])
def test_a_dpu_is_not_taken_for_the_gpu_baseboard(tmp_path, capture, system_type):
    bodies = capture("supermicro-gb300")
    before = probe(tmp_path, bodies, "--json").json
    manager, card = ({"@odata.id": f"{ROOT}/{uri}"} for uri in ("Managers/DPU", "Chassis/Card1"))
    links = {"ManagedBy": [manager], "Chassis": [card]}
    for collection, body in {
        "Systems": {"@odata.id": f"{ROOT}/Systems/DPU", "SystemType": system_type, "Links": links},
        "Managers": manager | {"ManagerType": "BMC", "Links": {"ManagerInChassis": card}},
        "Chassis": card | {"ChassisType": "Card"},
    }.items():
        bodies[body["@odata.id"]] = body
        bodies[f"{ROOT}/{collection}"]["Members"].insert(0, {"@odata.id": body["@odata.id"]})
    assert probe(tmp_path, bodies, "--json").json == before


def test_a_tray_whose_hmc_is_down_is_still_a_tray_and_has_a_problem(tmp_path, capture):
    bodies = capture("supermicro-gb300")
    for collection in (bodies[f"{ROOT}/{name}"] for name in ("Systems", "Managers")):
        collection["Members"] = [m for m in collection["Members"] if "HGX" not in m["@odata.id"]]
    result = probe(tmp_path, bodies, "--json")
    assert (result.code, result.json["kind"]) == (4, "compute")
    assert "its HMC may be down" in result.json["problems"][0]


@pytest.mark.parametrize(
    "summary",
    [
        {"Status": {"Health": "Critical"}},
        {"LeakDetectorGroups": [{"Detectors": [{"DeviceName": "A", "DetectorState": "Critical"}]}]},
    ],
)
def test_a_leak_that_only_the_summary_shows_is_a_problem(tmp_path, capture, summary):
    bodies = capture("supermicro-gb300")
    bodies[DETECTION] |= summary
    assert "coolant leak" in probe(tmp_path, bodies, "--json").json["problems"][0]


def test_a_faulty_detector_and_a_broken_link_are_said_to_be_unchecked(tmp_path, capture):
    bodies = dried(capture("nvidia-gb200"))
    del bodies[f"{ROOT}/Chassis/PDB_0/ThermalSubsystem"]
    broken, faulty, *_ = probe(tmp_path, bodies, "--json").json["unchecked"]
    assert ("PDB_0/ThermalSubsystem" in broken, "1_ColdPlate" in faulty) == (True, True)


def test_a_list_of_detectors_with_a_page_missing_is_not_taken_for_none(tmp_path, capture):
    bodies = capture("nvidia-gb200")
    bodies[f"{DETECTION}/LeakDetectors"]["Members@odata.nextLink"] = f"{DETECTION}/more"
    result = probe(tmp_path, bodies)
    assert (result.code != 0, "missing or partial" in result.err) == (True, True)


def test_an_empty_collection_may_leave_out_its_members(tmp_path, capture):
    bodies = capture("nvidia-nvswitch-n5110")
    for body in bodies.values():
        if body.get("Members") == []:
            del body["Members"]
    assert probe(tmp_path, bodies).code == 0


@pytest.mark.parametrize("placeholder", ["$BOARD_SERIAL_NUMBER", "0123456789"])
def test_a_real_serial_number_outranks_a_placeholder(tmp_path, capture, placeholder):
    bodies = capture("supermicro-gpu-server")
    bodies[f"{ROOT}/Chassis/1"]["SerialNumber"] = placeholder
    bodies[f"{ROOT}/Systems/1"]["SerialNumber"] = "S771"
    assert probe(tmp_path, bodies, "--json").json["serial"] == "S771"


def test_a_cable_cartridge_never_identifies_a_tray(tmp_path, capture):
    bodies = capture("nvidia-gb200")
    for uri, body in bodies.items():
        if "/CBC_" not in uri:
            body.pop("SerialNumber", None)
    assert probe(tmp_path, bodies, "--json").json["serial"] is None


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("supermicro-gb300", {"AssetTag": "NVIDIA"}),
        ("nvidia-gb200", {"SKU": "GB200"}),
        ("hpe-ilo5", {"HostName": "ProLiant"}),
    ],
)
def test_a_models_name_in_a_private_field_does_not_spoil_a_capture(tmp_path, capture, name, field):
    bodies, saved = capture(name), tmp_path / "saved.json"
    bodies[bodies[f"{ROOT}/Systems"]["Members"][0]["@odata.id"].rstrip("/")] |= field
    before = probe(tmp_path, bodies, "--json", "--save", saved).json
    after = probe(tmp_path, json.loads(saved.read_text()), "--json").json
    assert after | {"serial": None} == before | {"serial": None}


def test_private_text_is_found_in_names_however_it_is_written(tmp_path, capture):
    bodies, saved = capture("lenovo-xcc"), tmp_path / "saved.json"
    bodies[f"{ROOT}/Systems/1"] |= {
        "HostName": "zeus-17.corp.example",
        "SerialNo": 1652924000123,
        "MACAddress": "b8:3f:d2:9a:11:07",
        "Name": "zeus-17 B83FD29A1107 sftp://svc:hunter2@fw/a nic-10.20.30.41 at 10.20.30.40.",
    }
    probe(tmp_path, bodies, "--save", saved)
    secrets = ["zeus", "1652924000123", "b83fd29a", "hunter2", "10.20.30"]
    assert [secret for secret in secrets if secret in saved.read_text().lower()] == []
