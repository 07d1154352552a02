"""Drive an Arista EOS switch through eAPI."""

import asyncio
import hashlib
import math
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

from rollout.devices.drivers.ethernet.base import Lease, SwitchImage, TrafficMeter, reading_of
from rollout.devices.errors import DeviceError, SiteError
from rollout.devices.transport.http import JsonApi, Resource, dig, objects_at, quote, text_at
from rollout.model.ethernet import SwitchReading

ROOT = "/command-api"
_READ = (
    "show version",
    "show maintenance",
    "show interfaces status",
    "show interfaces counters",
    "show bgp summary vrf all",  # last, since it fails on a switch with no BGP
)
_SYSTEM_UNIT = ("configure", "maintenance", "unit System")
_SAVE = ("end", "copy running-config startup-config")
_CHANGED_LINE = re.compile(r"^[+-](?![+!-])\s*\S", re.MULTILINE)


class _CommandError(DeviceError):
    def __init__(self, command: str, said: str, results: list[Resource]) -> None:
        super().__init__(f"`{command}` failed: {quote(said)}")
        self.said, self.results = said, results  # of the commands before it


class Eos:
    """This implements `SwitchDriver`. `seconds` is the real time that a copy may take."""

    def __init__(self, api: JsonApi, vrf: str | None, seconds: float) -> None:
        self._api, self._vrf, self._seconds = api, vrf, seconds
        self._meter = TrafficMeter()

    async def read(self) -> SwitchReading:
        try:
            version, maintenance, status, counters, bgp = await self._run(*_READ)
        except _CommandError as error:
            if len(error.results) < len(_READ) - 1 or "inactive" not in error.said.lower():
                raise
            version, maintenance, status, counters, bgp = *error.results, {}
        links = [
            name
            for name, port in _ports(status, "interfaceStatuses").items()
            if text_at(port, "linkStatus") == "connected"
        ]
        sessions = [
            f"{peer} in {vrf}"
            for vrf, its in _members(bgp, "vrfs").items()
            for peer, session in _members(its, "peers").items()
            if text_at(session, "peerState") == "Established"
        ]
        ports = _ports(counters, "interfaces").values()
        octets = [dig(port, key) for port in ports for key in ("inOctets", "outOctets")]
        return reading_of(
            {
                "version": text_at(version, "version"),
                "drained": text_at(maintenance, "units", "System", "state") not in (None, "active"),
                "gbps": self._meter.gbps(octets),
                "links_up": len(links),
                "sessions_up": len(sessions),
                "names_up": links + sessions,
                "serial": text_at(version, "serialNumber"),
                "uptime": version.get("uptime"),
            }
        )

    async def stage(self, image: SwitchImage, lease: Lease) -> None:
        await self._refuse_unsaved_changes()
        wanted = await asyncio.to_thread(_sha512, image.path)
        if await self._checksum(image) != wanted:
            vrf = [f"cli vrf {self._vrf}"] if self._vrf else []
            await self._text(*vrf, f"copy {image.url} {_file(image)}", lease=lease)
            if await self._checksum(image) != wanted:
                raise SiteError(f"its copy of {image.image.file} differs. Check `image_url`")

    async def drain(self, lease: Lease) -> None:
        await self._text(*_SYSTEM_UNIT, "quiesce", *_SAVE, lease=lease)

    async def arm(self, image: SwitchImage, lease: Lease) -> None:
        await self._refuse_unsaved_changes()
        await self._text(f"install source {_file(image)}", lease=lease)
        armed = text_at((await self._run("show boot-config"))[0], "softwareImage") or "nothing"
        if armed.replace(":/", ":") != _file(image):
            raise DeviceError(f"it would boot {quote(armed)}, and not {_file(image)}")

    async def restart(self, image: SwitchImage, lease: Lease) -> None:
        await self._run("reload now", lease=lease, form="text")

    async def undrain(self, lease: Lease) -> None:
        await self._text(*_SYSTEM_UNIT, "default quiesce", *_SAVE, lease=lease)

    async def _refuse_unsaved_changes(self) -> None:
        if _CHANGED_LINE.search(await self._text("show running-config diffs")):
            raise SiteError("it has changes to its configuration that nobody has saved")

    async def _checksum(self, image: SwitchImage) -> str | None:
        try:
            said = await self._text(f"verify /sha512 {_file(image)}")
        except _CommandError:  # there is no such file
            return None
        return said.rpartition("=")[2].strip().lower()

    async def _text(self, *commands: str, lease: Lease | None = None) -> str:
        results = await self._run(*commands, lease=lease, form="text", seconds=self._seconds)
        return text_at(results[-1], "output") or ""

    async def _run(
        self,
        *commands: str,
        lease: Lease | None = None,
        form: str = "json",
        seconds: float | None = None,
    ) -> list[Resource]:
        """Run commands in privileged mode, and return the result of each."""
        params = {"version": 1, "cmds": ["enable", *commands], "format": form}
        call = {"jsonrpc": "2.0", "method": "runCmds", "params": params, "id": "rollout"}
        reply = await self._api.post(ROOT, call, await lease() if lease else math.inf, seconds)
        results = objects_at(reply.body, "result")
        if len(results) == len(commands) + 1:
            return results[1:]
        *done, failed = objects_at(reply.body, "error", "data") or [{}]
        errors = failed.get("errors")
        said = "; ".join(map(str, errors)) if isinstance(errors, list) else None
        said = said or text_at(reply.body, "error", "message") or "the reply is not eAPI's"
        raise _CommandError(("enable", *commands)[min(len(done), len(commands))], said, done[1:])


def _members(resource: object, key: str) -> dict[str, Any]:
    found = dig(resource, key)
    return found if isinstance(found, dict) else {}


def _ports(resource: object, key: str) -> dict[str, Any]:
    """Return the front-panel ports, without the management ports and port channels."""
    return {n: port for n, port in _members(resource, key).items() if n.startswith("Ethernet")}


def _file(image: SwitchImage) -> str:
    return f"flash:rollout-{image.image.sha256[:12]}.swi"


@lru_cache(maxsize=16)
def _sha512(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha512").hexdigest()
