"""A PostgreSQL server on loopback."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psycopg

from clusters import CACHE, NotInstalledError, wait_for
from rollout.processes import child_process, free_port

_PATH = f"{CACHE}/postgres/bin:{os.environ.get('PATH', '')}"
# It refuses to run as root. This way it can still read root's files, such as its own program.
_NOT_AS_ROOT = [] if os.geteuid() else ["unshare", "--map-user=65534", "--map-group=65534"]


class Postgres(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        if not shutil.which("initdb", path=_PATH):
            raise NotInstalledError("PostgreSQL needs its server: run `make clusters`")
        self._path = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="postgres-")))
        self._port, self._password = free_port(), secrets.token_hex(12)
        (self._path / "password").write_text(self._password)
        login = ["--username=rollout", "--auth=scram-sha-256", f"--pwfile={self._path}/password"]
        initdb = [*_NOT_AS_ROOT, "initdb", "--no-sync", "--encoding=UTF8", "--no-locale", *login]
        subprocess.run(
            [*initdb, f"{self._path}/data"], check=True, capture_output=True, env={"PATH": _PATH}
        )
        self._running = self.enter_context(ExitStack())
        self.start()

    def _url(self, database: str) -> str:
        return f"postgresql://rollout:{self._password}@127.0.0.1:{self._port}/{database}"

    def start(self) -> None:
        log = self._running.enter_context((self._path / "log").open("ab"))
        where = ["-D", f"{self._path}/data", "-h", "127.0.0.1", "-p", str(self._port), "-k", ""]
        server = child_process([*_NOT_AS_ROOT, "postgres", *where], log, log, {"PATH": _PATH})
        self._running.callback(self._running.enter_context(server).send_signal, signal.SIGQUIT)

        def answers() -> bool:
            with suppress(psycopg.OperationalError), psycopg.connect(self._url("postgres")):
                return True
            return False

        wait_for(answers, "PostgreSQL")

    def crash(self) -> None:
        """With no checkpoint, and no word to its clients."""
        self._running.close()

    def new_database(self) -> str:
        """Returns its URL."""
        name = f"site_{secrets.token_hex(4)}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}".encode())
        return self._url(name)

    def run(self, *command: str) -> None:
        """Run one of PostgreSQL's own programs."""
        subprocess.run(command, check=True, capture_output=True, env={"PATH": _PATH})

    def pooled(self, url: str) -> tuple[ExitStack, str]:
        """Start PgBouncer in transaction mode. Return what stops it, and the URL through it."""
        program = shutil.which("pgbouncer", path=f"{_PATH}:/usr/sbin")
        if not program:
            raise NotInstalledError("PgBouncer is not installed: run `make clusters`")
        port, config = free_port(), self._path / "pgbouncer.ini"
        (self._path / "users").write_text(f'"rollout" "{self._password}"\n')
        config.write_text(
            f"[databases]\n* = host=127.0.0.1 port={self._port}\n[pgbouncer]\n"
            f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = scram-sha-256\nauth_file = {self._path}/users\n"
            "pool_mode = transaction\ndefault_pool_size = 1\n"
        )
        running, file = ExitStack(), self._path / "pgbouncer.log"
        log = running.enter_context(file.open("wb"))
        running.enter_context(child_process([*_NOT_AS_ROOT, program, str(config)], log, log))
        wait_for(lambda: b"process up" in file.read_bytes(), "PgBouncer")
        return running, url.replace(f":{self._port}/", f":{port}/")
