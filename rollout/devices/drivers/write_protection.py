"""Find what in a device's chassis would block an update: write protection or a background copy."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from rollout.devices.drivers.components import Components
from rollout.devices.drivers.redfish import id_of, uri_of
from rollout.devices.errors import DeviceError
from rollout.devices.transport.http import Resource, dig, text_at
from rollout.model.controller import Controller
from rollout.model.discovery import same_uri
from rollout.model.text import some


def write_protection(
    controller: Controller, chassis: Sequence[Resource], to_write: Components
) -> list[str]:
    """Name the chassis and components whose write protection would block these writes."""
    related = [uri for part in to_write.values() for uri in part.related]

    def stops(each: Resource) -> bool:
        oem = dig(each, "Oem", "Nvidia")
        if dig(oem, "HardwareWriteProtectEnable") is True:  # for the whole tray
            return bool(to_write)
        is_concerned = any(same_uri(uri, uri_of(each)) for uri in related)
        return is_concerned and dig(oem, "HardwareWriteProtected") is True

    parts = [name for name, part in to_write.items() if part.write_protected]
    believed = [] if controller.dialect.ignore_write_protected else parts
    return [uri_of(each) for each in chassis if stops(each)] + believed


def copies_under_way(controller: Controller, chassis: Sequence[Resource]) -> list[str]:
    """Describe the background copies in progress, and raise if one has failed.

    `Pending` is not waited for: with automatic copies off, a device stays in that state for good.
    """
    status = {
        id_of(each): text_at(each, "Oem", "Nvidia", "BackgroundCopyStatus")
        for each in chassis
        if fnmatchcase(id_of(each), controller.profile.roots_of_trust)
    }
    if failed := [name for name, state in status.items() if state == "Failed"]:
        raise DeviceError(f"the background copy of {some(failed)} has failed")
    return [f"the background copy of {n} is {s}" for n, s in status.items() if s == "InProgress"]
