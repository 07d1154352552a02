"""Notice that the database has been restored from a backup, and has forgotten what came after.

Two other stores can show that. Each rollout's workflow keeps a `Bookmark` of the database's newest
rows, and the scheduler keeps our holds. Once either shows something that the database lacks, no
decision is made and nothing is sent to a device until `rollout recover` has run.
"""

from collections.abc import Iterable
from datetime import UTC, datetime

from pydantic import BaseModel
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.control.state import transitions
from rollout.control.state.rollout import live_rollouts
from rollout.db.locks import stop_journals
from rollout.db.tables import CommandRow, EventRow, IntentRow, RestoreRow
from rollout.model.states import PauseCause, RolloutState
from rollout.model.text import some

_LOGS: dict[str, type[EventRow | CommandRow | IntentRow]] = {
    "events": EventRow,
    "commands": CommandRow,
    "intents": IntentRow,
}


class Bookmark(BaseModel):
    """Names the newest row of each append-only table, by its id and its time.

    An id alone would not do, because a restored database gives the same ids to other rows.
    """

    rows: dict[str, tuple[int, datetime]]

    @property
    def at(self) -> datetime:
        return max((at for _, at in self.rows.values()), default=datetime.fromtimestamp(0, UTC))


def bookmark_of(session: Session) -> Bookmark:
    rows = {}
    for name, table in _LOGS.items():
        if row := session.execute(
            select(table.id, table.at).order_by(table.id.desc()).limit(1)
        ).first():
            rows[name] = (row.id, row.at)
    return Bookmark(rows=rows)


def is_behind(session: Session, bookmark: Bookmark | None) -> bool:
    """Return whether the database lacks what a bookmark names, and has not been recovered since."""
    if bookmark is None:
        return False
    has_every_row = all(
        session.scalar(select(_LOGS[name].at).filter_by(id=number)) == at
        for name, (number, at) in bookmark.rows.items()
        if name in _LOGS
    )
    if has_every_row:
        return False
    recovered_at = session.scalar(select(func.max(RestoreRow.recovered_at)))
    return recovered_at is None or recovered_at < bookmark.at


def behind_temporal(bookmark: Bookmark) -> str:
    return f"Temporal has seen changes up to {bookmark.at:%Y-%m-%d %H:%M:%S} UTC that it lacks"


def behind_scheduler(nodes: Iterable[str]) -> str:
    return f"the scheduler has holds of ours on {some(sorted(nodes))} that it doesn't know"


def check_bookmark(session: Session, bookmark: Bookmark | None) -> str | None:
    """Record a restore if the database is behind the bookmark. Return why it needs recovery."""
    if bookmark and is_behind(session, bookmark):
        record_restore(session, behind_temporal(bookmark))
    return needs_recovery(session)


def record_restore(session: Session, evidence: str) -> None:
    """Stop everything until the database is recovered."""
    if needs_recovery(session) is None:
        stop_journals(session)
        session.add(RestoreRow(found_at=utc_now(), evidence=evidence))
    for rollout in live_rollouts(session):
        if rollout.row.state is RolloutState.RUNNING:
            transitions.pause(rollout, PauseCause.RESTORED, needs_recovery(session) or "")
        transitions.set_settled(rollout, True)


def evidence_of_restore(session: Session) -> str | None:
    return session.scalar(select(RestoreRow.evidence).where(RestoreRow.recovered_at.is_(None)))


def needs_recovery(session: Session) -> str | None:
    """Return why the database can't be trusted, or None if it can."""
    evidence = evidence_of_restore(session)
    return evidence and f"the database is out of date: {evidence}. Run `rollout recover`"


def mark_recovered(session: Session) -> None:
    for row in session.scalars(select(RestoreRow).where(RestoreRow.recovered_at.is_(None))):
        row.recovered_at = utc_now()
