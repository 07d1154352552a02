"""Serve a compute tray's Redfish as upstream bmcweb does, built as in Meta's public source.

It follows `update_service.hpp`: two upload parameters and no others, one target, no staging, and a
500 for whatever the daemon behind it refuses. The HMC is not passed through. Some of its versions
are mirrored instead, under ids that change whenever the BMC starts.
"""

import hashlib
import zlib
from dataclasses import replace

from aiohttp import web

from rollout.emulator import resources, updates, uploads
from rollout.emulator.firmware import FIXED_FAMILY, Family
from rollout.emulator.hardware import Part, Task, Tray
from rollout.emulator.packages import Package
from rollout.emulator.refusal import RefusalError, parse
from rollout.emulator.resources import INVENTORY, ROOT, TASKS, Body

_SYSTEM, _MANAGER = "/Systems/system", "/Managers/bmc"
_LARGEST_BODY = 256 * 2**20
_APPLY_TIME = "@Redfish.OperationApplyTime"
_BMC = f"{FIXED_FAMILY}_0"
_BOARDS = ("HDD", "PDB", "SCM")
_MIRRORED = {"HGX_FW_BMC": "HGX_hmc", "HGX_FW_CPU": "HGX_cpu", "HGX_FW_GPU": "HGX_gpu"}
_BOARD_PARTS = {"CPLD": "PDB_cpld", "VR": "PDB_vr"}
_RESET_TYPES = {
    "Systems": ["ForceOff", "PowerCycle", "GracefulShutdown", "On", "ForceOn"],
    "Managers": ["GracefulRestart", "ForceRestart"],
    "Chassis": ["PowerCycle"],
}


class Bmcweb:
    makes_background_copies = False  # it reports none

    def families(self, usual: list[Family]) -> list[Family]:
        """Return its parts. With a whole rack, bundles carry the CPLD and the regulators too."""
        cards = [family for family in usual if family.controller == "host"]
        names = {FIXED_FAMILY: "manager:bmc"} | {k: f"name:{v}_*" for k, v in _MIRRORED.items()}
        own = [
            replace(family, stageable=False, expected_as=names[family.name])
            for family in usual
            if family.name in names
        ]
        for name, number, target in (("CPLD", 1, "cpld"), ("VR", 2, "regulator")):
            versions = ("00010002", "00010003") if cards else ("00010002",)
            expected = f"name:*_{_BOARD_PARTS[name]}_*"
            carried_by = target if cards else None
            own.append(
                Family(
                    name, 0, number, carried_by, versions, False, expected_as=expected, owner="bmc"
                )
            )
        return own + cards

    async def answer(self, request: web.BaseRequest, tray: Tray, path: str) -> web.Response:
        path = path.removeprefix(ROOT)
        if request.method == "GET":
            expand = "$expand" in request.query
            if path.startswith(INVENTORY) and (expand or path != INVENTORY):
                tray.record_versions_read()
            return web.json_response(_resource(tray, path, expand))
        if request.method != "POST":
            raise RefusalError(405, "Base.1.19.OperationNotAllowed")
        if path == resources.PUSH:
            return _update(tray, *await uploads.read_form(request, tray, _LARGEST_BODY))
        if path == resources.RAW_PUSH:  # only ever for the BMC, which then restarts
            package = await uploads.read_raw(request, tray, _LARGEST_BODY)
            return _update(tray, {"Targets": [ROOT + _MANAGER], _APPLY_TIME: "Immediate"}, package)
        _reset(tray, path, parse(await request.read()))
        return web.Response(status=204)


def _product(tray: Tray) -> str:
    return "".join(word.title() for word in tray.pod.platform.name.split("-"))


def _hashed(version: str) -> str:
    return hashlib.sha512(version.encode()).hexdigest()[:8]


def _inventory(tray: Tray) -> dict[str, str]:
    """Map each inventory id to its part's name. The ids change when the BMC next starts."""
    ids = {}
    for name, part in tray.visible_parts().items():
        family, number = part.family.name, name.rpartition("_")[2]
        stem = _MIRRORED.get(family) or f"{_product(tray)}_{_BOARD_PARTS.get(family)}"
        random = zlib.crc32(f"{tray.serial} {tray.restarted_at['bmc']} {name}".encode()) % 10_000
        ids[_hashed(part.active.version) if name == _BMC else f"{stem}_{number}_{random}"] = name
    return ids


