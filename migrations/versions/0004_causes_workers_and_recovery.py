"""Causes of failures, what a rollout is bound to, workers, refused logins and recovery."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

_NEW_COLUMNS: dict[str, dict[str, type[sa.types.TypeEngine]]] = {  # type: ignore[type-arg]
    "plans": {"basis": sa.JSON},
    "rollouts": {
        "scheduler": sa.JSON,
        "profiles": sa.JSON,
        "accepted_profiles": sa.Text,
        "epoch": sa.Integer,
        "due_at": sa.DateTime,
        "stalled": sa.Text,
        "site_fault": sa.Text,
        "refused_logins": sa.Text,
    },
    "rollout_pods": {
        "cause": sa.Text,
        "site_fault": sa.Text,
        "site_failures": sa.Integer,
        "firmware_seconds": sa.Double,
        "recheck_began_at": sa.DateTime,
        "rechecked_at": sa.DateTime,
        "bound_at": sa.DateTime,
    },
    "device_results": {"cause": sa.Text},
    "holds": {"changed_at": sa.DateTime},
    "devices": {"powered_off_by": sa.Text},
}


def upgrade() -> None:
    for table, columns in _NEW_COLUMNS.items():
        for name, kind in columns.items():
            stored = sa.String(24) if name == "cause" else kind()
            op.add_column(table, sa.Column(name, stored, nullable=True))
    op.create_table(
        "workers",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("fabrics", sa.JSON(), nullable=False),
        sa.Column("seen_at", sa.DateTime(), nullable=False),
        sa.Column("problem", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_workers")),
    )
    op.create_table(
        "refused_logins",
        sa.Column("address", sa.Text(), nullable=False),
        sa.Column("login", sa.Text(), nullable=False),
        sa.Column("refusals", sa.Integer(), nullable=False),
        sa.Column("at", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("address", "login", name=op.f("pk_refused_logins")),
    )
    op.create_table(
        "inbox",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("request", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_inbox")),
    )
    op.create_table(
        "restores",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("found_at", sa.DateTime(), nullable=False),
        sa.Column("evidence", sa.Text(), nullable=False),
        sa.Column("recovered_at", sa.DateTime(), nullable=True),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_restores")),
    )
    _mark_trays_left_off()


def _mark_trays_left_off() -> None:
    """Find the held trays that an earlier version powered off, and has not seen on since."""
    results = sa.text(
        "SELECT r.device, r.rollout, r.progress FROM device_results r "
        "JOIN devices d ON d.name = r.device JOIN holds h ON h.node = d.node "
        "JOIN rollouts o ON o.id = r.rollout ORDER BY o.started_at"
    ).columns(progress=sa.JSON)
    connection, off = op.get_bind(), {}
    for device, rollout, progress in connection.execute(results):
        power = progress.get("power", {})
        if "off" in power and not power.get("on", {}).get("acknowledged"):
            off[device] = rollout
        elif "on" in power or (progress.get("step") and progress.get("powered_on", True)):
            off.pop(device, None)
    for device, rollout in off.items():
        mark = sa.text("UPDATE devices SET powered_off_by = :rollout WHERE name = :device")
        connection.execute(mark, {"rollout": rollout, "device": device})
