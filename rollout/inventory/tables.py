"""The schema. Change it together with a migration: a test holds the two to each other."""

from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, ClassVar

from sqlalchemy import (
    JSON,
    DateTime,
    Dialect,
    Enum,
    ForeignKey,
    ForeignKeyConstraint,
    Index,
    MetaData,
    Text,
    TypeDecorator,
    UniqueConstraint,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from rollout.model.platform import Kind
from rollout.model.states import HoldPurpose, Mode, PauseCause, Phase, PodStep, RolloutState


class UtcDateTime(TypeDecorator[datetime]):
    """SQLite keeps no time zone, so every time is stored as naive UTC."""

    impl = DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


class Base(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "fk": "fk_%(table_name)s_%(column_0_N_name)s",
            "pk": "pk_%(table_name)s",
        }
    )
    type_annotation_map: ClassVar[dict[Any, Any]] = {
        str: Text,
        datetime: UtcDateTime,
        dict[str, Any]: JSON,
        list[str]: JSON,
        # Plain text in the database, so that a new member needs no migration.
        StrEnum: Enum(
            StrEnum, native_enum=False, length=24, values_callable=lambda e: [m.value for m in e]
        ),
    }


class FabricRow(Base):
    __tablename__ = "fabrics"
    name: Mapped[str] = mapped_column(primary_key=True)
    # Under limits.upload_gbps: when the pods admitted so far, and the uploads begun, will be done.
    uploads_booked_until: Mapped[datetime | None]
    link_busy_until: Mapped[datetime | None]


class SwingRow(Base):
    """Load lately switched off or on, under limits.power_mw_per_minute."""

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
    """A copy of the profile, so that every worker reads the one that the plan did."""

    __tablename__ = "platforms"
    name: Mapped[str] = mapped_column(primary_key=True)
    profile: Mapped[dict[str, Any]]


class PodRow(Base):
    __tablename__ = "pods"
    name: Mapped[str] = mapped_column(primary_key=True)
    fabric: Mapped[str] = mapped_column(ForeignKey("fabrics.name"))
    platform: Mapped[str] = mapped_column(ForeignKey("platforms.name"))
    baseline: Mapped[str | None] = mapped_column(ForeignKey("bundles.name"))
    layers: Mapped[list[str]] = mapped_column(
        default=list
    )  # the baseline, and what shows through it
    quarantined_by: Mapped[str | None] = mapped_column(ForeignKey("rollouts.id"))
    epoch: Mapped[int] = mapped_column(default=0)
    lease_until: Mapped[datetime | None]


class DeviceRow(Base):
    """A slot. The hardware in it is known by its serial number."""

    __tablename__ = "devices"
    __table_args__ = (ForeignKeyConstraint(["fabric", "rack"], ["racks.fabric", "racks.name"]),)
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
    has_faults: Mapped[bool] = mapped_column(default=False)  # so a replica gets it last
    excluded: Mapped[str | None]
    scanned_at: Mapped[datetime | None]


