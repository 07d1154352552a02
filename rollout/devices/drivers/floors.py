"""Read the security floors that NVIDIA's roots of trust report.

A floor is the lowest security version that a component still accepts, even from a forced update.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from rollout.devices.drivers.components import Components
from rollout.devices.drivers.redfish import Reader, id_of, link_at, number_at
from rollout.devices.errors import NoAnswerError, RefusedError
from rollout.devices.transport.http import Resource, text_at
from rollout.model.bundle import is_one_of


async def read_floors(
    reader: Reader, chassis: Sequence[Resource], components: Components
) -> dict[str, Any]:
    """Return the fields `floors` and `security_versions` of a discovery.

    A root of trust that can't be read is left out, since an upgrade doesn't depend on it.
    """
    floors: dict[str, int] = {}
    shown: dict[str, dict[str, int]] = {}
    own = Reader(reader.redfish, reader.expand)  # so that a refusal here ends no other $expand
    for root in chassis:
        uri = link_at(root, "Oem", "Nvidia", "RoTProtectedComponents")
        with suppress(NoAnswerError, RefusedError):
            for part in await own.members_if_offered(uri):
                slots = await own.members_if_offered(link_at(part, "ImageSlots"))
                floor = number_at(part, "MinimumSecurityVersion")
                for name in _inventory_ids(root, part, slots, components):
                    floors |= {name: max(floor, floors.get(name, 0))} if floor else {}
                    shown |= {name: levels} if (levels := _security_versions(slots)) else {}
    return {"floors": floors, "security_versions": shown}


def _security_versions(slots: Sequence[Resource]) -> dict[str, int]:
    pairs = ((text_at(slot, "Version"), number_at(slot, "SecurityVersion")) for slot in slots)
    return {version: level for version, level in pairs if version and level is not None}


def _inventory_ids(
    root: Resource, part: Resource, slots: Sequence[Resource], components: Components
) -> list[str]:
    """Find a protected part in the firmware inventory, which has no link to it.

    `MGX_BMC_0` is `MGX_FW_BMC_0` there. Where no id fits, the running version tells.
    """
    own_id = id_of(root if id_of(part) == "Self" else part)
    members = {name: member for name, member in components.items() if not member.ids}
    running = [
        text_at(slot, "Version") or ""
        for slot in slots
        if text_at(slot, "FirmwareState") == "Activated"
    ]
    by_id = [name for name in members if own_id in (name, name.replace("FW_", ""))]
    return by_id or [name for name, member in members.items() if is_one_of(member.version, running)]
