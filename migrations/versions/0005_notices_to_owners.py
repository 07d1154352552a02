"""Notices to the owners of jobs that can't be moved, and their answers."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("rollout_pods", sa.Column("wanted_at", sa.DateTime()))
    op.add_column("moves", sa.Column("waits_because", sa.Text()))
    op.add_column("job_overrides", sa.Column("ends", sa.Boolean()))
    op.add_column("job_overrides", sa.Column("uids", sa.JSON()))
    op.create_table(
        "job_notices",
        sa.Column("rollout", sa.Text(), nullable=False),
        sa.Column("job", sa.Text(), nullable=False),
        sa.Column("wanted_at", sa.DateTime()),
        sa.Column("line", sa.Text(), nullable=False),
        sa.Column("end_after", sa.Double()),
        sa.Column("told_at", sa.DateTime()),
        sa.Column("end_requested_at", sa.DateTime()),
        sa.Column("end_requests", sa.Integer(), nullable=False),
        sa.Column("end_failure", sa.Text()),
        sa.ForeignKeyConstraint(["rollout"], ["rollouts.id"], name=op.f("fk_job_notices_rollout")),
        sa.PrimaryKeyConstraint("rollout", "job", name=op.f("pk_job_notices")),
    )
    # A pod that is closed already has been waited for since then.
    op.execute("UPDATE rollout_pods SET wanted_at = closed_at")
