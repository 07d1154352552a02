"""The emulated bmcweb refuses what `update_service.hpp` refuses."""

import json

import pytest
import requests

from rollout.emulator.bmcweb import Bmcweb
from rollout.model.platform import Kind

from sites import ONE_TRAY

MANAGER, WHEN = "/redfish/v1/Managers/bmc", "@Redfish.OperationApplyTime"
INVENTORY = "/redfish/v1/UpdateService/FirmwareInventory"


@pytest.mark.parametrize(
    ("image", "parameters", "status", "message"),
    [
        ("bmc", {"Targets": [MANAGER]}, 202, "Running"),
        ("bmc", {"Targets": [MANAGER], "ForceUpdate": True}, 400, "PropertyUnknown"),
        ("bmc", {"Targets": [MANAGER], "Oem": {}}, 400, "PropertyUnknown"),
        ("bmc", {"Targets": [MANAGER, MANAGER]}, 400, "PropertyValueFormatError"),
        ("bmc", {"Targets": [f"{INVENTORY}/FW_BMC_0"]}, 400, "PropertyValueFormatError"),
        ("bmc", {"Targets": [MANAGER], WHEN: "Later"}, 400, "PropertyValueNotInList"),
        ("bmc", {"Targets": []}, 500, "InternalError"),
        ("hgx", {"Targets": ["/redfish/v1/Chassis/HGX_Chassis_0"]}, 400, "FormatError"),
        ("hgx", {"Targets": ["HGX_cpu_0"]}, 500, "InternalError"),
        ("hgx", {"Targets": ["HGX_cpu_0"], WHEN: "Immediate"}, 202, "Running"),
        ("bmc", {"Targets": ["Small_PDB_vr_0"], WHEN: "Immediate"}, 500, "InternalError"),
    ],
)
def test_an_upload(make_site, image, parameters, status, message):
    site = make_site(1, profile=ONE_TRAY, services={Kind.COMPUTE: Bmcweb()})
    url, login = site.emulated.bmc_addresses["pod-01-c01"], ("admin", site.emulated.password)
    members = requests.get(url + INVENTORY, auth=login, timeout=30).json()["Members"]
    ids = {m["@odata.id"].rpartition("/")[2].rpartition("_")[0]: m["@odata.id"] for m in members}
    parameters = parameters | {"Targets": [ids.get(each, each) for each in parameters["Targets"]]}
    package = site.files.bundle.with_name(f"small-compute-{image}.fwpkg").read_bytes()
    form = {
        "UpdateParameters": (None, json.dumps(parameters), "application/json"),
        "UpdateFile": ("image", package, "application/octet-stream"),
    }
    upload = f"{url}/redfish/v1/UpdateService/update-multipart"
    reply = requests.post(upload, files=form, auth=login, timeout=30)
    assert (reply.status_code, message in reply.text) == (status, True)