class ComponentRow(Base):
    __tablename__ = "components"
    device: Mapped[str] = mapped_column(ForeignKey("devices.name"), primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    version: Mapped[str | None]


class FirmwareChangeRow(Base):
    """Append-only. A row with no rollout was observed: we didn't cause it."""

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
    status: Mapped[str] = mapped_column(default="candidate")
    added_at: Mapped[datetime]
    added_by: Mapped[str]


class PlanRow(Base):
    __tablename__ = "plans"
    id: Mapped[str] = mapped_column(primary_key=True)
    bundle: Mapped[str] = mapped_column(ForeignKey("bundles.name"))
    policy: Mapped[dict[str, Any]]
    document: Mapped[dict[str, Any]]
    created_at: Mapped[datetime]
    created_by: Mapped[str]


class RolloutRow(Base):
    __tablename__ = "rollouts"
    id: Mapped[str] = mapped_column(ForeignKey("plans.id"), primary_key=True)
    bundle: Mapped[str] = mapped_column(ForeignKey("bundles.name"))
    policy: Mapped[dict[str, Any]]  # the plan's, with what `resume` has changed
    mode: Mapped[Mode]
    repairs: Mapped[str | None]  # the device
    holder: Mapped[str]  # the label on its holds
    speed: Mapped[float]
    state: Mapped[RolloutState]
    reason: Mapped[str] = mapped_column(default="")
    pause_cause: Mapped[PauseCause | None]
    trouble: Mapped[str | None]  # what else stood in the way at the last decision
    settled: Mapped[bool] = mapped_column(default=False)
    aborting: Mapped[bool] = mapped_column(default=False)
    waves: Mapped[int]
    wave: Mapped[int] = mapped_column(default=1)
    accepted_wave: Mapped[int] = mapped_column(default=0)
    wave_opened_at: Mapped[datetime]
    soak_until: Mapped[datetime | None]
    stalled_since: Mapped[datetime | None]
    last_progress: Mapped[datetime]
    steered_at: Mapped[datetime]
    started_at: Mapped[datetime]
    started_by: Mapped[str]
    ended_at: Mapped[datetime | None]
    looked_at: Mapped[datetime | None]  # the last decision's reading of the scheduler
    is_blind: Mapped[bool] = mapped_column(default=False)  # the last try at one failed


class SeenRow(Base):
    """What a rollout's last decision saw, so that only changes become events."""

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
    closed_at: Mapped[datetime | None]
    out_at: Mapped[datetime | None]
    back_at: Mapped[datetime | None]
    attempted_devices: Mapped[int] = mapped_column(default=0)
    failed_devices: Mapped[int] = mapped_column(default=0)
    alarm: Mapped[str | None]
    progress: Mapped[dict[str, Any]] = mapped_column(default=dict)
    accepted: Mapped[bool] = mapped_column(default=False)
    lateness_accepted: Mapped[bool] = mapped_column(default=False)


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
    earlier_faults: Mapped[str | None]  # a line for each
    progress: Mapped[dict[str, Any]]


class IntentRow(Base):
    """Append-only: written before each upload and each power action."""

    __tablename__ = "intents"
    id: Mapped[int] = mapped_column(primary_key=True)
    rollout: Mapped[str] = mapped_column(ForeignKey("rollouts.id"))
    pod: Mapped[str] = mapped_column(ForeignKey("pods.name"))
    device: Mapped[str | None] = mapped_column(ForeignKey("devices.name"))
    action: Mapped[str]
    epoch: Mapped[int]
    at: Mapped[datetime]


class OutputRow(Base):
    """Append-only: what each of a site's hooks and health commands printed."""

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
    """The primary key is rule 6: one rollout at a time."""

    __tablename__ = "claims"
    pod: Mapped[str] = mapped_column(ForeignKey("pods.name"), primary_key=True)
    rollout: Mapped[str] = mapped_column(ForeignKey("rollouts.id"), index=True)
    workflow_seen_at: Mapped[datetime | None]


class HoldRow(Base):
    """Written before the hold is placed, and deleted after it is lifted."""

    __tablename__ = "holds"
    node: Mapped[str] = mapped_column(primary_key=True)
    pod: Mapped[str] = mapped_column(ForeignKey("pods.name"), index=True)
    rollout: Mapped[str] = mapped_column(ForeignKey("rollouts.id"))
    label: Mapped[str]
    purpose: Mapped[HoldPurpose]
    drained: Mapped[bool] = mapped_column(default=False)  # seen with no job since it was placed
    placed_at: Mapped[datetime]


class MoveRow(Base):
    """A stopped replica, journalled before its stop and deleted once it runs again."""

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


class EventRow(Base):
    """Append-only. Each is written with the change that it tells of, so it can't be repeated."""

    __tablename__ = "events"
    id: Mapped[int] = mapped_column(primary_key=True)
    rollout: Mapped[str] = mapped_column(ForeignKey("rollouts.id"), index=True)
    at: Mapped[datetime]
    name: Mapped[str]
    details: Mapped[dict[str, Any]]


class CommandRow(Base):
    """Append-only: who changed what, when and why."""

    __tablename__ = "commands"
    id: Mapped[int] = mapped_column(primary_key=True)
    at: Mapped[datetime]
    actor: Mapped[str]
    command: Mapped[str]
    subject: Mapped[str]
    reason: Mapped[str | None]
