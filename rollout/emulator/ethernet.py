"""Model an emulated Ethernet fabric: its switches, their images, their links and their traffic."""

import hashlib
import math
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import aiohttp

from rollout.emulator.faults import SwitchFault
from rollout.emulator.firmware import NEW, OLD, Family
from rollout.emulator.hardware import Pod, Tray, World
from rollout.emulator.packages import image_entry
from rollout.emulator.record import Violation
from rollout.model.device import is_loopback
from rollout.model.ethernet import SwitchTimes

SYSTEMS = {
    "eos": Family("eos", 0, 1, "os", ("4.34.2F", "4.35.1F")),
    "cumulus": Family("cumulus", 0, 1, "os", ("5.14.0", "5.15.1")),
}
_SPINES_IN_A_PLANE = 2
_TIMES = SwitchTimes()
_SIGMA = 0.1  # as for trays
_BYTES_A_SECOND = 25e9  # on a busy port, which is half of 400 Gbit/s


@dataclass(frozen=True)
class Download:
    """This is an image that a switch has fetched. It has no version if it is for another system."""

    version: str | None
    sha512: str


class EthernetSwitch:
    """A leaf has a link to each tray of its pods, and one to every spine of its fabric."""

    def __init__(
        self, world: World, name: str, fabric: str, plane: str | None, pods: Sequence[Pod] = ()
    ) -> None:
        self.world, self.name, self.fabric, self.plane, self.pods = world, name, fabric, plane, pods
        self.platform = "eos" if plane and int(plane) % 3 else "cumulus"  # every third plane too
        self._random = random.Random(f"{world.seed}/{name}")
        self.serial = f"SN{self._random.randrange(10**9, 10**10)}"
        self.faults: set[SwitchFault] = set()
        self.peers: list[EthernetSwitch | Tray] = [tray for pod in pods for tray in pod.trays]
        self.spines: list[EthernetSwitch] = []  # of its fabric
        self.version = self.next_version = SYSTEMS[self.platform].version(OLD)
        self.files: dict[str, Download] = {}
        self.booted, self.booted_at, self.restarts = True, -1e6, 0
        self.drained_at: float | None = None
        self.saved_drain = False  # in the configuration that it boots with
        self.unverified = False  # restarted, and not yet read with all its links back
        self._links_before: list[int] = []
        self._bytes, self._counted_at = 0.0, time.monotonic()

    @property
    def answers(self) -> bool:
        return self.booted and SwitchFault.UNREACHABLE not in self.faults

    @property
    def is_upgraded(self) -> bool:
        return self.version != SYSTEMS[self.platform].version(OLD)

    @property
    def has_unsaved_changes(self) -> bool:
        is_drained = self.drained_at is not None
        return SwitchFault.UNSAVED_CHANGES in self.faults or is_drained != self.saved_drain

    def add_fault(self, fault: SwitchFault) -> None:
        self.faults.add(fault)
        if fault is SwitchFault.DRAINED_ALREADY:
            self.drained_at, self.saved_drain = -math.inf, True

    def links(self) -> Iterator[tuple[int, "EthernetSwitch | Tray", bool]]:
        """Yield each port's number, what is at its far end, and whether the link is up."""
        for port, peer in enumerate(self.peers, start=1):
            is_broken = self._has_lost(peer) or (
                isinstance(peer, EthernetSwitch) and peer._has_lost(self)
            )
            yield port, peer, self.booted and peer.booted and not is_broken

    def _has_lost(self, peer: "EthernetSwitch | Tray") -> bool:
        is_new = SwitchFault.LINK_STAYS_DOWN in self.faults and self.is_upgraded
        return peer is self.peers[0] and (is_new or SwitchFault.LINK_DOWN_ALREADY in self.faults)

    @property
    def carries_traffic(self) -> bool:
        """Return whether it forwards anything. Routes move only if they have somewhere to go."""
        if self.drained_at is None or SwitchFault.DRAIN_NEVER_EMPTIES in self.faults:
            return self.booted
        has_way_round = any(s.booted and s.drained_at is None for s in self.spines)
        return self.booted and (self.is_entering_drain or not has_way_round)

    @property
    def is_entering_drain(self) -> bool:
        began = self.drained_at
        return began is not None and self.world.timeline.now < began + _TIMES.drain / 2

    def port_bytes(self) -> int:
        """Return each port's byte counter. It follows real time, as the reader's stopwatch does."""
        now = time.monotonic()
        self._bytes += (now - self._counted_at) * _BYTES_A_SECOND * self.carries_traffic
        self._counted_at = now
        return int(self._bytes)

    def record_links_read(self) -> None:
        """Count it as verified if its links are back, but for those whose far end is off."""
        links = (each for each in self.links() if each[0] in self._links_before)
        self.unverified &= any(peer.booted and not is_up for _, peer, is_up in links)

    def draw_duration(self, typical: float) -> float:
        return typical * math.exp(self._random.gauss(0, _SIGMA))

    async def fetch(self, url: str, name: str) -> bool:
        """Download an image into a file, and return whether that worked."""
        if not is_loopback(url):  # an emulated switch has no business with a real network
            return False
        try:
            async with aiohttp.request(
                "GET", url, allow_redirects=False, raise_for_status=True
            ) as source:
                content = await source.read()
        except aiohttp.ClientError:
            return False
        entry = image_entry(content)
        version = entry.version if entry and entry.part == self.platform else None
        self.files[name] = Download(version, hashlib.sha512(content).hexdigest())
        self.world.record.counts["switch_downloads"] += 1
        return True

    def set_drain(self, is_drained: bool) -> None:
        if is_drained and self.drained_at is None:
            if any(spine.plane != self.plane and spine._is_impaired() for spine in self.spines):
                self._violate(Violation.TWO_PLANES_IMPAIRED)
            self.drained_at = self.world.timeline.now
        elif not is_drained:
            if self.unverified or SwitchFault.DRAINED_ALREADY in self.faults:
                self._violate(Violation.WRONGLY_UNDRAINED)
            self.drained_at = None

    def _is_impaired(self) -> bool:
        return self.drained_at is not None or not all(is_up for *_, is_up in self.links())

    def restart(self) -> None:
        self.world.record.counts["switch_restarts"] += 1
        if self.plane and self.carries_traffic:
            self._violate(Violation.SPINE_RESTARTED_WITH_TRAFFIC)
        if self.next_version == self.version:
            self._violate(Violation.NEEDLESS_POWER_CYCLE)
        for pod in self.pods:
            self.world.disturb(
                [tray.name for tray in pod.trays], Violation.LEAF_UNDER_JOB, self.name
            )
        if not self.unverified:
            self._links_before = [port for port, _, is_up in self.links() if is_up]
        self.booted, self.unverified = False, True
        self.restarts += 1
        if SwitchFault.NEVER_RETURNS not in self.faults:
            self.world.timeline.after(self.draw_duration(_TIMES.restart), self._finish_boot)

    def _finish_boot(self) -> None:
        if SwitchFault.FALLS_BACK in self.faults:
            self.next_version = self.version
        self.saved_drain &= SwitchFault.FORGETS_DRAIN not in self.faults
        self.version, self.booted, self.booted_at = self.next_version, True, self.world.timeline.now
        self.drained_at = -math.inf if self.saved_drain else None
        self._bytes, self._counted_at = 0.0, time.monotonic()

    def is_on(self, release: int = NEW) -> bool:
        """Return whether it is in service with this release."""
        is_in_service = self.booted and self.drained_at is None
        return is_in_service and self.version == SYSTEMS[self.platform].version(release)

    def _violate(self, violation: Violation) -> None:
        self.world.record.violate(self.world.timeline.now, violation, self.name)


def build_fabrics(
    world: World, pods: Sequence[Pod], planes: int, pods_per_leaf: int
) -> dict[str, EthernetSwitch]:
    """Give each fabric its leaves and its planes of spines, and cable them."""
    switches: list[EthernetSwitch] = []
    for fabric in dict.fromkeys(pod.fabric for pod in pods):
        own = [pod for pod in pods if pod.fabric == fabric]
        served = (own[start : start + pods_per_leaf] for start in range(0, len(own), pods_per_leaf))
        leaves = [EthernetSwitch(world, f"{its[0].name}-leaf", fabric, None, its) for its in served]
        spines = [
            EthernetSwitch(world, f"{fabric}-spine-{plane}-{number}", fabric, str(plane))
            for plane in range(1, planes + 1)
            for number in range(1, _SPINES_IN_A_PLANE + 1)
        ]
        for leaf in leaves:
            leaf.peers += spines
            for pod in leaf.pods:
                pod.leaves.append(leaf)
        for spine in spines:
            spine.peers += leaves
            spine.spines = spines
        switches += leaves + spines
    return {switch.name: switch for switch in switches}
