"""Collects the security versions that devices have shown for their firmware.

A package doesn't state its security version. It is known only once some device has run it.
"""

import json
from collections import defaultdict

from sqlalchemy import Text, cast, select
from sqlalchemy.orm import Session

from rollout.db.tables import DiscoveryRow
from rollout.model.upgrade_path import SecurityVersions


def security_versions(session: Session) -> SecurityVersions:
    """Return what every scan so far has found, including of firmware that no device runs now."""
    found = cast(DiscoveryRow.found, Text)
    # PostgreSQL's JSON operators refuse some text that devices send, so the rows are read as text.
    query = select(found).where(found.contains('"security_versions": {"'))
    shown: dict[str, dict[str, int]] = defaultdict(dict)
    for row in session.scalars(query):
        for component, levels in json.loads(row)["security_versions"].items():
            for version, level in levels.items():
                shown[component][version] = max(level, shown[component].get(version, level))
    return dict(shown)
