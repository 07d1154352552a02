"""Defines the tables for the hardware and the firmware that it runs."""

from datetime import datetime
from typing import Any

from sqlalchemy import BigInteger, ForeignKey, ForeignKeyConstraint, Index, text
from sqlalchemy.orm import Mapped, mapped_column

from rollout.db.tables.base import Base
from rollout.model.platform import Kind
from rollout.model.states import (
    BundleStatus,
)

_EXCLUDED = text("excluded IS NOT NULL")


class InventoryRevisionRow(Base):
    """Holds a number that triggers replace whenever the fleet's layout changes.

    It is random, so that a restored database never repeats one with another layout.
    """

    __tablename__ = "inventory_revision"
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    revision: Mapped[int] = mapped_column(BigInteger)


class FabricRow(Base):
    __tablename__ = "fabrics"
    name: Mapped[str] = mapped_column(primary_key=True)
    # For limits.upload_gbps: when the uploads of all admitted pods will end, and when those that
    # have already begun will.
    uploads_booked_until: Mapped[datetime | None]
    link_busy_until: Mapped[datetime | None]


class PowerChangeRow(Base):
    """Records load that was recently switched off or on, for limits.power_mw_per_minute."""

    __tablename__ = "swings"
    id: Mapped[int] = mapped_column(primary_key=True)
    fabric: Mapped[str] = mapped_column(ForeignKey("fabrics.name"))
    at: Mapped[datetime]
    megawatts: Mapped[float]
    matters_until: Mapped[datetime]


class RackRow(Base):
    __tablename__ = "racks"
    fabric: Mapped[str] = mapped_column(ForeignKey("fabrics.name"), primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)


class PlatformRow(Base):
    """Holds a copy of a profile, so that every worker reads the one that the plan used."""

    __tablename__ = "platforms"
    name: Mapped[str] = mapped_column(primary_key=True)
    profile: Mapped[dict[str, Any]]


class PodRow(Base):
    __tablename__ = "pods"
    name: Mapped[str] = mapped_column(primary_key=True)
    fabric: Mapped[str] = mapped_column(ForeignKey("fabrics.name"))
    platform: Mapped[str] = mapped_column(ForeignKey("platforms.name"))
    baseline: Mapped[str | None] = mapped_column(ForeignKey("bundles.name"))
    # The bundles that together give the pod's firmware, since one bundle may not cover every part.
    layers: Mapped[list[str]] = mapped_column(default=list)
    quarantined_by: Mapped[str | None] = mapped_column(ForeignKey("rollouts.id"))
    handed_off: Mapped[str | None]  # by whom, and why
    running_gpus: Mapped[int | None]  # when last seen
    epoch: Mapped[int] = mapped_column(default=0)
    lease_until: Mapped[datetime | None]


class DeviceRow(Base):
    """Describes a slot. The hardware in the slot is identified by its serial number."""

    __tablename__ = "devices"
    __table_args__ = (
        ForeignKeyConstraint(["fabric", "rack"], ["racks.fabric", "racks.name"]),
        Index("ix_devices_excluded", "name", sqlite_where=_EXCLUDED, postgresql_where=_EXCLUDED),
    )
    name: Mapped[str] = mapped_column(primary_key=True)
    pod: Mapped[str] = mapped_column(ForeignKey("pods.name"), index=True)
    fabric: Mapped[str]
    rack: Mapped[str]
    kind: Mapped[Kind]
    bmc: Mapped[str]
    os: Mapped[str | None]
    node: Mapped[str | None]
    serial: Mapped[str | None]
    manufacturer: Mapped[str | None]
    part_number: Mapped[str | None]
    pins: Mapped[dict[str, Any]] = mapped_column(default=dict)
    has_faults: Mapped[bool] = mapped_column(default=False)  # that outlasted an upgrade
    excluded: Mapped[str | None]
    scanned_at: Mapped[datetime | None]
    added_at: Mapped[datetime | None]  # null if it was added before schema 0002
    retired_at: Mapped[datetime | None]
    discovery: Mapped[str | None]  # the digest of a row of `discoveries`
    powered_off_by: Mapped[str | None]  # the rollout, until the tray is seen to be on again
    other_hardware: Mapped[str | None]  # what a scan found here in place of the listed hardware
    replaced_at: Mapped[datetime | None]  # until the new hardware has been verified
    hardware_since: Mapped[datetime | None]  # earlier faults were those of other hardware


class DiscoveryRow(Base):
    """Records what a controller was found to support. Identical devices share a row."""

    __tablename__ = "discoveries"
    digest: Mapped[str] = mapped_column(primary_key=True)
    found: Mapped[dict[str, Any]]


class DeviceChangeRow(Base):
    """Records how a slot was listed before a change. The table is append-only.

    `was` is null if the slot was retired until then.
    """

    __tablename__ = "device_history"
    id: Mapped[int] = mapped_column(primary_key=True)
    device: Mapped[str] = mapped_column(ForeignKey("devices.name"), index=True)
    until: Mapped[datetime]
    was: Mapped[dict[str, Any] | None]


class ComponentRow(Base):
    __tablename__ = "components"
    device: Mapped[str] = mapped_column(ForeignKey("devices.name"), primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    version: Mapped[str | None]


class FirmwareChangeRow(Base):
    """Records a change in a component's version. The table is append-only.

    If `rollout` is null, either a scan observed the change or `changed_by` removed the hardware.
    """

    __tablename__ = "firmware_history"
    id: Mapped[int] = mapped_column(primary_key=True)
    device: Mapped[str] = mapped_column(ForeignKey("devices.name"), index=True)
    serial: Mapped[str | None]
    component: Mapped[str]
    previous: Mapped[str | None]
    version: Mapped[str | None]
    image_sha256: Mapped[str | None]
    seen_at: Mapped[datetime]
    rollout: Mapped[str | None] = mapped_column(ForeignKey("rollouts.id"))
    changed_by: Mapped[str | None]


class BundleRow(Base):
    __tablename__ = "bundles"
    name: Mapped[str] = mapped_column(primary_key=True)
    manifest: Mapped[dict[str, Any]]
    status: Mapped[BundleStatus] = mapped_column(default=BundleStatus.CANDIDATE)
    status_reason: Mapped[str | None]
    status_before_ban: Mapped[BundleStatus | None]
    banned_by_rollout: Mapped[str | None]
    added_at: Mapped[datetime]
    added_by: Mapped[str]


class BaselineChangeRow(Base):
    """Records a pod's layers from a given time onward. The table is append-only."""

    __tablename__ = "baseline_history"
    id: Mapped[int] = mapped_column(primary_key=True)
    pod: Mapped[str] = mapped_column(ForeignKey("pods.name"), index=True)
    at: Mapped[datetime]
    layers: Mapped[list[str]]


IN_USE = DeviceRow.retired_at.is_(None)
# A handed-off pod that is only degraded keeps training, so it must be quarantined too to count.
OUT_FOR_REPAIR = PodRow.handed_off.is_not(None) & PodRow.quarantined_by.is_not(None)
