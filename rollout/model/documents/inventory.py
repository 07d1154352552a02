"""Documents about devices and the firmware that they run."""

from pydantic import Field

from rollout.model.documents.base import Document, Timestamp
from rollout.model.platform import Kind
from rollout.model.stamps import Direction


class ListedDevice(Document):
    """A device as a row of an inventory file gives it."""

    name: str
    fabric: str
    pod: str
    rack: str
    kind: Kind
    bmc: str
    node: str | None
    os: str | None
    serial: str | None
    platform: str
    plane: str | None = Field(default=None, exclude_if=lambda plane: plane is None)  # a spine's


class ExportedDevice(ListedDevice):
    """A device as a row of an export gives it. An import reads neither of these fields."""

    scanned_at: Timestamp | None
    firmware: dict[str, str | None]


class InventoryDevice(ListedDevice):
    """A device, with what the last scan or rollout read from it."""

    manufacturer: str | None
    part_number: str | None
    baseline: str | None
    layers: list[str]  # the bundles that its pod has, in the order applied
    excluded: str | None  # why
    scanned_at: Timestamp | None
    firmware: dict[str, str | None]


class VersionOrigin(Document):
    since: Timestamp
    rollout: str | None
    changed_by: str | None


class PastDevice(ListedDevice):
    """A device as it was at an earlier moment."""

    firmware: dict[str, str]
    changes: dict[str, VersionOrigin]  # by component


class FirmwareChange(Document):
    seen_at: Timestamp
    serial: str | None
    component: str
    previous: str | None
    version: str | None
    image_sha256: str | None
    rollout: str | None
    changed_by: str | None


class ListingChange(Document):
    name: str
    before: ListedDevice | None  # None: it is added
    after: ListedDevice | None  # None: it is retired


class ImportCounts(Document):
    added: int
    updated: int
    retired: int
    unchanged: int
    pods: int
    moved: int = 0  # of those updated, the ones that change pod
    warnings: list[str] = Field(default_factory=list)  # what was left out of the file
    other_hardware: list[str] = Field(exclude=True)  # slots whose serial number changes


class ImportPreview(ImportCounts):
    changes: list[ListingChange]


class Imported(ImportCounts):
    holds_left: dict[str, str]  # our labels on retired nodes, which stay in the scheduler
    skipped: dict[str, str] = Field(default_factory=dict)  # pods, with the rollout that skips each


class Retired(Document):
    removed: list[str]
    emptied: list[str]  # trays of a pod that stays: it keeps their slots
    holds_left: dict[str, str]
    skipped: dict[str, str] = Field(default_factory=dict)


class Replaced(Document):
    name: str
    serial: str | None
    bmc: str


class Exclusion(Document):
    name: str
    excluded: str | None  # why; None once it is lifted
    already_sent: list[str]  # uploads and power actions of the upgrade that it is in


class Scanned(Document):
    scanned: int = 0
    changes: int = 0
    failed: dict[str, str] = Field(default_factory=dict)
    problems: dict[str, str] = Field(default_factory=dict)  # read, but it can't be upgraded
    held: dict[str, str] = Field(default_factory=dict)  # until they are verified, and why
    warnings: list[str] = Field(default_factory=list)


class OffBaseline(Document):
    pod: str
    device: str
    component: str
    version: str | None
    expected: list[str]


class OffTarget(OffBaseline):
    target: str  # the bundle
    direction: Direction  # of the change that would bring it there


class MixedPod(Document):
    pod: str
    component: str
    versions: list[str]


class UnexplainedChange(Document):
    device: str
    component: str
    previous: str
    version: str
    seen_at: Timestamp


class DeviceRead(Document):
    device: str
    at: Timestamp


class Drift(Document):
    """How the last scan differs from what should run. With no findings, every field is empty."""

    off_baseline: list[OffBaseline] = Field(default_factory=list)
    mixed_pods: list[MixedPod] = Field(default_factory=list)
    not_scanned: list[str] = Field(default_factory=list)
    no_baseline: list[str] = Field(default_factory=list)
    unexplained_changes: list[UnexplainedChange]
    off_target: list[OffTarget] = Field(default_factory=list)
    not_compared: list[str] = Field(default_factory=list)  # pods with no baseline and no target
    unknown: dict[str, str]  # devices with no versions, and why
    replaced: list[str]  # and not verified since
    oldest_read: DeviceRead | None = Field(default=None, exclude=True)

    @property
    def is_clean(self) -> bool:
        """Return whether every device is known to run what it should."""
        wrong = self.off_baseline or self.off_target or self.mixed_pods
        return not (wrong or self.unknown or self.not_compared)


class RunningVersion(Document):
    component: str
    version: str
    count: int
    devices: list[str]


class Versions(Document):
    """Which devices run which versions."""

    as_of: Timestamp | None  # None: now
    component: str | None  # these two are the filters that were asked for
    version: str | None
    devices: int = 0  # how many were looked at
    versions: list[RunningVersion] = Field(default_factory=list)
    unknown: dict[str, str] = Field(default_factory=dict)  # devices that may run anything, and why
    oldest_read: DeviceRead | None = None  # not known for an earlier time
