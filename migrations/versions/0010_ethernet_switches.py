"""Ethernet switches, their history, and their part in rollouts."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"

_TABLES = ("rollout_switches", "switch_history", "leaf_pods", "ethernet_switches")


def upgrade() -> None:
    # Restoring an older dump with pg_restore leaves newer tables behind.
    for table in _TABLES:
        op.execute(f"DROP TABLE IF EXISTS {table}")
    op.add_column("rollouts", sa.Column("spine_waves", sa.Integer()))
    op.add_column("rollouts", sa.Column("slowed_gpus", sa.Integer()))
    op.add_column("rollout_pods", sa.Column("only_for_leaves", sa.Boolean()))
    _create(
        "ethernet_switches",
        ["name"],
        _required(sa.Text, "name", "fabric", "rack", "platform"),
        _required(sa.Integer, "links_up", "sessions_up", "most_links", "most_sessions", "epoch"),
        _required(sa.JSON, "pins"),
        _required(sa.DateTime, "added_at"),
        _required(sa.Boolean, "is_drained"),
        _optional(sa.Text, "os", "plane", "serial", "excluded", "version", "baseline", "staged"),
        _optional(sa.Text, "claimed_by", "drained_by", "failure"),
        _optional(sa.DateTime, "retired_at", "scanned_at", "lease_until"),
        _optional(sa.JSON, "before"),
        refers={},
        indexed=["fabric", "claimed_by"],
    )
    _create(
        "leaf_pods",
        ["switch", "pod"],
        _required(sa.Text, "switch", "pod"),
        refers={"switch": "ethernet_switches.name"},
        indexed=["pod"],
    )
    _create(
        "switch_history",
        ["id"],
        _required(sa.Integer, "id"),
        _required(sa.Text, "switch"),
        _required(sa.DateTime, "seen_at"),
        _optional(sa.Text, "serial", "previous", "version", "image_sha256"),
        _optional(sa.Text, "rollout", "changed_by"),
        refers={"switch": "ethernet_switches.name"},
        indexed=["switch", "rollout"],
    )
    _create(
        "rollout_switches",
        ["rollout", "switch"],
        _required(sa.Text, "rollout", "switch", "fabric", "bundle"),
        _required(sa.Integer, "wave"),
        _required(sa.String(24), "step"),
        _required(sa.Boolean, "accepted"),
        _required(sa.JSON, "progress"),
        _optional(sa.Text, "plane", "phase", "reason", "batch", "previous"),
        _optional(sa.String(24), "cause"),
        _optional(sa.DateTime, "workflow_seen_at", "refused_since", "refused_at"),
        _optional(sa.DateTime, "out_at", "back_at"),
        refers={"switch": "ethernet_switches.name"},
        indexed=["batch"],
    )


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _optional(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind) for name in names]


def _create(
    table: str,
    key: list[str],
    *columns: list[sa.Column[Any]],
    refers: dict[str, str],
    indexed: list[str],
) -> None:
    op.create_table(
        table,
        *(column for group in columns for column in group),
        sa.PrimaryKeyConstraint(*key, name=op.f(f"pk_{table}")),
        *(
            sa.ForeignKeyConstraint([column], [other], name=op.f(f"fk_{table}_{column}"))
            for column, other in refers.items()
        ),
    )
    for column in indexed:
        op.create_index(op.f(f"ix_{table}_{column}"), table, [column])
