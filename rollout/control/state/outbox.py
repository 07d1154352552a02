"""The events that each webhook has yet to hear of. Workers take turns, so they stay in order."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.db.tables import EventRow, RolloutRow, WebhookRow

_TURN = timedelta(seconds=30)
_LONGEST_REST = 300
_STALE = timedelta(days=1)


@dataclass(frozen=True)
class Notice:
    id: int
    event: str
    at: datetime
    rollout: str
    bundle: str
    details: Mapping[str, Any]


def enrol(session: Session, names: Collection[str]) -> None:
    """A new webhook hears of nothing from before."""
    session.execute(delete(WebhookRow).where(WebhookRow.name.not_in(names)))
    latest = session.scalar(select(func.max(EventRow.id))) or 0
    for name in set(names) - set(session.scalars(select(WebhookRow.name))):
        session.add(WebhookRow(name=name, last_event=latest, busy_until=utc_now()))


def next_notice(session: Session, name: str, events: Collection[str]) -> Notice | None:
    hook, now = session.get(WebhookRow, name), utc_now()
    if hook is None or hook.busy_until > now:
        return None
    query = select(EventRow, RolloutRow.bundle).join(RolloutRow).order_by(EventRow.id).limit(1)
    found = session.execute(
        query.where(
            EventRow.id > hook.last_event, EventRow.name.in_(events), EventRow.at > now - _STALE
        )
    ).first()
    if found is None:
        return None
    row, bundle = found
    return Notice(row.id, row.name, row.at, row.rollout, bundle, row.details)


def take_turn(session: Session, name: str, events: Collection[str]) -> Notice | None:
    if notice := next_notice(session, name, events):
        session.get_one(WebhookRow, name).busy_until = utc_now() + _TURN
    return notice


def end_turn(session: Session, name: str, notice: Notice, is_done: bool) -> None:
    if hook := session.get(WebhookRow, name):
        rest = 0 if is_done else min(2 ** min(hook.failures, 10), _LONGEST_REST)
        hook.failures = 0 if is_done else hook.failures + 1
        hook.last_event = max(hook.last_event, notice.id if is_done else 0)
        hook.busy_until = utc_now() + timedelta(seconds=rest)
