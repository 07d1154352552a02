"""Which images each pod lacks, by the last scan."""

from collections.abc import Sequence

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from rollout.inventory.drift import images_to_compare
from rollout.inventory.tables import ComponentRow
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
        wanted = (platform.name, *(bundle.name for bundle in release.bundles))
        for device in devices:
            made = (device.kind, device.serial is None, device.manufacturer, device.part_number)
            key = (wanted, made, self._sort_of.get(device.name))
            if key not in self._judged:
                self._judged[key] = self._of_device(release, platform, device)
            lacking |= self._judged[key]
        return lacking

    def _of_device(self, release: Release, platform: Platform, device: Device) -> Lacking:
        query = select(ComponentRow.name, ComponentRow.version).filter_by(device=device.name)
        versions = dict(self._session.execute(query).all())
        images = images_to_compare(release, platform, device)
        return {(device.kind, image.key) for image in images if image.off_target(versions)}
