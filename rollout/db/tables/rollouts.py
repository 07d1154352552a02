"""Defines the tables for plans, rollouts and their journals."""

from datetime import datetime
from typing import Any

from sqlalchemy import (
    ForeignKey,
    Index,
    UniqueConstraint,
)
from sqlalchemy.orm import Mapped, mapped_column

from rollout.db.tables.base import Base
from rollout.model.states import (
    Cause,
    HoldPurpose,
    Mode,
    PauseCause,
    Phase,
    PodStep,
    Purpose,
    RolloutState,
)


class PlanRow(Base):
    __tablename__ = "plans"
    id: Mapped[str] = mapped_column(primary_key=True)
    bundle: Mapped[str] = mapped_column(ForeignKey("bundles.name"))
    policy: Mapped[dict[str, Any]]
    document: Mapped[dict[str, Any]]
    draw: Mapped[dict[str, Any] | None] = mapped_column(deferred=True)  # one simulated run
    basis: Mapped[dict[str, Any] | None] = mapped_column(deferred=True)  # see `PlanBasis`
    created_at: Mapped[datetime]
    created_by: Mapped[str]


class RolloutRow(Base):
    __tablename__ = "rollouts"
    id: Mapped[str] = mapped_column(ForeignKey("plans.id"), primary_key=True)
    bundle: Mapped[str] = mapped_column(ForeignKey("bundles.name"))
    policy: Mapped[dict[str, Any]]  # the plan's policy, with any changes made by `resume`
    mode: Mapped[Mode]
    purpose: Mapped[Purpose]
    repairs: Mapped[str | None]  # the devices that it repairs, as text for people
    undoes: Mapped[str | None] = mapped_column(ForeignKey("rollouts.id"))
    # The ended rollout whose pod this one retries.
    retry_in: Mapped[str | None] = mapped_column(ForeignKey("rollouts.id"))
    schedule: Mapped[str | None]
    holder: Mapped[str]  # the label on its holds
    speed: Mapped[float]
    state: Mapped[RolloutState]
    reason: Mapped[str] = mapped_column(default="")
    pause_cause: Mapped[PauseCause | None]
    trouble: Mapped[str | None]  # any other obstacle that the last decision met
    settled: Mapped[bool] = mapped_column(default=False)
    aborting: Mapped[bool] = mapped_column(default=False)
    rolling_back: Mapped[bool] = mapped_column(default=False)  # once it has been aborted
    rollback_to: Mapped[str | None]  # set only if an operator named the bundle
    waves: Mapped[int]
    wave: Mapped[int] = mapped_column(default=1)
    accepted_wave: Mapped[int] = mapped_column(default=0)
    wave_opened_at: Mapped[datetime]
    canary_wave: Mapped[int] = mapped_column(default=1)  # the first to have a result
    has_failed: Mapped[bool] = mapped_column(default=False)  # a failed gate, not overridden
    approved_wave: Mapped[int] = mapped_column(default=0)
    soak_until: Mapped[datetime | None]
    inconclusive: Mapped[str | None]  # why this wave's gate can't answer yet
    compared_since: Mapped[datetime]
    comparison: Mapped[dict[str, Any]] = mapped_column(default=dict)
    probes: Mapped[dict[str, Any]] = mapped_column(default=dict)  # this wave's results, by name
    probed_at: Mapped[datetime | None]
    stalled_since: Mapped[datetime | None]
    last_progress: Mapped[datetime]
    steered_at: Mapped[datetime]
    started_at: Mapped[datetime]
    started_by: Mapped[str]
    ended_at: Mapped[datetime | None]
    looked_at: Mapped[datetime | None]  # when a decision last read the scheduler
    is_blind: Mapped[bool] = mapped_column(default=False)  # the last scheduler read failed
    # The scheduler's settings and the profiles that it is bound to. See `binding.py`.
    scheduler: Mapped[dict[str, Any] | None]
    profiles: Mapped[dict[str, Any] | None] = mapped_column(deferred=True)
    accepted_profiles: Mapped[str | None]  # a digest of the site's, when someone last went on
    epoch: Mapped[int | None]  # of the attempt at `reconcile` that may decide
    due_at: Mapped[datetime | None]  # when the next decision should begin
    stalled: Mapped[str | None]  # why a worker found that nothing drives it
    site_fault: Mapped[str | None]  # why it admits nothing for now
    refused_logins: Mapped[str | None]  # a digest of the site's logins, while devices refuse them
    converges: Mapped[bool | None]  # `converge` started it
    overrides_freezes: Mapped[bool | None]
    spine_waves: Mapped[int | None]  # the last of its waves; null if it has no Ethernet switch
    slowed_gpus: Mapped[int | None]  # what its drained planes cost training now, as whole GPUs


