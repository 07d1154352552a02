"""Defines the locks that a write transaction takes on PostgreSQL. SQLite has only one lock.

They are taken in this order, so that no two writers wait for each other:

1. The site lock is held by every writer that logs an event, or changes a claim, a hold or a move.
   So limits are never overspent, and events commit in the order of their ids, which the webhooks
   and the audit rely on.
2. The journals lock is shared by the pods' journals. A command takes it alone, so no intent is
   granted on a reading from before a halt, a ban, an exclusion or an edit of the inventory.
3. A pod's lock is held by whoever raises its epoch or writes under it.
"""

from dataclasses import dataclass

from sqlalchemy import text
from sqlalchemy.orm import Session

# "roll", "jour" and "pods" in ASCII. Every version must use the same keys.
_SITE, _JOURNALS, _PODS = 0x726F6C6C, 0x6A6F7572, 0x706F6473
_STOP_JOURNALS = f"pg_advisory_xact_lock({_JOURNALS})"


@dataclass(frozen=True)
class Locks:
    """Names the locks of one transaction. `name` labels its waits in the metrics."""

    name: str
    site: bool = True
    stops_journals: bool = False
    pod: str | None = None

    @property
    def calls(self) -> list[str]:
        """Return the SQL calls that take the locks. They have one parameter, `pod`."""
        calls = [f"pg_advisory_xact_lock({_SITE})"] if self.site else []
        if self.stops_journals:
            calls.append(_STOP_JOURNALS)
        elif not self.site:
            calls.append(f"pg_advisory_xact_lock_shared({_JOURNALS})")
        return calls + ([f"pg_advisory_xact_lock({_PODS}, hashtext(:pod))"] if self.pod else [])


EVERYTHING = Locks("everything", stops_journals=True)
# For a worker's routine writes, which change no device and no step of a pod that is at work.
SITE = Locks("site")


def pod_locks(pod: str, with_site: bool = False) -> Locks:
    """Return the locks for a write to a pod's journal."""
    return Locks("site" if with_site else "pod", site=with_site, pod=pod)


def stop_journals(session: Session) -> None:
    """Take the journals lock late. Call this before changing any row that a journal changes."""
    if session.connection().dialect.name != "sqlite":
        session.execute(text(f"SELECT {_STOP_JOURNALS}"))


def require_site_lock(session: Session) -> None:
    if not session.info.get("locks", SITE).site:
        raise RuntimeError("this transaction has locked only a pod")
