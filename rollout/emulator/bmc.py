"""Serve an emulated BMC over HTTP: the login, and NVIDIA's Redfish, as strictly as NVIDIA does."""

from typing import Protocol
from urllib.parse import quote

from aiohttp import web

from rollout.emulator import resources, sessions, uploads
from rollout.emulator.faults import Fault
from rollout.emulator.firmware import Family
from rollout.emulator.hardware import Tray
from rollout.emulator.quirks import distort
from rollout.emulator.record import Violation
from rollout.emulator.refusal import RefusalError, hang_up, parse
from rollout.emulator.resources import INVENTORY, ROOT, SESSIONS
from rollout.model.platform import Kind

_UPLOADS = {
    resources.PUSH: uploads.multipart,
    resources.RAW_PUSH: uploads.raw_push,
    "/UpdateService/Actions/UpdateService.SimpleUpdate": uploads.simple_update,
}


class Service(Protocol):
    """A service answers Redfish requests in place of NVIDIA's, which is the default."""

    def families(self, usual: list[Family]) -> list[Family]:
        """Return the parts of its devices, given those that NVIDIA's would have."""

    @property
    def makes_background_copies(self) -> bool: ...

    async def answer(self, request: web.BaseRequest, tray: Tray, path: str) -> web.Response: ...


async def handle(
    request: web.BaseRequest, tray: Tray, path: str, service: Service | None = None
) -> web.StreamResponse:
    """Answer a request to a BMC. `path` starts at the device's root, and has no closing slash."""
    tray.world.record.counts["requests"] += 1
    if not tray.answers:
        return hang_up(request)
    if tray.has(Fault.REDIRECTS) and not request.path.endswith("/"):
        query = f"?{request.rel_url.raw_query_string}" if request.query_string else ""
        return web.Response(status=308, headers={"Location": f"{quote(path)}/{query}"})
    try:
        if (request.method, path) == ("POST", ROOT + SESSIONS):
            return await sessions.open_session(request, tray)
        if path != ROOT:  # the service root needs no login
            sessions.log_in(request, tray)
        if request.method == "DELETE" and path.startswith(ROOT + SESSIONS):
            return sessions.close_session(tray, path.rpartition("/")[2])
        if service:
            return await service.answer(request, tray, path)
        if not path.startswith(ROOT):
            raise RefusalError(404, "Base.1.18.ResourceNotFound")
        return await _answer(request, tray, path.removeprefix(ROOT))
    except RefusalError as refusal:
        return refusal.response


async def _answer(request: web.BaseRequest, tray: Tray, path: str) -> web.Response:
    """Answer as NVIDIA's BMC does. `path` is below the service root."""
    match request.method:
        case "GET":
            return _monitor(tray, path) if path.endswith("/Monitor") else _get(request, tray, path)
        case "POST" if path in _UPLOADS:
            return await _UPLOADS[path](request, tray)
        case "POST":
            _reset(tray, path, parse(await request.read()).get("ResetType"))
        case "PATCH" if path == "/UpdateService" and tray.kind is Kind.POWER:
            await set_apply_time(request, tray)
        case _:
            raise RefusalError(405, "Base.1.18.OperationNotAllowed")
    return web.Response(status=204)


def _get(request: web.BaseRequest, tray: Tray, path: str) -> web.Response:
    expand = "$expand" in request.query
    if expand and not resources.can_expand(tray):
        raise RefusalError(501, "Base.1.18.QueryParameterUnsupported")
    if expand and tray.upgraded and tray.has(Fault.EXPAND_BREAKS):
        raise RefusalError(500, "Base.1.18.InternalError")
    body = resources.resource(tray, path, expand)
    if body is None:
        raise RefusalError(404, "Base.1.18.ResourceNotFound")
    if path.startswith(INVENTORY) and (expand or path != INVENTORY):
        tray.record_versions_read()
    if tray.faults:
        skip = request.query.get("$skip", "0")
        body = distort(tray, path, body, int(skip) if skip.isdecimal() else 0)
    return web.json_response(body)


def _monitor(tray: Tray, path: str) -> web.Response:
    """Answer for a task monitor: 202 while running, then 204 once, even on failure, then 404."""
    task_path = path.removesuffix("/Monitor")
    task = tray.tasks.get(task_path.rpartition("/")[2])
    if task is None or task.monitor_spent or tray.has(Fault.MONITOR_NOT_FOUND):
        raise RefusalError(404, "Base.1.18.ResourceNotFound")
    if task.state == "Running":
        headers = {"Location": ROOT + path, "Retry-After": "1"}
        return web.json_response(resources.resource(tray, task_path), status=202, headers=headers)
    task.monitor_spent = True
    return web.Response(status=204)


async def set_apply_time(request: web.BaseRequest, tray: Tray) -> None:
    """Handle the PATCH that sets a power shelf's apply time."""
    options = parse(await request.read()).get("HttpPushUriOptions")
    has_etag = "If-Match" in request.headers
    if tray.has(Fault.REFUSES_IF_MATCH if has_etag else Fault.NEEDS_IF_MATCH):
        raise RefusalError(412 if has_etag else 428, "Base.1.18.PreconditionFailed")
    tray.applies_at_once = options == {"HttpPushUriApplyTime": {"ApplyTime": "Immediate"}}
    if tray.has(Fault.PATCH_ALREADY_EXISTS):
        raise RefusalError(400, "Base.1.18.PatchValueAlreadyExists")


def _reset(tray: Tray, path: str, reset_type: object) -> None:
    is_switch = tray.kind is Kind.SWITCH
    if tray.kind is Kind.POWER and path.startswith("/Chassis/"):
        return tray.violate(Violation.SHELF_POWER_CONTROL_USED)
    match path, reset_type:
        case resources.SYSTEM_RESET, "PowerCycle" | "On" if is_switch:
            return tray.cycle()
        case resources.SYSTEM_RESET, "ForceOff" | "GracefulShutdown" | "On" | "PowerCycle":
            return tray.reset_host(str(reset_type))
        case resources.MANAGER_RESET, "GracefulRestart":
            # On a server with no aux power, this is what activates firmware.
            is_cycle = not (is_switch or tray.pod.platform.compute.needs_ac_cycle)
            return (
                tray.cycle() if is_cycle and tray.power == "Off" else tray.reset_controller("bmc")
            )
        case resources.HMC_RESET, "GracefulRestart" if tray.kind is Kind.COMPUTE:
            return tray.reset_controller("hmc")
        case resources.AUX_RESET, "AuxPowerCycle" if resources.has_ac_cycle(tray):
            return aux_cycle(tray)
    raise RefusalError(400, "Base.1.18.ActionNotSupported")


def aux_cycle(tray: Tray) -> None:
    """Cycle a tray's auxiliary power. NVIDIA's BMCs refuse this while the host is on."""
    refuses = tray.has(Fault.REFUSES_CYCLE) or tray.has(Fault.REFUSES_CYCLE_ONCE, once=True)
    if tray.power != "Off" or refuses:
        tray.world.record.counts["cycles_refused"] += 1
        raise RefusalError(400, "Base.1.18.ChassisPowerStateOffRequired")
    tray.cycle()
