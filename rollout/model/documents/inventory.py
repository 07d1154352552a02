"""Documents about devices and the firmware that they run."""

from pydantic import Field

from rollout.model.documents.base import Document, Timestamp
from rollout.model.platform import Kind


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


class Retired(Document):
    removed: list[str]
    emptied: list[str]  # trays of a pod that stays: it keeps their slots
    holds_left: dict[str, str]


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


class Drift(Document):
    off_baseline: list[OffBaseline]
    mixed_pods: list[MixedPod]
    not_scanned: list[str]
    no_baseline: list[str]
    unexplained_changes: list[UnexplainedChange]
