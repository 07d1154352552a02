from datetime import UTC, datetime
from pathlib import Path

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.operations import Operations
from alembic.script import ScriptDirectory
from sqlalchemy import JSON, MetaData, select, text

from rollout.clock import Clock
from rollout.control.operations import lifecycle
from rollout.control.plans.plans import find_plan
from rollout.control.state.holds import record_holds
from rollout.control.state.rollout import RolloutRecord
from rollout.db.command_log import Operator, list_commands
from rollout.db.database import SCHEMA_REVISION, Database, alembic_config
from rollout.db.tables import Base, DeviceResultRow, HoldRow, InventoryRevisionRow, RolloutPodRow
from rollout.files.home import Home
from rollout.model.errors import InputError
from rollout.model.states import HoldPurpose
from rollout.telemetry.job_overrides import scheduler_context

from fleets import REFERENCE_BUNDLE
from sites import rollout

pytestmark = pytest.mark.usefixtures("each_database")


def test_the_models_and_the_migrations_agree(tmp_path):
    with Database.open(Home(tmp_path).database_url).engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []
    assert ScriptDirectory.from_config(alembic_config()).get_heads() == [SCHEMA_REVISION]


def test_a_database_from_a_newer_version_is_refused(tmp_path):
    with Database.open(Home(tmp_path).database_url).write() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(InputError, match="Upgrade rollout"):
        Database.open(Home(tmp_path).database_url)


def test_text_that_a_database_cannot_hold_is_spelt_out(tmp_path):
    with Database.open(Home(tmp_path).database_url).write() as session:
        Operator("ada", "a\0b\ud800\n").record(session, "halt", "everything")
        session.flush()
        assert list_commands(session)[0].reason == "a\\x00b\\ud800\n"


def test_a_database_of_the_first_schema_is_migrated_whole(tmp_path):
    database, config = Database(Home(tmp_path).database_url), alembic_config()
    with database.write() as session:
        config.attributes["connection"] = session.connection()
        command.upgrade(config, "0001")
        for statement in (
            "fabrics (name) VALUES ('f')",
            "racks VALUES ('f', 'r')",
            "platforms VALUES ('x', '{}')",
            "pods (name, fabric, platform, layers, epoch) VALUES ('p', 'f', 'x', '[]', 0)",
            "devices (name, pod, fabric, rack, kind, bmc, pins, has_faults) "
            "VALUES ('d', 'p', 'f', 'r', 'compute', 'b', '{}', false)",
        ):
            session.execute(text(f"INSERT INTO {statement}"))
    assert "Run `rollout db upgrade`" in rollout(tmp_path, "inventory", "list").err
    assert rollout(tmp_path, "db", "upgrade").code == 0
    for options in ((), ("--as-of", "1d")):
        listed = rollout(tmp_path, "inventory", "list", "--json", *options).json["devices"]
        assert [device["name"] for device in listed] == ["d"]


def test_a_closed_pod_an_override_a_repair_and_a_hold_keep_their_meaning_since_0004(tmp_path):
    database, config = Database(Home(tmp_path).database_url), alembic_config()
    then = "'2026-12-01 00:00:00'"
    with database.write() as session:
        connection = config.attributes["connection"] = session.connection()
        command.upgrade(config, "0004")
        old = MetaData()
        old.reflect(connection)
        blank = {str: "x", int: 0, float: 1.0, bool: False, datetime: datetime.now(UTC)}
        for name in (
            "fabrics",
            "platforms",
            "bundles",
            "pods",
            "plans",
            "rollouts",
            "rollout_pods",
            "holds",
        ):
            needed = [column for column in old.tables[name].columns if not column.nullable]
            row = {
                c.name: {} if isinstance(c.type, JSON) else blank[c.type.python_type]
                for c in needed
            }
            session.execute(old.tables[name].insert(), row)
        manifest = REFERENCE_BUNDLE.model_dump(mode="json") | {"name": "x"}
        session.execute(old.tables["bundles"].update(), {"manifest": manifest, "status": "banned"})
        session.execute(text("UPDATE rollouts SET repairs = 'tray 7'"))
        session.execute(text(f"UPDATE rollout_pods SET closed_at = {then}"))
        session.execute(
            text("INSERT INTO job_overrides VALUES ('j', '{}', 'r', '2999-01-01 00:00:00')")
        )
    assert rollout(tmp_path, "db", "upgrade").code == 0
    with Database.open(Home(tmp_path).database_url).read() as session:
        assert session.scalar(select(RolloutPodRow.wanted_at)) == datetime(2026, 12, 1, tzinfo=UTC)
        assert list(scheduler_context(session).overrides) == ["j"]
        assert session.scalar(select(RolloutPodRow.devices)) == ["tray 7"]
        assert session.execute(select(HoldRow.node, HoldRow.rollout)).all() == [("x", "x")]


def test_the_manual_names_every_table_and_its_query_runs(make_site):
    manual = (Path(__file__).parents[2] / "docs" / "database.md").read_text()
    assert [name for name in Base.metadata.tables if f"`{name}`" not in manual] == []
    site = make_site(1).load()
    site.ok("inventory", "scan")
    with Database.open(Home(site.path).database_url).read() as session:
        rows = session.execute(text(manual.split("```")[1].removeprefix("sql"))).all()
    assert [row.devices for row in rows if row.name == "FW_BMC_0"] == [9]


def test_a_tray_that_an_earlier_version_left_off_is_ours_to_power_on(make_site):
    site = make_site(1).load()
    plan = site.plan()["id"]
    database = Database.open(Home(site.path).database_url)
    stored = {
        "pod-01-c01": {"power": {"off": {"done": True}}},
        "pod-01-c02": {"power": {"off": {"done": True}, "on": {"acknowledged": True}}},
        "pod-01-c03": {"powered_on": False},
    }
    with database.write() as session:
        lifecycle.start(session, find_plan(session, plan), Clock(), Operator("ada"))
        record_holds(RolloutRecord(session, plan), "pod-01", stored, HoldPurpose.UNHEALTHY)
        session.add_all(
            DeviceResultRow(rollout=plan, pod="pod-01", device=name, progress=progress)
            for name, progress in stored.items()
        )
        session.flush()
        migration = ScriptDirectory.from_config(alembic_config()).get_revision("0004").module
        with Operations.context(MigrationContext.configure(session.connection())):
            migration._mark_trays_left_off()
    assert site.status(plan)["pods"]["pod-01"]["powered_off"] == ["pod-01-c01"]


@pytest.mark.parametrize("each_database", ["postgres"], indirect=True)  # SQLite's is one file
def test_a_backup_from_before_an_upgrade_can_be_restored_and_upgraded_again(tmp_path, postgres):
    url, config = Home(tmp_path).database_url, alembic_config()
    server, dump = f"--dbname={url.replace('+psycopg', '')}", str(tmp_path / "dump")
    with Database(url).write() as session:
        config.attributes["connection"] = session.connection()
        command.upgrade(config, "0008")
    for _ in ("the older schema", "the current one"):
        postgres.run("pg_dump", "--format=custom", f"--file={dump}", server)
        assert rollout(tmp_path, "db", "upgrade").code == 0
        postgres.run("pg_restore", "--clean", "--if-exists", "--single-transaction", server, dump)
        assert rollout(tmp_path, "db", "upgrade").code == 0
        with Database.open(url).write() as session:
            before = session.scalars(select(InventoryRevisionRow.revision)).one()
            session.execute(text("DELETE FROM devices"))
            assert session.scalars(select(InventoryRevisionRow.revision)).one() != before
