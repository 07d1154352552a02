import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import event, text
from sqlalchemy.exc import DBAPIError

from clusters import NotInstalledError, wait_for
from rollout.db.command_log import Operator, list_commands
from rollout.db.database import Database


def test_a_worker_frozen_just_as_it_gets_the_write_lock_loses_it(postgres, monkeypatch):
    # Long enough for a busy machine to get from setting it to taking the lock.
    monkeypatch.setattr("rollout.db.database._FROZEN_AFTER", "3s")
    url = postgres.new_database()
    frozen, other = Database.open(url), Database(url)
    has_lock, may_wake = threading.Event(), threading.Event()

    @event.listens_for(frozen.engine, "after_cursor_execute")
    def freeze(_connection, _cursor, statement, *_):
        if "advisory" in statement:
            has_lock.set()
            may_wake.wait()

    def write(database, name):
        asyncio.run(database.run_write(Operator(name).record, "pause", "a rollout"))

    with ThreadPoolExecutor() as pool:
        late = pool.submit(write, frozen, "frozen")
        try:
            assert has_lock.wait(30)
            monkeypatch.undo()  # the other must not be taken for frozen too
            pool.submit(write, other, "other").result(30)
        finally:
            may_wake.set()
        with pytest.raises(DBAPIError):
            late.result()
    with other.read() as session:
        assert [command.by for command in list_commands(session)] == ["other"]
    frozen.engine.dispose()
    other.engine.dispose()


def test_a_worker_frozen_part_way_through_a_batch_is_ended_by_another(postgres, monkeypatch):
    url = postgres.new_database()
    frozen, other = Database.open(url), Database(url)
    is_frozen, may_wake = threading.Event(), threading.Event()

    def batch(session):
        driver = session.connection().connection.driver_connection
        with driver.pipeline():
            driver.execute("SELECT 1").fetchone()
            monkeypatch.setattr("rollout.db.database._FROZEN_AFTER", "200ms")
            is_frozen.set()
            may_wake.wait()

    def write():
        with other.write() as session:
            Operator("other").record(session, "pause", "a rollout")

    with ThreadPoolExecutor() as pool:
        late = pool.submit(asyncio.run, frozen.run_write(batch))
        try:
            assert is_frozen.wait(30)
            run_write = pool.submit(write)
            wait_for(lambda: asyncio.run(other.end_frozen_writers()) or run_write.done(), "it")
            run_write.result()
        finally:
            may_wake.set()
        assert late.exception()
    frozen.engine.dispose()
    other.engine.dispose()


def test_a_writer_sees_the_last_ones_commit_whatever_the_servers_default_isolation(postgres):
    url = postgres.new_database()
    with Database.open(url).write() as session:
        name = url.rpartition("/")[2]
        session.execute(
            text(f"ALTER DATABASE {name} SET default_transaction_isolation = 'repeatable read'")
        )
    first, second = Database(url), Database(url)

    def commands_seen():
        with second.write(by_worker=True) as session:
            return len(list_commands(session))

    with ThreadPoolExecutor() as pool:
        with first.write() as session:
            Operator("first").record(session, "start", "the last slot")
            waiting = pool.submit(commands_seen)
            wait_for(
                lambda: session.scalar(text("SELECT count(*) FROM pg_locks WHERE NOT granted")),
                "it",
            )
        assert waiting.result() == 1


def test_it_works_through_pgbouncer_in_transaction_mode(postgres):
    try:
        pooler, url = postgres.pooled(postgres.new_database())
    except NotInstalledError as error:
        pytest.skip(str(error))
    with pooler:
        clients = [Database.open(url), Database(url)]
        for database in clients * 10:  # psycopg would prepare a statement on its sixth use
            asyncio.run(database.run_write(Operator("ada").record, "pause", "a rollout"))
        assert len(asyncio.run(clients[0].run_read(list_commands))) == 20
