"""Switches behind a site's own command, while the command, people and workers misbehave."""

import json
import sys

import pytest

from rollout.db.database import Database
from rollout.db.tables import SwitchRow
from rollout.files.home import Home

from sites import ONE_TRAY, until

pytestmark = pytest.mark.slow

# A switch's state and its faults are files in its folder, and the log has each verb as it lands.
DRIVER = """\
import json, os, pathlib, sys, time
verb, name = sys.argv[1:3]
def file(what): return pathlib.Path(name, what)
def has(what): return file(what).exists()
if has("refuses_" + verb):
    sys.exit("permission denied")
if has("dead"):
    sys.exit("no route to host")
if has("holds_" + verb):
    file("holds_" + verb).rename(file("holding"))
    while has("holding"):
        time.sleep(0.05)
if verb == "read":
    state = dict(version="2" if has("new") else "1", drained=has("drained"), links_up=4)
    state |= dict(sessions_up=4, gbps=800 * (has("busy") or not has("drained")))
    if has("new") and has("boots_oddly"):
        file("boots_oddly").unlink()
        state["links_up"] = None
    sys.exit(print(json.dumps(state)))
if verb == "undrain":
    file("drained").unlink(missing_ok=True)
elif verb == "drain":
    file("drained").touch()
elif verb == "activate":
    file("dead" if has("never_returns") else "new").touch()
print(verb, name, file=open("log", "a"))
"""


class Switches:
    def __init__(self, site, names, faults, deadlines):
        self.site, home = site, site.path
        rows = ["fabric,rack,name,kind,platform,pod,plane"]
        for name in names.split():
            (home / name).mkdir()
            place = "pod-01," if name == "leaf" else f",{name[1]}"
            rows.append(f"hall-1,net,{name},ethernet,command,{place}")
        image = {"file": "driver.py", "platforms": "command", "kind": "ethernet", "target": "os"}
        bundle = {"name": "os-2", "images": [image | {"expect": {"os": "2"}}]}
        files = {"driver.py": DRIVER, "log": "", "switches.csv": "\n".join(rows)}
        for name, text in (files | {"os.yaml": json.dumps(bundle)}).items():
            (home / name).write_text(text)
        command = [sys.executable, "-IS", "driver.py"]
        site.configure(ethernet={"command": command, "deadlines": deadlines or {}})
        site.load().ok("inventory", "import", home / "switches.csv")
        site.ok("bundle", "add", home / "os.yaml")
        site.ok("inventory", "scan")
        self.set(*faults)
        site.serve()

    def set(self, *files):
        for file in files:
            (self.site.path / file).touch()

    def clear(self, *files):
        for file in files:
            (self.site.path / file).unlink()

    def has(self, file):
        return (self.site.path / file).exists()

    def landed(self, verb):
        lines = map(str.split, (self.site.path / "log").read_text().splitlines())
        return [name for its, name in lines if its == verb]

    def start(self, *selectors, **policy):
        selected = (f"--select={each}" for each in selectors)
        self.id = self.site.start(*selected, bundle="os-2", **policy)
        return self

    def wait(self):
        status = self.site.wait(self.id).json
        assert self.site.ok("audit", self.id)["violations"] == []
        return status


@pytest.fixture
def make_switches(make_site):
    def make(names, *faults, deadlines=None):
        return Switches(make_site(1, profile=ONE_TRAY), names, faults, deadlines)

    return make


def test_a_failed_spine_that_carries_traffic_again_obeys_the_rule_of_one_plane(make_switches):
    switches = make_switches("s1 s2", "s1/refuses_activate")
    failed = switches.start().wait()["switches"]["s1"]
    assert (failed["cause"], "permission denied" in failed["reason"]) == ("site", True)
    assert switches.site.standing("os-2") == "candidate"
    switches.clear("s1/refuses_activate", "s1/drained")
    switches.set("s2/dead")
    switches.site.ok("resume", switches.id, "--yes", "--reason", "a test")
    assert "no route to host" in switches.wait()["reason"]
    assert switches.landed("drain") == ["s1"]
    # Our drain has been lifted, so this one is someone else's.
    switches.set("s1/drained")
    switches.clear("s2/dead")
    switches.site.ok("resume", switches.id, "--yes", "--reason", "a test")
    assert "someone else" in switches.wait()["switches"]["s1"]["reason"]
    assert (switches.landed("undrain"), switches.landed("activate")) == ([], [])


def test_a_spine_whose_drain_is_lifted_while_its_plane_empties_is_not_restarted(make_switches):
    faults = ("s1a/boots_oddly", "s1c/busy")
    switches = make_switches("s1a s1b s1c s2a s2b s2c", *faults, deadlines={"drain": "9d"})
    switches.start("plane=1")
    until(lambda: len(switches.site.events(switches.id, "switch_empty")) == 2)
    switches.clear("s1b/drained", "s1c/busy")
    lifted = switches.wait()["switches"]["s1b"]
    assert (lifted["state"], lifted["drained"]) == ("blocked", False)
    assert "someone has lifted our drain" in lifted["reason"]
    assert switches.landed("activate") == ["s1a", "s1c"]


def test_a_drain_that_was_refused_is_not_reported_as_set(make_switches):
    switches = make_switches("s1 s2", "s1/refuses_drain", "s1/refuses_undrain")
    refused = switches.start("plane=1").wait()["switches"]["s1"]
    assert (refused["state"], refused["drained"]) == ("blocked", False)


def test_a_canary_that_dies_after_it_was_verified_stops_the_rest(make_switches):
    switches = make_switches("s1a s1b s2a s2b").start(approve_after=[1])
    assert switches.wait()["pause_cause"] == "approval"
    switches.set("s1a/dead")
    switches.site.ok("approve", switches.id, "--yes")
    assert "the canary s1a has failed since its upgrade" in switches.wait()["reason"]
    assert switches.landed("drain") == ["s1a"]


def test_a_dead_workers_drain_cant_land_after_the_next_workers_undrain(make_switches):
    switches = make_switches("s1 s2", "s1/holds_drain", deadlines={"drain": "16h"})  # 38 s
    switches.start("plane=1")
    until(lambda: switches.has("s1/holding"))
    switches.site.stop_server()
    switches.site.serve()
    database = Database.open(Home(switches.site.path).database_url)

    def has_been_taken_over():
        with database.read() as session:
            return session.get_one(SwitchRow, "s1").epoch > 2  # after staging and the first attempt

    until(has_been_taken_over)
    assert switches.landed("drain") == []
    switches.clear("s1/holding")
    assert (switches.wait()["state"], switches.has("s1/drained")) == ("complete", False)
    first, second = (
        e for e in switches.site.events(switches.id, "switch_action") if e["action"] == "drain"
    )
    assert second["t"] - first["t"] > 15 * 3600


def test_an_abort_ends_the_wait_for_a_leaf_whose_whole_fabric_is_silent(make_switches):
    switches = make_switches("leaf s1 s2", "leaf/never_returns", "s1/dead", "s2/dead")
    switches.start("device=leaf")
    until(lambda: "silent too" in str(switches.site.status(switches.id)["switches"]["leaf"]))
    switches.site.ok("abort", switches.id, "--yes", "--reason", "a test")
    status = switches.wait()
    assert (status["state"], status["pods"]["pod-01"]["state"]) == ("aborted", "quarantined")
    assert switches.site.standing("os-2") == "candidate"
