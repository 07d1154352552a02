"""Track which events each webhook has yet to receive.

Only one worker at a time sends to a webhook, so its events arrive in order.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.db.tables import EventRow, RolloutRow, WebhookRow

# This outlasts a request's time-out, yet another worker soon takes over from one that died.
_CLAIM_LASTS = timedelta(seconds=30)
# Seconds. An endpoint that comes back is tried again within five minutes.
_LONGEST_BACKOFF = 300
# Older events are skipped, so that an endpoint isn't flooded after a long outage.
_MAX_EVENT_AGE = timedelta(days=1)


@dataclass(frozen=True)
class Notice:
    """A notice is one event to send to a webhook."""

    id: int
    event: str
    at: datetime
    rollout: str
    bundle: str
    details: Mapping[str, Any]


def register_webhooks(session: Session, names: Collection[str]) -> None:
    """Store the webhooks that are new. A new webhook receives only later events.

    None is removed, because another worker's site.yaml may still have it.
    """
    latest = session.scalar(select(func.max(EventRow.id))) or 0
    for name in set(names) - set(session.scalars(select(WebhookRow.name))):
        session.add(WebhookRow(name=name, last_event=latest, busy_until=utc_now()))


def next_notice(session: Session, name: str, events: Collection[str]) -> Notice | None:
    """Return the webhook's oldest unsent event, or None while it is claimed or backing off."""
    hook, now = session.get(WebhookRow, name), utc_now()
    if hook is None or hook.busy_until > now:
        return None
    query = select(EventRow, RolloutRow.bundle).join(RolloutRow).order_by(EventRow.id).limit(1)
    found = session.execute(
        query.where(
            EventRow.id > hook.last_event,
            EventRow.name.in_(events),
            EventRow.at > now - _MAX_EVENT_AGE,
        )
    ).first()
    if found is None:
        return None
    row, bundle = found
    return Notice(row.id, row.name, row.at, row.rollout, bundle, row.details)


def claim_notice(session: Session, name: str, events: Collection[str]) -> Notice | None:
    """Return the webhook's next notice, and keep other workers from sending in the meantime."""
    if notice := next_notice(session, name, events):
        session.get_one(WebhookRow, name).busy_until = utc_now() + _CLAIM_LASTS
    return notice


def record_delivery(session: Session, name: str, notice: Notice, is_done: bool) -> None:
    """Release the claim. Move past the notice if it is done, and otherwise back off."""
    if hook := session.get(WebhookRow, name):
        backoff = 0 if is_done else min(2 ** min(hook.failures, 10), _LONGEST_BACKOFF)
        hook.failures = 0 if is_done else hook.failures + 1
        hook.last_event = max(hook.last_event, notice.id if is_done else 0)
        hook.busy_until = utc_now() + timedelta(seconds=backoff)
