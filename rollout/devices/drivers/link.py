"""Read one device's identity, versions and tasks from its BMC, its NVOS or its host."""

import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from rollout.devices.drivers import nics, nvos
from rollout.devices.drivers.components import Components, aliases_of, read_components, versions_of
from rollout.devices.drivers.discovery import SHARED_BY_A_RACK, discover, serial_of
from rollout.devices.drivers.redfish import Reader, field_at, id_of, is_expanded, uri_of
from rollout.devices.errors import DeviceError, IdentityError
from rollout.devices.transport.access import DeviceConnections
from rollout.devices.transport.http import Resource, quote, text_at
from rollout.model.bundle import Image
from rollout.model.controller import Controller
from rollout.model.device import Device, Hardware, Source
from rollout.model.discovery import Discovery
from rollout.model.observations import Observation
from rollout.model.platform import Kind, Platform

# This stands in for a task when a device shows that it is busy without listing one.
BUSY_SERVICE = "its update service"

_DMI = [f"/sys/class/dmi/id/{name}" for name in ("product_serial", "board_serial", "product_uuid")]
_IS_NO_PLACEHOLDER = re.compile("[1-9]")  # "N/A", "Default string" and zeros name nothing

# Identical devices of one platform share a controller. The key has its discovery's `id()`.
Controllers = dict[tuple[int, Kind], Controller]


class Link:
    """A link reads one device through all of its connections. It changes nothing."""

    controller: Controller  # once `is_known`

    def __init__(
        self,
        connections: DeviceConnections,
        device: Device,
        platform: Platform,
        shared: Controllers | None = None,
    ) -> None:
        self._shared = {} if shared is None else shared
        self.connections = connections
        self.reader = Reader(connections.redfish)
        self._device, self._platform = device, platform
        self.is_known = False
        if device.discovery:
            self.learn(device.discovery)

    def learn(self, found: Discovery) -> None:
        """Use this discovery from now on."""
        kind = self._device.kind
        if (id(found), kind) not in self._shared:
            self._shared[id(found), kind] = Controller(found, self._platform, kind)
        self.controller = self._shared[id(found), kind]
        self.reader.expand, self.is_known = found.expand, True

    async def discover(self) -> Components:
        """Find what the controller offers now, and return the components in its inventory."""
        device = self._device
        found, components = await discover(self.reader, self._platform, device.kind, device.serial)
        self.learn(found)
        return components

    async def identity(self, expected: str | None) -> Hardware:
        """Read the hardware's identity, and raise if its serial number is not `expected`."""
        uri = self.controller.identity
        resource = await self.connections.redfish.get(uri)
        serial = serial_of(resource)
        if serial is None:
            raise DeviceError(f"{uri} has no SerialNumber, so it can't be identified")
        if expected not in (None, serial):
            raise IdentityError(
                f"its serial number is {serial}, and the inventory says {expected}. "
                "Correct its address, or run `rollout repair` if it was replaced."
            )
        return Hardware(serial, text_at(resource, "Manufacturer"), text_at(resource, "PartNumber"))

    async def confirm_os(self, serial: str, sources: Collection[Source]) -> None:
        """Raise unless the `os` address leads to the same device as the BMC address."""
        if set(sources) <= {Source.REDFISH} or not self.connections.verifies_os:
            return
        if Source.NVOS in sources:
            found = [text_at(await self.connections.nvos.get(nvos.PLATFORM), "serial-number") or ""]
        else:
            async with self.connections.shell() as shell:
                found = (await shell.run(["cat", *_DMI], as_root=True)).text.splitlines()
        names = {name.strip().casefold() for name in found} - {""}
        if serial.casefold() not in names and names.isdisjoint(await self._other_names()):
            reported = quote(", ".join(sorted(names)) or "none")
            raise DeviceError(
                f"the serial numbers and UUID from its operating system ({reported}) match none "
                "that its BMC reports. Check its `os` address in the inventory."
            )

    async def _other_names(self) -> set[str]:
        """Return the serial numbers and UUIDs in the BMC. Vendors differ on which an OS reports."""
        parts = await self._members("Systems") + await self._members("Chassis")
        own = [part for part in parts if not fnmatchcase(id_of(part), SHARED_BY_A_RACK)]
        names = (text_at(part, key) or "" for part in own for key in ("SerialNumber", "UUID"))
        return {name.casefold() for name in names if _IS_NO_PLACEHOLDER.search(name)}

    async def _members(self, collection: str) -> list[Resource]:
        uri = self.controller.found.collections.get(collection)
        return await self.reader.members_if_offered(uri)

    async def chassis(self) -> list[Resource]:
        """List every chassis. Without $expand, those with nothing to check are left as links."""
        found = self.controller.found
        uri = found.collections.get("Chassis")
        links = await self.reader.links(uri) if uri else []
        return [
            link
            if is_expanded(link) or uri_of(link) not in found.guards
            else await self.reader.body_of(link) or link
            for link in links
        ]

    async def components(self, sources: Collection[Source]) -> Components:
        own = await read_components(self.reader, self.controller)
        return own | await self.os_components(sources)

    async def os_components(self, sources: Collection[Source]) -> Components:
        found: Components = {}
        if Source.NVOS in sources:
            found |= await nvos.components(self.connections.nvos)
        if Source.NIC in sources:
            async with self.connections.shell() as shell:
                found |= {name: card.component for name, card in (await nics.cards(shell)).items()}
        return found

    def observation(
        self,
        hardware: Hardware,
        components: Components,
        sources: Collection[Source] = (Source.REDFISH,),
        activated: Sequence[Image] = (),
    ) -> Observation:
        """Package what was read, to be stored in the inventory."""
        found = self.controller.found
        listed = {name: part for name, part in components.items() if name not in found.aliases}
        return Observation(
            device=self._device.name,
            hardware=hardware,
            versions=versions_of(listed),
            sources=sources,
            pins=dict(self.connections.pins),
            activated=activated,
            discovery=found,
            aliases=aliases_of(components),
        )

    async def tasks(self, sources: Collection[Source]) -> list[Resource]:
        """List the device's tasks. NVOS jobs and a running flint are shown as Redfish tasks."""
        found = await self._members("Tasks")
        if busy_when := self.controller.dialect.busy_when:
            service = await self.connections.redfish.get(self.controller.update_service.uri)
            if any(field_at(service, field) in values for field, values in busy_when.items()):
                found.append({"@odata.id": BUSY_SERVICE, "TaskState": "Running"})
        if Source.NVOS in sources:
            found += await nvos.tasks(self.connections.nvos)
        if Source.NIC in sources:
            async with self.connections.shell() as shell:
                found += await nics.tasks(shell)
        return found

    async def task(self, uri: str) -> Resource | None:
        """Read one task, or return None if it has gone."""
        if uri.startswith(nvos.JOBS):
            job = await self.connections.nvos.find(uri)
            return job and nvos.as_task(uri, job)
        task = await self.connections.redfish.find(uri)
        return task and task | {"@odata.id": uri}
