"""Defines the data that the HTML report is made from."""

from datetime import datetime

from pydantic import BaseModel

from rollout.model.events import Event
from rollout.model.plan import Plan
from rollout.model.status import PodStatus, Status


class Repair(BaseModel):
    """Describes a device that was left behind or, if `device` is None, a quarantined pod."""

    pod: str
    reason: str
    device: str | None = None
    rack: str | None = None
    serial: str | None = None
    bmc: str | None = None
    is_off: bool = False
    is_held: bool  # now
    sequel: str | None = None  # why it needs nothing more
    handed_off: str | None


class VersionChange(BaseModel):
    """Counts the devices on which a rollout, or its rollback, made one change."""

    component: str
    previous: str | None
    version: str | None
    devices: int
    undoing: bool


class RolloutHistory(BaseModel):
    """Records how a plan has run so far."""

    status: Status  # with its rollbacks
    attempt: Status  # before any
    events: list[Event]  # of them all, on the first one's clock
    end: float  # or now
    repairs: list[Repair]
    changes: list[VersionChange] = []

    @property
    def pods_back(self) -> dict[str, PodStatus]:
        """Return the pods whose times count toward the P90."""
        return {name: pod for name, pod in self.attempt.pods.items() if pod.is_timed}


class ReportData(BaseModel):
    plan: Plan
    planned_at: datetime
    planned_by: str
    made_at: datetime
    fabrics: dict[str, list[str]]  # their pods
    history: RolloutHistory | None
