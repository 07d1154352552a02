"""Defines the tables for what operators have done and set up."""

from datetime import datetime
from typing import Any

from sqlalchemy.orm import Mapped, mapped_column

from rollout.db.tables.base import Base


class CommandRow(Base):
    """Records who changed what, when and why. The table is append-only."""

    __tablename__ = "commands"
    id: Mapped[int] = mapped_column(primary_key=True)
    at: Mapped[datetime]
    actor: Mapped[str]
    command: Mapped[str]
    subject: Mapped[str]
    reason: Mapped[str | None]


class HaltRow(Base):
    __tablename__ = "halts"
    id: Mapped[int] = mapped_column(primary_key=True)
    at: Mapped[datetime]
    reason: Mapped[str]
    lifted_at: Mapped[datetime | None]


class OverrideRow(Base):
    """Records a permission to move or end a job, from an operator or from the job's owner."""

    __tablename__ = "job_overrides"
    job: Mapped[str] = mapped_column(primary_key=True)
    terms: Mapped[dict[str, Any]]
    reason: Mapped[str]
    until: Mapped[datetime]
    ends: Mapped[bool | None]  # the job may be ended, and not moved
    uids: Mapped[list[str] | None]  # of the replicas that its owner spoke for, if they have any


class ScheduleRow(Base):
    """Holds a schedule. Temporal keeps its timing and whether it is paused."""

    __tablename__ = "schedules"
    name: Mapped[str] = mapped_column(primary_key=True)
    cron: Mapped[str]
    timezone: Mapped[str]
    window: Mapped[float]  # real seconds
    policy: Mapped[dict[str, Any]]  # empty if it uses the site's
    selectors: Mapped[list[str]]
    canary_pods: Mapped[list[str]] = mapped_column(default=list)
    last_run_at: Mapped[datetime | None]
    last_outcome: Mapped[str | None]
    last_rollout: Mapped[str | None]
    converges: Mapped[bool | None]  # otherwise it runs canary waves
    moves_target: Mapped[bool | None]


class WebhookRow(Base):
    """Records how far one of the site's webhooks has got through the events."""

    __tablename__ = "webhooks"
    name: Mapped[str] = mapped_column(primary_key=True)
    last_event: Mapped[int]
    failures: Mapped[int] = mapped_column(default=0)
    busy_until: Mapped[datetime]


class WorkerRow(Base):
    """Records that a worker is alive, and which fabrics it serves."""

    __tablename__ = "workers"
    id: Mapped[str] = mapped_column(primary_key=True)
    fabrics: Mapped[list[str]]  # empty if it serves them all
    seen_at: Mapped[datetime]
    problem: Mapped[str | None]  # why it is not using its site.yaml


class RefusedLoginRow(Base):
    """Records that a device refused a login, so that repeating it doesn't lock the account."""

    __tablename__ = "refused_logins"
    address: Mapped[str] = mapped_column(primary_key=True)  # the device's name, then its service
    login: Mapped[str] = mapped_column(primary_key=True)  # see `Login.digest`
    refusals: Mapped[int]
    at: Mapped[datetime]


class InboxRow(Base):
    """Holds a command that could not wait for the write lock. See `inbox.py`."""

    __tablename__ = "inbox"
    id: Mapped[str] = mapped_column(primary_key=True)
    request: Mapped[dict[str, Any]]


class RestoreRow(Base):
    """Records that the database was found to be older than Temporal or the scheduler."""

    __tablename__ = "restores"
    id: Mapped[int] = mapped_column(primary_key=True)
    found_at: Mapped[datetime]
    evidence: Mapped[str]
    recovered_at: Mapped[datetime | None]
