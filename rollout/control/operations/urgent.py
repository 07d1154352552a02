"""Apply the halts and pauses that were left in the inbox, because the write lock was taken."""

from contextlib import suppress

from sqlalchemy.orm import Session

from rollout.control.operations import lifecycle
from rollout.control.state import halts
from rollout.db import inbox
from rollout.model.errors import InputError


def apply_requests(session: Session) -> None:
    """Do what each request asks, and remove it. Call this before deciding anything."""
    for request in inbox.pending(session):
        inbox.remove(session, request)
        if request.command == "halt":
            halts.halt(session, request.operator)
        else:
            with suppress(InputError):  # the rollout has ended in the meantime
                lifecycle.pause(session, request.subject, request.operator)
