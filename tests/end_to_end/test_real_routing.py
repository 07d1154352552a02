"""Spine rollouts on a Clos fabric of real FRR routers, through the example `command` driver."""

import json
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from clusters.frr import FIRST_VERSION, image_of

from forking import forked
from sites import rollout, until

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "ethernet"
NEW = "2.0"
# A driver that skips the drain, and then reports one.
CHEAT = """\
import json, pathlib, subprocess, sys
*_, verb, name = sys.argv[: 6 if sys.argv[4] in ("read", "drain", "undrain") else -1]
mark = pathlib.Path(name)
if verb in ("drain", "undrain"):
    sys.exit(mark.touch() if verb == "drain" else mark.unlink(missing_ok=True))
said = subprocess.run(sys.argv[1:], stdout=subprocess.PIPE, check=True).stdout
if verb == "read":
    print(json.dumps(json.loads(said) | ({"drained": True, "gbps": 0} if mark.exists() else {})))
"""


class Network(ExitStack):
    """A home with the fabric's spines, and no pod, scheduler or login."""

    def __init__(self, home, clos, wrapper=()):
        super().__init__()
        self.home, self.clos = home, clos
        command = [*wrapper, str(EXAMPLE / "frr_driver.py"), "--ssh", str(clos.ssh)]
        # The test's traffic is a few Mbit/s on each spine, and BGP's own is a few kbit/s.
        ethernet = {"command": command, "idle_gbps": 0.00005, "deadlines": {"restart": "2h"}}
        settings = {"scheduler": {"kind": "none"}, "ethernet": ethernet, "speed": 30}
        settings["policy"] = "policy.yaml"
        rows = [f"hall,net,{name},ethernet,command,{plane}" for name, plane in clos.spines.items()]
        (home / "site.yaml").write_text(yaml.safe_dump(settings))
        (home / "spines.csv").write_text("\n".join(["fabric,rack,name,kind,platform,plane", *rows]))
        (home / "policy.yaml").write_text("canary: {soak: 0s}")
        (home / "bundle.yaml").write_text((EXAMPLE / "bundle.yaml").read_text())
        (home / "switch-2.0.bin").write_text(image_of(NEW))
        self.ok("inventory", "import", home / "spines.csv")
        self.bundle = self.ok("bundle", "add", home / "bundle.yaml")["name"]

    def ok(self, *arguments):
        result = rollout(self.home, *arguments, "--json")
        assert result.code == 0, result
        return result.json

    def serve(self):
        arguments = ["--home", str(self.home), "serve", "--port=0", "--ui-port=0"]
        self.server, said = self.enter_context(forked(arguments, self.home / "serve.log"))
        assert said.startswith(b"ready"), (self.home / "serve.log").read_text()

    def start(self, *selectors):
        self.serve()
        return self.ok("start", self.ok("plan", self.bundle, *selectors)["id"], "--yes")["id"]

    def wait(self, rollout_id):
        status = rollout(self.home, "status", rollout_id, "--wait", "--json").json
        assert self.ok("audit", rollout_id)["violations"] == []
        return status

    def each_spine(self, script):
        return {name: self.clos.run(name, script).strip() for name in self.clos.spines}

    def upgraded(self):
        versions = self.each_spine("cat /var/lib/switch/release")
        return [name for name, version in versions.items() if version != FIRST_VERSION]

    def assert_nothing_drained(self):
        settings = self.each_spine("vtysh -c 'show running-config'; cat /etc/frr/frr.conf")
        assert [name for name, text in settings.items() if "graceful-shutdown" in text] == []


@pytest.fixture
def make_network(make_clos, tmp_path):
    with ExitStack() as stack:
        yield lambda *size, **options: stack.enter_context(
            Network(tmp_path, make_clos(*size), **options)
        )


def test_no_packet_is_lost_while_every_spine_restarts_even_if_the_worker_is_killed(make_network):
    network = make_network(3, 2)
    clos, daemons = network.clos, network.each_spine("cat /run/frr/bgpd.pid")
    with clos.traffic() as packets:
        rollout_id = network.start()

        def plane_2_is_restarting():
            events = network.ok("events", rollout_id, "--all")["events"]
            sent = {e["plane"] for e in events if e.get("action") == "restart"}
            return "2" in sent

        until(plane_2_is_restarting, timeout=150)
        network.server.kill()
        network.server.join()
        assert max(clos.paths()) == 4
        network.serve()
        assert network.wait(rollout_id)["state"] == "complete"
        clos.await_paths(6)
    print(json.dumps({"sent": packets.sent, "lost": packets.lost}))
    assert (packets.lost, packets.sent > 1000) == (0, True)
    assert network.upgraded() == list(clos.spines)
    assert not daemons.items() & network.each_spine("cat /run/frr/bgpd.pid").items()
    network.assert_nothing_drained()


def test_packets_are_lost_if_the_drain_is_skipped(make_network, tmp_path):
    (tmp_path / "cheat.py").write_text(CHEAT)
    network = make_network(3, 1, wrapper=[sys.executable, "cheat.py"])
    with network.clos.traffic() as packets:
        assert network.wait(network.start())["state"] == "complete"
    print(json.dumps({"sent": packets.sent, "lost": packets.lost}))
    assert packets.lost > 0


def test_with_one_plane_broken_beforehand_no_other_is_taken(make_network):
    network = make_network(3, 1)
    network.clos.run("leaf-1", "ip link set swp3 down")
    network.clos.await_paths(2)
    with network.clos.traffic() as packets:
        status = network.wait(network.start())
    assert (status["state"], packets.lost) == ("paused", 0)
    assert "plane 3 is impaired" in status["reason"]
    assert set(network.upgraded()) <= {"spine-3-1"}
    network.assert_nothing_drained()
