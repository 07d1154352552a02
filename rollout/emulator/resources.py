"""Build an emulated tray's Redfish resources, modelled on real GB200 trays and switches."""

from datetime import UTC, datetime, timedelta
from typing import Any

from rollout.emulator import roots_of_trust
from rollout.emulator.faults import BadBundle, Fault
from rollout.emulator.hardware import Part, Slot, Task, Tray
from rollout.model.platform import Kind

Body = dict[str, Any]

ROOT = "/redfish/v1"
INVENTORY = "/UpdateService/FirmwareInventory"
TASKS = "/TaskService/Tasks"
SYSTEM = "/Systems/System_0"
MANAGER = "/Managers/BMC_0"
PUSH = "/UpdateService/update-multipart"
RAW_PUSH = "/UpdateService/update"
SESSIONS = "/SessionService/Sessions"
HMC_RESET = "/Managers/HGX_BMC_0/Actions/Manager.Reset"
SYSTEM_RESET = f"{SYSTEM}/Actions/ComputerSystem.Reset"
MANAGER_RESET = f"{MANAGER}/Actions/Manager.Reset"
LARGEST_IMAGE = 200 * 2**20
AUX_RESET = "/Chassis/BMC_0/Actions/Oem/NvidiaChassis.AuxPowerReset"
_THERMAL = "/Chassis/Chassis_0/ThermalSubsystem"
_LEAK_DETECTORS = f"{_THERMAL}/LeakDetection/LeakDetectors"
_SWITCH_LEAK_DETECTORS = "/Chassis/System_0/LeakDetectors"
_BASEBOARD = "/Systems/HGX_Baseboard_0"
_PROCESSORS = f"{_BASEBOARD}/Processors"
_AUX_RESET_INFO = "/Chassis/BMC_0/Oem/Nvidia/AuxPowerResetActionInfo"
_RESET_TYPES = {
    f"{SYSTEM}/ResetActionInfo": ["ForceOff", "PowerCycle", "GracefulShutdown", "On"],
    f"{MANAGER}/ResetActionInfo": ["GracefulRestart"],
    "/Managers/HGX_BMC_0/ResetActionInfo": ["GracefulRestart"],
    _AUX_RESET_INFO: ["AuxPowerCycle"],
}
_NVLINKS = [f"NVLink_{index}" for index in range(18)]

# Device clocks are often months out.
_DEVICE_EPOCH = datetime(2025, 1, 6, tzinfo=UTC)
_TRAY_CHASSIS = ["BMC_0", "Chassis_0", "PDB_0", "ERoT_BMC_0", "HGX_Chassis_0", "HGX_ERoT_BMC_0"]
_SWITCH_CHASSIS = ["System_0", "MGX_BMC_0", "MGX_ERoT_BMC_0"]


def resource(tray: Tray, path: str, expand: bool = False) -> Body | None:
    """Return the resource at a path below the service root, or None if there is none."""
    names = _members(tray, path)
    body = _single(tray, path) if names is None else _collection(tray, path, names, expand)
    return None if body is None else {"@odata.id": ROOT + path, **body}


def _link(path: str) -> Body:
    return {"@odata.id": ROOT + path}


def _collection(tray: Tray, path: str, names: list[str], expand: bool) -> Body:
    members = [_member(tray, path, name) if expand else _link(f"{path}/{name}") for name in names]
    name = path.rpartition("/")[2]
    return {"Name": f"{name} Collection", "Members": members, "Members@odata.count": len(members)}


def can_expand(tray: Tray) -> bool:
    return tray.kind is Kind.COMPUTE and Fault.NO_EXPAND not in tray.faults


def has_ac_cycle(tray: Tray) -> bool:
    is_fitted = tray.kind is Kind.COMPUTE and tray.pod.platform.compute.needs_ac_cycle
    return is_fitted and Fault.NO_AC_CYCLE not in tray.faults


