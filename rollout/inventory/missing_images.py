"""Works out which images each pod lacks, according to the last scan."""

from collections.abc import Sequence

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from rollout.db.tables import ComponentRow
from rollout.inventory.drift import images_to_compare
from rollout.model.device import Device
from rollout.model.platform import Kind, Platform
from rollout.model.release import Release

Lacking = set[tuple[Kind, str]]  # each is a kind of device and an image's key


class Needs:
    """Finds the images that devices lack.

    A fleet has millions of components but few distinct devices, so the answer is worked out once
    for each distinct device.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._cache: dict[object, Lacking] = {}
        entry = ComponentRow.name + "=" + func.coalesce(ComponentRow.version, "")
        query = select(ComponentRow.device, func.aggregate_strings(entry, "\x1f"))
        version_sets: dict[str, int] = {}
        self._version_set_of = {
            device: version_sets.setdefault(versions, len(version_sets))
            for device, versions in session.connection().execute(
                query.group_by(ComponentRow.device)
            )
        }

    def is_scanned(self, device: Device) -> bool:
        return device.name in self._version_set_of

    def of_pod(self, release: Release, platform: Platform, devices: Sequence[Device]) -> Lacking:
        """Return the images of a release that any of these devices lacks."""
        lacking: Lacking = set()
        wanted = _names(release, platform)
        for device in devices:
            key = (wanted, self._fingerprint(device))
            if key not in self._cache:
                images = images_to_compare(release, platform, device)
                versions = self.versions(device)
                self._cache[key] = {(device.kind, i.key) for i in images if i.off_target(versions)}
            lacking |= self._cache[key]
        return lacking

    def key(self, release: Release, platform: Platform, device: Device) -> object:
        """Return a cache key that is equal for identical devices with the same target."""
        return _names(release, platform), self._fingerprint(device)

    def _fingerprint(self, device: Device) -> object:
        hardware = (device.kind, device.serial is None, device.manufacturer, device.part_number)
        return hardware, self._version_set_of.get(device.name), id(device.discovery)

    def versions(self, device: Device) -> dict[str, str | None]:
        query = select(ComponentRow.name, ComponentRow.version).filter_by(device=device.name)
        return device.with_aliases(dict(self._session.execute(query).all()))


def _names(release: Release, platform: Platform) -> tuple[str, ...]:
    return platform.name, *(bundle.name for bundle in release.bundles)
