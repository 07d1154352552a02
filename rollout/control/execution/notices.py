"""Record what the owners of jobs that can't be moved are told, and the ending of those jobs.

A notice counts only once a reading of the scheduler shows it in the job's own record.
"""

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.control.state.rollout import RolloutRecord
from rollout.db.tables import NoticeRow, RolloutRow
from rollout.model.jobs import Job, Snapshot
from rollout.model.notices import is_written, notice_line
from rollout.planning.audit.job_events import ending_details, wanted_details
from rollout.planning.state import Wanted


def _standing(rollout: RolloutRecord) -> list[NoticeRow]:
    query = select(NoticeRow).filter_by(rollout=rollout.id).where(NoticeRow.wanted_at.is_not(None))
    return list(rollout.session.scalars(query.order_by(NoticeRow.job)))


def wanted_jobs(rollout: RolloutRecord) -> dict[str, Wanted]:
    """Return the jobs whose nodes the rollout wants, for the planner."""
    return {
        row.job: Wanted(
            since=rollout.t(row.wanted_at or rollout.now),
            end_after=row.end_after,
            told_at=rollout.maybe_t(row.told_at),
            end_requested_at=rollout.maybe_t(row.end_requested_at),
            end_requests=row.end_requests,
            end_failure=row.end_failure,
        )
        for row in _standing(rollout)
    }


def read_back(rollout: RolloutRecord, jobs: list[Job]) -> None:
    """Start the clock of each notice that has reached its job's record.

    If one has gone from there, this may be a new job with an old name, so it is told afresh.
    """
    by_name = {job.name: job for job in jobs}
    for row in _standing(rollout):
        if (job := by_name.get(row.job)) is None:
            continue
        if not is_written(row.line, job):
            if row.told_at and not row.end_requests:
                release(rollout, row.job)
            row.told_at = None
        elif row.told_at is None:
            row.told_at = rollout.now
            rollout.log("job_told", job=row.job, end_after=row.end_after)


def want(rollout: RolloutRecord, job: Job, pods: list[str]) -> None:
    """Store the notice for a job. It is announced once, and again only with a new deadline."""
    row = rollout.session.get(NoticeRow, (rollout.id, job.name))
    deadline = None if job.end_after is None else rollout.clock.after(rollout.now, job.end_after)
    if row is None or deadline:
        details = wanted_details(job, pods)
        rollout.log("job_wanted", **details, deadline=deadline and deadline.isoformat())
    row = row or NoticeRow(rollout=rollout.id, job=job.name)
    row.wanted_at, row.told_at = row.wanted_at or rollout.now, None
    row.line, row.end_after = notice_line(rollout.id, job, deadline), job.end_after
    row.end_requested_at, row.end_requests, row.end_failure = None, 0, None
    rollout.session.add(row)


def release(rollout: RolloutRecord, job: str) -> None:
    """Record that the rollout no longer wants a job's nodes."""
    rollout.session.get_one(NoticeRow, (rollout.id, job)).wanted_at = None
    rollout.log("job_released", job=job)


def record_ending(rollout: RolloutRecord, job: Job, pods: list[str]) -> None:
    """Record that the scheduler is about to be asked to end a job."""
    row = rollout.session.get_one(NoticeRow, (rollout.id, job.name))
    row.end_requested_at, row.end_requests = rollout.now, row.end_requests + 1
    rollout.log("job_ending", **ending_details(job, pods))


def end_answered(session: Session, rollout_id: str, job: str, failure: str | None) -> None:
    """Record that the scheduler accepted the request to end a job, or why it didn't."""
    rollout = RolloutRecord(session, rollout_id)
    session.get_one(NoticeRow, (rollout_id, job)).end_failure = failure
    if failure:
        rollout.log("job_end_failed", job=job, reason=failure)
    else:
        rollout.log("job_ended", job=job)


def has_any(session: Session, rollout_id: str) -> bool:
    return bool(session.scalar(select(NoticeRow.job).filter_by(rollout=rollout_id).limit(1)))


def lines_to_write(session: Session, snapshot: Snapshot) -> dict[str, str]:
    """Return the line that each job's record should have and hasn't. An empty one removes ours.

    A record has room for one line. If several rollouts want a job, the others wait for their turn.
    """
    query = select(NoticeRow.job, NoticeRow.line).join(RolloutRow).order_by(NoticeRow.wanted_at)
    standing: dict[str, list[str]] = {}
    for name, line in session.execute(
        query.where(NoticeRow.wanted_at.is_not(None), RolloutRow.ended_at.is_(None))
    ):
        standing.setdefault(name, []).append(line)
    lines = {}
    for job in snapshot.jobs:
        if wanted := standing.get(job.name):
            if not any(is_written(line, job) for line in wanted):
                lines[job.name] = wanted[0]
        elif job.notice and _was_ours(session, job.notice):
            lines[job.name] = ""
    return lines


def _was_ours(session: Session, notice: str) -> bool:
    """Return whether a notice names one of our rollouts. Another home may share the scheduler."""
    named = select(RolloutRow.id).where(RolloutRow.id.in_(notice.split()))
    return session.scalar(named.limit(1)) is not None
