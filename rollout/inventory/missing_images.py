"""Which images each pod lacks, by the last scan."""

from collections.abc import Sequence

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from rollout.db.tables import ComponentRow
from rollout.inventory.drift import images_to_compare
from rollout.model.device import Device
from rollout.model.platform import Kind, Platform
from rollout.model.release import Release

Lacking = set[tuple[Kind, str]]  # with the images' keys


class Needs:
    """A fleet has millions of components but few distinct devices, and each is judged once."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._judged: dict[object, Lacking] = {}
        entry = ComponentRow.name + "=" + func.coalesce(ComponentRow.version, "")
        query = select(ComponentRow.device, func.aggregate_strings(entry, "\x1f"))
        sorts: dict[str, int] = {}
        self._sort_of = {
            device: sorts.setdefault(versions, len(sorts))
            for device, versions in session.connection().execute(
                query.group_by(ComponentRow.device)
            )
        }

    def is_scanned(self, device: Device) -> bool:
        return device.name in self._sort_of

    def of_pod(self, release: Release, platform: Platform, devices: Sequence[Device]) -> Lacking:
        lacking: Lacking = set()
        wanted = _names(release, platform)
        for device in devices:
            key = (wanted, self._likeness(device))
            if key not in self._judged:
                images = images_to_compare(release, platform, device)
                versions = self.versions(device)
                self._judged[key] = {(device.kind, i.key) for i in images if i.off_target(versions)}
            lacking |= self._judged[key]
        return lacking

    def key(self, release: Release, platform: Platform, device: Device) -> object:
        """Equal for devices that are alike, and are asked for the same."""
        return _names(release, platform), self._likeness(device)

    def _likeness(self, device: Device) -> object:
        made = (device.kind, device.serial is None, device.manufacturer, device.part_number)
        return made, self._sort_of.get(device.name), id(device.discovery)

    def versions(self, device: Device) -> dict[str, str | None]:
        query = select(ComponentRow.name, ComponentRow.version).filter_by(device=device.name)
        return device.with_aliases(dict(self._session.execute(query).all()))


def _names(release: Release, platform: Platform) -> tuple[str, ...]:
    return platform.name, *(bundle.name for bundle in release.bundles)