def _members(tray: Tray, path: str) -> list[str] | None:
    """Name the members of a collection, or return None if the path is not one."""
    if path == INVENTORY:
        return list(tray.visible_parts())
    if path == TASKS:
        return [name for name, task in tray.tasks.items() if task.controller in ("bmc", "hmc")]
    if path == SESSIONS:
        return list(tray.sessions)
    if tray.kind is Kind.POWER:
        return {"/Chassis": ["PowerShelf_0"], "/Managers": ["PMC_0"]}.get(path)
    if tray.kind is Kind.SWITCH:
        return {
            "/Chassis": _SWITCH_CHASSIS,
            "/Systems": ["System_0"],
            "/Managers": ["BMC_0"],
            _SWITCH_LEAK_DETECTORS: ["leakage1"],
        }.get(path)
    gpus = [f"GPU_{index}" for index in range(tray.gpus if tray.gpus_report else 0)]
    if path == _LEAK_DETECTORS and Fault.NO_LEAK_DETECTORS in tray.faults:
        return []
    if path.startswith(_PROCESSORS) and path.endswith("/Ports"):
        links = [] if Fault.NO_NVLINK_PORTS in tray.faults else _NVLINKS
        return links if path.split("/")[-2] in gpus else None
    names = {
        "/Chassis": _TRAY_CHASSIS,
        "/Systems": ["System_0", "HGX_Baseboard_0"],
        "/Managers": ["BMC_0", "HGX_BMC_0"],
        _PROCESSORS: ["CPU_0", "CPU_1", *gpus],
        _LEAK_DETECTORS: ["Chassis_0_LeakDetector_0_ColdPlate"],
    }.get(path)
    return names and [name for name in names if tray.hmc_up or not name.startswith("HGX_")]


def _single(tray: Tray, path: str) -> Body | None:
    parent, _, name = path.rpartition("/")
    if roots_of_trust.PROTECTED in path:
        chassis = ROOT + path.partition(roots_of_trust.PROTECTED)[0]
        return roots_of_trust.resources(tray, chassis).get(ROOT + path)
    if path == "":
        return _service_root(tray)
    if path == "/UpdateService":
        return _update_service(tray)
    if path == "/TaskService":
        return {"Id": "TaskService", "ServiceEnabled": True, "Tasks": _link(TASKS)}
    if path in _RESET_TYPES and tray.kind is not Kind.POWER:
        parameter = {"Name": "ResetType", "AllowableValues": _RESET_TYPES[path]}
        return {"Id": name, "Parameters": [parameter]}
    if path == _THERMAL and tray.kind is Kind.COMPUTE:
        return {"Id": name, "LeakDetection": _link(f"{path}/LeakDetection")}
    if path == f"{_THERMAL}/LeakDetection" and tray.kind is Kind.COMPUTE:
        return {"Id": name, "LeakDetectors": _link(_LEAK_DETECTORS)}
    if path == "/SessionService":
        return {"Id": "SessionService", "Name": "Session Service", "Sessions": _link(SESSIONS)}
    return _member(tray, parent, name) if name in (_members(tray, parent) or ()) else None


def _member(tray: Tray, parent: str, name: str) -> Body:
    body: Body = {}
    if parent.endswith("/Ports"):
        body = {"LinkStatus": "LinkDown" if _is_link_down(tray, parent, name) else "LinkUp"}
    elif parent == INVENTORY:
        body = _part(tray, tray.parts.get(name) or tray.visible_parts()[name])
    elif parent == TASKS:
        body = task_body(tray, tray.tasks[name])
    elif parent == "/Chassis":
        body = _chassis(tray, name)
        if tray.kind is Kind.SWITCH and name == "System_0":
            body["LeakDetectors"] = _link(_SWITCH_LEAK_DETECTORS)
    elif parent in (_LEAK_DETECTORS, _SWITCH_LEAK_DETECTORS):
        is_disabled = Fault.LEAK_DETECTOR_DISABLED in tray.faults
        body = {
            "DetectorState": "Critical" if is_disabled or Fault.LEAK in tray.faults else "OK",
            "Status": {"State": "Disabled" if is_disabled else "Enabled"},
        }
    elif parent == _PROCESSORS:
        body = {"ProcessorType": name[:3], "Status": {"Health": "OK", "State": "Enabled"}}
        body |= {"Ports": _link(f"{parent}/{name}/Ports")} if name.startswith("GPU") else {}
    elif f"{parent}/{name}" == _BASEBOARD:
        links = {"ManagedBy": [_link("/Managers/HGX_BMC_0")]}
        body = {"PowerState": tray.power, "Processors": _link(_PROCESSORS), "Links": links}
    elif parent != SESSIONS:
        body = _system(tray) | {"UUID": tray.uuid} if parent == "/Systems" else _manager(tray, name)
    return {"@odata.id": f"{ROOT}{parent}/{name}", "Id": name, "Name": name, **body}


