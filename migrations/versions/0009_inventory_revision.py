"""A revision that changes with the fleet's layout, and an index of the excluded devices."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

_WATCHED = {"devices": "pod, kind, node, excluded, retired_at", "pods": "fabric, platform"}


def upgrade() -> None:
    # Restoring an older dump with pg_restore leaves this table and the triggers' function behind.
    op.execute("DROP TABLE IF EXISTS inventory_revision")
    table = op.create_table(
        "inventory_revision",
        sa.Column("id", sa.Integer(), nullable=False, autoincrement=False),
        sa.Column("revision", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_inventory_revision")),
    )
    op.bulk_insert(table, [{"id": 1, "revision": secrets.randbits(62)}])
    is_excluded = sa.text("excluded IS NOT NULL")
    op.create_index(
        "ix_devices_excluded",
        "devices",
        ["name"],
        sqlite_where=is_excluded,
        postgresql_where=is_excluded,
    )
    if op.get_bind().dialect.name == "sqlite":
        _sqlite_triggers()
    else:
        _postgres_triggers()


def _sqlite_triggers() -> None:
    for table, columns in _WATCHED.items():
        for change in ("INSERT", "DELETE", f"UPDATE OF {columns}"):
            op.execute(
                f"CREATE TRIGGER revise_after_{change.split()[0].lower()}_of_{table} "
                f"AFTER {change} ON {table} "
                "BEGIN UPDATE inventory_revision SET revision = random(); END"
            )


def _postgres_triggers() -> None:
    op.execute(
        "CREATE OR REPLACE FUNCTION revise_inventory() RETURNS trigger LANGUAGE plpgsql "
        "AS $$ BEGIN "
        "UPDATE inventory_revision SET revision = (random() * 9e18)::bigint; RETURN NULL; END $$"
    )
    for table, columns in _WATCHED.items():
        op.execute(
            f"CREATE TRIGGER revise_inventory AFTER INSERT OR DELETE OR UPDATE OF {columns} "
            f"ON {table} FOR EACH STATEMENT EXECUTE FUNCTION revise_inventory()"
        )
