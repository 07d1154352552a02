"""Gathers what the last reading of each device showed, and says which devices are unknown."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.db.tables import IN_USE, DeviceRow, PodRow
from rollout.inventory.devices import devices_of
from rollout.inventory.missing_images import Needs
from rollout.inventory.platforms import stored_platforms
from rollout.inventory.selectors import Selection
from rollout.model.device import EMPTY_SLOT, Device
from rollout.model.documents.inventory import DeviceRead
from rollout.model.platform import Platform
from rollout.model.release import Release

_NOTHING = Release([])


@dataclass(frozen=True)
class Alike:
    """Lists devices of one pod that have the same hardware and versions."""

    devices: list[Device]
    versions: Mapping[str, str | None]  # by component id, and by stable name

    @property
    def listed(self) -> dict[str, str | None]:
        """Return the versions by component id alone."""
        found = self.devices[0].discovery
        aliases = found.aliases if found else {}
        return {name: version for name, version in self.versions.items() if name not in aliases}


@dataclass(frozen=True)
class SurveyedPod:
    row: PodRow
    platform: Platform
    read: list[Alike]
    unread: list[Device]


class Survey:
    """Holds the selected devices by pod. Identical ones are grouped, to be judged once."""

    def __init__(self, session: Session, selection: Selection | None = None) -> None:
        self.needs = Needs(session)
        rows = session.scalars(select(PodRow).order_by(PodRow.name)).all()
        members: dict[str, list[Device]] = defaultdict(list)
        self.devices: dict[str, Device] = {}
        pods = selection.pods if selection else [row.name for row in rows]
        for device in devices_of(session, pods, with_pins=False):
            if selection is None or selection.has(device.name):
                members[device.pod].append(device)
                self.devices[device.name] = device
        platforms = stored_platforms(session)
        self.pods = [
            self._pod(row, platforms[row.platform], members[row.name])
            for row in rows
            if row.name in members
        ]
        self._session = session
        replaced = select(DeviceRow.name).where(IN_USE, DeviceRow.replaced_at.is_not(None))
        self.replaced = sorted(self.devices.keys() & set(session.scalars(replaced)))
        self.unknown = self._unknown()

    def _pod(self, row: PodRow, platform: Platform, devices: list[Device]) -> SurveyedPod:
        pod = SurveyedPod(row, platform, [], [])
        for path, alike in self.needs.paths(_NOTHING, platform, devices):
            if path.start.versions:
                pod.read.append(Alike(alike, path.start.versions))
            else:
                pod.unread.extend(alike)
        pod.unread.sort(key=lambda device: device.name)
        return pod

    def _unknown(self) -> dict[str, str]:
        """Return the devices that have no versions, each with why. An empty slot runs nothing."""
        other = select(DeviceRow.name).where(DeviceRow.other_hardware.is_not(None))
        unlisted, replaced = set(self._session.scalars(other)), set(self.replaced)

        def why(device: Device) -> str:
            if device.name in unlisted:
                return "other hardware answers in its slot"
            if device.name in replaced:
                return "replaced, and not read since"
            return "never scanned" if device.excluded is None else "excluded, and never scanned"

        unread = (device for pod in self.pods for device in pod.unread)
        return {device.name: why(device) for device in unread if device.excluded != EMPTY_SLOT}

    def read_times(self) -> dict[str, datetime]:
        """Return when each device that has versions was last read."""
        query = select(DeviceRow.name, DeviceRow.scanned_at).where(IN_USE)
        return {
            name: at
            for name, at in self._session.connection().execute(query)
            if at and name in self.devices and name not in self.unknown
        }


def oldest_read(times: Mapping[str, datetime]) -> DeviceRead | None:
    if not times:
        return None
    device = min(times, key=lambda name: (times[name], name))
    return DeviceRead(device=device, at=times[device])
