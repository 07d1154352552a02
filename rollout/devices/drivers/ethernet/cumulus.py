"""Drive a Cumulus Linux switch through NVUE, whose jobs and images are like those of NVOS."""

import math
from collections.abc import AsyncIterator, Callable
from urllib.parse import quote as escape

from rollout.devices.drivers import nvos
from rollout.devices.drivers.ethernet.base import Lease, SwitchImage, TrafficMeter, reading_of
from rollout.devices.drivers.nvos import ROOT, SYSTEM
from rollout.devices.errors import DeviceError
from rollout.devices.transport.http import JsonApi, Resource, dig, quote, text_at
from rollout.model.ethernet import SwitchReading

_IMAGE, _REVISIONS, _UNIT = f"{SYSTEM}/image", f"{ROOT}/revision", "all-protocols"
# The whole of /interface or /vrf is megabytes on a large switch.
_PORTS = f"{ROOT}/interface?" + "&".join(
    f"include=/*/{part}" for part in ("type", "link/oper-status", "link/state", "link/stats")
)
_NEIGHBOURS = f"{ROOT}/vrf?include=/*/router/bgp/neighbor"
_NO_PROMPT = {"auto-prompt": {"ays": "ays_yes"}}
_DRAINED = {"enabled", "maintenance"}  # releases differ in the word, and in the key
_COUNTERS = ("in-bytes", "out-bytes")
_REFUSED = ("invalid", "apply_error", "apply_fail", "ignore_fail", "ays_fail", "ays_no")


class Cumulus:
    """This implements `SwitchDriver`. `polls` yields until a job's or a change's deadline."""

    def __init__(self, api: JsonApi, polls: Callable[[], AsyncIterator[None]]) -> None:
        self._api, self._polls = api, polls
        self._meter = TrafficMeter()

    async def read(self) -> SwitchReading:
        api = self._api
        system, platform = await api.get(SYSTEM), await api.get(nvos.PLATFORM)
        ports = {n: p for n, p in (await api.get(_PORTS)).items() if text_at(p, "type") == "swp"}
        links = [
            name
            for name, port in ports.items()
            if text_at(port, "link", "oper-status") == "up"
            or dig(port, "link", "state", "up") is not None
            if text_at(port, "link", "oper-status") != "down"
        ]
        sessions = [
            f"{peer} in {vrf}"
            for vrf, its in (await api.find(_NEIGHBOURS, may_be_empty=True) or {}).items()
            if isinstance(peers := dig(its, "router", "bgp", "neighbor"), dict)
            for peer, session in peers.items()
            if (text_at(session, "state") or "").lower() == "established"
        ]
        unit = dig(await api.find(f"{ROOT}/maintenance", may_be_empty=True), "unit", _UNIT)
        stats = [dig(port, "link", "stats") for port in ports.values()]
        release = text_at(system, "version", "product-release")
        uptime = system.get("uptime")
        return reading_of(
            {
                "version": release or text_at(system, "product-release"),
                "drained": bool({text_at(unit, "mode"), text_at(unit, "state")} & _DRAINED),
                "gbps": self._meter.gbps([dig(s, k) for s in stats for k in _COUNTERS]),
                "links_up": len(links),
                "sessions_up": len(sessions),
                "names_up": links + sessions,
                "serial": text_at(platform, "serial-number"),
                "uptime": uptime if isinstance(uptime, int) else None,
            }
        )

    async def stage(self, image: SwitchImage, lease: Lease) -> None:
        await self._job(_IMAGE, "fetch", {"remote-url": image.url}, lease)
        await self._job(f"{_IMAGE}/files/{escape(image.image.sha256)}", "install", {}, lease)

    async def drain(self, lease: Lease) -> None:
        await self._set_maintenance("enabled", lease)

    async def arm(self, image: SwitchImage, lease: Lease) -> None:
        if not await self._is_armed():
            await self._job(_IMAGE, "boot-next", {"partition": "other"}, lease)
        if not await self._is_armed():
            raise DeviceError("it would boot the partition that it is running")

    async def restart(self, image: SwitchImage, lease: Lease) -> None:
        await self._api.post(SYSTEM, nvos.action("reboot", {"no-confirm": True}), await lease())

    async def undrain(self, lease: Lease) -> None:
        await self._set_maintenance("disabled", lease)

    async def _is_armed(self) -> bool:
        image = await self._api.get(_IMAGE)
        return nvos.build_of(image, "next") not in (None, nvos.build_of(image, "current"))

    async def _job(self, uri: str, name: str, parameters: Resource, lease: Lease) -> None:
        """Start an action, and wait for its job to succeed."""
        job = nvos.job_in(await self._api.post(uri, nvos.action(name, parameters), await lease()))
        if job is None:
            raise DeviceError(f"it started no job to {name} the image")
        async for _ in self._polls():
            found = await self._api.get(job.uri)
            if text_at(found, "state") == "action_success":
                return
            if text_at(found, "state") == "action_error":
                raise DeviceError(f"its job to {name} the image failed: {nvos.job_text(found)}")
        raise DeviceError(f"its job to {name} the image did not end")

    async def _set_maintenance(self, mode: str, lease: Lease) -> None:
        api = self._api
        created = (await api.post(_REVISIONS, {}, math.inf)).body
        if not created:
            raise DeviceError("it opened no revision of its configuration")
        revision = escape(next(iter(created)), safe="")
        await api.patch(f"{ROOT}/maintenance/unit/{_UNIT}?rev={revision}", {"mode": mode}, None)
        apply = {"state": "apply", **_NO_PROMPT}
        await api.patch(f"{_REVISIONS}/{revision}", apply, None, await lease())
        async for _ in self._polls():
            state = text_at(await api.get(f"{_REVISIONS}/{revision}"), "state") or ""
            if state == "applied":
                await api.patch(f"{_REVISIONS}/applied", {"state": "save", **_NO_PROMPT}, None)
            if state in ("applied", "applied_and_saved"):
                return
            if state in _REFUSED:
                raise DeviceError(f"it refused the change of its maintenance mode: {quote(state)}")
        raise DeviceError("it did not apply the change of its maintenance mode")
