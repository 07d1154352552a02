"""One device's versions and tasks, from whichever of its BMC, NVOS and host has them."""

from collections.abc import Collection

from rollout.devices import nics, nvos
from rollout.devices.access import Doors
from rollout.devices.api import Resource
from rollout.devices.reading import Component, Reader
from rollout.model.device import Source
from rollout.model.platform import Dialect


class Link:
    def __init__(self, doors: Doors, dialect: Dialect, expand: bool = False) -> None:
        self.doors = doors
        self.reader = Reader(doors.redfish, dialect, expand)

    async def components(self, sources: Collection[Source]) -> dict[str, Component]:
        found = await self.reader.components()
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
