"""Adds our own records to a scheduler's view: job overrides, moves and the expected nodes."""

from collections.abc import Iterable, Set
from datetime import timedelta
from typing import Any

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.db.command_log import Operator
from rollout.db.tables import MoveRow, OverrideRow
from rollout.model.errors import NotFound
from rollout.model.jobs import Job, Moving, Replica, SchedulerContext, Snapshot, UnknownNode
from rollout.model.terms import Terms


def _in_force(session: Session) -> list[OverrideRow]:
    return list(session.scalars(select(OverrideRow).where(OverrideRow.until > utc_now())))


def _in_force_for(session: Session, jobs: list[Job]) -> dict[str, OverrideRow]:
    """Return each job's override, but not one that the owner of an earlier namesake gave."""
    rows = {row.job: row for row in _in_force(session)}
    return {
        job.name: row
        for job in jobs
        if (row := rows.get(job.name))
        if not row.uids or all(replica.uid in row.uids for replica in job.replicas)
    }


def scheduler_context(session: Session) -> SchedulerContext:
    moves = session.execute(select(MoveRow.job, MoveRow.replica, MoveRow.stop_op, MoveRow.start_op))
    rows = [row for row in _in_force(session) if not row.ends]
    return SchedulerContext(
        overrides={row.job: Terms.model_validate(row.terms) for row in rows},
        uids={row.job: row.uids for row in rows if row.uids},
        moves={
            (job, replica): Moving(stop, start is not None) for job, replica, stop, start in moves
        },
    )


def overridden(session: Session, jobs: list[Job] | None = None) -> dict[str, str]:
    """Return a note for each job that has an override in force, saying why and until when."""
    rows = _in_force(session) if jobs is None else _in_force_for(session, jobs).values()
    return {row.job: f"{row.reason}, until {row.until:%Y-%m-%d %H:%M} UTC" for row in rows}


def allow(session: Session, job: str, terms: Terms, seconds: float, operator: Operator) -> None:
    """Let rollouts move a job, on an operator's word."""
    _store(session, job, terms, seconds, operator.describe("allowed"), uids=[])
    operator.record(session, "job allow", job)


def ready(
    session: Session, job: Job, terms: Terms | None, seconds: float, operator: Operator
) -> None:
    """Let rollouts move a job on its owner's word, or end it if there are no `terms`."""
    said = "declared ready to be " + ("moved" if terms else "ended")
    uids = [replica.uid for replica in job.replicas if replica.uid]
    _store(session, job.name, terms, seconds, operator.describe(said), uids)
    operator.record(session, "job ready" if terms else "job ready --end", job.name)


def _store(
    session: Session, job: str, terms: Terms | None, seconds: float, reason: str, uids: list[str]
) -> None:
    """Store an override in place of the job's last. It expires, as a scheduler reuses names."""
    written = terms.model_dump(mode="json", exclude_none=True) if terms else {}
    until = utc_now() + timedelta(seconds=seconds)
    session.merge(
        OverrideRow(job=job, terms=written, reason=reason, until=until, ends=not terms, uids=uids)
    )


def disallow(session: Session, job: str, operator: Operator, verb: str = "allow") -> None:
    """Take back a job's override. `verb` names the command, for the record."""
    if job not in overridden(session):
        raise NotFound(f"No override is in force for {job!r}. See `rollout job list`.")
    session.execute(delete(OverrideRow).filter_by(job=job))
    operator.record(session, f"job {verb} --lift", job)


def mark_ready_to_end(session: Session, jobs: list[Job]) -> list[Job]:
    """Return the jobs, with `ready_to_end` set on those whose owners have said so."""
    can_end = [job for job in jobs if not job.cannot_end_because]
    ready = {name for name, row in _in_force_for(session, can_end).items() if row.ends}
    return [j.model_copy(update={"ready_to_end": True}) if j.name in ready else j for j in jobs]


def forget_ended(session: Session, snapshot: Snapshot) -> None:
    """Drop the consent to end each job that has gone, so that it can't pass to a namesake.

    This is the only guard where the scheduler gives its replicas no `uid`.
    """
    present = {job.name for job in snapshot.jobs}
    for row in _in_force(session):
        if row.ends and row.job not in present:
            session.delete(row)


def block_unknown_nodes(snapshot: Snapshot, nodes: Iterable[str], excluded: Set[str]) -> Snapshot:
    """Return a snapshot in which nodes unknown to the scheduler count as held and busy.

    This is the "unknown blocks" rule: the scheduler may know such a node by another name, and have
    a job on it. An excluded node counts only as held.
    """
    unknown = [] if snapshot.nodes is None else sorted(set(nodes) - snapshot.nodes)
    if not unknown:
        return snapshot
    holds = dict.fromkeys(unknown, "nobody, but the scheduler has no such node")
    because = "the scheduler doesn't know. Correct its `node`, or `inventory exclude` it"
    jobs = [
        UnknownNode(
            name=f"node {n}", fixed_because=because, replicas=[Replica(name="unknown", nodes=[n])]
        )
        for n in unknown
        if n not in excluded
    ]
    # Build a new one: the original is shared, and a copy would keep its cached `occupants`.
    fields: dict[str, Any] = {name: getattr(snapshot, name) for name in Snapshot.model_fields}
    fields |= {"holds": snapshot.holds | holds, "jobs": snapshot.jobs + jobs}
    return Snapshot.model_construct(**fields)
