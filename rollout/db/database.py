"""Opens the database, and provides read and write transactions."""

import asyncio
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from contextvars import copy_context
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection, create_engine, event, inspect, text
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlalchemy.orm import Session

from rollout.db.locks import EVERYTHING, Locks
from rollout.model.errors import Invalid, Unavailable

if TYPE_CHECKING:
    from alembic.config import Config

P = ParamSpec("P")
T = TypeVar("T")

# The newest migration. Naming it saves each command the half second that Alembic takes to load.
SCHEMA_REVISION = "0010"
# Far longer than a worker's write takes, yet short, because every other writer is waiting.
_FROZEN_AFTER = "15s"
# Only sessions with this name are ended, so an operator's long import is safe.
_WORKER_MARK = "rollout worker writing"
_AS_A_WORKER = (
    "set_config('idle_in_transaction_session_timeout', :after, true)",
    f"set_config('application_name', '{_WORKER_MARK}', true)",
)
_END_STALLED_WORKERS = text(
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
    "WHERE datname = current_database() AND usename = current_user "
    f"AND application_name = '{_WORKER_MARK}' AND wait_event = 'ClientRead' "
    "AND state_change < now() - CAST(:after AS interval)"
)
_POSTGRES_OPTIONS: dict[str, Any] = {
    "pool_pre_ping": True,
    # A writer must see what was committed while it waited for the lock, whatever the server's
    # default.
    "isolation_level": "READ COMMITTED",
    # PgBouncer in transaction mode can't keep prepared statements.
    "connect_args": {"prepare_threshold": None},
}
# Seconds that an SQLite writer waits for another process, which may be importing a large fleet.
_SQLITE_WAITS = 60
# Journal writes that one process makes at once on PostgreSQL. They mostly wait for their commits.
_JOURNAL_THREADS = 4
# Bytes. With less than this free, a large pod's next journal write may not fit.
_LEAST_FREE = 2**20


def database_time(session: Session) -> datetime:
    """Return the time by the database's clock, which every worker agrees on."""
    if session.connection().dialect.name == "sqlite":
        return datetime.now(UTC)
    now: datetime = session.execute(text("SELECT clock_timestamp()")).scalar_one()
    return now


def alembic_config() -> "Config":
    from alembic.config import Config

    here = Path(__file__).parent
    in_wheel, in_checkout = here / "_migrations", here.parents[1] / "migrations"
    config = Config()
    location = in_wheel if in_wheel.is_dir() else in_checkout
    config.set_main_option("script_location", str(location).replace("%", "%%"))
    return config


