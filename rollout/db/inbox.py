"""Takes an urgent command while the write lock can't be had.

`halt` and `pause` must work while an import holds the lock, or the disk is full. They then leave a
request here. Readers see it at once, and the next decision applies it and removes it.

PostgreSQL takes a row without our lock. SQLite has only one writer, so there a request is a file
beside the database. Its name says all that matters, because a full disk may refuse its content.
"""

import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote

from sqlalchemy import Engine, delete, event, insert, select
from sqlalchemy.orm import Session

from rollout.db.command_log import Operator
from rollout.db.tables import InboxRow


@dataclass(frozen=True)
class Request:
    """Holds a command that has been accepted, and is not yet in the command log."""

    command: str
    subject: str
    by: str
    reason: str | None
    id: str = field(default_factory=lambda: str(time.time_ns()))

    @property
    def operator(self) -> Operator:
        return Operator(self.by, self.reason)


def post(engine: Engine, request: Request) -> None:
    """Leave a request, without waiting for the write lock."""
    if database := _sqlite_file(engine):
        file = _file_of(database, request)
        file.touch()
        with suppress(OSError):
            file.write_text(request.reason or "", encoding="utf-8")
    else:
        with engine.begin() as connection:
            connection.execute(insert(InboxRow), {"id": request.id, "request": asdict(request)})


def pending(session: Session) -> list[Request]:
    """Return the requests that have yet to be applied, oldest first."""
    database = _sqlite_file(session.connection().engine)
    if database is None:
        return [
            Request(**r) for r in session.scalars(select(InboxRow.request).order_by(InboxRow.id))
        ]
    requests, prefix = [], f"{database.name}-request,"
    for file in sorted(f for f in database.parent.iterdir() if f.name.startswith(prefix)):
        number, command, subject, by = map(unquote, file.name.removeprefix(prefix).split(","))
        with suppress(FileNotFoundError):  # it has just been applied
            reason = file.read_text(encoding="utf-8", errors="replace") or None
            requests.append(Request(command, subject, by, reason, number))
    return [request for request in requests if request.id not in session.info.get("applied", ())]


def remove(session: Session, request: Request) -> None:
    """Remove a request if this transaction commits."""
    if database := _sqlite_file(session.connection().engine):
        session.info.setdefault("applied", set()).add(request.id)
        file = _file_of(database, request)
        event.listen(session, "after_commit", lambda _: file.unlink(missing_ok=True))
    else:
        session.execute(delete(InboxRow).filter_by(id=request.id))


def _sqlite_file(engine: Engine) -> Path | None:
    return Path(engine.url.database or "") if engine.dialect.name == "sqlite" else None


def _file_of(database: Path, request: Request) -> Path:
    parts = (quote(p, safe="") for p in (request.id, request.command, request.subject, request.by))
    return database.with_name(",".join((f"{database.name}-request", *parts)))