def _is_link_down(tray: Tray, ports: str, name: str) -> bool:
    if name == "NVLink_3" and "GPU_0" in ports:
        return Fault.LINK_DOWN_ALREADY in tray.faults
    return name == "NVLink_7" and tray.upgraded and Fault.LINK_GOES_DOWN in tray.faults


def device_time(t: float) -> str:
    return (_DEVICE_EPOCH + timedelta(seconds=t)).isoformat(timespec="seconds")


def _identity(tray: Tray) -> Body:
    other_maker = Fault.OTHER_MAKER in tray.faults
    return {
        "SerialNumber": f"X{tray.serial}" if Fault.OTHER_SERIAL in tray.faults else tray.serial,
        "Manufacturer": "Other Maker" if other_maker else "NVIDIA",
        "PartNumber": "OM-1000" if other_maker else "699-25859-0310",
    }


def _service_root(tray: Tray) -> Body:
    expands = can_expand(tray)
    return {
        "@odata.type": "#ServiceRoot.v1_15_0.ServiceRoot",
        "Id": "RootService",
        "Name": "Root Service",
        "RedfishVersion": "1.17.0",
        "Vendor": "NVIDIA",
        "ProtocolFeaturesSupported": {
            "ExpandQuery": dict.fromkeys(("ExpandAll", "Levels", "Links", "NoLinks"), expands)
        },
        "Tasks": _link("/TaskService"),
        "SessionService": _link("/SessionService"),
        "Links": {"Sessions": _link(SESSIONS)},
        **{name: _link(f"/{name}") for name in ("Chassis", "Managers", "UpdateService")},
        **({} if tray.kind is Kind.POWER else {"Systems": _link("/Systems")}),
    }


def _update_service(tray: Tray) -> Body:
    options = ["StageAndActivate"] + ([] if Fault.NO_STAGING in tray.faults else ["StageOnly"])
    apply_time = "OnReset" if tray.kind is Kind.POWER and not tray.applies_at_once else "Immediate"
    multipart = {
        "MultipartHttpPushUri": ROOT + PUSH,
        "Oem": {"Nvidia": {"MultipartHttpPushUriOptions": {"UpdateOptionSupport": options}}},
    }
    return {
        "@odata.type": "#UpdateService.v1_11_0.UpdateService",
        "Id": "UpdateService",
        "Name": "Update Service",
        "ServiceEnabled": True,
        "FirmwareInventory": _link(INVENTORY),
        "MaxImageSizeBytes": LARGEST_IMAGE,
        "Actions": {},
        "HttpPushUri": ROOT + RAW_PUSH,
        "HttpPushUriOptions": {"HttpPushUriApplyTime": {"ApplyTime": apply_time}},
        **({} if tray.kind is Kind.POWER else multipart),
    }


def slot_body(slot: Slot) -> Body:
    return {
        "FirmwareComparisonNumber": slot.stamp,
        "FirmwareState": slot.state,
        "Version": slot.version,
    }


def _part(tray: Tray, part: Part) -> Body:
    return {
        "@odata.type": "#SoftwareInventory.v1_4_0.SoftwareInventory",
        "Name": "Software Inventory",
        "SoftwareId": f"0x{part.family.identifier:04X}",
        "Status": {"Health": "OK", "State": "Enabled"},
        "Updateable": True,
        "Version": part.active.version,
        "WriteProtected": Fault.WRITE_PROTECTED in tray.faults,
        "Oem": {
            "Nvidia": {
                "ActiveFirmwareSlot": slot_body(part.active),
                "InactiveFirmwareSlot": slot_body(part.inactive),
                "StageOnlyUpdateOptionSupported": part.family.stageable,
            }
        },
    }


