"""Emulated trays under a real scheduler: its agents go down with them, and they see its jobs."""

import asyncio
from typing import Protocol

from rollout.emulator.record import Violation
from rollout.emulator.site import EmulatedSite


class Cluster(Protocol):
    def set_agent(self, node: str, is_up: bool) -> None: ...
    def busy_nodes(self) -> set[str]: ...
    def held_nodes(self) -> set[str]: ...


class Coupling:
    """It asks the cluster in its own way, so it shares no mistake with rollout's."""

    def __init__(self, site: EmulatedSite, cluster: Cluster) -> None:
        self._site = site
        self._cluster = cluster
        self._trays = {tray.name: tray for pod in site.pods.values() for tray in pod.trays}
        self._agents = set(self._trays)
        site.world.workload = self

    def has_job(self, node: str) -> bool:
        return node in self._cluster.busy_nodes()

    def is_unheld(self, node: str) -> bool:
        return node not in self._cluster.held_nodes()

    async def run(self) -> None:
        while True:
            self._site.world.timeline.catch_up()
            unsound = {name for name, tray in self._trays.items() if not tray.is_healthy}
            for name in unsound & self._cluster.busy_nodes() if unsound else ():
                self._trays[name].violate(Violation.JOB_ON_UNVERIFIED_FIRMWARE)
            for name, tray in self._trays.items():
                if tray.booted != (name in self._agents):
                    self._agents ^= {name}
                    self._cluster.set_agent(name, tray.booted)
            await asyncio.sleep(0.1)
