"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "bundles",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("manifest", sa.JSON(), nullable=False),
        sa.Column(
            "status",
            sa.Enum(
                "candidate", "promoted", "banned", name="bundlestatus", native_enum=False, length=24
            ),
            nullable=False,
        ),
        sa.Column("status_reason", sa.Text(), nullable=True),
        sa.Column(
            "status_before_ban",
            sa.Enum(
                "candidate", "promoted", "banned", name="bundlestatus", native_enum=False, length=24
            ),
            nullable=True,
        ),
        sa.Column("banned_by_rollout", sa.Text(), nullable=True),
        sa.Column("added_at", sa.DateTime(), nullable=False),
        sa.Column("added_by", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("pk_bundles")),
    )
    op.create_table(
        "commands",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("at", sa.DateTime(), nullable=False),
        sa.Column("actor", sa.Text(), nullable=False),
        sa.Column("command", sa.Text(), nullable=False),
        sa.Column("subject", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_commands")),
    )
    op.create_table(
        "fabrics",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("uploads_booked_until", sa.DateTime(), nullable=True),
        sa.Column("link_busy_until", sa.DateTime(), nullable=True),
        sa.PrimaryKeyConstraint("name", name=op.f("pk_fabrics")),
    )
    op.create_table(
        "halts",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("at", sa.DateTime(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("lifted_at", sa.DateTime(), nullable=True),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_halts")),
    )
    op.create_table(
        "interruption_coverage",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("since", sa.DateTime(), nullable=False),
        sa.Column("until", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_interruption_coverage")),
    )
    op.create_table(
        "job_overrides",
        sa.Column("job", sa.Text(), nullable=False),
        sa.Column("terms", sa.JSON(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("until", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("job", name=op.f("pk_job_overrides")),
    )
    op.create_table(
        "platforms",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("profile", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("pk_platforms")),
    )
    op.create_table(
        "schedules",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("cron", sa.Text(), nullable=False),
        sa.Column("timezone", sa.Text(), nullable=False),
        sa.Column("window", sa.Double(), nullable=False),
        sa.Column("policy", sa.JSON(), nullable=False),
        sa.Column("selectors", sa.JSON(), nullable=False),
        sa.Column("canary_pods", sa.JSON(), nullable=False),
        sa.Column("last_run_at", sa.DateTime(), nullable=True),
        sa.Column("last_outcome", sa.Text(), nullable=True),
        sa.Column("last_rollout", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("name", name=op.f("pk_schedules")),
    )
    op.create_table(
        "watch",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("read_at", sa.DateTime(), nullable=False),
        sa.Column("unreadable", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_watch")),
    )
    op.create_table(
        "webhooks",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("last_event", sa.Integer(), nullable=False),
        sa.Column("failures", sa.Integer(), nullable=False),
        sa.Column("busy_until", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("name", name=op.f("pk_webhooks")),
    )
    op.create_table(
        "plans",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("bundle", sa.Text(), nullable=False),
        sa.Column("policy", sa.JSON(), nullable=False),
        sa.Column("document", sa.JSON(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("created_by", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["bundle"], ["bundles.name"], name=op.f("fk_plans_bundle")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_plans")),
    )
    op.create_table(
        "racks",
        sa.Column("fabric", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["fabric"], ["fabrics.name"], name=op.f("fk_racks_fabric")),
        sa.PrimaryKeyConstraint("fabric", "name", name=op.f("pk_racks")),
    )
    op.create_table(
        "swings",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("fabric", sa.Text(), nullable=False),
        sa.Column("at", sa.DateTime(), nullable=False),
        sa.Column("megawatts", sa.Double(), nullable=False),
        sa.Column("matters_until", sa.DateTime(), nullable=False),
        sa.ForeignKeyConstraint(["fabric"], ["fabrics.name"], name=op.f("fk_swings_fabric")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_swings")),
    )
    op.create_table(
        "rollouts",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("bundle", sa.Text(), nullable=False),
        sa.Column("policy", sa.JSON(), nullable=False),
        sa.Column(
            "mode",
            sa.Enum(
                "outage", "live", "repair", "verify", name="mode", native_enum=False, length=24
            ),
            nullable=False,
        ),
        sa.Column(
            "purpose",
            sa.Enum(
                "upgrade", "trial", "rollback", "mend", name="purpose", native_enum=False, length=24
            ),
            nullable=False,
        ),
        sa.Column("repairs", sa.Text(), nullable=True),
        sa.Column("undoes", sa.Text(), nullable=True),
        sa.Column("retry_in", sa.Text(), nullable=True),
        sa.Column("schedule", sa.Text(), nullable=True),
        sa.Column("holder", sa.Text(), nullable=False),
        sa.Column("speed", sa.Double(), nullable=False),
        sa.Column(
            "state",
            sa.Enum(
                "running",
                "paused",
                "complete",
                "partial",
                "aborted",
                "rolled_back",
                name="rolloutstate",
                native_enum=False,
                length=24,
            ),
            nullable=False,
        ),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column(
            "pause_cause",
            sa.Enum(
                "operator",
                "gate",
                "budget",
                "untested",
                "approval",
                "halt",
                "stuck",
                name="pausecause",
                native_enum=False,
                length=24,
            ),
            nullable=True,
        ),
        sa.Column("trouble", sa.Text(), nullable=True),
        sa.Column("settled", sa.Boolean(), nullable=False),
        sa.Column("aborting", sa.Boolean(), nullable=False),
        sa.Column("rolling_back", sa.Boolean(), nullable=False),
        sa.Column("rollback_to", sa.Text(), nullable=True),
        sa.Column("waves", sa.Integer(), nullable=False),
        sa.Column("wave", sa.Integer(), nullable=False),
        sa.Column("accepted_wave", sa.Integer(), nullable=False),
        sa.Column("wave_opened_at", sa.DateTime(), nullable=False),
        sa.Column("canary_wave", sa.Integer(), nullable=False),
        sa.Column("has_failed", sa.Boolean(), nullable=False),
        sa.Column("approved_wave", sa.Integer(), nullable=False),
        sa.Column("soak_until", sa.DateTime(), nullable=True),
        sa.Column("inconclusive", sa.Text(), nullable=True),
        sa.Column("compared_since", sa.DateTime(), nullable=False),
        sa.Column("comparison", sa.JSON(), nullable=False),
        sa.Column("probes", sa.JSON(), nullable=False),
        sa.Column("probed_at", sa.DateTime(), nullable=True),
        sa.Column("stalled_since", sa.DateTime(), nullable=True),
        sa.Column("last_progress", sa.DateTime(), nullable=False),
        sa.Column("steered_at", sa.DateTime(), nullable=False),
        sa.Column("started_at", sa.DateTime(), nullable=False),
        sa.Column("started_by", sa.Text(), nullable=False),
        sa.Column("ended_at", sa.DateTime(), nullable=True),
        sa.Column("looked_at", sa.DateTime(), nullable=True),
        sa.Column("is_blind", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["bundle"], ["bundles.name"], name=op.f("fk_rollouts_bundle")),
        sa.ForeignKeyConstraint(["id"], ["plans.id"], name=op.f("fk_rollouts_id")),
        sa.ForeignKeyConstraint(["retry_in"], ["rollouts.id"], name=op.f("fk_rollouts_retry_in")),
        sa.ForeignKeyConstraint(["undoes"], ["rollouts.id"], name=op.f("fk_rollouts_undoes")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_rollouts")),
    )
    op.create_table(
        "events",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("rollout", sa.Text(), nullable=False),
        sa.Column("at", sa.DateTime(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("details", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(["rollout"], ["rollouts.id"], name=op.f("fk_events_rollout")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_events")),
    )
    with op.batch_alter_table("events", schema=None) as batch_op:
        batch_op.create_index(batch_op.f("ix_events_name_at"), ["name", "at"], unique=False)
        batch_op.create_index(batch_op.f("ix_events_rollout"), ["rollout"], unique=False)

    op.create_table(
        "moves",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("rollout", sa.Text(), nullable=False),
        sa.Column("job", sa.Text(), nullable=False),
        sa.Column("replica", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("origin", sa.JSON(), nullable=False),
        sa.Column("promised", sa.JSON(), nullable=False),
        sa.Column("trays", sa.Integer(), nullable=True),
        sa.Column("stop_op", sa.Text(), nullable=False),
        sa.Column("stopped_at", sa.DateTime(), nullable=False),
        sa.Column("stop_acknowledged", sa.Boolean(), nullable=False),
        sa.Column("seen_stopped", sa.Boolean(), nullable=False),
        sa.Column("start_op", sa.Text(), nullable=True),
        sa.Column("start_failure", sa.Text(), nullable=True),
        sa.Column("failing_since", sa.DateTime(), nullable=True),
        sa.Column("destination", sa.JSON(), nullable=False),
        sa.Column("nodes", sa.JSON(), nullable=False),
        sa.Column("started_at", sa.DateTime(), nullable=True),
        sa.ForeignKeyConstraint(["rollout"], ["rollouts.id"], name=op.f("fk_moves_rollout")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_moves")),
        sa.UniqueConstraint("job", "replica", name=op.f("uq_moves_job_replica")),
    )
    op.create_table(
        "pods",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("fabric", sa.Text(), nullable=False),
        sa.Column("platform", sa.Text(), nullable=False),
        sa.Column("baseline", sa.Text(), nullable=True),
        sa.Column("layers", sa.JSON(), nullable=False),
        sa.Column("quarantined_by", sa.Text(), nullable=True),
        sa.Column("handed_off", sa.Text(), nullable=True),
        sa.Column("running_gpus", sa.Integer(), nullable=True),
        sa.Column("epoch", sa.Integer(), nullable=False),
        sa.Column("lease_until", sa.DateTime(), nullable=True),
        sa.ForeignKeyConstraint(["baseline"], ["bundles.name"], name=op.f("fk_pods_baseline")),
        sa.ForeignKeyConstraint(["fabric"], ["fabrics.name"], name=op.f("fk_pods_fabric")),
        sa.ForeignKeyConstraint(["platform"], ["platforms.name"], name=op.f("fk_pods_platform")),
        sa.ForeignKeyConstraint(
            ["quarantined_by"], ["rollouts.id"], name=op.f("fk_pods_quarantined_by")
        ),
        sa.PrimaryKeyConstraint("name", name=op.f("pk_pods")),
    )
    op.create_table(
        "seen",
        sa.Column("rollout", sa.Text(), nullable=False),
        sa.Column("fleet", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(["rollout"], ["rollouts.id"], name=op.f("fk_seen_rollout")),
        sa.PrimaryKeyConstraint("rollout", name=op.f("pk_seen")),
    )
    op.create_table(
        "baseline_history",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("pod", sa.Text(), nullable=False),
        sa.Column("at", sa.DateTime(), nullable=False),
        sa.Column("layers", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(["pod"], ["pods.name"], name=op.f("fk_baseline_history_pod")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_baseline_history")),
    )
    with op.batch_alter_table("baseline_history", schema=None) as batch_op:
        batch_op.create_index(batch_op.f("ix_baseline_history_pod"), ["pod"], unique=False)

    op.create_table(
        "claims",
        sa.Column("pod", sa.Text(), nullable=False),
        sa.Column("rollout", sa.Text(), nullable=False),
        sa.Column("workflow_seen_at", sa.DateTime(), nullable=True),
        sa.ForeignKeyConstraint(["pod"], ["pods.name"], name=op.f("fk_claims_pod")),
        sa.ForeignKeyConstraint(["rollout"], ["rollouts.id"], name=op.f("fk_claims_rollout")),
        sa.PrimaryKeyConstraint("pod", name=op.f("pk_claims")),
    )
    with op.batch_alter_table("claims", schema=None) as batch_op:
        batch_op.create_index(batch_op.f("ix_claims_rollout"), ["rollout"], unique=False)

    op.create_table(
        "devices",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("pod", sa.Text(), nullable=False),
        sa.Column("fabric", sa.Text(), nullable=False),
        sa.Column("rack", sa.Text(), nullable=False),
        sa.Column(
            "kind",
            sa.Enum("compute", "switch", "power", name="kind", native_enum=False, length=24),
            nullable=False,
        ),
        sa.Column("bmc", sa.Text(), nullable=False),
        sa.Column("os", sa.Text(), nullable=True),
        sa.Column("node", sa.Text(), nullable=True),
        sa.Column("serial", sa.Text(), nullable=True),
        sa.Column("manufacturer", sa.Text(), nullable=True),
        sa.Column("part_number", sa.Text(), nullable=True),
        sa.Column("pins", sa.JSON(), nullable=False),
        sa.Column("has_faults", sa.Boolean(), nullable=False),
        sa.Column("excluded", sa.Text(), nullable=True),
        sa.Column("scanned_at", sa.DateTime(), nullable=True),
        sa.ForeignKeyConstraint(
            ["fabric", "rack"], ["racks.fabric", "racks.name"], name=op.f("fk_devices_fabric_rack")
        ),
        sa.ForeignKeyConstraint(["pod"], ["pods.name"], name=op.f("fk_devices_pod")),
        sa.PrimaryKeyConstraint("name", name=op.f("pk_devices")),
    )
    with op.batch_alter_table("devices", schema=None) as batch_op:
        batch_op.create_index(batch_op.f("ix_devices_pod"), ["pod"], unique=False)

    op.create_table(
        "holds",
        sa.Column("node", sa.Text(), nullable=False),
        sa.Column("pod", sa.Text(), nullable=False),
        sa.Column("rollout", sa.Text(), nullable=False),
        sa.Column("label", sa.Text(), nullable=False),
        sa.Column(
            "purpose",
            sa.Enum(
                "reserved", "work", "unsound", name="holdpurpose", native_enum=False, length=24
            ),
            nullable=False,
        ),
        sa.Column("drained", sa.Boolean(), nullable=False),
        sa.Column("placed_at", sa.DateTime(), nullable=False),
        sa.ForeignKeyConstraint(["pod"], ["pods.name"], name=op.f("fk_holds_pod")),
        sa.ForeignKeyConstraint(["rollout"], ["rollouts.id"], name=op.f("fk_holds_rollout")),
        sa.PrimaryKeyConstraint("node", name=op.f("pk_holds")),
    )
    with op.batch_alter_table("holds", schema=None) as batch_op:
        batch_op.create_index(batch_op.f("ix_holds_pod"), ["pod"], unique=False)

    op.create_table(
        "interruptions",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("at", sa.DateTime(), nullable=False),
        sa.Column("pod", sa.Text(), nullable=False),
        sa.Column("incident", sa.Text(), nullable=False),
        sa.Column("source", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["pod"], ["pods.name"], name=op.f("fk_interruptions_pod")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_interruptions")),
        sa.UniqueConstraint("at", "pod", "incident", name=op.f("uq_interruptions_at_pod_incident")),
    )
    op.create_table(
        "load_history",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("pod", sa.Text(), nullable=False),
        sa.Column("at", sa.DateTime(), nullable=False),
        sa.Column("gpus", sa.Integer(), nullable=False),
        sa.ForeignKeyConstraint(["pod"], ["pods.name"], name=op.f("fk_load_history_pod")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_load_history")),
    )
    with op.batch_alter_table("load_history", schema=None) as batch_op:
        batch_op.create_index(batch_op.f("ix_load_history_at"), ["at"], unique=False)
        batch_op.create_index(batch_op.f("ix_load_history_pod"), ["pod"], unique=False)

    op.create_table(
        "phase_results",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("rollout", sa.Text(), nullable=False),
        sa.Column("pod", sa.Text(), nullable=False),
        sa.Column(
            "phase",
            sa.Enum(
                "check",
                "stage",
                "drain",
                "flash",
                "activate",
                "verify",
                "release",
                "late_trays",
                name="phase",
                native_enum=False,
                length=24,
            ),
            nullable=False,
        ),
        sa.Column("started_at", sa.DateTime(), nullable=False),
        sa.Column("ended_at", sa.DateTime(), nullable=True),
        sa.Column("summary", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["pod"], ["pods.name"], name=op.f("fk_phase_results_pod")),
        sa.ForeignKeyConstraint(
            ["rollout"], ["rollouts.id"], name=op.f("fk_phase_results_rollout")
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_phase_results")),
    )
    with op.batch_alter_table("phase_results", schema=None) as batch_op:
        batch_op.create_index(
            batch_op.f("ix_phase_results_rollout_pod"), ["rollout", "pod"], unique=False
        )

    op.create_table(
        "rollout_pods",
        sa.Column("rollout", sa.Text(), nullable=False),
        sa.Column("pod", sa.Text(), nullable=False),
        sa.Column("wave", sa.Integer(), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column(
            "step",
            sa.Enum(
                "pending",
                "preparing",
                "ready",
                "closing",
                "out",
                "patching",
                "finishing",
                "upgraded",
                "degraded",
                "quarantined",
                "blocked",
                "skipped",
                name="podstep",
                native_enum=False,
                length=24,
            ),
            nullable=False,
        ),
        sa.Column(
            "phase",
            sa.Enum(
                "check",
                "stage",
                "drain",
                "flash",
                "activate",
                "verify",
                "release",
                "late_trays",
                name="phase",
                native_enum=False,
                length=24,
            ),
            nullable=True,
        ),
        sa.Column("reason", sa.Text(), nullable=True),
        sa.Column("staged", sa.Boolean(), nullable=False),
        sa.Column("usable_after", sa.Boolean(), nullable=False),
        sa.Column("idle_gpus", sa.Integer(), nullable=False),
        sa.Column("checked_at", sa.DateTime(), nullable=True),
        sa.Column("closed_at", sa.DateTime(), nullable=True),
        sa.Column("out_at", sa.DateTime(), nullable=True),
        sa.Column("back_at", sa.DateTime(), nullable=True),
        sa.Column("attempted_devices", sa.Integer(), nullable=False),
        sa.Column("failed_devices", sa.Integer(), nullable=False),
        sa.Column("alarm", sa.Text(), nullable=True),
        sa.Column("lockout", sa.Text(), nullable=True),
        sa.Column("goal", sa.JSON(), nullable=False),
        sa.Column("was_loaded", sa.Boolean(), nullable=False),
        sa.Column("excused", sa.Boolean(), nullable=False),
        sa.Column("skip_asked", sa.Text(), nullable=True),
        sa.Column("progress", sa.JSON(), nullable=False),
        sa.Column("accepted", sa.Boolean(), nullable=False),
        sa.Column("lateness_accepted", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["pod"], ["pods.name"], name=op.f("fk_rollout_pods_pod")),
        sa.ForeignKeyConstraint(["rollout"], ["rollouts.id"], name=op.f("fk_rollout_pods_rollout")),
        sa.PrimaryKeyConstraint("rollout", "pod", name=op.f("pk_rollout_pods")),
    )
    with op.batch_alter_table("rollout_pods", schema=None) as batch_op:
        batch_op.create_index(batch_op.f("ix_rollout_pods_step"), ["step"], unique=False)

    op.create_table(
        "command_outputs",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("rollout", sa.Text(), nullable=False),
        sa.Column("pod", sa.Text(), nullable=False),
        sa.Column("device", sa.Text(), nullable=True),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("at", sa.DateTime(), nullable=False),
        sa.Column("failure", sa.Text(), nullable=True),
        sa.Column("output", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(
            ["device"], ["devices.name"], name=op.f("fk_command_outputs_device")
        ),
        sa.ForeignKeyConstraint(["pod"], ["pods.name"], name=op.f("fk_command_outputs_pod")),
        sa.ForeignKeyConstraint(
            ["rollout"], ["rollouts.id"], name=op.f("fk_command_outputs_rollout")
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_command_outputs")),
    )
    with op.batch_alter_table("command_outputs", schema=None) as batch_op:
        batch_op.create_index(batch_op.f("ix_command_outputs_rollout"), ["rollout"], unique=False)

    op.create_table(
        "components",
        sa.Column("device", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("version", sa.Text(), nullable=True),
        sa.ForeignKeyConstraint(["device"], ["devices.name"], name=op.f("fk_components_device")),
        sa.PrimaryKeyConstraint("device", "name", name=op.f("pk_components")),
    )
    op.create_table(
        "device_results",
        sa.Column("rollout", sa.Text(), nullable=False),
        sa.Column("pod", sa.Text(), nullable=False),
        sa.Column("device", sa.Text(), nullable=False),
        sa.Column("error", sa.Text(), nullable=True),
        sa.Column("earlier_faults", sa.Text(), nullable=True),
        sa.Column("progress", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(
            ["device"], ["devices.name"], name=op.f("fk_device_results_device")
        ),
        sa.ForeignKeyConstraint(["pod"], ["pods.name"], name=op.f("fk_device_results_pod")),
        sa.ForeignKeyConstraint(
            ["rollout"], ["rollouts.id"], name=op.f("fk_device_results_rollout")
        ),
        sa.PrimaryKeyConstraint("rollout", "pod", "device", name=op.f("pk_device_results")),
    )
    op.create_table(
        "firmware_history",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("device", sa.Text(), nullable=False),
        sa.Column("serial", sa.Text(), nullable=True),
        sa.Column("component", sa.Text(), nullable=False),
        sa.Column("previous", sa.Text(), nullable=True),
        sa.Column("version", sa.Text(), nullable=True),
        sa.Column("image_sha256", sa.Text(), nullable=True),
        sa.Column("seen_at", sa.DateTime(), nullable=False),
        sa.Column("rollout", sa.Text(), nullable=True),
        sa.Column("changed_by", sa.Text(), nullable=True),
        sa.ForeignKeyConstraint(
            ["device"], ["devices.name"], name=op.f("fk_firmware_history_device")
        ),
        sa.ForeignKeyConstraint(
            ["rollout"], ["rollouts.id"], name=op.f("fk_firmware_history_rollout")
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_firmware_history")),
    )
    with op.batch_alter_table("firmware_history", schema=None) as batch_op:
        batch_op.create_index(batch_op.f("ix_firmware_history_device"), ["device"], unique=False)

    op.create_table(
        "intents",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("rollout", sa.Text(), nullable=False),
        sa.Column("pod", sa.Text(), nullable=False),
        sa.Column("device", sa.Text(), nullable=True),
        sa.Column("action", sa.Text(), nullable=False),
        sa.Column("epoch", sa.Integer(), nullable=False),
        sa.Column("at", sa.DateTime(), nullable=False),
        sa.ForeignKeyConstraint(["device"], ["devices.name"], name=op.f("fk_intents_device")),
        sa.ForeignKeyConstraint(["pod"], ["pods.name"], name=op.f("fk_intents_pod")),
        sa.ForeignKeyConstraint(["rollout"], ["rollouts.id"], name=op.f("fk_intents_rollout")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_intents")),
    )
