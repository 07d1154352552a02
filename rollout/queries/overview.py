"""Reads the data that the live page of the fleet is made from."""

from collections.abc import Iterator
from itertools import islice

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.control.state.rollout import rollbacks_of
from rollout.db.tables import RolloutRow
from rollout.model.overview import EndedRollout, Overview
from rollout.queries.fleet import fleet_status_given, live_statuses
from rollout.queries.status import pods_by_state, summary_of

_MOST_ENDED = 10  # `rollout list` has the rest


def read_overview(session: Session, has_no_server: bool = False) -> Overview:
    live = live_statuses(session, has_no_server)
    return Overview(
        fleet=fleet_status_given(session, live),
        live=[status for _, status in live],
        ended=list(islice(_ended(session), _MOST_ENDED)),
    )


def _ended(session: Session) -> Iterator[EndedRollout]:
    """Yield the rollouts that have ended, latest first. A rollback is part of its rollout."""
    query = select(RolloutRow.id, RolloutRow.undoes, RolloutRow.ended_at)
    query = query.where(RolloutRow.ended_at.is_not(None)).order_by(RolloutRow.ended_at.desc())
    for last, undoes, ended_at in session.execute(query).all():
        row = session.get_one(RolloutRow, undoes or last)
        if ended_at and [row, *rollbacks_of(session, row.id)][-1].id == last:
            summary = summary_of(session, row)
            summary.pods = dict(pods_by_state(session, last))
            yield EndedRollout(summary, ended_at)