def _link(path: str) -> Body:
    return {"@odata.id": ROOT + path}


def _members(tray: Tray, path: str) -> list[str] | None:
    if path == INVENTORY:
        spare = tray.parts[_BMC].inactive
        waiting = [_hashed(spare.version)] if spare.state == "PendingActivation" else []
        return list(dict.fromkeys([*_inventory(tray), *waiting]))
    return {
        "/Systems": ["system"],
        "/Managers": ["bmc"],
        "/Chassis": [f"{_product(tray)}_{board}" for board in _BOARDS],
        f"{_SYSTEM}/Processors": [],
        TASKS: list(tray.tasks),
    }.get(path)


def _resource(tray: Tray, path: str, expand: bool = False) -> Body:
    parent, _, name = path.rpartition("/")
    if (names := _members(tray, path)) is not None:
        paths = [f"{path}/{each}" for each in names]
        members = [_resource(tray, each) if expand else _link(each) for each in paths]
        return _link(path) | {"Members": members, "Members@odata.count": len(members)}
    if name in (_members(tray, parent) or ()):
        return _link(path) | {"Id": name, "Name": name} | _member(tray, parent, name)
    if name == "ResetActionInfo" and path.count("/") == 3 and _resource(tray, parent):
        types = _RESET_TYPES[path.split("/")[1]]
        return _link(path) | {"Parameters": [{"Name": "ResetType", "AllowableValues": types}]}
    if path not in _SERVICES:
        raise RefusalError(404, "Base.1.19.ResourceNotFound")
    return _link(path) | _SERVICES[path]


_SERVICES: dict[str, Body] = {
    "": {
        "Id": "RootService",
        "Name": "Root Service",
        "RedfishVersion": "1.17.0",
        "ProtocolFeaturesSupported": {"ExpandQuery": {"Levels": True, "NoLinks": True}},
        "Links": {
            "ManagerProvidingService": _link(_MANAGER),
            "Sessions": _link(resources.SESSIONS),
        },
        "Tasks": _link("/TaskService"),
        **{name: _link(f"/{name}") for name in ("Chassis", "Managers", "Systems", "UpdateService")},
    },
    "/TaskService": {"Id": "TaskService", "Tasks": _link(TASKS)},
    "/UpdateService": {
        "Id": "UpdateService",
        "ServiceEnabled": True,
        "HttpPushUri": ROOT + resources.RAW_PUSH,
        "MultipartHttpPushUri": ROOT + resources.PUSH,
        "MaxImageSizeBytes": _LARGEST_BODY,
        "FirmwareInventory": _link(INVENTORY),
        "HttpPushUriOptions": {"HttpPushUriApplyTime": {"ApplyTime": "Immediate"}},
    },
}


def _member(tray: Tray, parent: str, name: str) -> Body:
    if parent == TASKS:
        return _task(tray, tray.tasks[name])
    if parent == INVENTORY:
        return _software(tray.parts.get(_inventory(tray).get(name, "")), tray)
    path = f"{parent}/{name}"
    action = {"/Systems": "ComputerSystem", "/Managers": "Manager"}.get(
        parent, "Chassis"
    ) + ".Reset"
    reset = {
        "target": f"{ROOT}{path}/Actions/{action}",
        "@Redfish.ActionInfo": f"{ROOT}{path}/ResetActionInfo",
    }
    body: Body = {"Actions": {f"#{action}": reset}, "Links": {"ManagedBy": [_link(_MANAGER)]}}
    if parent == "/Chassis":
        serial = tray.serial if name.endswith("PDB") else f"{name[-3:]}{tray.serial}"
        body["Links"]["ComputerSystems"] = [_link(_SYSTEM)]
        return body | {
            "ChassisType": "RackMount",
            "Manufacturer": "Emulated",
            "SerialNumber": serial,
        }
    if parent == "/Systems":
        return body | {
            "PowerState": tray.power,
            "BootProgress": {"LastState": "None"},  # nothing in Meta's layers sets it
            "Processors": _link(f"{_SYSTEM}/Processors"),
            "Status": {"Health": "Critical" if resources.is_unhealthy(tray) else "OK"},
            "UUID": tray.uuid,
        }
    version = tray.parts[_BMC].active.version
    return body | {
        "ManagerType": "BMC",
        "Model": "OpenBmc",
        "FirmwareVersion": version,
        "LastResetTime": resources.device_time(tray.restarted_at["bmc"]),
        "Links": {
            "ActiveSoftwareImage": _link(f"{INVENTORY}/{_hashed(version)}"),
            "ManagerForServers": [_link(_SYSTEM)],
        },
    }


