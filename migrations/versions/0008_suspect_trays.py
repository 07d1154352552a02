"""Each tray's faults, and why a suspect tray is held."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.create_table(
        "tray_faults",
        sa.Column("at", sa.DateTime(), nullable=False),
        sa.Column("device", sa.Text(), nullable=False),
        sa.Column("incident", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(
            ["device"], ["devices.name"], name=op.f("fk_tray_faults_device_devices")
        ),
        sa.PrimaryKeyConstraint("at", "device", "incident", name=op.f("pk_tray_faults")),
    )
    op.add_column("devices", sa.Column("hardware_since", sa.DateTime()))
    op.add_column("holds", sa.Column("reason", sa.Text()))
