"""Defines the tables for Ethernet switches, and for their part in rollouts.

They have no foreign keys to older tables. Those would keep `pg_restore --clean` from restoring a
backup that was made before these tables existed.
"""

from datetime import datetime
from typing import Any

from sqlalchemy import ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from rollout.db.tables.base import Base
from rollout.db.tables.rollouts import RolloutRow
from rollout.model.states import Cause, PodStep


class SwitchRow(Base):
    """Describes an Ethernet switch. A leaf has rows in `leaf_pods`, and a spine has a plane."""

    __tablename__ = "ethernet_switches"
    name: Mapped[str] = mapped_column(primary_key=True)
    fabric: Mapped[str] = mapped_column(index=True)
    rack: Mapped[str]
    platform: Mapped[str]
    os: Mapped[str | None]
    plane: Mapped[str | None]
    serial: Mapped[str | None]
    pins: Mapped[dict[str, Any]] = mapped_column(default=dict)
    excluded: Mapped[str | None]
    added_at: Mapped[datetime]
    retired_at: Mapped[datetime | None]

    # The last reading.
    scanned_at: Mapped[datetime | None]
    version: Mapped[str | None]
    is_drained: Mapped[bool] = mapped_column(default=False)
    links_up: Mapped[int] = mapped_column(default=0)
    sessions_up: Mapped[int] = mapped_column(default=0)
    most_links: Mapped[int] = mapped_column(default=0)  # that have been seen up at once
    most_sessions: Mapped[int] = mapped_column(default=0)

    baseline: Mapped[str | None]  # the bundle that it should be running
    staged: Mapped[str | None]  # the SHA-256 of the image that we last put on it
    claimed_by: Mapped[str | None] = mapped_column(index=True)  # the rollout that is working on it
    drained_by: Mapped[str | None]  # written before the drain is sent, and cleared once it's lifted
    failure: Mapped[str | None]  # why it has not been verified since we restarted it
    before: Mapped[dict[str, Any] | None]  # the reading that it must get back to
    epoch: Mapped[int] = mapped_column(default=0)
    lease_until: Mapped[datetime | None]


class LeafPodRow(Base):
    __tablename__ = "leaf_pods"
    switch: Mapped[str] = mapped_column(ForeignKey("ethernet_switches.name"), primary_key=True)
    pod: Mapped[str] = mapped_column(primary_key=True, index=True)


class SwitchChangeRow(Base):
    """Records a change in a switch's version. The table is append-only."""

    __tablename__ = "switch_history"
    id: Mapped[int] = mapped_column(primary_key=True)
    switch: Mapped[str] = mapped_column(ForeignKey("ethernet_switches.name"), index=True)
    serial: Mapped[str | None]
    previous: Mapped[str | None]
    version: Mapped[str | None]
    image_sha256: Mapped[str | None]
    seen_at: Mapped[datetime]
    rollout: Mapped[str | None] = mapped_column(index=True)
    changed_by: Mapped[str | None]


class RolloutSwitchRow(Base):
    """Tracks one switch in one rollout. It goes through the same steps as a pod."""

    __tablename__ = "rollout_switches"
    rollout: Mapped[str] = mapped_column(primary_key=True)
    switch: Mapped[str] = mapped_column(ForeignKey("ethernet_switches.name"), primary_key=True)
    fabric: Mapped[str]
    plane: Mapped[str | None]
    bundle: Mapped[str]  # in a rollback, switches may go back to different ones
    wave: Mapped[int]
    step: Mapped[PodStep] = mapped_column(default=PodStep.PENDING)
    phase: Mapped[str | None]
    reason: Mapped[str | None]
    cause: Mapped[Cause | None]
    batch: Mapped[str | None] = mapped_column(index=True)  # the workflow that has it now
    workflow_seen_at: Mapped[datetime | None]
    refused_since: Mapped[datetime | None]  # another plane has been impaired
    refused_at: Mapped[datetime | None]
    previous: Mapped[str | None]  # its version before this rollout restarted it
    out_at: Mapped[datetime | None]
    back_at: Mapped[datetime | None]
    accepted: Mapped[bool] = mapped_column(default=False)  # an operator resumed knowing its failure
    progress: Mapped[dict[str, Any]] = mapped_column(default=dict)


ITS_ROLLOUT = RolloutRow.id == RolloutSwitchRow.rollout  # for joins
SWITCH_IN_USE = SwitchRow.retired_at.is_(None)
