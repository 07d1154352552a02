"""Keeps the log of who changed what, which `rollout log` shows."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from fnmatch import fnmatchcase

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.db.tables import CommandRow
from rollout.model.documents.site import LoggedCommand


@dataclass(frozen=True)
class Operator:
    """Names the person who asked for a change, and the reason that they gave."""

    name: str
    reason: str | None = None

    def describe(self, verb: str) -> str:
        """Return a note such as "paused by ana: cooling work"."""
        return f"{verb} by {self.name}" + (f": {self.reason}" if self.reason else "")

    def record(self, session: Session, command: str, subject: str) -> None:
        session.add(
            CommandRow(
                at=utc_now(), actor=self.name, command=command, subject=subject, reason=self.reason
            )
        )


@dataclass(frozen=True)
class LogFilter:
    """Says which commands to list. The first three are globs."""

    by: str | None = None
    command: str | None = None
    subject: str | None = None
    since: datetime | None = None
    until: datetime | None = None
    limit: int | None = None  # the latest so many

    def keeps(self, row: CommandRow) -> bool:
        """Return whether the globs match. A command's first words do, and any word of a subject."""
        words = row.command.split()
        beginnings = (" ".join(words[: n + 1]) for n in range(len(words)))
        return (
            _matches(self.by, [row.actor])
            and _matches(self.command, beginnings)
            and _matches(self.subject, [row.subject, *row.subject.split()])
        )


_EVERYTHING = LogFilter()


def _matches(glob: str | None, texts: Iterable[str]) -> bool:
    return glob is None or any(text == glob or fnmatchcase(text, glob) for text in texts)


def list_commands(session: Session, wanted: LogFilter = _EVERYTHING) -> list[LoggedCommand]:
    """Return the commands that pass a filter, oldest first."""
    query = select(CommandRow).order_by(CommandRow.id)
    if wanted.since:
        query = query.where(CommandRow.at >= wanted.since)
    if wanted.until:
        query = query.where(CommandRow.at <= wanted.until)
    rows = list(filter(wanted.keeps, session.scalars(query)))
    return [
        LoggedCommand(
            at=row.at,
            by=row.actor,
            command=row.command,
            subject=row.subject,
            reason=row.reason,
        )
        for row in rows[-(wanted.limit or len(rows)) :]
    ]
