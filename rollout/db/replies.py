"""Remembers the HTTP API's replies, so that a request that is sent twice is carried out once."""

from datetime import timedelta

from sqlalchemy import delete, update
from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.db.tables import ReplyRow
from rollout.model.errors import Conflict, Invalid

_KEPT_FOR = timedelta(days=1)  # longer than any script goes on retrying


def claim(session: Session, caller: str, key: str, request: str) -> str | None:
    """Return the reply that this request has had, or else record that it is being carried out."""
    session.execute(delete(ReplyRow).where(ReplyRow.at < utc_now() - _KEPT_FOR))
    row = session.get(ReplyRow, (caller, key))
    if row is None:
        session.add(ReplyRow(caller=caller, key=key, request=request, at=utc_now()))
        return None
    if row.request != request:
        raise Invalid("Idempotency-Key: another request has used it. Give each request its own.")
    if row.reply is None:
        raise Conflict(
            "The first request with this Idempotency-Key is still running, or failed part way. "
            "Ask again later, or see `rollout log` for what it did."
        )
    return row.reply


def store(session: Session, caller: str, key: str, reply: str) -> None:
    session.execute(update(ReplyRow).filter_by(caller=caller, key=key).values(reply=reply))


def release(session: Session, caller: str, key: str) -> None:
    """Forget a request that changed nothing, so that it can be tried again."""
    session.execute(delete(ReplyRow).filter_by(caller=caller, key=key))
