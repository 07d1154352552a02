"""Clients that we didn't write agree with the emulator."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pyeapi
import pytest
import sushy

from rollout.emulator.faults import SwitchFault

from sites import ONE_TRAY


def test_dmtfs_updater_arms_an_emulated_tray(make_site):
    site = make_site(1, profile=ONE_TRAY, tls=True, has_scheduler=False)
    tray, address = site.devices["pod-01-c01"], site.emulated.bmc_addresses["pod-01-c01"]
    package = site.files.bundle.with_name("small-compute-bmc.fwpkg")
    updater = Path(sys.executable).with_name("rf_update.py")
    login = ["--user", "admin", f"--password={site.emulated.password}", "--rhost", address]
    done = subprocess.run(
        [sys.executable, updater, *login, "--image", package],
        capture_output=True,
        text=True,
        cwd=site.path,
        timeout=60,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert {part.inactive.version for part in site.do(tray.armed_parts)} == {
        "GB3-2612-01.0",
        "01.04.0031.0000_n04",
    }
    assert (tray.sessions, site.record["violations"]) == ({}, [])


def test_sushy_reads_its_inventory_over_verified_tls(make_site, monkeypatch):
    site = make_site(1, profile=ONE_TRAY, tls=True).load()
    site.ok("inventory", "scan")
    authority = str(site.path / "emulated" / "ca.pem")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", authority)
    address = site.emulated.bmc_addresses["pod-01-c01"]
    root = sushy.Sushy(address, username="admin", password=site.emulated.password, verify=authority)
    members = root.get_update_service().firmware_inventory.get_members()
    root._auth.close()  # or it logs out when it is collected, long after the site has gone
    ours = site.ok("inventory", "list")["devices"][0]["firmware"]
    assert {member.identity: member.version for member in members} == ours
    assert len(ours) == 13


@pytest.fixture
def spine(make_site):
    site = make_site(1, profile=ONE_TRAY, planes=2, own_ports=True).load()
    port = int(site.emulated.switch_addresses["hall-1-spine-1-1"].rpartition(":")[2])
    login = {"host": "127.0.0.1", "port": port, "username": "admin"}
    return site, site.switches["hall-1-spine-1-1"], login | {"password": site.emulated.password}


def test_aristas_pyeapi_reads_and_drains_an_emulated_spine(spine):
    site, switch, login = spine
    node = pyeapi.connect(transport="http", return_node=True, **login)
    site.ok("inventory", "scan")
    (ours,) = site.ok("inventory", "list", "--select", f"device={switch.name}")["devices"]
    (version,) = node.run_commands("show version")
    assert (version["version"], version["serialNumber"]) == (ours["firmware"]["os"], ours["serial"])
    node.run_commands(["configure", "maintenance", "unit System", "quiesce"])
    # It asks again for text when a command has no JSON form.
    assert node.enable("show running-config diffs")[0]["result"]["output"].startswith("+")
    with pytest.raises(pyeapi.eapilib.CommandError) as refused:
        node.run_commands(["show version", "quiesce"])
    assert (refused.value.error_code, len(refused.value.output)) == (1002, 3)
    assert switch.drained_at is not None


def test_aristas_anta_judges_an_emulated_spine_as_we_do(spine):
    from anta.device import AsyncEOSDevice
    from anta.tests.routing.bgp import VerifyBGPPeerCount
    from anta.tests.software import VerifyEOSVersion
    from anta.tests.system import VerifyMaintenance

    site, switch, login = spine
    tests = {
        VerifyEOSVersion: {"versions": ["4.34.2F"]},
        VerifyBGPPeerCount: {
            "address_families": [
                {"afi": "ipv4", "safi": "unicast", "num_peers": 1, "check_peer_state": True}
            ]
        },
        VerifyMaintenance: None,
    }

    async def failures():
        device = AsyncEOSDevice(proto="http", disable_cache=True, **login)
        await device.refresh()
        results = [await test(device, inputs=inputs).test() for test, inputs in tests.items()]
        await device.disconnect()
        return [(each.test, each.messages[-1]) for each in results if each.result != "success"]

    assert asyncio.run(failures()) == []
    site.do(lambda: switch.add_fault(SwitchFault.DRAINED_ALREADY))
    site.do(lambda: switch.add_fault(SwitchFault.LINK_DOWN_ALREADY))
    sessions, maintenance = asyncio.run(failures())
    assert "Expected: 1 Actual: 0" in sessions[1]
    assert maintenance == ("VerifyMaintenance", "Possible causes: 'Quiesce is configured'")
    site.ok("inventory", "scan")
    assert "drained by someone else" in site("status").out
