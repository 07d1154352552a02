"""Track which workers are alive, and work out whether anything drives a rollout."""

from collections.abc import Iterable, Sequence
from datetime import timedelta

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.control.state.rollout import RolloutRecord
from rollout.db.tables import RolloutRow, WorkerRow
from rollout.model.text import some

REPORTS_EVERY = 5.0  # real seconds; each report is one small write
# Five reports, so that a busy worker or a slow write is not taken for a death.
_GONE_AFTER = timedelta(seconds=25)
# A decision may wait for a slow scheduler, or for a dead worker's activity to time out.
_LATE_AFTER = timedelta(seconds=45)
_FORGOTTEN_AFTER = timedelta(days=1)

NO_WORKER = "no worker is running"


def report(session: Session, worker: str, fabrics: Sequence[str], problem: str | None) -> None:
    """Record that a worker is alive."""
    now = utc_now()
    session.execute(delete(WorkerRow).where(WorkerRow.seen_at < now - _FORGOTTEN_AFTER))
    session.merge(WorkerRow(id=worker, fabrics=list(fabrics), seen_at=now, problem=problem))


def sign_off(session: Session, worker: str) -> None:
    session.execute(delete(WorkerRow).filter_by(id=worker))


def alive(session: Session) -> Sequence[WorkerRow]:
    recent = WorkerRow.seen_at > utc_now() - _GONE_AFTER
    return session.scalars(select(WorkerRow).where(recent).order_by(WorkerRow.id)).all()


def unserved(session: Session, fabrics: Iterable[str]) -> str | None:
    """Return which of these fabrics have no worker, in a sentence, or None if all have one."""
    workers = alive(session) if fabrics else ()
    lacking = [f for f in fabrics if not any(f in w.fabrics or not w.fabrics for w in workers)]
    if not lacking:
        return None
    return f"no worker serves the fabric {some(sorted(lacking))}. Start `rollout worker` for it"


def settings_problem(session: Session) -> str | None:
    """Return why some worker is not using its site.yaml, or None."""
    problem = next(filter(None, (worker.problem for worker in alive(session))), None)
    return problem and f"a worker keeps its last good settings, because of {problem.rstrip('.')}"


def is_overdue(row: RolloutRow) -> bool:
    """Return whether a rollout's next decision should have begun a while ago."""
    return utc_now() > (row.due_at or row.started_at) + _LATE_AFTER


def why_stalled(session: Session, row: RolloutRow) -> str | None:
    """Return why nothing drives a live rollout, or None if something does."""
    if row.state.ended:
        return None
    if not alive(session):
        return NO_WORKER
    if row.stalled or not is_overdue(row):
        return row.stalled
    since = row.due_at or row.started_at
    return f"it has made no decision since {since:%H:%M:%S} UTC, so Temporal may be down"


def record_stalled(session: Session, rollout_id: str, reason: str) -> None:
    """Record that nothing drives a rollout. The next decision clears that."""
    rollout = RolloutRecord(session, rollout_id)
    if not (rollout.row.stalled or rollout.row.state.ended):
        rollout.row.stalled = reason
        rollout.log("stalled", reason=reason)
