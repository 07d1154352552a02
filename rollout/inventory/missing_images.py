"""Works out which images each pod lacks, according to the last scan."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from rollout.db.tables import ComponentRow, DeviceRow
from rollout.files.images import ImageStore
from rollout.inventory.bundles import catalogue
from rollout.inventory.layout import LONGEST_LIST
from rollout.inventory.security_versions import security_versions
from rollout.model.device import Device
from rollout.model.platform import Kind, Platform
from rollout.model.release import Release
from rollout.model.upgrade_path import Start, UpgradePath

Lacking = set[tuple[Kind, str]]  # each is a kind of device and an image's key


class Needs:
    """Finds the images that devices lack.

    A fleet has millions of components but few distinct devices, so the answer is worked out once
    for each distinct device.
    """

    def __init__(
        self, session: Session, store: ImageStore | None = None, pods: Collection[str] | None = None
    ) -> None:
        """Load the versions of these pods' devices, or else of all."""
        self._session = session
        self.known = catalogue(session, store)
        self._security = security_versions(session)
        self._paths: dict[object, UpgradePath] = {}
        entry = ComponentRow.name + "=" + func.coalesce(ComponentRow.version, "")
        query = select(ComponentRow.device, func.aggregate_strings(entry, "\x1f"))
        if pods is not None and len(pods) <= LONGEST_LIST:
            theirs = select(DeviceRow.name).where(DeviceRow.pod.in_(pods))
            query = query.where(ComponentRow.device.in_(theirs))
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
        paths = self.paths(release, platform, devices)
        return {(path.start.kind, image.key) for path, _ in paths for image in path.needed}

    def paths(
        self, release: Release, platform: Platform, devices: Sequence[Device]
    ) -> list[tuple[UpgradePath, list[Device]]]:
        """Group devices that are identical, each group with its path to a release."""
        alike: dict[object, list[Device]] = defaultdict(list)
        for device in devices:
            alike[self._fingerprint(device)].append(device)
        return [(self.path(release, platform, group[0]), group) for group in alike.values()]

    def path(self, release: Release, platform: Platform, device: Device) -> UpgradePath:
        """Return a device's path to a release. Identical devices get the very same object."""
        key = (platform.name, *(b.name for b in release.bundles), self._fingerprint(device))
        if key not in self._paths:
            versions = self.versions(device)
            start = Start(platform, device.kind, device.hardware, versions, device.discovery)
            self._paths[key] = UpgradePath(self.known, release, start, self._security)
        return self._paths[key]

    def _fingerprint(self, device: Device) -> object:
        hardware = (device.kind, device.serial is None, device.manufacturer, device.part_number)
        return hardware, self._version_set_of.get(device.name), id(device.discovery)

    def versions(self, device: Device) -> dict[str, str | None]:
        query = select(ComponentRow.name, ComponentRow.version).filter_by(device=device.name)
        return device.with_aliases(dict(self._session.execute(query).all()))
