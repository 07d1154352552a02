"""Opening the database, and its two kinds of transaction."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection, create_engine, event, inspect, text
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlalchemy.orm import Session

from rollout.model.errors import Invalid, Unavailable

if TYPE_CHECKING:
    from alembic.config import Config

P = ParamSpec("P")
T = TypeVar("T")

# The newest migration. Knowing it spares every command the half second that Alembic takes to load.
SCHEMA_REVISION = "0003"
_WRITE_LOCK_KEY = 0x726F6C6C
_FROZEN_AFTER = "15s"
_WORKER_MARK = "rollout worker writing"  # so that a command's long import is never ended
_AS_A_WORKER = text(
    "SELECT set_config('idle_in_transaction_session_timeout', :after, true), "
    f"set_config('application_name', '{_WORKER_MARK}', true)"
)
_END_STALLED_WORKERS = text(
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
    "WHERE datname = current_database() AND usename = current_user "
    f"AND application_name = '{_WORKER_MARK}' AND wait_event = 'ClientRead' "
    "AND state_change < now() - CAST(:after AS interval)"
)


def alembic_config() -> "Config":
    from alembic.config import Config

    here = Path(__file__).parent
    in_wheel, in_checkout = here / "_migrations", here.parents[1] / "migrations"
    config = Config()
    location = in_wheel if in_wheel.is_dir() else in_checkout
    config.set_main_option("script_location", str(location).replace("%", "%%"))
    return config


class Database:
    """Writers take turns, across processes too, so a claim or a limit is never spent twice."""

    def __init__(self, url: str) -> None:
        try:
            self.engine = create_engine(
                url, pool_size=8, max_overflow=32, pool_pre_ping=not url.startswith("sqlite")
            )
        except (ArgumentError, ImportError, TypeError, ValueError) as error:
            why = "it is not a usable database URL"
            if isinstance(error, ImportError):
                why = f"{error}. For PostgreSQL, pip install '.[postgres]'"
            raise Invalid(
                f"site.yaml: database: {why}. Remove it to use SQLite in the home."
            ) from None
        self._is_sqlite = self.engine.dialect.name == "sqlite"
        # SQLite makes a waiting writer sleep and poll. Our own threads needn't.
        self._writer = threading.Lock()
        # Writers that wait their turn must not fill the threads that reads and uploads need.
        self._write_thread = ThreadPoolExecutor(1, thread_name_prefix="writer")
        if self._is_sqlite:
            event.listen(self.engine, "connect", _configure_sqlite)

    @classmethod
    def open(cls, url: str) -> "Database":
        """An empty database is given the schema. One with another schema is left alone."""
        database = cls(url)
        revision = database.revision()
        if revision is None:
            database.upgrade()
        elif revision != SCHEMA_REVISION:
            fix = "Run `rollout db upgrade`" if revision < SCHEMA_REVISION else "Upgrade rollout"
            raise Unavailable(
                f"The database has schema {revision}, and this rollout uses {SCHEMA_REVISION}. "
                f"{fix}."
            )
        return database

    def revision(self) -> str | None:
        try:
            with self.engine.connect() as connection:
                if not inspect(connection).has_table("alembic_version"):
                    return None
                found = connection.scalar(text("SELECT version_num FROM alembic_version"))
                return found and str(found)
        except DBAPIError as error:
            raise Unavailable(
                f"{self.engine.url}: {str(error.orig).strip()}. Check `database` in site.yaml."
            ) from None

    def upgrade(self) -> None:
        from alembic import command

        config = alembic_config()
        with self.write() as session:
            config.attributes["connection"] = session.connection()
            command.upgrade(config, "head")

    @contextmanager
    def read(self) -> Iterator[Session]:
        with Session(self.engine, expire_on_commit=False) as session:
            if self._is_sqlite:
                session.connection().exec_driver_sql("BEGIN")
            else:  # one moment's view, as SQLite gives
                session.connection(execution_options={"isolation_level": "REPEATABLE READ"})
            yield session

    @contextmanager
    def write(self, by_worker: bool = False) -> Iterator[Session]:
        with self._writer, Session(self.engine, expire_on_commit=False) as session:
            if by_worker and not self._is_sqlite:
                # Before the lock: a worker that froze with it would stop every other.
                session.execute(_AS_A_WORKER, {"after": _FROZEN_AFTER})
            self._take_write_lock(session.connection())
            yield session
            session.commit()

    def _take_write_lock(self, connection: Connection) -> None:
        if self._is_sqlite:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_WRITE_LOCK_KEY})")

    async def end_frozen_writers(self) -> None:
        """PostgreSQL's own time-out misses a worker that froze part way through a batch of rows."""
        if not self._is_sqlite:
            await self.run_read(lambda s: s.execute(_END_STALLED_WORKERS, {"after": _FROZEN_AFTER}))

    async def run_read(
        self, work: Callable[Concatenate[Session, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        def run() -> T:
            with self.read() as session:
                return work(session, *args, **kwargs)

        return await asyncio.to_thread(run)

    async def run_write(
        self, work: Callable[Concatenate[Session, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        def run() -> T:
            with self.write(by_worker=True) as session:
                return work(session, *args, **kwargs)

        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._write_thread, copy_context().run, run)

    # The names that the first release gave these two.
    reading, writing = run_read, run_write


def _configure_sqlite(connection: Any, _record: object) -> None:
    connection.isolation_level = None  # we say when a transaction begins
    # FULL, since an intent that is lost in a power cut would be acted on twice.
    for pragma in ("busy_timeout=60000", "journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}")
