"""Stores what scans have discovered about controllers. Identical devices share one row."""

import hashlib
import json
from collections.abc import Iterable
from functools import lru_cache

from sqlalchemy import JSON, Text, bindparam, cast, select, text
from sqlalchemy.orm import Session

from rollout.db.tables import DiscoveryRow
from rollout.model.discovery import Discovery

# Fewer than the variables that SQLite and PostgreSQL allow in one statement.
_BATCH_SIZE = 5_000
_ADD_IF_NEW = text(
    "INSERT INTO discoveries (digest, found) VALUES (:digest, :found) ON CONFLICT DO NOTHING"
).bindparams(bindparam("found", type_=JSON))


def store_discoveries(session: Session, discoveries: Iterable[Discovery]) -> dict[int, str]:
    """Store the discoveries that are new, and return every one's digest by its `id()`."""
    distinct = {id(found): found for found in discoveries}
    digests = {key: _digest(found) for key, found in distinct.items()}
    stored = select(DiscoveryRow.digest).where(DiscoveryRow.digest.in_(set(digests.values())))
    known = set(session.scalars(stored))
    new = {digest: distinct[key] for key, digest in digests.items() if digest not in known}
    rows = [{"digest": d, "found": new[d].model_dump(mode="json")} for d in sorted(new)]
    if rows:  # another pod's journal may be adding the same ones
        session.connection().execute(_ADD_IF_NEW, rows)
    return digests


def _digest(found: Discovery) -> str:
    return hashlib.sha256(ascii(found).encode()).hexdigest()[:32]


def load_discoveries(session: Session, digests: Iterable[str | None]) -> dict[str, Discovery]:
    wanted = sorted(set(filter(None, digests)))
    query = select(DiscoveryRow.digest, cast(DiscoveryRow.found, Text))
    return {
        digest: _parse(found)
        for first in range(0, len(wanted), _BATCH_SIZE)
        for digest, found in session.execute(
            query.where(DiscoveryRow.digest.in_(wanted[first : first + _BATCH_SIZE]))
        )
    }


@lru_cache(maxsize=1024)
def _parse(found: str) -> Discovery:
    # pydantic's own parser refuses half a surrogate pair, which a device may have sent.
    return Discovery.model_validate(json.loads(found))
