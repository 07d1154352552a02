"""Work out a device's parts and actions from a capture of its real replies."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from glob import escape
from typing import Any

from rollout.emulator.firmware import FIXED_FAMILY, Family
from rollout.emulator.resources import ROOT, Body
from rollout.model.errors import InputError

# A package's header has 255 characters to name all its images, so their number is limited.
_MOST_IN_A_PACKAGE = 16
# A version must fit in the header, and in the first line of a made-up image, with room to spare.
_LONGEST_VERSION = 60
_ON_THE_BASEBOARD = re.compile(r"HGX_FW_(BMC|CPU|FPGA|GPU)_")


def dig(body: object, *keys: str) -> Any:
    for key in keys:
        body = body.get(key) if isinstance(body, dict) else None
    return body


def path_in(body: object, *keys: str) -> str:
    """Return the path that a link leads to, or an empty string."""
    link = dig(body, *keys, "@odata.id")
    return link.rstrip("/") if isinstance(link, str) else ""


def paths_in(body: object, *keys: str) -> list[str]:
    links = dig(body, *keys)
    return list(filter(None, map(path_in, links))) if isinstance(links, list) else []


@dataclass(frozen=True)
class Action:
    name: str
    owner: str
    reset_types: list[str] | None  # None: the capture doesn't say


class Capture:
    """A capture indexes a real device's replies. `where` names their source in errors."""

    def __init__(self, bodies: Mapping[str, Body], where: str) -> None:
        self.bodies = {uri.rstrip("/"): body for uri, body in bodies.items()}
        root = self.bodies.get(ROOT)
        self.service_path = path_in(root, "UpdateService")
        self.service = self.bodies.get(self.service_path, {})
        self.inventory = path_in(self.service, "FirmwareInventory")
        self.tasks = path_in(self.bodies.get(path_in(root, "Tasks")), "Tasks")
        self.expands = dig(root, "ProtocolFeaturesSupported", "ExpandQuery", "NoLinks") is True
        self.systems, self.managers, self.chassis = (
            self.members(path_in(root, name)) for name in ("Systems", "Managers", "Chassis")
        )
        self.actions = {
            target: action
            for owner in self.systems + self.managers + self.chassis
            for target, action in self._actions_in(owner, self.bodies[owner])
        }
        powered = [a.owner for a in self.actions.values() if a.name == "ComputerSystem.Reset"]
        self.host = next(iter(powered + self.systems), "")
        its_managers = paths_in(self.bodies.get(self.host), "Links", "ManagedBy")
        self.bmc = next((m for m in its_managers + self.managers if m in self.bodies), "")
        others = [m for m in self.managers if m != self.bmc and self._image_of(m)]
        self.hmc = others[0] if others else ""
        self.parts: dict[str, str] = {}  # their names in a tray, by path
        self.families = list(self._families())
        if not any(family.target for family in self.families):
            raise InputError(
                f"{where}: it shows no firmware to upgrade. It needs the service root, the "
                "UpdateService and its FirmwareInventory, as `inventory probe --save` writes them."
            )

    def members(self, collection: str) -> list[str]:
        return [
            each for each in paths_in(self.bodies.get(collection), "Members") if each in self.bodies
        ]

    def _actions_in(self, owner: str, holder: object) -> Iterator[tuple[str, Action]]:
        for key, value in holder.items() if isinstance(holder, dict) else ():
            if key.startswith("#") and isinstance(dig(value, "target"), str):
                yield value["target"].rstrip("/"), Action(key[1:], owner, self._reset_types(value))
            else:
                yield from self._actions_in(owner, value)

    def _reset_types(self, action: Body) -> list[str] | None:
        info = self.bodies.get(str(action.get("@Redfish.ActionInfo")).rstrip("/"))
        listed = dig(info, "Parameters")
        parameters = listed if isinstance(listed, list) else []
        described = [dig(p, "AllowableValues") for p in parameters if dig(p, "Name") == "ResetType"]
        found = [action.get("ResetType@Redfish.AllowableValues"), *described]
        return next((each for each in found if isinstance(each, list)), None)

    def _image_of(self, manager: str) -> str:
        """Find the inventory member that a manager runs: by its link, name or version."""
        body, members = self.bodies.get(manager, {}), self.members(self.inventory)
        if (linked := path_in(body, "Links", "ActiveSoftwareImage")) in members:
            return linked
        if "FirmwareVersion" not in body:
            return ""
        named = [m for m in members if self.bodies[m].get("Name") == body.get("Model")]
        alike = [m for m in members if self.bodies[m].get("Version") == body["FirmwareVersion"]]
        classed = [m for m in members if dig(self.bodies[m], "Oem", "Ami", "DeviceClass") == "BMC"]
        return next(iter(named + alike + classed), "")

    def _families(self) -> Iterator[Family]:
        """Yield a part for each member. The new release changes the BMC and the GPU baseboard."""
        images = {self._image_of(self.bmc): (FIXED_FAMILY, self.bmc)}
        images.setdefault(self._image_of(self.hmc), ("HGX_FW_BMC", self.hmc))
        carried = 0
        for number, path in enumerate(self.members(self.inventory)):
            body = self.bodies[path]
            own_id = str(body.get("Id") or path.rpartition("/")[2])
            name, manager = images.get(path, (f"{'GPU' if 'GPU' in own_id else 'P'}{number}", ""))
            is_hgx = name == "HGX_FW_BMC" or bool(_ON_THE_BASEBOARD.match(own_id))
            target = "bmc" if name == FIXED_FAMILY else "hgx" if is_hgx else None
            if not self.systems:
                name = "FW_PMC" if manager else name
                target = "pmc" if manager else "psu" if "PSU" in own_id else None
            old = body["Version"].strip() if isinstance(body.get("Version"), str) else ""
            if not 0 < len(old.encode()) <= _LONGEST_VERSION or not old.isprintable():
                target = None
            if target and not manager and (carried := carried + 1) > _MOST_IN_A_PACKAGE:
                target = None
            family = Family(
                name,
                number,
                1,
                target,
                (old, f"{old}-next") if target else (old,),
                dig(body, "Oem", "Nvidia", "StageOnlyUpdateOptionSupported") is True,
                expected_as=self._expected_as(body, own_id, manager),
                owner="hmc" if is_hgx or own_id.startswith("HGX_") else "bmc",
            )
            self.parts[path] = family.ids[0]
            yield family

    def _expected_as(self, member: Body, own_id: str, manager: str) -> str:
        """Name a member for manifests: by its id, unless that is a number or holds the version."""
        version, runs = str(member.get("Version")), self.bodies.get(manager, {})
        if manager and not own_id.isdecimal() and version not in own_id:
            return escape(own_id)
        if manager and runs.get("FirmwareVersion") == version:
            return f"manager:{escape(str(runs.get('Id') or manager.rpartition('/')[2]))}"
        return f"name:{escape(str(member.get('Name')))}" if manager else escape(own_id)
