"""Report an emulated tray's security floor, as NVIDIA's roots of trust do."""

from typing import Any

from rollout.emulator.hardware import Tray

PROTECTED = "/Oem/NvidiaRoT/RoTProtectedComponents"
# Each root of trust, and the inventory id of the BMC that it protects.
_PROTECTS = {
    "ERoT_BMC_0": "FW_BMC_0",
    "HGX_ERoT_BMC_0": "HGX_FW_BMC_0",
    "MGX_ERoT_BMC_0": "MGX_FW_BMC_0",
}


def floor_of(tray: Tray, part: str) -> int:
    return (tray.security_floor or 0) if part in _PROTECTS.values() else 0


def resources(tray: Tray, chassis: str) -> dict[str, dict[str, Any]]:
    """Return what is under a chassis's URI, by URI. A tray with no floor has nothing there."""
    name = _PROTECTS.get(chassis.rpartition("/")[2], "")
    if tray.security_floor is None or name not in tray.parts:
        return {}
    part, own_id = tray.parts[name], name.replace("FW_", "")
    protected = f"{chassis}{PROTECTED}/{own_id}"
    slots = {
        f"{protected}/ImageSlots/{index}": {
            "Id": str(index),
            "FirmwareState": slot.state,
            "SecurityVersion": slot.stamp,
            "Version": slot.version,
        }
        for index, slot in enumerate((part.active, part.inactive))
    }
    return slots | {
        chassis + PROTECTED: {"Members": [{"@odata.id": protected}]},
        protected: {
            "Id": own_id,
            "ImageSlots": {"@odata.id": f"{protected}/ImageSlots"},
            "MinimumSecurityVersion": tray.security_floor,
        },
        f"{protected}/ImageSlots": {"Members": [{"@odata.id": uri} for uri in slots]},
    }
