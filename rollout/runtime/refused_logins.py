"""Keeps the logins that devices have refused in the database."""

import time
from contextlib import suppress

from sqlalchemy import delete, select
from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.db.database import Database
from rollout.db.locks import SITE
from rollout.db.tables import RefusedLoginRow
from rollout.devices.transport.refusals import Refusal
from rollout.inventory.devices import devices_of
from rollout.inventory.selectors import Selection
from rollout.runtime.batching import Batcher

# Real seconds. Every connection asks, and the table is nearly always empty.
_CACHED_FOR = 1.0

Refusals = dict[str, dict[str, Refusal]]  # by address, then by login


class StoredRefusals:
    """Implements `RefusalStore`. A database that takes no writes must not hide a refusal."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._reads: Batcher[Refusals] = Batcher(lambda: database.run_read(_read))
        self._known: Refusals = {}
        self._stale_at = 0.0

    async def refusals(self, address: str) -> dict[str, Refusal]:
        if time.monotonic() > self._stale_at:
            self._known = await self._reads.next_run()
            self._stale_at = time.monotonic() + _CACHED_FOR
        return self._known.get(address, {})

    async def record(self, address: str, login: str) -> None:
        with suppress(OperationalError):
            await self._database.run_locked(SITE, _count, address, login)
        self._stale_at = 0.0

    async def forget(self, address: str) -> None:
        with suppress(OperationalError):
            await self._database.run_locked(
                SITE,
                lambda session: session.execute(delete(RefusedLoginRow).filter_by(address=address)),
            )


def allow_one_more_try(session: Session, selection: Selection) -> None:
    """Let the logins that the selected pods and switches have refused be sent once more, now."""
    names = {device.name for device in devices_of(session, selection.pods)} | {*selection.switches}
    for row in session.scalars(select(RefusedLoginRow)):
        if row.address.partition(" ")[0] in names:
            row.refusals = 1


def _read(session: Session) -> Refusals:
    known: Refusals = {}
    for row in session.scalars(select(RefusedLoginRow)):
        known.setdefault(row.address, {})[row.login] = Refusal(row.refusals, row.at)
    return known


def _count(session: Session, address: str, login: str) -> None:
    before = session.get(RefusedLoginRow, (address, login))
    refusals = before.refusals + 1 if before else 1
    session.merge(RefusedLoginRow(address=address, login=login, refusals=refusals, at=utc_now()))
