"""Distort a device's replies according to the faults that it has."""

from rollout.emulator.faults import Fault
from rollout.emulator.hardware import Tray
from rollout.emulator.resources import INVENTORY, MANAGER, ROOT, SYSTEM, Body

# This is small enough to split a tray's inventory over several pages.
_PAGE = 5


def distort(tray: Tray, path: str, body: Body, skip: int = 0) -> Body:
    faults = tray.faults
    if "Members" in body:
        for member in body["Members"]:
            if len(member) > 1:
                distort(tray, member["@odata.id"].removeprefix(ROOT), member)
        return _distort_collection(tray, path, body, skip)
    if path.startswith(f"{INVENTORY}/") and Fault.NO_SLOTS in faults:
        del body["Oem"]
    if path.startswith(f"{INVENTORY}/HGX_FW_GPU") and Fault.GPUS_LOOK_ABSENT in faults:
        body |= {"Updateable": False, "Status": {"Health": "Critical", "State": "Absent"}}
    elif path == "/UpdateService":
        _distort_update_service(tray, body)
    elif path == MANAGER and Fault.NO_UPTIME in faults:
        del body["Oem"]
    elif path == SYSTEM and Fault.BIOS_IN_SYSTEM in faults:
        body["BiosVersion"] = tray.parts["HGX_FW_CPU_0"].active.version
    elif "Model" in body and Fault.ODD_MODEL_NAME in faults:
        body["Model"] = "GB NVL"
    return body


def _distort_update_service(tray: Tray, body: Body) -> None:
    faults = tray.faults
    if faults & {Fault.ONLY_SIMPLE_UPDATE, Fault.ONLY_RAW_PUSH}:
        del body["MultipartHttpPushUri"], body["Oem"]
    if Fault.ONLY_SIMPLE_UPDATE in faults:
        del body["HttpPushUri"]
        target = f"{ROOT}/UpdateService/Actions/UpdateService.SimpleUpdate"
        body["Actions"] = {"#UpdateService.SimpleUpdate": {"target": target}}
    if Fault.SERVICE_LOOKS_OFFLINE in faults:
        body["Status"] = {"State": "UnavailableOffline"}
    if Fault.STRAY_ACTIONS_KEY in faults:
        stray = {"Nvidia": {"#NvidiaUpdateService.PublicKeyExchange": {"target": f"{ROOT}/None"}}}
        body.setdefault("Actions", {})["Oem"] = stray


def _distort_collection(tray: Tray, path: str, body: Body, skip: int) -> Body:
    if path != INVENTORY:
        return body
    members = body["Members"]
    if Fault.PAGED in tray.faults:
        body["Members"] = members[skip : skip + _PAGE]
        if skip + _PAGE < len(members):
            body["Members@odata.nextLink"] = f"{ROOT}{path}?$skip={skip + _PAGE}"
    if Fault.NO_MEMBERS in tray.faults or tray.has(Fault.NO_MEMBERS_ONCE, once=True):
        del body["Members"]
    elif tray.has(Fault.MEMBERS_AND_ERROR, once=True):
        body |= {"Members": members[:1], "error": {"code": "Base.1.18.InternalError"}}
    return body
