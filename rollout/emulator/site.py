"""An emulated site on one loopback port: each device under `/bmc/NAME`, and the scheduler."""

import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from aiohttp import web

from rollout.emulator.bmc import Bmc
from rollout.emulator.firmware import NEW
from rollout.emulator.hardware import Pod, Tray, World
from rollout.emulator.layout import PodSpec
from rollout.emulator.record import Record
from rollout.emulator.resources import ROOT
from rollout.emulator.scheduler import Scheduler
from rollout.emulator.timeline import Timeline
from rollout.model.errors import InputError
from rollout.model.platform import Kind

_BACKLOG = 4096  # a whole replica's devices connect at once


class EmulatedSite:
    def __init__(
        self,
        specs: Sequence[PodSpec],
        speed: float = 1.0,
        seed: int = 0,
        random_faults: bool = True,
        has_scheduler: bool = True,
    ) -> None:
        self.speed = speed
        self.has_scheduler = has_scheduler
        self.password = secrets.token_urlsafe(12)
        self.url = ""
        self.world = World(Timeline(speed), Record(), seed, random_faults)
        self.pods = {spec.name: self._build_pod(spec) for spec in specs}
        self.devices = {d.name: d for pod in self.pods.values() for d in pod.trays + pod.switches}
        self.scheduler = Scheduler(self.world, self.pods, has_scheduler)
        self.world.workload = self.scheduler
        self._bmc = Bmc(self.password)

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
                trays.append(
                    Tray(self.world, pod, kind, f"{pod.name}-{letter}{index + 1:02}", rack)
                )
        return pod

    def off_target(self) -> list[str]:
        """Devices that are not up on the new release."""
        return [
            name
            for name, device in self.devices.items()
            if not device.booted
            or any(p.active.version != p.family.version(NEW) for p in device.parts.values())
        ]

    def report(self) -> dict[str, object]:
        self.world.timeline.catch_up()
        off_target = self.off_target()
        replicas = [replica for job in self.scheduler.replicas.values() for replica in job]
        return {
            "devices": len(self.devices),
            "devices_on_target": len(self.devices) - len(off_target),
            "off_target": off_target,
            "violations": self.world.record.violations,
            "holds": self.scheduler.holds,
            "replicas_down": [f"{r.job.name}/{r.name}" for r in replicas if r.state != "running"],
            "counts": self.world.record.counts,
        }

    @asynccontextmanager
    async def serving(self, port: int = 0) -> AsyncIterator[None]:
        runner = web.ServerRunner(web.Server(self._handle, access_log=None), shutdown_timeout=1)
        await runner.setup()
        try:
            try:
                await web.TCPSite(runner, "127.0.0.1", port, backlog=_BACKLOG).start()
            except OSError:
                raise InputError(
                    f"--port {port}: it is in use or not allowed. Choose another."
                ) from None
            self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
            yield
        finally:
            await runner.cleanup()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self.world.timeline.catch_up()
        path = request.path.rstrip("/")
        if path.startswith("/bmc/"):
            name, root, below = path.removeprefix("/bmc/").partition(ROOT)
            if not root or name not in self.devices:
                raise web.HTTPNotFound
            return await self._bmc.handle(request, self.devices[name], below)
        if path == "/record":
            return web.json_response(self.report())
        return await self.scheduler.handle(request, path)
