"""Serve real devices' replies: as they are, through the emulator, or with everything renamed."""

import json
import random
import re
from contextlib import contextmanager

from aiohttp import web

from rollout.emulator.capture import Capture
from rollout.emulator.replay import Replay
from rollout.model.platform import Kind

from sites import rollout, web_server

ROOT = "/redfish/v1"
X86_SERVERS = ("nvidia-dgx-h100", "supermicro-gpu-server", "lenovo-xcc", "dell-idrac9", "hpe-ilo5")
PASSWORD = "an-unusual-password"


def replaying(**bodies_by_kind):
    """Make the emulator's `services` from a capture for each kind of device."""
    return {Kind(kind): Replay(Capture(bodies, kind)) for kind, bodies in bodies_by_kind.items()}


@contextmanager
def served(bodies):
    """Serve replies with none of the emulator's code, and yield the URL. Only GET is allowed."""
    changes = []

    async def handler(request):
        changes.extend([request.method] * (request.method != "GET"))
        body = bodies.get(request.path) or bodies.get(request.path.rstrip("/"))
        return web.json_response(body or {}, status=200 if body else 404)

    with web_server(handler) as url:
        yield url
    assert changes == []


def probe(home, bodies, *arguments):
    """Run `inventory probe` against these replies."""
    home.mkdir(exist_ok=True)
    (home / "password").write_text(PASSWORD)
    (home / "site.yaml").write_text("bmc: {password_file: password}")
    with served(bodies) as url:
        return rollout(home, "inventory", "probe", url, *arguments)


class Renamer:
    """A renamer changes every URI segment and every Id, and shuffles the collections."""

    def __init__(self, seed):
        self._random, self._names = random.Random(seed), {}
        self._moved_to = self._random.choice([ROOT, "/api", f"{ROOT}/elsewhere"])

    def name(self, old):
        return self._names.setdefault(old, f"x{self._random.getrandbits(40):x}")

    def uri(self, old):
        path = old.partition("#")[0].rstrip("/")
        if path == ROOT:
            return ROOT
        return "/".join([self._moved_to, *map(self.name, path.removeprefix(ROOT).split("/")[1:])])

    def bodies(self, bodies):
        return {self.uri(uri): self._value(body) for uri, body in bodies.items()}

    def _value(self, value, key=None):
        if isinstance(value, dict):
            return {k: self._value(v, k) for k, v in value.items()}
        if isinstance(value, list):
            items = [self._value(each) for each in value]
            return self._random.sample(items, len(items)) if key == "Members" else items
        if isinstance(value, str) and key == "Id":
            return self.name(value)
        return self.uri(value) if isinstance(value, str) and re.match(r"/\w", value) else value


def copy_of(bodies):
    return json.loads(json.dumps(bodies))


def move_leak_detectors(bodies, to):
    """Move the GB200's detectors from Chassis_0 to a chassis that had none."""
    bodies, below = copy_of(bodies), "ThermalSubsystem/LeakDetection/LeakDetectors"
    old, new = (f"{ROOT}/Chassis/{chassis}/{below}" for chassis in ("Chassis_0", to))
    for uri in [uri for uri in bodies if uri.startswith(f"{old}/")]:
        bodies[uri.replace(old, new)] = bodies.pop(uri) | {"@odata.id": uri.replace(old, new)}
    members = [{"@odata.id": uri} for uri in bodies if uri.startswith(f"{new}/")]
    if new not in bodies:
        bodies[f"{ROOT}/Chassis/{to}"]["LeakDetectors"] = {"@odata.id": new}
    bodies[new] = {"@odata.id": new, "Members": members}
    bodies[old]["Members"] = []
    return bodies


def dried(bodies):
    """Return the replies with every leak detector reading OK."""
    return {
        u: b | {"DetectorState": "OK"} if "DetectorState" in b else b for u, b in bodies.items()
    }
