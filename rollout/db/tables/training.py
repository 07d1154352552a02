"""Defines the tables for what ran on the fleet, and what interrupted it."""

from datetime import datetime

from sqlalchemy import (
    ForeignKey,
    UniqueConstraint,
)
from sqlalchemy.orm import Mapped, mapped_column

from rollout.db.tables.base import Base


class LoadChangeRow(Base):
    """Records a pod's running GPUs from a given time onward. The table is append-only."""

    __tablename__ = "load_history"
    id: Mapped[int] = mapped_column(primary_key=True)
    pod: Mapped[str] = mapped_column(ForeignKey("pods.name"), index=True)
    at: Mapped[datetime] = mapped_column(index=True)
    gpus: Mapped[int]


class InterruptionRow(Base):
    __tablename__ = "interruptions"
    __table_args__ = (UniqueConstraint("at", "pod", "incident"),)
    id: Mapped[int] = mapped_column(primary_key=True)
    at: Mapped[datetime]
    pod: Mapped[str] = mapped_column(ForeignKey("pods.name"))
    incident: Mapped[str]
    source: Mapped[str]


class TrayFaultRow(Base):
    """Records that an interruption was put down to a tray. An incident may name several."""

    __tablename__ = "tray_faults"
    at: Mapped[datetime] = mapped_column(primary_key=True)
    device: Mapped[str] = mapped_column(ForeignKey("devices.name"), primary_key=True)
    incident: Mapped[str] = mapped_column(primary_key=True)


class CoverageRow(Base):
    """Marks a period in which every interruption was recorded.

    This is what tells an hour with no interruptions from an hour with no data.
    """

    __tablename__ = "interruption_coverage"
    id: Mapped[int] = mapped_column(primary_key=True)
    source: Mapped[str]
    since: Mapped[datetime]
    until: Mapped[datetime]


class WatchRow(Base):
    """Records when a worker last read the scheduler. The table has one row."""

    __tablename__ = "watch"
    id: Mapped[int] = mapped_column(primary_key=True)
    read_at: Mapped[datetime]
    unreadable: Mapped[str | None]