class Database:
    """Connects to SQLite or PostgreSQL, and makes writers take turns across processes.

    On PostgreSQL the pods' journals are written side by side. `locks.py` says how.
    """

    def __init__(self, url: str) -> None:
        try:
            options = {} if url.startswith("sqlite") else _POSTGRES_OPTIONS
            self.engine = create_engine(url, pool_size=8, max_overflow=12, **options)
        except (ArgumentError, ImportError, TypeError, ValueError) as error:
            why = "it is not a usable database URL"
            if isinstance(error, ImportError):
                why = f"{error}. For PostgreSQL, pip install '.[postgres]'"
            raise Invalid(
                f"site.yaml: database: {why}. Remove it to use SQLite in the home."
            ) from None
        self._is_sqlite = self.engine.dialect.name == "sqlite"
        # SQLite makes a waiting writer sleep and poll, so our own threads queue on a lock instead.
        self._writer = threading.Lock()
        # Waiting writers must not use up the thread pool that reads and uploads need.
        self._write_thread = ThreadPoolExecutor(1, thread_name_prefix="writer")
        self._journal_threads = ThreadPoolExecutor(_JOURNAL_THREADS, thread_name_prefix="journal")
        self.on_lock_wait: Callable[[str, float], None] = lambda name, seconds: None
        if self._is_sqlite:
            event.listen(self.engine, "connect", _configure_sqlite)

    @classmethod
    def open(cls, url: str) -> "Database":
        """Connect to a database, and create the schema if the database is empty.

        If it has another version of the schema, raise Unavailable and change nothing.
        """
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
        """Return the version of the database's schema, or None if it has no schema."""
        try:
            with self.engine.connect() as connection:
                if not inspect(connection).has_table("alembic_version"):
                    return None
                found = connection.scalar(text("SELECT version_num FROM alembic_version"))
                return found and str(found)
        except DBAPIError as error:
            why = f"{str(error.orig).strip()}. Check `database` in site.yaml"
            raise Unavailable(f"{self.engine.url}: {self.full_disk() or why}.") from None

    def full_disk(self) -> str | None:
        """Say so if SQLite's disk is full, which SQLite may report only as an I/O error."""
        folder = Path(self.engine.url.database or "").parent
        if self._is_sqlite and folder.is_dir() and shutil.disk_usage(folder).free < _LEAST_FREE:
            return f"the disk of {folder} is full. Make room on it"
        return None

    def upgrade(self) -> None:
        from alembic import command

        config = alembic_config()
        with self.write() as session:
            config.attributes["connection"] = session.connection()
            command.upgrade(config, "head")

    @contextmanager
    def read(self) -> Iterator[Session]:
        """Open a read transaction, which sees one consistent snapshot."""
        with Session(self.engine, expire_on_commit=False) as session:
            if self._is_sqlite:
                session.connection().exec_driver_sql("BEGIN")
            else:  # one consistent snapshot, as SQLite gives
                session.connection(execution_options={"isolation_level": "REPEATABLE READ"})
            yield session

    @contextmanager
    def write(
        self, by_worker: bool = False, wait: float | None = None, locks: Locks = EVERYTHING
    ) -> Iterator[Session]:
        """Open a write transaction under these locks, and commit it if the block succeeds.

        With `by_worker`, PostgreSQL ends the transaction if it stalls. With `wait`, it raises
        OperationalError or Unavailable if another writer holds a lock for that many seconds.
        """
        turn = self._turn_to_write(wait) if self._is_in_turn(locks) else nullcontext()
        with turn, Session(self.engine, expire_on_commit=False, info={"locks": locks}) as session:
            self._take_locks(session.connection(), locks, by_worker, wait)
            yield session
            session.commit()

    def _is_in_turn(self, locks: Locks) -> bool:
        return locks.site or self._is_sqlite

    @contextmanager
    def _turn_to_write(self, wait: float | None) -> Iterator[None]:
        if not self._writer.acquire(timeout=wait or -1):
            raise Unavailable("Another command holds the write lock.")
        try:
            yield
        finally:
            self._writer.release()

    def _take_locks(
        self, connection: Connection, locks: Locks, by_worker: bool, wait: float | None
    ) -> None:
        if self._is_sqlite:
            connection.exec_driver_sql(f"PRAGMA busy_timeout={(wait or _SQLITE_WAITS) * 1000:.0f}")
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            return
        if wait:
            connection.exec_driver_sql(f"SET LOCAL lock_timeout = {wait * 1000:.0f}")
        # The timeout comes first: a worker that froze holding a lock would block the rest.
        calls = ", ".join([*(_AS_A_WORKER if by_worker else ()), *locks.calls])
        connection.execute(text(f"SELECT {calls}"), {"after": _FROZEN_AFTER, "pod": locks.pod})

    async def end_frozen_writers(self) -> None:
        """End the PostgreSQL sessions of workers that froze in a write transaction.

        PostgreSQL's own timeout misses a worker that froze part way through a batch of rows.
        """
        if not self._is_sqlite:
            await self.run_read(lambda s: s.execute(_END_STALLED_WORKERS, {"after": _FROZEN_AFTER}))

    async def run_read(
        self, work: Callable[Concatenate[Session, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run `work` in a read transaction, without blocking the event loop."""

        def run() -> T:
            with self.read() as session:
                return work(session, *args, **kwargs)

        return await asyncio.to_thread(run)

    async def run_write(
        self, work: Callable[Concatenate[Session, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run `work` in a worker's write transaction that excludes every other writer."""
        return await self.run_locked(EVERYTHING, work, *args, **kwargs)

    async def run_locked(
        self,
        locks: Locks,
        work: Callable[Concatenate[Session, P], T],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Run `work` in a worker's write transaction, without blocking the event loop."""
        asked_at = time.monotonic()

        def run() -> T:
            with self.write(by_worker=True, locks=locks) as session:
                self.on_lock_wait(locks.name, time.monotonic() - asked_at)
                return work(session, *args, **kwargs)

        threads = self._write_thread if self._is_in_turn(locks) else self._journal_threads
        return await asyncio.get_running_loop().run_in_executor(threads, copy_context().run, run)

    # These names from the first release are kept for scripts that use them.
    reading, writing = run_read, run_write


def _configure_sqlite(connection: Any, _record: object) -> None:
    connection.isolation_level = None  # so that we, not the driver, begin each transaction
    # FULL, since an intent that is lost in a power cut would be acted on twice.
    waits = f"busy_timeout={_SQLITE_WAITS * 1000}"
    for pragma in (waits, "journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}")
