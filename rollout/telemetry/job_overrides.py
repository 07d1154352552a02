"""Adds our own records to a scheduler's view: job overrides, moves and the expected nodes."""

from datetime import timedelta
from typing import Any

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.db.command_log import Operator
from rollout.db.tables import IN_USE, DeviceRow, MoveRow, OverrideRow
from rollout.model.errors import NotFound
from rollout.model.jobs import Job, Moving, Replica, SchedulerContext, Snapshot
from rollout.model.terms import Terms


def _in_force(session: Session) -> list[OverrideRow]:
    return list(session.scalars(select(OverrideRow).where(OverrideRow.until > utc_now())))


def scheduler_context(session: Session) -> SchedulerContext:
    moves = session.execute(select(MoveRow.job, MoveRow.replica, MoveRow.stop_op, MoveRow.start_op))
    return SchedulerContext(
        overrides={row.job: Terms.model_validate(row.terms) for row in _in_force(session)},
        moves={
            (job, replica): Moving(stop, start is not None) for job, replica, stop, start in moves
        },
    )


def overridden(session: Session) -> dict[str, str]:
    """Return a note for each job that has an override in force, saying why and until when."""
    return {
        row.job: f"{row.reason}, until {row.until:%Y-%m-%d %H:%M} UTC" for row in _in_force(session)
    }


def allow(session: Session, job: str, terms: Terms, seconds: float, operator: Operator) -> None:
    """Let rollouts move a job. The override expires, because a scheduler reuses job names."""
    written = terms.model_dump(mode="json", exclude_none=True)
    until = utc_now() + timedelta(seconds=seconds)
    session.merge(
        OverrideRow(job=job, terms=written, reason=operator.describe("allowed"), until=until)
    )
    operator.record(session, "job allow", job)


def disallow(session: Session, job: str, operator: Operator) -> None:
    if job not in overridden(session):
        raise NotFound(f"No override is in force for {job!r}. See `rollout job list`.")
    session.execute(delete(OverrideRow).filter_by(job=job))
    operator.record(session, "job allow --lift", job)


def expected_nodes(session: Session) -> dict[str, bool]:
    """Return each node in the inventory, with whether it is excluded."""
    rows = session.execute(select(DeviceRow.node, DeviceRow.excluded.is_not(None)).where(IN_USE))
    return {node: excluded for node, excluded in rows if node}


def block_unknown_nodes(snapshot: Snapshot, expected: dict[str, bool]) -> Snapshot:
    """Return a snapshot in which nodes unknown to the scheduler count as held and busy.

    This is the "unknown blocks" rule: the scheduler may know such a node by another name, and have
    a job on it. An excluded node counts only as held.
    """
    unknown = sorted(expected.keys() - (snapshot.nodes or set()))
    if not unknown:
        return snapshot
    holds = dict.fromkeys(unknown, "nobody, but the scheduler has no such node")
    because = "the scheduler doesn't know. Correct its `node`, or `inventory exclude` it"
    jobs = [
        Job(name=f"node {n}", fixed_because=because, replicas=[Replica(name="unknown", nodes=[n])])
        for n in unknown
        if not expected[n]
    ]
    # Build a new one: the original is shared, and a copy would keep its cached `occupants`.
    fields: dict[str, Any] = {name: getattr(snapshot, name) for name in Snapshot.model_fields}
    fields |= {"holds": snapshot.holds | holds, "jobs": snapshot.jobs + jobs}
    return Snapshot.model_construct(**fields)
