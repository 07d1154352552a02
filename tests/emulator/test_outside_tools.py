"""Clients that we didn't write agree with the emulator."""

import subprocess
import sys
from pathlib import Path

import sushy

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
