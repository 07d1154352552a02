"""An emulated BMC's HTTP side. It is strict where NVIDIA's is."""

import base64
import json

from aiohttp import BodyPartReader, web

from rollout.emulator import packages, resources, updates
from rollout.emulator.faults import Fault
from rollout.emulator.hardware import Tray
from rollout.emulator.resources import INVENTORY, ROOT, Body
from rollout.model.platform import Kind

USERNAME = "admin"
_LOCKED_AFTER = 10
_HGX_CHASSIS = f"{ROOT}/Chassis/HGX_Chassis_0"


class _RefusalError(Exception):
    def __init__(self, status: int, message_id: str) -> None:
        self.status = status
        self.message_id = message_id


class Bmc:
    def __init__(self, password: str) -> None:
        self._login = "Basic " + base64.b64encode(f"{USERNAME}:{password}".encode()).decode()

    async def handle(self, request: web.BaseRequest, tray: Tray, path: str) -> web.StreamResponse:
        tray.world.record.counts["requests"] += 1
        if not tray.answers:
            return _hang_up(request)
        try:
            if path:  # the service root needs no login
                self._log_in(request, tray)
            if request.method == "GET":
                return _get(request, tray, path)
            if request.method != "POST":
                raise _RefusalError(405, "Base.1.18.OperationNotAllowed")
            if path == resources.PUSH:
                return await _upload(request, tray)
            _reset(tray, path, _parse(await request.read()).get("ResetType"))
            return web.Response(status=204)
        except _RefusalError as refusal:
            message = {"MessageId": refusal.message_id}
            error = {"code": refusal.message_id, "@Message.ExtendedInfo": [message]}
            return web.json_response({"error": error}, status=refusal.status)

    def _log_in(self, request: web.BaseRequest, tray: Tray) -> None:
        right = request.headers.get("Authorization") == self._login
        if not right or Fault.OTHER_PASSWORD in tray.faults or tray.bad_logins >= _LOCKED_AFTER:
            tray.bad_logins += 1
            raise _RefusalError(401, "Base.1.18.NoValidSession")
        tray.bad_logins = 0


def _hang_up(request: web.BaseRequest) -> web.Response:
    if request.transport:
        request.transport.abort()
    return web.Response()


def _parse(raw: bytes) -> Body:
    try:
        body = json.loads(raw)
    except ValueError:
        body = None
    if not isinstance(body, dict):
        raise _RefusalError(400, "Base.1.18.MalformedJSON")
    return body


def _get(request: web.BaseRequest, tray: Tray, path: str) -> web.Response:
    expand = "$expand" in request.query
    if expand and tray.kind is Kind.SWITCH:
        raise _RefusalError(501, "Base.1.18.QueryParameterUnsupported")
    body = resources.resource(tray, path, expand)
    if body is None:
        raise _RefusalError(404, "Base.1.18.ResourceNotFound")
    if path.startswith(INVENTORY) and (expand or path != INVENTORY):
        tray.note_versions_read()
    return web.json_response(body)


def _reset(tray: Tray, path: str, reset_type: object) -> None:
    is_switch = tray.kind is Kind.SWITCH
    match path, reset_type:
        case resources.SYSTEM_RESET, "ForceOff" | "GracefulShutdown":
            tray.power_off(graceful=reset_type == "GracefulShutdown")
        case resources.SYSTEM_RESET, "On" if not is_switch:
            tray.power_on()
        case resources.SYSTEM_RESET, "PowerCycle" | "On" if is_switch:
            tray.cycle()
        case (resources.AUX_RESET, "AuxPowerCycle") | (
            resources.MANAGER_RESET,
            "GracefulRestart",
        ) if not is_switch and ROOT + path == tray.pod.platform.compute.cycle.uri:
            if tray.power != "Off":
                raise _RefusalError(400, "Base.1.18.ChassisPowerStateOffRequired")
            tray.cycle()
        case _:
            raise _RefusalError(400, "Base.1.18.ActionNotSupported")


