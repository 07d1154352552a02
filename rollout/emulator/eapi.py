"""Serve an emulated Arista EOS switch's eAPI: JSON-RPC calls that run CLI commands."""

import asyncio
from typing import Any

from aiohttp import web

from rollout.emulator.ethernet import EthernetSwitch
from rollout.emulator.faults import SwitchFault
from rollout.emulator.refusal import hang_up, parse
from rollout.model.ethernet import SwitchTimes

Body = dict[str, Any]

_FAILED, _INVALID, _NO_JSON = 1000, 1002, 1003
_MESSAGES = {_FAILED: "could not run command", _INVALID: "invalid command", _NO_JSON: "unconverted"}
_COPY_TAKES = SwitchTimes().stage
_MODES = ["configure", "maintenance", "unit System"]  # each is entered from the one before


class _CommandError(Exception):
    def __init__(self, code: int, text: str) -> None:
        self.code, self.text = code, text


class Eapi:
    def __init__(self, switch: EthernetSwitch, speed: float) -> None:
        self._switch, self._speed = switch, speed
        self._boot_file, self._has_unit = "flash:/EOS.swi", False

    async def handle(self, request: web.BaseRequest, path: str) -> web.Response:
        if path != "/command-api":
            raise web.HTTPNotFound
        if request.method != "POST":
            return web.Response()
        call = parse(await request.read())
        params, results = call.get("params", {}), []
        commands = [each["cmd"] if isinstance(each, dict) else each for each in params["cmds"]]
        reply: Body = {"jsonrpc": "2.0", "id": call.get("id")}
        modes: list[str] = []
        for number, command in enumerate(commands, start=1):
            try:
                said = await self._run(command, modes)
                results.append(_in_format(said, params.get("format", "json")))
            except _CommandError as error:
                message = f"CLI command {number} of {len(commands)} '{command}' failed"
                reply["error"] = {
                    "code": error.code,
                    "message": f"{message}: {_MESSAGES[error.code]}",
                    "data": [*results, {"errors": [error.text]}],
                }
                return web.json_response(reply)
        if not self._switch.booted and SwitchFault.NO_REPLY_TO_RELOAD in self._switch.faults:
            return hang_up(request)
        return web.json_response(reply | {"result": results})

    async def _run(self, command: str, modes: list[str]) -> Body | str:
        """Run one command, and return its JSON, or its text if it has none."""
        switch, is_in_unit = self._switch, modes[1:] == _MODES
        match command.split():
            case ["enable"] | ["end"]:
                modes[:] = ["enable"]
            case ["show", *_] if (shown := self._show(command.removeprefix("show "))) is not None:
                return shown
            case _ if not modes:
                raise _CommandError(_INVALID, "Invalid input (privileged mode required)")
            case _ if [*modes[1:], command] == _MODES[: len(modes)]:
                modes.append(command)
            case ["quiesce"] | ["default" | "no", "quiesce"] if is_in_unit:
                self._has_unit = True
                switch.set_drain(command == "quiesce")
            case ["copy", "running-config", "startup-config"]:
                switch.saved_drain = switch.drained_at is not None
                switch.faults.discard(SwitchFault.UNSAVED_CHANGES)
            case ["cli", "vrf", _]:
                pass
            case ["copy", url, file]:
                await asyncio.sleep(switch.draw_duration(_COPY_TAKES) / self._speed)
                if not await switch.fetch(url, file):
                    raise _CommandError(_FAILED, f"Error copying {url} to {file}")
            case ["verify", "/sha512", file] | ["install", "source", file]:
                return self._use_file(command, file)
            case ["reload", "now"]:
                switch.restart()
            case _:
                raise _CommandError(_INVALID, f"Invalid input (at token 0: {command!r})")
        return {}

    def _use_file(self, command: str, file: str) -> Body | str:
        if (image := self._switch.files.get(file)) is None:
            raise _CommandError(_FAILED, f"Error reading {file} (No such file or directory)")
        if command.startswith("verify"):
            return f"{command} = {image.sha512}\n"
        if not image.version:
            raise _CommandError(_FAILED, "The source is not a valid software image")
        self._boot_file, self._switch.next_version = file.replace(":", ":/"), image.version
        return {}

    def _show(self, what: str) -> Body | str | None:
        switch = self._switch
        links = {f"Ethernet{port}/1": is_up for port, _, is_up in switch.links()}
        match what:
            case "version":
                return {
                    "mfgName": "Arista",
                    "modelName": "DCS-7060X6-64PE",
                    "serialNumber": switch.serial,
                    "version": switch.version,
                    "internalVersion": f"{switch.version}-1.emulated",
                    "uptime": switch.world.timeline.now - switch.booted_at,
                }
            case "boot-config":
                return {"softwareImage": self._boot_file}
            case "running-config diffs":
                return "+   description unsaved\n" * switch.has_unsaved_changes
            case "maintenance":
                return self._maintenance()
            case "interfaces status":
                switch.record_links_read()
                states = {n: "connected" if is_up else "notconnect" for n, is_up in links.items()}
                states["Management1"] = "connected"
                return {"interfaceStatuses": {n: {"linkStatus": s} for n, s in states.items()}}
            case "interfaces counters":
                octets = dict.fromkeys(("inOctets", "outOctets"), switch.port_bytes())
                return {"interfaces": dict.fromkeys(links, octets)}
            case "bgp summary vrf all":
                peers = {
                    f"fe80::{number:x}%{port}": {
                        "peerState": "Established" if is_up else "Active",
                        "ipv4Unicast": {"afiSafiState": "negotiated" if is_up else "configured"},
                    }
                    for number, (port, is_up) in enumerate(links.items(), start=1)
                }
                return {"vrfs": {"default": {"vrf": "default", "peers": peers}}}
        return None

    def _maintenance(self) -> Body:
        switch, is_drained = self._switch, self._switch.drained_at is not None
        state = "maintenanceModeEnter" if switch.is_entering_drain else "underMaintenance"
        unit = {
            "state": state if is_drained else "active",
            "adminState": "underMaintenance" if is_drained else "active",
            "onBootMaintenance": False,
            "intfsViolatingTrafficThreshold": is_drained and switch.carries_traffic,
        }
        units = {"System": unit} if is_drained or self._has_unit else {}
        return {"units": units, "interfaces": {}, "vrfs": {}}


def _in_format(said: Body | str, form: str) -> Body:
    if form == "text":
        return {"output": said if isinstance(said, str) else ""}
    if isinstance(said, str):
        raise _CommandError(_NO_JSON, "This is an unconverted command")
    return said
