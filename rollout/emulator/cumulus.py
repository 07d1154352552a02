"""Serve an emulated Cumulus Linux switch's NVUE API."""

from collections.abc import Callable
from typing import Any

from aiohttp import web

from rollout.emulator.ethernet import EthernetSwitch
from rollout.emulator.faults import SwitchFault
from rollout.emulator.nvos import ROOT
from rollout.emulator.refusal import hang_up, parse
from rollout.model.ethernet import SwitchTimes

Body = dict[str, Any]

_INSTALL_TAKES = SwitchTimes().stage


class Nvue:
    """This keeps what only Cumulus has: two partitions, jobs, and revisions of its settings."""

    def __init__(self, switch: EthernetSwitch) -> None:
        self._switch = switch
        self._partitions = {"1": switch.version, "2": switch.version}
        self._jobs: list[Body] = []
        self._revisions: dict[str, Body] = {}

    async def handle(self, request: web.BaseRequest, path: str) -> web.Response:
        switch, path = self._switch, path.removeprefix(ROOT)
        if request.method == "GET":
            return web.json_response(self._read(path))
        if request.method == "PATCH" or path == "/revision":
            change = parse(await request.read())
            return web.json_response(self._configure(path, request.query.get("rev"), change))
        ((action, body),) = parse(await request.read()).items()
        parameters = body.get("parameters", {})
        match path.split("/"), action:
            case ["", "system", "image"], "@fetch":
                url = parameters["remote-url"]
                is_done = await switch.fetch(url, url.rpartition("/")[2])
                job = self._start(None if is_done else f"Failed to fetch {url}")
            case ["", "system", "image", "files", name], "@install":
                job = self._install(name)
            case ["", "system", "image"], "@boot-next":
                switch.next_version = self._partitions[self._other]
                job = self._start()
            case ["", "system"], "@reboot":
                switch.restart()
                if SwitchFault.NO_REPLY_TO_RELOAD in switch.faults:
                    return hang_up(request)
                job = self._start()
            case _:
                raise web.HTTPNotFound
        return web.Response(text=str(job), status=201)

    def _configure(self, path: str, revision: str | None, change: Body) -> Body:
        switch, revisions = self._switch, self._revisions
        match path.split("/")[1:], change.get("state"):
            case ["revision"], None:
                revision = str(len(revisions) + 1)
                return {revision: revisions.setdefault(revision, {"state": "pending"})}
            case ["maintenance", "unit", "all-protocols"], None if revision in revisions:
                revisions[revision]["mode"] = change["mode"]
            case ["revision", "applied"], "save":
                switch.saved_drain = switch.drained_at is not None
            case ["revision", number], "apply" if number in revisions:
                switch.set_drain(revisions[number]["mode"] == "enabled")
                revisions[number]["state"] = "applied"
            case _:
                raise web.HTTPNotFound
        return change

    def _partition_of(self, version: str) -> str:
        return next(number for number, its in self._partitions.items() if its == version)

    @property
    def _other(self) -> str:
        return "2" if self._partition_of(self._switch.version) == "1" else "1"

    def _install(self, name: str) -> int:
        image = self._switch.files.get(name)
        if not (image and (version := image.version)):
            return self._start(f"{name} is not a valid image")
        takes = self._switch.draw_duration(_INSTALL_TAKES)
        return self._start(None, takes, lambda: self._partitions.update({self._other: version}))

    def _start(
        self, error: str | None = None, takes: float = 0, then: Callable[[], None] = lambda: None
    ) -> int:
        """Start a job, and return its number."""
        job = {"state": "running", "status": ""}

        def end() -> None:
            job.update(state="action_error" if error else "action_success", status=error or "")
            then()

        self._jobs.append(job)
        self._switch.world.timeline.after(takes, end)
        return len(self._jobs)

    def _read(self, path: str) -> Body:
        switch = self._switch
        match path.split("/")[1:]:
            case ["system"]:
                uptime = int(switch.world.timeline.now - switch.booted_at)
                return {"version": {"product-release": switch.version}, "uptime": uptime}
            case ["platform"]:
                return {"serial-number": switch.serial}
            case ["system", "image"]:
                return {
                    "current": self._partition_of(switch.version),
                    "next": self._partition_of(switch.next_version),
                    **{f"partition{n}": {"build-id": its} for n, its in self._partitions.items()},
                }
            case ["interface"]:
                switch.record_links_read()
                stats = dict.fromkeys(("in-bytes", "out-bytes"), switch.port_bytes())
                ports = {
                    f"swp{port}": {
                        "type": "swp",
                        "link": {"oper-status": "up" if is_up else "down", "stats": stats},
                    }
                    for port, _, is_up in switch.links()
                }
                return ports | {"eth0": {"type": "eth", "link": {"oper-status": "up"}}}
            case ["vrf"]:
                neighbours = {
                    f"swp{port}": {"state": "established" if is_up else "idle"}
                    for port, peer, is_up in switch.links()
                    if isinstance(peer, EthernetSwitch)
                }
                return {"default": {"router": {"bgp": {"neighbor": neighbours}}}}
            case ["maintenance"]:
                mode = "disabled" if switch.drained_at is None else "enabled"
                return {"unit": {"all-protocols": {"mode": mode}}}
            case ["revision", number] if number in self._revisions:
                return {"state": self._revisions[number]["state"]}
            case ["action", number] if number.isdecimal() and 0 < int(number) <= len(self._jobs):
                return self._jobs[int(number) - 1]
        raise web.HTTPNotFound
