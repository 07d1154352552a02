"""Comparison stamps and security floors, as real devices report them."""

import pytest

from rollout.db.database import Database
from rollout.files.home import Home
from rollout.inventory.devices import devices_of

from captures import dried, served

BMC = "/redfish/v1/Chassis/MGX_ERoT_BMC_0/Oem/NvidiaRoT/RoTProtectedComponents/MGX_BMC_0"


@pytest.fixture
def scanned(make_site):
    def scan(bodies, name):
        site = make_site(1)
        inventory, own_address = site.files.inventory, site.emulated.bmc_addresses[name]
        with served(bodies) as url:
            inventory.write_text(inventory.read_text().replace(own_address, url))
            site.ok("inventory", "import", inventory)
            site("inventory", "scan")
        with Database.open(Home(site.path).database_url).read() as session:
            return next(d.discovery for d in devices_of(session, ["pod-01"]) if d.name == name)

    return scan


def test_a_real_switch_shows_its_stamps_floors_and_security_versions(scanned, capture):
    found = scanned(capture("nvlink-switch-bmc"), "pod-01-s01")
    assert found.stamps["MGX_FW_BMC_0"] == {"88.0002.1950": 133022}
    assert (found.floors["MGX_FW_BMC_0"], "MGX_FW_ERoT_BMC_0" in found.floors) == (1, False)
    assert found.security_versions["MGX_FW_BMC_0"] == {"88.0002.1950": 1}
    assert found.security_versions["MGX_FW_ERoT_BMC_0"] == {"01.04.0026.0000_n04": 8}


def test_a_floor_that_is_not_a_number_is_left_out(scanned, capture):
    bodies = capture("nvlink-switch-bmc")
    bodies[BMC]["MinimumSecurityVersion"] = "NA"
    assert "MGX_FW_BMC_0" not in scanned(bodies, "pod-01-s01").floors


def test_the_junk_in_an_old_trays_slots_is_no_stamp(scanned, capture):
    assert scanned(dried(capture("gb200-compute-tray")), "pod-01-c01").stamps == {}
