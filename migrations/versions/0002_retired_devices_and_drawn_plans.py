"""Retired devices, the history of slots, and a draw of each plan's forecast."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("devices", sa.Column("added_at", sa.DateTime(), nullable=True))
    op.add_column("devices", sa.Column("retired_at", sa.DateTime(), nullable=True))
    op.add_column("plans", sa.Column("draw", sa.JSON(), nullable=True))
    op.create_table(
        "device_history",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("device", sa.Text(), nullable=False),
        sa.Column("until", sa.DateTime(), nullable=False),
        sa.Column("was", sa.JSON(), nullable=True),
        sa.ForeignKeyConstraint(
            ["device"], ["devices.name"], name=op.f("fk_device_history_device")
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_device_history")),
    )
    op.create_index(op.f("ix_device_history_device"), "device_history", ["device"])