class SeenRow(Base):
    """Holds what a rollout's last decision saw, so that only changes become events."""

    __tablename__ = "seen"
    rollout: Mapped[str] = mapped_column(ForeignKey("rollouts.id"), primary_key=True)
    fleet: Mapped[dict[str, Any]]


class RolloutPodRow(Base):
    __tablename__ = "rollout_pods"
    rollout: Mapped[str] = mapped_column(ForeignKey("rollouts.id"), primary_key=True)
    pod: Mapped[str] = mapped_column(ForeignKey("pods.name"), primary_key=True)
    wave: Mapped[int]
    position: Mapped[int]
    step: Mapped[PodStep] = mapped_column(default=PodStep.PENDING, index=True)
    phase: Mapped[Phase | None]
    reason: Mapped[str | None]
    staged: Mapped[bool] = mapped_column(default=False)
    usable_after: Mapped[bool] = mapped_column(default=True)
    idle_gpus: Mapped[int] = mapped_column(default=0)
    checked_at: Mapped[datetime | None]
    wanted_at: Mapped[datetime | None]  # when we began to wait for jobs that can't be moved
    closed_at: Mapped[datetime | None]
    out_at: Mapped[datetime | None]
    back_at: Mapped[datetime | None]
    attempted_devices: Mapped[int] = mapped_column(default=0)
    failed_devices: Mapped[int] = mapped_column(default=0)
    alarm: Mapped[str | None]
    lockout: Mapped[str | None]
    goal: Mapped[list[str]] = mapped_column(default=list)  # if set, replaces the bundle
    was_loaded: Mapped[bool] = mapped_column(default=False)
    excused: Mapped[bool] = mapped_column(default=False)  # no gate counts its result
    skip_asked: Mapped[str | None]  # a skip requested while the pod was being prepared
    progress: Mapped[dict[str, Any]] = mapped_column(default=dict)
    accepted: Mapped[bool] = mapped_column(default=False)
    lateness_accepted: Mapped[bool] = mapped_column(default=False)
    cause: Mapped[Cause | None]  # of its quarantine or block
    site_fault: Mapped[str | None]  # that its upgrade is waiting out
    site_failures: Mapped[int | None]  # devices that failed in its upgrade, for the site's reasons
    firmware_seconds: Mapped[float | None]  # the part of its time out that its devices took
    recheck_began_at: Mapped[datetime | None]
    rechecked_at: Mapped[datetime | None]
    bound_at: Mapped[datetime | None]  # when `pod retry` accepted the firmware that it had
    devices: Mapped[list[str] | None]  # those to repair, or the only ones that get a fix
    only_for_leaves: Mapped[bool | None]  # it goes out for its leaves, and its trays get nothing


class PhaseResultRow(Base):
    __tablename__ = "phase_results"
    __table_args__ = (Index(None, "rollout", "pod"),)
    id: Mapped[int] = mapped_column(primary_key=True)
    rollout: Mapped[str] = mapped_column(ForeignKey("rollouts.id"))
    pod: Mapped[str] = mapped_column(ForeignKey("pods.name"))
    phase: Mapped[Phase]
    started_at: Mapped[datetime]
    ended_at: Mapped[datetime | None]
    summary: Mapped[str] = mapped_column(default="")


class DeviceResultRow(Base):
    __tablename__ = "device_results"
    rollout: Mapped[str] = mapped_column(ForeignKey("rollouts.id"), primary_key=True)
    pod: Mapped[str] = mapped_column(ForeignKey("pods.name"), primary_key=True)
    device: Mapped[str] = mapped_column(ForeignKey("devices.name"), primary_key=True)
    error: Mapped[str | None]
    cause: Mapped[Cause | None]
    earlier_faults: Mapped[str | None]  # one fault on each line
    progress: Mapped[dict[str, Any]]


