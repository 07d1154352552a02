"""Keep the emulator's own record of what was done to it, for tests to assert on."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum


class Violation(StrEnum):
    """A violation is something unsafe or wasteful that a rollout must never do."""

    POWER_CUT_UNDER_JOB = "power_cut_under_job"
    ARMED_UNDER_JOB = "armed_under_job"
    DISTURBED_WITHOUT_HOLD = "disturbed_without_hold"
    NEEDLESS_REFLASH = "needless_reflash"
    NEEDLESS_POWER_CYCLE = "needless_power_cycle"
    RESET_DURING_WRITE = "reset_during_write"
    JOB_ON_UNVERIFIED_FIRMWARE = "job_on_unverified_firmware"
    UNVERIFIED_NODE_RELEASED = "unverified_node_released"
    LEAKING_TRAY_POWERED_ON = "leaking_tray_powered_on"
    TWO_SHELVES_AT_ONCE = "two_shelves_at_once"
    SHELF_POWER_CONTROL_USED = "shelf_power_control_used"
    ACCOUNT_LOCKED = "account_locked"
    STEPPING_STONE_SKIPPED = "stepping_stone_skipped"
    TOO_MANY_REPLICAS_DOWN = "too_many_replicas_down"
    LEAF_UNDER_JOB = "leaf_under_job"
    SPINE_RESTARTED_WITH_TRAFFIC = "spine_restarted_with_traffic"
    TWO_PLANES_IMPAIRED = "two_planes_impaired"
    WRONGLY_UNDRAINED = "wrongly_undrained"


@dataclass
class Record:
    violations: list[dict[str, object]] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    _receiving: int = 0

    @contextmanager
    def receiving(self) -> Iterator[None]:
        """Count an upload while it arrives, to find the most that ever arrive at once."""
        self._receiving += 1
        self.counts["most_uploads_at_once"] = max(
            self.counts["most_uploads_at_once"], self._receiving
        )
        try:
            yield
        finally:
            self._receiving -= 1

    def violate(self, t: float, violation: Violation, subject: str) -> None:
        self.violations.append({"t": round(t, 1), "violation": violation, "subject": subject})
