"""An emulated tray's Redfish resources, shaped like those of real GB200 trays and switches."""

from datetime import UTC, datetime, timedelta
from typing import Any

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
_LEAK_DETECTORS = "/Chassis/Chassis_0/ThermalSubsystem/LeakDetection/LeakDetectors"
_SWITCH_LEAK_DETECTORS = "/Chassis/System_0/LeakDetectors"
_PROCESSORS = "/Systems/HGX_Baseboard_0/Processors"
_NVLINKS = [f"NVLink_{index}" for index in range(18)]

# Device clocks are often months out.
_DEVICE_EPOCH = datetime(2025, 1, 6, tzinfo=UTC)
_TRAY_CHASSIS = ["BMC_0", "Chassis_0", "PDB_0", "ERoT_BMC_0", "HGX_Chassis_0", "HGX_ERoT_BMC_0"]
_SWITCH_CHASSIS = ["System_0", "MGX_BMC_0", "MGX_ERoT_BMC_0"]


def resource(tray: Tray, path: str, expand: bool = False) -> Body | None:
    """`path` is below the service root."""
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


def _members(tray: Tray, path: str) -> list[str] | None:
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
    if path.startswith(_PROCESSORS) and path.endswith("/Ports"):
        return _NVLINKS if path.split("/")[-2] in gpus else None
    names = {
        "/Chassis": _TRAY_CHASSIS,
        "/Systems": ["System_0"],
        "/Managers": ["BMC_0", "HGX_BMC_0"],
        _PROCESSORS: ["CPU_0", "CPU_1", *gpus],
        _LEAK_DETECTORS: ["Chassis_0_LeakDetector_0_ColdPlate"],
    }.get(path)
    return names and [name for name in names if tray.hmc_up or not name.startswith("HGX_")]


def _single(tray: Tray, path: str) -> Body | None:
    parent, _, name = path.rpartition("/")
    if path == "":
        return _service_root(tray)
    if path == "/UpdateService":
        return _update_service(tray)
    if path == "/TaskService":
        return {"Id": "TaskService", "ServiceEnabled": True, "Tasks": _link(TASKS)}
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
        body = _task(tray, tray.tasks[name])
    elif parent == "/Chassis":
        body = _chassis(tray, name)
        if tray.kind is Kind.SWITCH and name == "System_0":
            body["LeakDetectors"] = _link(_SWITCH_LEAK_DETECTORS)
    elif parent in (_LEAK_DETECTORS, _SWITCH_LEAK_DETECTORS):
        body = {"DetectorState": "Critical" if Fault.LEAK in tray.faults else "OK"}
    elif parent == _PROCESSORS:
        body = {"ProcessorType": name[:3], "Status": {"Health": "OK", "State": "Enabled"}}
    elif parent != SESSIONS:
        body = _system(tray) | {"UUID": tray.uuid} if parent == "/Systems" else _manager(tray, name)
    return {"@odata.id": f"{ROOT}{parent}/{name}", "Id": name, "Name": name, **body}


def _is_link_down(tray: Tray, ports: str, name: str) -> bool:
    if name == "NVLink_3" and "GPU_0" in ports:
        return Fault.LINK_DOWN_ALREADY in tray.faults
    return name == "NVLink_7" and tray.upgraded and Fault.LINK_GOES_DOWN in tray.faults


def _time(t: float) -> str:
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
        **{name: _link(f"/{name}") for name in ("Chassis", "Managers", "Systems", "UpdateService")},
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


def _slot(slot: Slot) -> Body:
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
                "ActiveFirmwareSlot": _slot(part.active),
                "InactiveFirmwareSlot": _slot(part.inactive),
                "StageOnlyUpdateOptionSupported": part.family.stageable,
            }
        },
    }


def _task(tray: Tray, task: Task) -> Body:
    running = task.state == "Running"
    critical = task.status == "Critical" or any(
        severity == "Critical" for _, severity, _ in task.messages
    )
    # On real trays the percentage is mostly a clock, and the status is set only at the end.
    by_clock = min(int((tray.world.timeline.now - task.started) // 240) * 20, 80)
    return {
        "@odata.type": "#Task.v1_4_3.Task",
        "TaskState": task.state,
        "TaskStatus": "Critical" if critical and not running else "OK",
        "PercentComplete": by_clock if running else 100,
        "StartTime": _time(task.started),
        "TaskMonitor": f"{ROOT}{TASKS}/{task.id}/Monitor",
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


def _chassis(tray: Tray, name: str) -> Body:
    oem: Body = {}
    if "RoT" in name:
        copying = tray.world.timeline.now < tray.copying_until
        status = "InProgress" if copying else "Completed"
        failed = Fault.BACKGROUND_COPY_FAILED in tray.faults
        oem["BackgroundCopyStatus"] = "Failed" if failed else status
    elif name == "Chassis_0":
        oem["HardwareWriteProtectEnable"] = Fault.WRITE_PROTECTED in tray.faults
    identity = {} if name == "HGX_Chassis_0" else _identity(tray)
    model = f"{tray.pod.platform.gpu} NVL"
    return {"Model": model, "Oem": {"Nvidia": oem}, **identity}


def _system(tray: Tray) -> Body:
    is_switch = tray.kind is Kind.SWITCH
    unwell = tray.upgraded and Fault.HEALTH_GOES_CRITICAL in tray.faults
    unwell |= tray.kind is Kind.SWITCH and tray.suffers(BadBundle.KILLS_SWITCHES)
    progress = "OSRunning" if tray.booted else "PCIResourceConfigStarted"
    return {
        "PowerState": tray.power,
        "PowerRestorePolicy": "AlwaysOn" if Fault.ALWAYS_ON in tray.faults else "LastState",
        "BootProgress": {"LastState": "None" if is_switch or tray.power == "Off" else progress},
        "Actions": {"#ComputerSystem.Reset": {"target": ROOT + SYSTEM_RESET}},
        "Status": {"Health": "Critical" if unwell else "OK", "State": "Enabled"},
        **(_identity(tray) if is_switch else {}),
    }


def _manager(tray: Tray, name: str) -> Body:
    restarted_at = tray.restarted_at["hmc" if name.startswith("HGX_") else "bmc"]
    return {
        "LastResetTime": _time(restarted_at),
        "Oem": {"Nvidia": {"UptimeSeconds": round(tray.world.timeline.now - restarted_at, 2)}},
        "Actions": {"#Manager.Reset": {"target": f"{ROOT}/Managers/{name}/Actions/Manager.Reset"}},
    }
