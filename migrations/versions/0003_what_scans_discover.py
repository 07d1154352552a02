"""What a scan discovers of each controller."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "discoveries",
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("found", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("digest", name=op.f("pk_discoveries")),
    )
    op.add_column("devices", sa.Column("discovery", sa.Text(), nullable=True))
