"""Reading a device. Nothing here changes it."""

import re
from fnmatch import fnmatchcase
from http import HTTPStatus
from typing import NamedTuple

from rollout.devices.api import JsonApi, Resource, dig, objects_at, text_at
from rollout.devices.errors import DeviceError, NoAnswerError, RefusedError
from rollout.model.bundle import is_one_of
from rollout.model.device import Hardware
from rollout.model.platform import Dialect

ROOT = "/redfish/v1"
UPDATE_SERVICE = f"{ROOT}/UpdateService"
_INVENTORY = f"{UPDATE_SERVICE}/FirmwareInventory"
_TASKS = f"{ROOT}/TaskService/Tasks"
_MOST_PAGES = 100
_SHARED_BY_A_RACK = "CBC_*"  # cable cartridges
_IS_NO_PLACEHOLDER = re.compile("[1-9]")  # "N/A", "Default string" and zeros name nothing


class Component(NamedTuple):
    version: str | None
    write_protected: bool = False
    stageable: bool = False
    spare_state: str | None = None  # of the inactive slot
    spare_version: str | None = None

    def spare_holds(self, state: str, spellings: list[str]) -> bool:
        """The version counts too: an erased slot can say `PendingActivation`."""
        return self.spare_state == state and is_one_of(self.spare_version, spellings)


def versions_of(components: dict[str, Component]) -> dict[str, str | None]:
    return {name: component.version for name, component in components.items()}


class Reader:
    def __init__(self, redfish: JsonApi, dialect: Dialect, expand: bool = False) -> None:
        self._dialect = dialect
        self._redfish = redfish
        self.expand = expand

    async def probe(self) -> None:
        root = await self._redfish.get(ROOT)
        self.expand = dig(root, "ProtocolFeaturesSupported", "ExpandQuery", "NoLinks") is True

    async def identity(self, expected: str | None) -> Hardware:
        uri = self._dialect.identity
        plates = [await self._redfish.get(uri)] if uri else await self.members(f"{ROOT}/Chassis")
        plate = next((plate for plate in plates if text_at(plate, "SerialNumber")), None)
        serial = text_at(plate, "SerialNumber")
        if serial is None:
            raise DeviceError(
                f"{uri or 'its chassis'} has no SerialNumber, so it can't be identified"
            )
        if expected not in (None, serial):
            raise DeviceError(
                f"its serial number is {serial}, and the inventory says {expected}. "
                "Correct its address, or run `rollout repair` if it was replaced."
            )
        return Hardware(serial, text_at(plate, "Manufacturer"), text_at(plate, "PartNumber"))

    async def other_names(self) -> set[str]:
        """Makers differ on which of these an operating system reports."""
        parts = await self.members(f"{ROOT}/Systems") + await self.members(f"{ROOT}/Chassis")
        own = [part for part in parts if not fnmatchcase(_name(part), _SHARED_BY_A_RACK)]
        names = (text_at(part, key) or "" for part in own for key in ("SerialNumber", "UUID"))
        return {name.casefold() for name in names if _IS_NO_PLACEHOLDER.search(name)}

    async def components(self) -> dict[str, Component]:
        found = {_name(member): _component(member) for member in await self.members(_INVENTORY)}
        for name, place in self._dialect.version_fields.items():
            found[name] = Component(text_at(await self._redfish.get(place.uri), place.field))
        return found

    async def tasks(self) -> list[Resource]:
        return await self._members_if_offered(_TASKS)

    async def background_copies(self) -> dict[str, str]:
        """The roots of trust whose copy has not completed, each with its status."""
        roots = await self.members(f"{ROOT}/Chassis", self._dialect.roots_of_trust)
        status = {_name(r): text_at(r, "Oem", "Nvidia", "BackgroundCopyStatus") for r in roots}
        return {name: state for name, state in status.items() if state and state != "Completed"}

    async def find_leak_detectors(self, likely: str | None) -> list[str]:
        """The collection that the profile names, or else those that any chassis links to."""
        if likely and await self._redfish.find(likely):
            return [likely]
        found = []
        for chassis in await self.members(f"{ROOT}/Chassis"):
            if link := text_at(chassis, "LeakDetectors", "@odata.id"):
                found.append(link)
                continue
            resource: Resource | None = chassis
            for key in ("ThermalSubsystem", "LeakDetection"):
                link = text_at(resource, key, "@odata.id")
                resource = await self._redfish.find(link) if link else None
            found += filter(None, [text_at(resource, "LeakDetectors", "@odata.id")])
        return found

    async def leaks(self, uris: list[str]) -> list[str]:
        detectors = [detector for uri in uris for detector in await self.members(uri)]
        states = {_name(d): text_at(d, "DetectorState") for d in detectors}
        return [f"{name} is {s}" for name, s in states.items() if s not in ("OK", "Absent")]

    async def _members_if_offered(self, uri: str) -> list[Resource]:
        try:
            return await self.members(uri)
        except RefusedError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return []

    async def members(self, uri: str, named: str = "*") -> list[Resource]:
        """Every member's body, in one request where the device can expand."""
        links = None
        if self.expand:
            try:
                links = await self._pages(f"{uri}?$expand=.($levels=1)")
            except (RefusedError, NoAnswerError):
                # A firmware upgrade can break $expand. If the device is down, this fails too.
                links = await self._pages(uri)
                self.expand = False
        members = []
        for link in await self._pages(uri) if links is None else links:
            if named != "*" and not fnmatchcase(_name(link), named):
                continue
            is_expanded = "Id" in link or any(not key.startswith("@") for key in link)
            member = link if is_expanded else await self._redfish.find(_uri(link))
            if member is not None:
                member.setdefault("@odata.id", _uri(link))
                members.append(member)
        return members

    async def _pages(self, uri: str) -> list[Resource]:
        links: list[Resource] = []
        page_uri: str | None = uri
        for _ in range(_MOST_PAGES):
            if page_uri is None:
                return links
            page = await self._redfish.get(page_uri)
            if not isinstance(page.get("Members"), list) or "error" in page:
                raise NoAnswerError(f"GET {page_uri}: the list of members is missing or partial")
            links += objects_at(page, "Members")
            page_uri = text_at(page, "Members@odata.nextLink")
        raise DeviceError(f"GET {uri}: it has over {_MOST_PAGES} pages")


def _uri(resource: Resource) -> str:
    uri = text_at(resource, "@odata.id")
    if uri is None:
        raise NoAnswerError("a member of a collection has no @odata.id")
    return uri


def _name(resource: Resource) -> str:
    return text_at(resource, "Id") or _uri(resource).rstrip("/").rpartition("/")[2]


def _component(member: Resource) -> Component:
    nvidia = dig(member, "Oem", "Nvidia")
    return Component(
        version=text_at(member, "Version"),
        write_protected=member.get("WriteProtected") is True,
        stageable=dig(nvidia, "StageOnlyUpdateOptionSupported") is True,
        spare_state=text_at(nvidia, "InactiveFirmwareSlot", "FirmwareState"),
        spare_version=text_at(nvidia, "InactiveFirmwareSlot", "Version"),
    )