async def _upload(request: web.BaseRequest, tray: Tray) -> web.Response:
    if request.content_type != "multipart/form-data":
        raise _RefusalError(415, "Base.1.18.HeaderInvalid")
    if request.content_length is None:
        raise _RefusalError(411, "Base.1.18.HeaderMissing")
    if request.content_length > resources.LARGEST_IMAGE:
        raise _RefusalError(413, "Base.1.18.PayloadTooLarge")
    try:
        parameters, head, size = await _read_form(request)
    except (ValueError, AssertionError, ConnectionError):
        raise _RefusalError(415, "Base.1.18.HeaderInvalid") from None
    tray.world.timeline.catch_up()
    upload = _understand(tray, parameters, packages.read(head, size))
    # As on a real tray, this is noticed only once the whole body has arrived.
    if updates.is_busy(tray, upload.controller):
        raise _RefusalError(400, "Update.1.0.UpdateInProgress")
    task = updates.begin(tray, upload)
    if tray.strikes(Fault.LOST_UPLOAD_REPLY, once=True):
        return _hang_up(request)
    path = f"{resources.TASKS}/{task.id}"
    brief = {"@odata.id": ROOT + path, "Id": task.id, "TaskState": "Running", "TaskStatus": "OK"}
    # The BMC passes on the HMC's body, but not its headers.
    headers = {"Location": f"{ROOT}{path}/Monitor"} if upload.controller == "bmc" else {}
    return web.json_response(brief, status=202, headers=headers)


async def _read_form(request: web.BaseRequest) -> tuple[Body, bytes, int]:
    """The parameters, the file's first bytes and its size. The rest of it is not kept."""
    parameters, head, size = None, b"", 0
    async for part in await request.multipart():
        if not isinstance(part, BodyPartReader):
            continue
        if part.name == "UpdateParameters":
            parameters = _parse(await part.read())
        elif part.name == "UpdateFile":
            if part.headers.get("Content-Type") != "application/octet-stream":
                raise _RefusalError(415, "Base.1.18.HeaderInvalid")
            while chunk := await part.read_chunk(2**18):
                head += chunk[: max(packages.LONGEST_HEADER - size, 0)]
                size += len(chunk)
    if parameters is None or not size:
        raise _RefusalError(400, "Base.1.18.PropertyMissing")
    return parameters, head, size


def _understand(tray: Tray, parameters: Body, package: packages.Package | None) -> updates.Upload:
    targets = parameters.get("Targets")
    if not isinstance(targets, list):
        raise _RefusalError(400, "Base.1.18.PropertyMissing")
    if parameters.get("@Redfish.OperationApplyTime", "Immediate") != "Immediate":
        raise _RefusalError(400, "Base.1.18.PropertyValueNotInList")
    stage_only = parameters.get("Oem") == {"Nvidia": {"UpdateOption": "StageOnly"}}
    if stage_only and Fault.NO_STAGING in tray.faults:
        raise _RefusalError(400, "Base.1.18.PropertyValueNotInList")

    only: frozenset[str] = frozenset()
    if targets == [_HGX_CHASSIS] and tray.kind is Kind.COMPUTE:
        controllers = {"hmc"}
    else:
        only = frozenset(str(target).removeprefix(f"{ROOT}{INVENTORY}/") for target in targets)
        if not only <= tray.parts.keys():
            raise _RefusalError(400, "Base.1.18.InvalidObject")
        controllers = {tray.parts[name].controller for name in only} or {"bmc"}
    if len(controllers) > 1:
        raise _RefusalError(400, "Base.1.18.InvalidObject")
    if controllers == {"hmc"} and not tray.hmc_up:
        raise _RefusalError(502, "Base.1.18.CouldNotEstablishConnection")
    force = parameters.get("ForceUpdate") is True
    return updates.Upload(package, controllers.pop(), only, stage_only, force)
