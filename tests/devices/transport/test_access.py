"""Test where credentials come from, and how a device proves its identity."""

import sys

import pytest

from rollout.emulator.certificates import Authority

from sites import ONE_TRAY


def failures(site, *options):
    return site("inventory", "scan", "--json", *options).json["failed"]


def test_a_devices_login_comes_before_its_platforms_and_the_sites(make_site, monkeypatch):
    site = make_site(3, profile=ONE_TRAY).load()
    site.devices["pod-02-c01"].password = "pod-02-c01 in pod-02"
    site.devices["pod-03-c01"].password = "from the environment"
    monkeypatch.setenv("THIRD", "from the environment")
    echo = [sys.executable, "-c", "import sys; print(*sys.argv[1:])", "{device}", "in", "{pod}"]
    site.configure(
        bmc={
            "password_command": ["false"],
            "platforms": {"small": {"password_file": "emulated/bmc-password"}},
            "devices": {
                "*02-c*": {"password_command": echo},
                "pod-03-c01": {"password_env": "THIRD"},
            },
        }
    )
    assert failures(site) == {}


def test_what_a_failing_password_command_printed_is_not_shown(make_site):
    site = make_site(1, profile=ONE_TRAY).load()
    site.configure(bmc={"password_command": ["sh", "-c", "echo hunter2; echo hunter2 >&2; exit 3"]})
    assert failures(site) == {"pod-01-c01": "the password_command sh exited with 3"}


def test_a_scan_with_the_wrong_password_stops_early(make_site):
    site = make_site(30).load()
    (site.path / "emulated" / "bmc-password").write_text("wrong")
    assert len(failures(site)) == 330
    assert max(device.bad_logins for device in site.devices.values()) == 1
    assert site.record["counts"]["bad_logins"] < 200


def test_certificates_and_host_keys_are_pinned_at_the_first_scan(make_site):
    site = make_site(1, tls=True, whole_rack=True, shelves=0).load()
    assert failures(site) == {}
    site.do(lambda: site.emulated.listeners.change_identity("pod-01-c01"))
    site.do(site.emulated.listeners._hosts["pod-01-c02"].change_key)
    failed = failures(site)
    assert "certificate is not the one that was pinned" in failed.pop("pod-01-c01")
    assert "SSH host key is not the one that we trust" in failed.pop("pod-01-c02")
    assert failed == {}
    assert failures(site, "--repin", "--select", "pod=pod-01") == failures(site) == {}


@pytest.mark.parametrize(
    ("settings", "trusted"),
    [
        ({"ca_file": "emulated/ca.pem"}, True),
        ({"ca_file": "other.pem"}, False),
        ({"ca_file": "system"}, False),
        ({"ca_file": "other.pem", "verify_identity": False}, True),
    ],
)
def test_a_certificate_authority_can_vouch_instead(make_site, tmp_path, settings, trusted):
    site = make_site(1, profile=ONE_TRAY, tls=True).load()
    (site.path / "other.pem").write_bytes(Authority(tmp_path).pem)
    site.configure(bmc={"password_file": "emulated/bmc-password"} | settings)
    assert ("not trusted" not in str(failures(site))) is trusted
    assert bool(site.record["counts"]) is trusted, "a request reached a device that wasn't trusted"


def test_a_host_that_known_hosts_lacks_is_refused(make_site):
    site = make_site(1, profile=ONE_TRAY, whole_rack=True, shelves=0).load()
    (site.path / "known_hosts").write_text("")
    site.configure(ssh={"password_file": "emulated/bmc-password", "known_hosts": "known_hosts"})
    assert "Add it to known_hosts" in failures(site)["pod-01-c01"]


def test_plain_http_beyond_loopback_is_refused_before_anything_is_sent(make_site, monkeypatch):
    site = make_site(1, profile=ONE_TRAY).load()
    monkeypatch.setattr("rollout.devices.transport.access.is_loopback", lambda url: False)
    assert "bmc.allow_plain_http" in failures(site)["pod-01-c01"]
    assert site.record["counts"] == {}
    site.configure(bmc={"password_file": "emulated/bmc-password", "allow_plain_http": True})
    assert failures(site) == {}
