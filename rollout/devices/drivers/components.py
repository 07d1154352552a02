"""Read a controller's firmware inventory, by id and by names that survive an upgrade."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from rollout.devices.drivers.redfish import Reader, id_of, link_at, links_at, number_at, uri_of
from rollout.devices.transport.http import Resource, dig, text_at
from rollout.model.bundle import is_one_of
from rollout.model.controller import Controller
from rollout.model.dialect import Dialect
from rollout.model.discovery import last_segment, same_uri

_NO_NAME = "Software Inventory"  # bmcweb calls every member this
_NOT_RUNNING = ("Disabled", "StandbySpare", "StandbyOffline")


class Component(NamedTuple):
    """A component is one piece of firmware on a device, with its inactive slot if it shows one."""

    version: str | None
    write_protected: bool = False
    stageable: bool = False
    inactive_state: str | None = None
    inactive_version: str | None = None
    uris: tuple[str, ...] = ()  # how Redfish's Targets name it
    related: tuple[str, ...] = ()  # the hardware that it runs on
    ids: tuple[str, ...] = ()  # for a stable name: the inventory's members that it stands for
    stamp: int | None = None  # the comparison stamp of what it runs

    def inactive_slot_holds(self, state: str, spellings: list[str]) -> bool:
        """Return whether the inactive slot is in this state and holds one of these versions.

        The state alone is not enough, because an erased slot can say `PendingActivation`.
        """
        return self.inactive_state == state and is_one_of(self.inactive_version, spellings)


Components = dict[str, Component]


def versions_of(components: Components) -> dict[str, str | None]:
    return {name: component.version for name, component in components.items()}


def stamps_of(components: Components) -> dict[str, dict[str, int]]:
    return {
        name: {part.version: part.stamp}
        for name, part in components.items()
        if part.version and part.stamp is not None
    }


def aliases_of(components: Components) -> dict[str, tuple[str, ...]]:
    """Map each stable name to the ids of the inventory members that it stands for."""
    return {name: component.ids for name, component in components.items() if component.ids}


async def read_components(reader: Reader, controller: Controller) -> Components:
    """Read every component that Redfish shows, including the profile's `version_fields`."""
    found, redfish = controller.found, reader.redfish
    members = await reader.members(controller.update_service.inventory or "")
    if controller.dialect.stable_ids and found.aliases_are_whole:
        components = {id_of(member): _component(member) for member in members}
        components |= {
            name: components[of]._replace(ids=(of,))
            for name, of in found.aliases.items()
            if of in components
        }
    else:
        managers = await reader.members_if_offered(found.collections.get("Managers"))
        systems = await reader.members_if_offered(found.collections.get("Systems"))
        components = name_components(members, managers, systems, controller.dialect)
    for name, place in controller.profile.version_fields.items():
        controller.named(f"version_fields.{name}", place.uri)
        components[name] = Component(text_at(await redfish.get(place.uri), place.field))
    return components


def name_components(
    members: Sequence[Resource],
    managers: Sequence[Resource],
    systems: Sequence[Resource],
    dialect: Dialect,
) -> Components:
    """Index the inventory's members by id, and also as `manager:ID`, `bios:ID` and `name:NAME`."""
    by_id = {id_of(member): _component(member) for member in members}
    running = [member for member in members if _is_running(member, dialect)]
    named = dict(_by_name(running, by_id, dialect))
    for manager in managers:
        active = link_at(manager, "Links", "ActiveSoftwareImage")
        own = [m for m in members if same_uri(uri_of(m), active)]
        version = text_at(manager, "FirmwareVersion")
        named |= _names(
            "manager", manager, _component_for(own, by_id, version, uri_of(manager)), named
        )
    for system in systems:
        bios, version = link_at(system, "Bios"), text_at(system, "BiosVersion")
        own = [m for m in running if any(same_uri(bios, r) for r in links_at(m, "RelatedItem"))]
        image = _component_for(own if len(own) == 1 else [], by_id, version, bios or uri_of(system))
        named |= _names("bios", system, image, named)
    return by_id | {name: component for name, component in named.items() if component.version}


def _names(prefix: str, resource: Resource, image: Component, taken: Components) -> Components:
    """Name a component both by the end of its resource's URI and by that resource's Id.

    They can differ: a DGX's HMC, at `HGX_BMC_0`, has the Id `bmc`.
    """
    by_id = f"{prefix}:{id_of(resource)}"
    return {by_id: taken.get(by_id, image), f"{prefix}:{last_segment(uri_of(resource))}": image}


def _component_for(
    own: list[Resource], by_id: Components, version: str | None, uri: str
) -> Component:
    """Build the component for a manager or a BIOS.

    The version in the resource itself comes first, since not every vendor links to a member.
    """
    if not own:
        return Component(version, uris=(uri,))
    member = by_id[id_of(own[0])]
    return member._replace(version=version or member.version, ids=(id_of(own[0]),))


def _by_name(
    running: list[Resource], by_id: Mapping[str, Component], dialect: Dialect
) -> Iterator[tuple[str, Component]]:
    """Yield one component for each name.

    A shared name is on target only when all its members are.
    """
    groups: dict[str, list[str]] = defaultdict(list)
    for member in running:
        name, own_id = text_at(member, "Name"), id_of(member)
        if name in (None, _NO_NAME) and dialect.id_suffix:
            name = re.sub(dialect.id_suffix, "", own_id)
            name = None if name == own_id else name
        if name and name != _NO_NAME:
            groups[name].append(own_id)
    for name, ids in groups.items():
        parts = [by_id[each] for each in ids]
        whole = parts[0]._replace(
            version=" / ".join(sorted({part.version for part in parts if part.version})) or None,
            write_protected=any(part.write_protected for part in parts),
            uris=tuple(uri for part in parts for uri in part.uris),
            ids=tuple(ids),
        )
        is_alike = len({(part.inactive_state, part.inactive_version) for part in parts}) == 1
        yield f"name:{name}", whole if is_alike else whole._replace(inactive_state=None)


def _is_running(member: Resource, dialect: Dialect) -> bool:
    is_a_copy = any(fnmatchcase(id_of(member), glob) for glob in dialect.inactive_ids)
    return not is_a_copy and text_at(member, "Status", "State") not in _NOT_RUNNING


def _component(member: Resource) -> Component:
    nvidia = dig(member, "Oem", "Nvidia")
    version, active = text_at(member, "Version"), dig(nvidia, "ActiveFirmwareSlot")
    # Old firmware fills its slots with junk, such as the version "NA" with the stamp 0.
    is_sound = is_one_of(text_at(active, "Version"), [version or ""])
    return Component(
        version=version,
        stamp=number_at(active, "FirmwareComparisonNumber") if is_sound else None,
        write_protected=member.get("WriteProtected") is True,
        stageable=dig(nvidia, "StageOnlyUpdateOptionSupported") is True,
        inactive_state=text_at(nvidia, "InactiveFirmwareSlot", "FirmwareState"),
        inactive_version=text_at(nvidia, "InactiveFirmwareSlot", "Version"),
        uris=(uri_of(member),),
        related=tuple(links_at(member, "RelatedItem")),
    )