def task_body(tray: Tray, task: Task, tasks: str = ROOT + TASKS) -> Body:
    running = task.state == "Running"
    critical = task.status == "Critical" or any(
        severity == "Critical" for _, severity, _ in task.messages
    )
    # On real trays the percentage is mostly a clock, and the status is set only at the end.
    by_clock = min(int((tray.world.timeline.now - task.started) // 240) * 20, 80)
    return {
        "@odata.type": "#Task.v1_4_3.Task",
        "TaskState": "Running" if task.says_running else task.state,
        "TaskStatus": "Critical" if critical and not running else "OK",
        "PercentComplete": by_clock if running else 100,
        "StartTime": device_time(task.started),
        "TaskMonitor": f"{tasks}/{task.id}/Monitor",
        "Messages": [
            {
                "MessageId": message_id,
                "Message": f"{message_id.rpartition('.')[2]}: {', '.join(arguments)}",
                "MessageArgs": arguments,
                "Severity": severity,
            }
            for message_id, severity, arguments in task.messages
        ],
    }


def background_copy(tray: Tray) -> str:
    if Fault.BACKGROUND_COPY_FAILED in tray.faults:
        return "Failed"
    if tray.world.timeline.now < tray.copying_until:
        return "InProgress"
    return "Pending" if Fault.BACKGROUND_COPY_PENDING in tray.faults else "Completed"


def _action(name: str, target: str, info: str) -> Body:
    return {f"#{name}": {"target": ROOT + target, "@Redfish.ActionInfo": ROOT + info}}


def _chassis(tray: Tray, name: str) -> Body:
    oem: Body = {}
    body: Body = {"ChassisType": "Component"} | _identity(tray)
    if "RoT" in name:
        oem["BackgroundCopyStatus"] = background_copy(tray)
        if tray.security_floor is not None:
            oem["RoTProtectedComponents"] = _link(f"/Chassis/{name}{roots_of_trust.PROTECTED}")
    elif name == "Chassis_0":
        oem["HardwareWriteProtectEnable"] = Fault.WRITE_PROTECTED in tray.faults
        body |= {"ChassisType": "Shelf", "ThermalSubsystem": _link(_THERMAL)}
    elif name == "HGX_Chassis_0":
        body = {"ChassisType": "Zone"}
    elif name == "BMC_0" and has_ac_cycle(tray):
        aux = _action("NvidiaChassis.AuxPowerReset", AUX_RESET, _AUX_RESET_INFO)
        body["Actions"] = {"Oem": aux}
    platform = tray.pod.platform
    model = f"{platform.gpu} NVL" if platform.racks else f"HGX {platform.gpu}"
    return {"Model": model, "Oem": {"Nvidia": oem}, **body}


def boot_progress(tray: Tray, last: str = "OSRunning") -> str:
    if tray.kind is Kind.SWITCH or tray.power == "Off" or not tray.shows_boot:
        return "None"
    return last if tray.booted else "PCIResourceConfigStarted"


def is_unhealthy(tray: Tray) -> bool:
    """Return whether the device reports Critical health."""
    is_killed = tray.kind is Kind.SWITCH and tray.runs_bad_bundle(BadBundle.KILLS_SWITCHES)
    return is_killed or (tray.upgraded and Fault.HEALTH_GOES_CRITICAL in tray.faults)


def _system(tray: Tray) -> Body:
    return {
        "PowerState": tray.power,
        "PowerRestorePolicy": "AlwaysOn" if Fault.ALWAYS_ON in tray.faults else "LastState",
        "BootProgress": {"LastState": boot_progress(tray)},
        "Actions": _action("ComputerSystem.Reset", SYSTEM_RESET, f"{SYSTEM}/ResetActionInfo"),
        "Status": {"Health": "Critical" if is_unhealthy(tray) else "OK", "State": "Enabled"},
        "Links": {"ManagedBy": [_link(MANAGER)]},
        **(_identity(tray) if tray.kind is Kind.SWITCH else {}),
    }


def _manager(tray: Tray, name: str) -> Body:
    controller, path = "hmc" if name.startswith("HGX_") else "bmc", f"/Managers/{name}"
    restarted_at = tray.restarted_at[controller]
    image, part = next((n, p) for n, p in tray.parts.items() if p.controller == controller)
    return {
        "Model": "OpenBmc",
        "FirmwareVersion": part.active.version,
        "LastResetTime": device_time(restarted_at),
        "Oem": {"Nvidia": {"UptimeSeconds": round(tray.world.timeline.now - restarted_at, 2)}},
        "Actions": _action(
            "Manager.Reset", f"{path}/Actions/Manager.Reset", f"{path}/ResetActionInfo"
        ),
        "Links": {"ActiveSoftwareImage": _link(f"{INVENTORY}/{image}")},
    }
