"""An emulated tray's Redfish resources, shaped like those of real GB200 trays and switches."""

from datetime import UTC, datetime, timedelta
from typing import Any

from rollout.emulator.faults import Fault
from rollout.emulator.hardware import Part, Slot, Task, Tray
from rollout.model.platform import Kind

Body = dict[str, Any]

ROOT = "/redfish/v1"
INVENTORY = "/UpdateService/FirmwareInventory"
TASKS = "/TaskService/Tasks"
SYSTEM = "/Systems/System_0"
MANAGER = "/Managers/BMC_0"
PUSH = "/UpdateService/update-multipart"
SYSTEM_RESET = f"{SYSTEM}/Actions/ComputerSystem.Reset"
MANAGER_RESET = f"{MANAGER}/Actions/Manager.Reset"
AUX_RESET = "/Chassis/BMC_0/Actions/Oem/NvidiaChassis.AuxPowerReset"
LARGEST_IMAGE = 200 * 2**20
_LEAK_DETECTORS = "/Chassis/Chassis_0/ThermalSubsystem/LeakDetection/LeakDetectors"

# Device clocks are often months out.
_DEVICE_EPOCH = datetime(2025, 1, 6, tzinfo=UTC)
_TRAY_CHASSIS = ("BMC_0", "Chassis_0", "PDB_0", "ERoT_BMC_0", "HGX_Chassis_0", "HGX_ERoT_BMC_0")
_SWITCH_CHASSIS = ("System_0", "MGX_BMC_0", "MGX_ERoT_BMC_0")


def resource(tray: Tray, path: str, expand: bool = False) -> Body | None:
    """`path` is below the service root."""
    names = _members(tray, path)
    body = _single(tray, path) if names is None else _collection(tray, path, names, expand)
    return None if body is None else {"@odata.id": ROOT + path, **body}


def _link(path: str) -> Body:
    return {"@odata.id": ROOT + path}


def _collection(tray: Tray, path: str, names: list[str], expand: bool) -> Body:
    paths = [f"{path}/{name}" for name in names]
    members = [resource(tray, p) if expand else _link(p) for p in paths]
    name = path.rpartition("/")[2]
    return {"Name": f"{name} Collection", "Members": members, "Members@odata.count": len(members)}


def _members(tray: Tray, path: str) -> list[str] | None:
    is_switch = tray.kind is Kind.SWITCH
    if path == INVENTORY:
        return list(tray.visible_parts())
    if path == TASKS:
        return list(tray.tasks)
    if path == "/Chassis":
        names = _SWITCH_CHASSIS if is_switch else _TRAY_CHASSIS
        return [name for name in names if tray.hmc_up or not name.startswith("HGX_")]
    if path == _LEAK_DETECTORS and not is_switch:
        return ["Chassis_0_LeakDetector_0_ColdPlate"]
    return {"/Systems": ["System_0"], "/Managers": ["BMC_0"]}.get(path)


def _single(tray: Tray, path: str) -> Body | None:
    parent, _, name = path.rpartition("/")
    if path == "":
        return _service_root(tray)
    if path == "/UpdateService":
        return _update_service(tray)
    if path == "/TaskService":
        return {"Id": "TaskService", "ServiceEnabled": True, "Tasks": _link(TASKS)}
    if name not in (_members(tray, parent) or ()):
        return None
    if parent == INVENTORY:
        body = _part(tray, tray.parts[name])
    elif parent == TASKS:
        body = _task(tray, tray.tasks[name])
    elif parent == "/Chassis":
        body = _chassis(tray, name)
    elif parent == _LEAK_DETECTORS:
        body = {"DetectorState": "Critical" if Fault.LEAK in tray.faults else "OK"}
    else:
        body = _system(tray) if path == SYSTEM else _manager(tray)
    return {"Id": name, "Name": name, **body}


def _time(t: float) -> str:
    return (_DEVICE_EPOCH + timedelta(seconds=t)).isoformat(timespec="seconds")


def _serial(tray: Tray) -> str:
    return f"X{tray.serial}" if Fault.OTHER_SERIAL in tray.faults else tray.serial


def _service_root(tray: Tray) -> Body:
    expands = tray.kind is Kind.COMPUTE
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
        **{name: _link(f"/{name}") for name in ("Chassis", "Managers", "Systems", "UpdateService")},
    }


def _update_service(tray: Tray) -> Body:
    options = ["StageAndActivate"] + ([] if Fault.NO_STAGING in tray.faults else ["StageOnly"])
    return {
        "@odata.type": "#UpdateService.v1_11_0.UpdateService",
        "Id": "UpdateService",
        "Name": "Update Service",
        "ServiceEnabled": True,
        "FirmwareInventory": _link(INVENTORY),
        "MaxImageSizeBytes": LARGEST_IMAGE,
        "MultipartHttpPushUri": ROOT + PUSH,
        "Oem": {"Nvidia": {"MultipartHttpPushUriOptions": {"UpdateOptionSupport": options}}},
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
    critical = any(severity == "Critical" for _, severity, _ in task.messages)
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
    identity = {} if name == "HGX_Chassis_0" else {"SerialNumber": _serial(tray)}
    model = f"{tray.pod.platform.gpu} NVL"
    return {"Manufacturer": "NVIDIA", "Model": model, "Oem": {"Nvidia": oem}, **identity}


def _system(tray: Tray) -> Body:
    is_switch = tray.kind is Kind.SWITCH
    progress = "OSRunning" if tray.booted else "PCIResourceConfigStarted"
    return {
        "PowerState": tray.power,
        "PowerRestorePolicy": "AlwaysOn" if Fault.ALWAYS_ON in tray.faults else "LastState",
        "BootProgress": {"LastState": "None" if is_switch or tray.power == "Off" else progress},
        "Actions": {"#ComputerSystem.Reset": {"target": ROOT + SYSTEM_RESET}},
        **({"SerialNumber": _serial(tray)} if is_switch else {}),
    }


def _manager(tray: Tray) -> Body:
    uptime = round(tray.world.timeline.now - tray.restarted_at, 2)
    return {
        "LastResetTime": _time(tray.restarted_at),
        "Oem": {"Nvidia": {"UptimeSeconds": uptime}},
        "Actions": {"#Manager.Reset": {"target": ROOT + MANAGER_RESET}},
    }