class IntentRow(Base):
    """Records each upload and power action before it is sent. The table is append-only."""

    __tablename__ = "intents"
    id: Mapped[int] = mapped_column(primary_key=True)
    rollout: Mapped[str] = mapped_column(ForeignKey("rollouts.id"))
    pod: Mapped[str] = mapped_column(ForeignKey("pods.name"))
    device: Mapped[str | None] = mapped_column(ForeignKey("devices.name"))
    action: Mapped[str]
    epoch: Mapped[int]
    at: Mapped[datetime]


class OutputRow(Base):
    """Records what a site's hook or health command printed. The table is append-only."""

    __tablename__ = "command_outputs"
    id: Mapped[int] = mapped_column(primary_key=True)
    rollout: Mapped[str] = mapped_column(ForeignKey("rollouts.id"), index=True)
    pod: Mapped[str] = mapped_column(ForeignKey("pods.name"))
    device: Mapped[str | None] = mapped_column(ForeignKey("devices.name"))
    name: Mapped[str]
    at: Mapped[datetime]
    failure: Mapped[str | None]
    output: Mapped[str]


class ClaimRow(Base):
    """Records which rollout is working on a pod. The primary key enforces the "one claim" rule."""

    __tablename__ = "claims"
    pod: Mapped[str] = mapped_column(ForeignKey("pods.name"), primary_key=True)
    rollout: Mapped[str] = mapped_column(ForeignKey("rollouts.id"), index=True)
    workflow_seen_at: Mapped[datetime | None]


class HoldRow(Base):
    """Records a hold. It is written before the hold is placed, and deleted after it is lifted."""

    __tablename__ = "holds"
    node: Mapped[str] = mapped_column(primary_key=True)
    pod: Mapped[str] = mapped_column(ForeignKey("pods.name"), index=True)
    rollout: Mapped[str | None] = mapped_column(ForeignKey("rollouts.id"))  # null: a scan's
    label: Mapped[str]
    purpose: Mapped[HoldPurpose]
    drained: Mapped[bool] = mapped_column(default=False)  # seen with no job since it was placed
    placed_at: Mapped[datetime]
    changed_at: Mapped[datetime | None]
    reason: Mapped[str | None]  # for a suspect tray, which has no error to show


class MoveRow(Base):
    """Records a stopped replica. It is written before the stop, and deleted once it runs again."""

    __tablename__ = "moves"
    __table_args__ = (UniqueConstraint("job", "replica"),)
    id: Mapped[int] = mapped_column(primary_key=True)
    rollout: Mapped[str] = mapped_column(ForeignKey("rollouts.id"))
    job: Mapped[str]
    replica: Mapped[str]
    kind: Mapped[str]
    origin: Mapped[list[str]]
    promised: Mapped[list[str]]
    trays: Mapped[int | None]
    stop_op: Mapped[str]
    stopped_at: Mapped[datetime]
    stop_acknowledged: Mapped[bool] = mapped_column(default=False)
    seen_stopped: Mapped[bool] = mapped_column(default=False)
    start_op: Mapped[str | None]
    start_failure: Mapped[str | None]
    failing_since: Mapped[datetime | None]
    destination: Mapped[list[str]] = mapped_column(default=list)
    nodes: Mapped[list[str]] = mapped_column(default=list)
    started_at: Mapped[datetime | None]
    waits_because: Mapped[str | None]  # the scheduler's reason for not placing it after its start


class NoticeRow(Base):
    """Records that a rollout wants, or once wanted, the nodes of a job that can't be moved."""

    __tablename__ = "job_notices"
    rollout: Mapped[str] = mapped_column(ForeignKey("rollouts.id"), primary_key=True)
    job: Mapped[str] = mapped_column(primary_key=True)
    wanted_at: Mapped[datetime | None]  # None once the notice is withdrawn
    line: Mapped[str]  # for the job's own record
    end_after: Mapped[float | None]  # as the line states it
    told_at: Mapped[datetime | None]  # when the line was first seen in that record
    end_requested_at: Mapped[datetime | None]
    end_requests: Mapped[int] = mapped_column(default=0)
    end_failure: Mapped[str | None]


class EventRow(Base):
    """Records an event. The table is append-only.

    An event is written in the same transaction as the change that it describes, so it can't be
    recorded twice.
    """

    __tablename__ = "events"
    __table_args__ = (Index(None, "name", "at"),)
    id: Mapped[int] = mapped_column(primary_key=True)
    rollout: Mapped[str] = mapped_column(ForeignKey("rollouts.id"), index=True)
    at: Mapped[datetime]
    name: Mapped[str]
    details: Mapped[dict[str, Any]]