def _software(part: Part | None, tray: Tray) -> Body:
    """Describe an inventory member. With no part, it is the BMC image that awaits a restart."""
    return {
        "Name": "Software Inventory",
        "Version": (part.active if part else tray.parts[_BMC].inactive).version,
        "Status": {"Health": "OK", "State": "Enabled" if part else "StandbySpare"},
        "Updateable": True,
    }


def _task(tray: Tray, task: Task) -> Body:
    """Describe a task as bmcweb does, which says that an update failed but never why."""
    body = resources.task_body(tray, task)
    if body["TaskStatus"] == "Critical":
        body["TaskState"] = "Exception"
    events = [each for each in body["Messages"] if each["MessageId"].startswith("TaskEvent")]
    return body | {"Messages": events, "TaskMonitor": f"{ROOT}/TaskService/TaskMonitors/{task.id}"}


def _update(tray: Tray, parameters: Body, package: Package | None) -> web.Response:
    if parameters.keys() - {"Targets", _APPLY_TIME}:
        raise RefusalError(400, "Base.1.19.PropertyUnknown")
    targets, when = parameters.get("Targets", []), parameters.get(_APPLY_TIME, "OnReset")
    if not isinstance(targets, list):
        raise RefusalError(400, "Base.1.19.PropertyValueTypeError")
    parts = {f"{ROOT}{INVENTORY}/{each}": name for each, name in _inventory(tray).items()}
    parts[ROOT + _MANAGER] = _BMC
    if len(targets) > 1 or not all(str(target) in parts for target in targets):
        raise RefusalError(400, "Base.1.19.PropertyValueFormatError")
    if when not in ("Immediate", "OnReset"):
        raise RefusalError(400, "Base.1.19.PropertyValueNotInList")
    # With no target it goes to the PLDM daemon, which has no device here.
    name = parts[targets[0]] if targets else None
    part = tray.parts.get(name or "")
    if part is None or tray.is_writing(part.controller) or not _is_accepted(part, when):
        raise RefusalError(500, "Base.1.19.InternalError")
    only = frozenset() if part.controller == "hmc" else frozenset([name or ""])
    tray.applies_at_once = name == _BMC and when == "Immediate"
    task = updates.begin(tray, updates.Upload(package, part.controller, only, False, False, True))
    body = _resource(tray, f"{TASKS}/{task.id}")
    return web.json_response(body, status=202, headers={"Location": body["TaskMonitor"]})


def _is_accepted(part: Part, when: str) -> bool:
    if part.controller == "hmc":
        return when == "Immediate"
    return when == "OnReset" or part.family.name != "VR"


def _reset(tray: Tray, path: str, parameters: Body) -> None:
    owner = path.partition("/Actions/")[0]
    actions = _resource(tray, owner).get("Actions", {})
    if all(action["target"] != ROOT + path for action in actions.values()):
        raise RefusalError(404, "Base.1.19.ResourceNotFound")
    kind, reset_type = owner.split("/")[1], parameters.get("ResetType")
    if parameters.keys() - {"ResetType"}:
        raise RefusalError(400, "Base.1.19.PropertyUnknown")
    if reset_type not in _RESET_TYPES[kind]:
        raise RefusalError(400, "Base.1.19.ActionParameterNotSupported")
    if kind == "Chassis":
        tray.cycle()
    elif kind == "Managers":
        tray.reset_controller("bmc")
    else:
        tray.reset_host(str(reset_type))
