"""Keeps the log of who changed what, which `rollout log` shows."""

from dataclasses import dataclass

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


def list_commands(session: Session) -> list[LoggedCommand]:
    return [
        LoggedCommand(
            at=row.at,
            by=row.actor,
            command=row.command,
            subject=row.subject,
            reason=row.reason,
        )
        for row in session.scalars(select(CommandRow).order_by(CommandRow.id))
    ]
