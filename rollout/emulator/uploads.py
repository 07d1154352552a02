"""Receive an image on an emulated BMC, by multipart upload, raw push or SimpleUpdate."""

from collections.abc import Awaitable, Callable

import aiohttp
from aiohttp import BodyPartReader, web

from rollout.emulator import packages, resources, updates
from rollout.emulator.faults import Fault
from rollout.emulator.hardware import Task, Tray
from rollout.emulator.refusal import RefusalError, hang_up, parse
from rollout.emulator.resources import INVENTORY, ROOT, Body
from rollout.model.device import is_loopback
from rollout.model.platform import Kind

_HGX_CHASSIS = f"{ROOT}/Chassis/HGX_Chassis_0"
_CHUNK = 2**18


async def multipart(request: web.BaseRequest, tray: Tray) -> web.Response:
    if tray.kind is Kind.POWER or tray.faults & {Fault.ONLY_SIMPLE_UPDATE, Fault.ONLY_RAW_PUSH}:
        raise RefusalError(404, "Base.1.18.ResourceNotFound")
    return begin(request, tray, _parse_upload(tray, *await read_form(request, tray)))


async def raw_push(request: web.BaseRequest, tray: Tray) -> web.Response:
    """Handle a raw push. As on NVIDIA's BMCs, an update that comes this way is forced."""
    package = await read_raw(request, tray)
    owner, is_forced = updates.owner_of(tray, package), tray.kind is not Kind.POWER
    return begin(request, tray, updates.Upload(package, owner, frozenset(), False, is_forced))


async def simple_update(request: web.BaseRequest, tray: Tray) -> web.Response:
    if not tray.has(Fault.ONLY_SIMPLE_UPDATE):
        raise RefusalError(404, "Base.1.18.ResourceNotFound")
    return begin(request, tray, _parse_upload(tray, *await fetch(request, tray)))


async def read_form(
    request: web.BaseRequest, tray: Tray, largest: int = resources.LARGEST_IMAGE
) -> tuple[Body, packages.Package | None]:
    """Read a multipart upload's parameters and package."""
    _check_headers(request, "multipart/form-data", largest)
    parameters, package, has_file = None, None, False
    try:
        async for part in await request.multipart():
            if isinstance(part, BodyPartReader) and part.name == "UpdateParameters":
                parameters = parse(await part.read())
            elif isinstance(part, BodyPartReader) and part.name == "UpdateFile":
                if part.headers.get("Content-Type") != "application/octet-stream":
                    raise RefusalError(415, "Base.1.18.HeaderInvalid")
                package, has_file = await _receive(tray, part.read_chunk), True
    except (ValueError, AssertionError, ConnectionError):
        raise RefusalError(415, "Base.1.18.HeaderInvalid") from None
    if parameters is None or not has_file:
        raise RefusalError(400, "Base.1.18.PropertyMissing")
    return parameters, package


async def read_raw(
    request: web.BaseRequest, tray: Tray, largest: int = resources.LARGEST_IMAGE
) -> packages.Package | None:
    _check_headers(request, "application/octet-stream", largest)
    try:
        return await _receive(tray, request.content.read)
    except ConnectionError:
        raise RefusalError(400, "Base.1.18.UnrecognizedRequestBody") from None


async def fetch(request: web.BaseRequest, tray: Tray) -> tuple[Body, packages.Package | None]:
    """Read a SimpleUpdate's parameters, and download the package that they point to."""
    parameters = parse(await request.read())
    url = str(parameters.get("ImageURI"))
    if not is_loopback(url):  # an emulated device has no business with a real network
        raise RefusalError(400, "Base.1.18.CouldNotEstablishConnection")
    try:
        async with aiohttp.request(
            "GET", url, allow_redirects=False, raise_for_status=True
        ) as source:
            return parameters, await _receive(tray, source.content.read)
    except aiohttp.ClientError:
        raise RefusalError(400, "Base.1.18.CouldNotEstablishConnection") from None


def _check_headers(request: web.BaseRequest, content_type: str, largest: int) -> None:
    if request.content_type != content_type:
        raise RefusalError(415, "Base.1.18.HeaderInvalid")
    if request.content_length is None:
        raise RefusalError(411, "Base.1.18.HeaderMissing")
    if request.content_length > largest:
        raise RefusalError(413, "Base.1.18.PayloadTooLarge")


async def _receive(tray: Tray, read: Callable[[int], Awaitable[bytes]]) -> packages.Package | None:
    """Read a package to its end, keeping only its header."""
    head, size, record = b"", 0, tray.world.record
    with record.receiving():
        while chunk := await read(_CHUNK):
            head += chunk[: max(packages.LONGEST_HEADER - size, 0)]
            size += len(chunk)
    tray.world.timeline.catch_up()
    return packages.read(head, size)


