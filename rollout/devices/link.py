"""One device's versions and tasks, from whichever of its BMC, NVOS and host has them."""

from collections.abc import Collection

from rollout.devices import nics, nvos
from rollout.devices.access import Doors
from rollout.devices.api import Resource, quote, text_at
from rollout.devices.errors import DeviceError
from rollout.devices.reading import Component, Reader
from rollout.model.device import Source
from rollout.model.platform import Dialect

_DMI = [f"/sys/class/dmi/id/{name}" for name in ("product_serial", "board_serial", "product_uuid")]


class Link:
    def __init__(self, doors: Doors, dialect: Dialect, expand: bool = False) -> None:
        self.doors = doors
        self.reader = Reader(doors.redfish, dialect, expand)

    async def confirm_os(self, serial: str, sources: Collection[Source]) -> None:
        """What goes through the `os` address must reach the device that the BMC answers for."""
        if set(sources) <= {Source.REDFISH} or not self.doors.verifies_os:
            return
        if Source.NVOS in sources:
            found = [text_at(await self.doors.nvos.get(nvos.PLATFORM), "serial-number") or ""]
        else:
            async with self.doors.shell() as shell:
                found = (await shell.run(["cat", *_DMI], as_root=True)).text.splitlines()
        names = {name.strip().casefold() for name in found} - {""}
        if serial.casefold() not in names and names.isdisjoint(await self.reader.other_names()):
            said = quote(", ".join(sorted(names)) or "nothing")
            raise DeviceError(
                f"its operating system calls itself {said}, and its BMC knows no such name. "
                "Check its `os` address."
            )

    async def components(self, sources: Collection[Source]) -> dict[str, Component]:
        return await self.reader.components() | await self.os_components(sources)

    async def os_components(self, sources: Collection[Source]) -> dict[str, Component]:
        found: dict[str, Component] = {}
        if Source.NVOS in sources:
            found |= await nvos.components(self.doors.nvos)
        if Source.NIC in sources:
            async with self.doors.shell() as shell:
                found |= {name: card.component for name, card in (await nics.cards(shell)).items()}
        return found

    async def tasks(self, sources: Collection[Source]) -> list[Resource]:
        found = await self.reader.tasks()
        if Source.NVOS in sources:
            found += await nvos.tasks(self.doors.nvos)
        if Source.NIC in sources:
            async with self.doors.shell() as shell:
                found += await nics.tasks(shell)
        return found

    async def task(self, uri: str) -> Resource | None:
        if uri.startswith(nvos.JOBS):
            job = await self.doors.nvos.find(uri)
            return job and nvos.as_task(uri, job)
        task = await self.doors.redfish.find(uri)
        return task and task | {"@odata.id": uri}
