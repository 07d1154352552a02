"""Assemble an emulated site on loopback: its devices, its scheduler and its own record."""

import base64
import secrets
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from aiohttp import web

from rollout.emulator import bmc, nvos
from rollout.emulator.cumulus import Nvue
from rollout.emulator.eapi import Eapi
from rollout.emulator.ethernet import build_fabrics
from rollout.emulator.faults import BadBundle, Fault
from rollout.emulator.firmware import NEW, OLD, Family, families
from rollout.emulator.hardware import Pod, Tray, World
from rollout.emulator.interruptions import USUAL_GPU_HOURS_BETWEEN, Interruptions
from rollout.emulator.layout import PodSpec
from rollout.emulator.listeners import Listeners
from rollout.emulator.record import Record
from rollout.emulator.refusal import RefusalError, hang_up
from rollout.emulator.scheduler import Scheduler
from rollout.emulator.sessions import USERNAME
from rollout.emulator.timeline import Timeline
from rollout.files.fault_trace import FaultTrace
from rollout.model.platform import Kind

_SHELVES_IN_A_RACK = 8


class EmulatedSite:
    """An emulated site builds its devices and scheduler, and serves them inside `serving`.

    A `whole_rack` also has NVOS, network cards and power shelves. With `own_ports`, which `tls`
    implies, each device has its own port. Devices answer as NVIDIA's do, unless `services` has
    another Redfish service for their kind. With `planes`, each fabric has Ethernet switches.
    """

    def __init__(
        self,
        specs: Sequence[PodSpec],
        speed: float = 1.0,
        seed: int = 0,
        random_faults: bool = True,
        has_scheduler: bool = True,
        whole_rack: bool = False,
        own_ports: bool = False,
        tls: bool = False,
        shelves: int = _SHELVES_IN_A_RACK,
        bad_bundle: BadBundle | None = None,
        gpu_hours_between: float | None = None,
        services: Mapping[Kind, bmc.Service] | None = None,
        interrupt_jobs: bool = False,
        trace: FaultTrace | None = None,
        planes: int = 0,
        pods_per_leaf: int = 1,
    ) -> None:
        self._services = services or {}
        self._families: dict[tuple[str, Kind], list[Family]] = {}
        self._own_ports, self._tls = own_ports or tls, tls
        self._shelves = shelves if whole_rack else 0
        self.bmc_addresses: dict[str, str] = {}
        self.os_addresses: dict[str, str] = {}
        self.speed = speed
        self.target = NEW  # the release that `off_target` compares with
        self.has_scheduler = has_scheduler
        self.password = secrets.token_urlsafe(12)
        self.url = ""
        self.world = World(
            Timeline(speed), Record(), seed, random_faults, whole_rack, self.password, bad_bundle
        )
        self.pods = {spec.name: self._build_pod(spec) for spec in specs}
        self.devices = {
            d.name: d for pod in self.pods.values() for d in pod.trays + pod.switches + pod.shelves
        }
        pods = list(self.pods.values())
        self.switches = build_fabrics(self.world, pods, planes, pods_per_leaf) if planes else {}
        self.switch_addresses: dict[str, str] = {}
        self.image_store: Path | None = None  # which it serves, for the switches to fetch from
        self._switch_apis = {
            name: Eapi(switch, speed) if switch.platform == "eos" else Nvue(switch)
            for name, switch in self.switches.items()
        }
        self.scheduler = Scheduler(self.world, self.pods, has_scheduler)
        self.world.workload = self.scheduler
        self.interruptions = Interruptions(self.world, pods, self.scheduler, speed)
        self.interruptions.restart_jobs = interrupt_jobs
        if trace:
            self.interruptions.replay(trace)
        is_usual = (random_faults or interrupt_jobs) and not trace
        if gpu_hours_between or is_usual or bad_bundle is BadBundle.INTERRUPTS:
            self.interruptions.begin(gpu_hours_between or USUAL_GPU_HOURS_BETWEEN)

    def _build_pod(self, spec: PodSpec) -> Pod:
        pod = Pod(spec.name, spec.fabric, spec.platform)
        racks = spec.platform.racks
        for kind, letter, trays in (
            (Kind.COMPUTE, "c", pod.trays),
            (Kind.SWITCH, "s", pod.switches),
        ):
            number = spec.platform.trays(kind)
            for index in range(number):
                rack = f"{spec.name}-r{index * racks // number + 1}" if racks else "shared"
                trays.append(self._build(pod, kind, f"{pod.name}-{letter}{index + 1:02}", rack))
        for index in range(self._shelves * racks if spec.platform.power else 0):
            name, rack = f"{pod.name}-p{index + 1:02}", f"{pod.name}-r{index // self._shelves + 1}"
            pod.shelves.append(self._build(pod, Kind.POWER, name, rack))
        return pod

    def _build(self, pod: Pod, kind: Kind, name: str, rack: str) -> Tray:
        service, sort = self._services.get(kind), (pod.platform.name, kind)
        if sort not in self._families:
            usual = families(pod.platform, kind, self.world.whole_rack)
            self._families[sort] = service.families(usual) if service else usual
        tray = Tray(self.world, pod, kind, name, rack, self._families[sort])
        tray.makes_background_copies &= service is None or service.makes_background_copies
        return tray

    def replace(self, name: str, release: int) -> None:
        """Swap a device for other hardware, with its own firmware, certificate and host key."""
        self.devices[name].install_hardware(release)
        self.listeners.change_identity(name)

    def cut_off(self, names: Iterable[str], is_cut_off: bool = True) -> None:
        """Make these devices' BMCs unreachable, as a network outage does, or reachable again."""
        for name in names:
            faults = self.devices[name].faults
            (faults.add if is_cut_off else faults.discard)(Fault.UNREACHABLE)

    def off_target(self) -> list[str]:
        """Name the devices that are not up and running the target release, or a later fix."""
        return [
            name
            for name, device in self.devices.items()
            if not device.booted
            or any(
                p.active.version != p.family.version(self.target)
                for p in device.parts.values()
                if not (device.runs_fix(p) and p.active.stamp > self.target)
            )
        ] + [name for name, switch in self.switches.items() if not switch.is_on(self.target)]

    def report(self) -> dict[str, object]:
        """Summarise the site's state and its violations, as `/record` serves them."""
        self.world.timeline.catch_up()
        off_target = self.off_target()
        replicas = [replica for job in self.scheduler.replicas.values() for replica in job]
        devices = len(self.devices) + len(self.switches)
        return {
            "devices": devices,
            "devices_on_target": devices - len(off_target),
            "off_target": off_target,
            "violations": self.world.record.violations,
            "holds": self.scheduler.holds,
            "replicas_down": [f"{r.job.name}/{r.name}" for r in replicas if r.state != "running"],
            "stopped_for_nothing": self.scheduler.stopped_for_nothing,
            "powered_off": [name for name, device in self.devices.items() if device.power == "Off"],
            "counts": self.world.record.counts,
            "outages": self.scheduler.outages,
        }

    @asynccontextmanager
    async def serving(self, port: int = 0) -> AsyncIterator[None]:
        self.listeners = Listeners()
        async with self.listeners:
            self.url = await self.listeners.web(self._handle, port)
            for name, device in self.devices.items():
                bmc_url, nvos_url = f"{self.url}/bmc/{name}", f"{self.url}/nvos/{name}"
                if self._own_ports:
                    handler = partial(self._handle_device, name=name)
                    bmc_url = nvos_url = await self.listeners.web(
                        handler, 0, name if self._tls else None
                    )
                self.bmc_addresses[name] = bmc_url
                if self.world.whole_rack and device.kind is not Kind.POWER:
                    ssh = await self.listeners.ssh(device)
                    self.os_addresses[name] = (
                        f"{ssh} {nvos_url}" if device.kind is Kind.SWITCH else ssh
                    )
            for name in self.switches:
                url, handler = (
                    f"{self.url}/ethernet/{name}",
                    partial(self._handle_switch, name=name),
                )
                if self._own_ports:
                    url = await self.listeners.web(handler, 0, name if self._tls else None)
                self.switch_addresses[name] = url
            yield

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self.world.timeline.catch_up()
        path = request.path.rstrip("/")
        match path.split("/"):
            case ["", "bmc" | "nvos", name, *_] if name in self.devices:
                return await self._handle_device(request, name)
            case ["", "ethernet", name, *_] if name in self.switches:
                return await self._handle_switch(request, name)
            case ["", "images", name] if self.image_store and name.isalnum():
                return web.FileResponse(self.image_store / name)
            case ["", "interruptions"] if request.method == "GET":
                return self._interruptions(request.query.get("since", "2000-01-01T00:00Z"))
            case ["", "record"]:
                return web.json_response(self.report())
            case ["", "replace", name] if name in self.devices and request.method == "POST":
                self.replace(name, OLD)
                return web.json_response({"serial": self.devices[name].serial})
        return await self.scheduler.handle(request, path)

    def _interruptions(self, since: str) -> web.Response:
        if not (self.scheduler.answers and self.interruptions.answers):
            raise web.HTTPServiceUnavailable
        try:
            found = self.interruptions.since(datetime.fromisoformat(since).astimezone(UTC))
        except ValueError:
            raise web.HTTPBadRequest(text="`since` is not an ISO 8601 time") from None
        return web.json_response({"interruptions": found})

    async def _handle_switch(self, request: web.BaseRequest, name: str) -> web.StreamResponse:
        self.world.timeline.catch_up()
        self.world.record.counts["requests"] += 1
        if not self.switches[name].answers:
            return hang_up(request)
        login = base64.b64encode(f"{USERNAME}:{self.password}".encode()).decode()
        if request.headers.get("Authorization") != f"Basic {login}":
            raise web.HTTPUnauthorized
        path = request.path.rstrip("/").removeprefix(f"/ethernet/{name}")
        try:
            return await self._switch_apis[name].handle(request, path)
        except RefusalError as refusal:
            return refusal.response

    async def _handle_device(self, request: web.BaseRequest, name: str) -> web.StreamResponse:
        self.world.timeline.catch_up()
        device, path = self.devices[name], request.path.rstrip("/")
        if nvos.ROOT in path and "image" in device.parts:
            disk = self.listeners.disk(device)
            return await nvos.handle(request, device, path.partition(nvos.ROOT)[2], disk)
        if path.startswith(("/bmc/", "/nvos/")):  # on the shared port, where the path names it
            path = "/" + "".join(path.split("/", 3)[3:])
        return await bmc.handle(request, device, path, self._services.get(device.kind))
