"""Targets, pins and freezes, converging, replaced hardware, and repairs of many devices."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    _create(
        "targets",
        sa.Column("bundle", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["bundle"], ["bundles.name"], name=op.f("fk_targets_bundle")),
    )
    _create("pins")
    _create(
        "freezes",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("starts_at", sa.DateTime(), nullable=False),
    )
    op.add_column("devices", sa.Column("other_hardware", sa.Text()))
    op.add_column("devices", sa.Column("replaced_at", sa.DateTime()))
    op.add_column("rollouts", sa.Column("converges", sa.Boolean()))
    op.add_column("rollouts", sa.Column("overrides_freezes", sa.Boolean()))
    op.add_column("rollout_pods", sa.Column("devices", sa.JSON()))
    op.add_column("schedules", sa.Column("converges", sa.Boolean()))
    op.add_column("schedules", sa.Column("moves_target", sa.Boolean()))
    with op.batch_alter_table("holds") as holds:
        holds.alter_column("rollout", existing_type=sa.Text(), nullable=True)
    _list_repaired_devices()


def _create(name: str, *own: sa.schema.SchemaItem) -> None:
    op.create_table(
        name,
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("selectors", sa.JSON(), nullable=False),
        sa.Column("author", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text()),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("until", sa.DateTime()),
        sa.Column("lifted_at", sa.DateTime()),
        sa.Column("lifted_by", sa.Text()),
        *own,
        sa.PrimaryKeyConstraint("id", name=op.f(f"pk_{name}")),
    )


def _list_repaired_devices() -> None:
    """Copy each repair's one device to its pod's row, where a repair of many keeps them."""
    pods = sa.table("rollout_pods", sa.column("rollout"), sa.column("devices", sa.JSON()))
    repairs = sa.text("SELECT id, repairs FROM rollouts WHERE repairs IS NOT NULL")
    for rollout, device in op.get_bind().execute(repairs).all():
        op.execute(pods.update().where(pods.c.rollout == rollout).values(devices=[device]))
