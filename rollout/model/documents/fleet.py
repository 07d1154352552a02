"""Documents about the whole fleet, for `rollout status` with no id."""

from typing import Literal

from rollout.model.documents.base import Document, Timestamp
from rollout.model.documents.directives import Freeze, Pin, Target
from rollout.model.documents.inventory import DeviceRead
from rollout.model.documents.rollouts import RolloutSummary


class DeviceCounts(Document):
    total: int  # leaving out empty slots
    off_target: int
    off_baseline: int
    unknown: int
    oldest_read: DeviceRead | None  # among those that are not excluded, since scans skip the rest
    newest_read_at: Timestamp | None


class Baseline(Document):
    """The pods of one platform that have been given the same bundles."""

    platform: str
    layers: list[str]  # empty if they have no baseline
    pods: list[str]


class TargetProgress(Target):
    """A target, with each of its pods in one of four lists."""

    on_target: list[str]
    off_target: list[str]
    unknown: list[str]  # no device is known to be off it, but some have not been read
    pinned: list[str]


AttentionKind = Literal[
    "restored",
    "halt",
    "stalled",
    "approval",
    "paused",
    "site_fault",
    "banned_target",
    "banned_bundle",
    "schedule",
    "quarantined",
    "switch_failed",
    "switch_drained",
    "powered_off",
    "other_hardware",
    "replaced",
    "held",
    "unknown",
    "off_baseline",
    "off_target",
    "switch_off_target",
]


class Attention(Document):
    """Something that needs a person."""

    kind: AttentionKind
    subjects: list[str]  # the rollouts, bundles, schedules, pods or devices
    what: str
    command: str  # for the first subject, if it takes one


class FleetStatus(Document):
    at: Timestamp
    pods: int
    gpus: int
    devices: DeviceCounts
    baselines: list[Baseline]
    targets: list[TargetProgress]
    pins: list[Pin]
    freezes: list[Freeze]  # in force or upcoming
    halt: str | None
    rollouts: list[RolloutSummary]  # the live ones
    attention: list[Attention]  # the most urgent first