def _parse_upload(tray: Tray, parameters: Body, package: packages.Package | None) -> updates.Upload:
    """Check an upload's parameters as NVIDIA's BMC does, and work out what it asks for."""
    targets = parameters.get("Targets", [])
    if not isinstance(targets, list):
        raise RefusalError(400, "Base.1.18.PropertyValueTypeError")
    if parameters.get("@Redfish.OperationApplyTime", "Immediate") != "Immediate":
        raise RefusalError(400, "Base.1.18.PropertyValueNotInList")
    stage_only = parameters.get("Oem") == {"Nvidia": {"UpdateOption": "StageOnly"}}
    if stage_only and tray.has(Fault.NO_STAGING):
        raise RefusalError(400, "Base.1.18.PropertyValueNotInList")

    only: frozenset[str] = frozenset()
    if tray.has(Fault.REFUSES_NAMED_TARGETS):
        controllers = set() if targets else {updates.owner_of(tray, package)}
    elif targets == [_HGX_CHASSIS] and tray.kind is Kind.COMPUTE:
        controllers = {"hmc"}
    else:
        only = frozenset(str(target).removeprefix(f"{ROOT}{INVENTORY}/") for target in targets)
        known = only <= tray.visible_parts().keys()
        controllers = {tray.parts[name].controller for name in only} or {"bmc"} if known else set()
    if len(controllers) != 1:
        raise RefusalError(400, "Base.1.18.InvalidObject")
    force = parameters.get("ForceUpdate") is True
    knows_no_force = tray.has(Fault.REFUSES_FORCE)
    if knows_no_force and "ForceUpdate" in parameters:
        raise RefusalError(400, "Base.1.18.PropertyUnknown")
    return updates.Upload(package, controllers.pop(), only, stage_only, force, knows_no_force)


def begin(
    request: web.BaseRequest,
    tray: Tray,
    upload: updates.Upload,
    tasks: str = ROOT + resources.TASKS,
) -> web.Response:
    """Start an upload's task, or refuse it. Like a real tray, do so only once the body is in."""
    if upload.controller == "hmc" and (
        not tray.hmc_up or tray.has(Fault.HMC_UNREACHABLE, once=True)
    ):
        raise RefusalError(502, "Base.1.18.CouldNotEstablishConnection")
    if tray.has(Fault.TOO_LARGE):
        raise RefusalError(413, "Base.1.18.PayloadTooLarge")
    if tray.has(Fault.NO_ROOM):
        raise RefusalError(400, "Base.1.18.InsufficientStorage")
    if tray.has(Fault.NOT_PICKED_UP, once=True):
        raise RefusalError(500, "Base.1.18.InternalError")
    if tray.has(Fault.BUSY_WITH_503, once=True):
        tray.run_foreign_task(upload.controller)
        raise RefusalError(503, "Base.1.18.ServiceTemporarilyUnavailable")
    if tray.has(Fault.BUSY_WITH_400, once=True):
        tray.run_foreign_task(upload.controller)
    if tray.is_writing(None if tray.has(Fault.ONE_UPDATE_AT_A_TIME) else upload.controller):
        tray.world.record.counts["uploads_refused_as_busy"] += 1
        raise RefusalError(400, "Update.1.0.UpdateInProgress")
    task = updates.begin(tray, upload)
    if tray.has(Fault.LOST_UPLOAD_REPLY, once=True):
        return hang_up(request)
    if tray.has(Fault.REFUSES_YET_RUNS, once=True):
        raise RefusalError(503, "Base.1.18.ServiceTemporarilyUnavailable")
    return _accepted(tray, task, f"{tasks}/{task.id}")


def _accepted(tray: Tray, task: Task, uri: str) -> web.Response:
    body: Body = {"@odata.id": uri, "Id": task.id, "TaskState": "Running", "TaskStatus": "OK"}
    body["@odata.type"] = "#Task.v1_4_3.Task"
    # The BMC passes on the HMC's body, but not its headers.
    headers = {"Location": f"{uri}/Monitor"} if task.controller == "bmc" else {}
    if tray.has(Fault.REPLY_NAMES_NO_TASK):
        body, headers = {}, {}
    elif tray.has(Fault.TASK_ONLY_IN_LOCATION):
        body, headers = {}, {"Location": f"{uri}/Monitor"}
    elif tray.has(Fault.TASK_ONLY_IN_MESSAGE):
        body, headers = {"Messages": [{"MessageId": "Task.1.0.New", "MessageArgs": [uri]}]}, {}
    return web.json_response(body, status=202, headers=headers)
