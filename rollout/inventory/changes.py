"""Says how each component of a device would change, according to the last scan."""

from sqlalchemy.orm import Session

from rollout.files.images import ImageStore
from rollout.inventory.missing_images import Needs
from rollout.model.device import Device
from rollout.model.platform import Platform
from rollout.model.release import Release
from rollout.model.upgrade_path import Change


class Changes:
    """Lists the changes that a release makes. Identical devices are judged once."""

    def __init__(self, session: Session, store: ImageStore) -> None:
        self._needs = Needs(session, store)

    def of_device(self, release: Release, platform: Platform, device: Device) -> list[Change]:
        """Return the device's changes, which are none if it is on target.

        A fix that the device has, and that the release would undo, stays and is not a change.
        """
        return self._needs.path(release, platform, device).changes
