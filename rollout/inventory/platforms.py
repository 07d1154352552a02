"""Stores and reads the database's copy of the platform profiles."""

from functools import lru_cache

from sqlalchemy import Text, cast, select
from sqlalchemy.orm import Session

from rollout.db.tables import PlatformRow
from rollout.model.platform import Platform


def store_platforms(session: Session, platforms: dict[str, Platform]) -> None:
    for name, platform in platforms.items():
        session.merge(PlatformRow(name=name, profile=platform.model_dump(mode="json")))
    session.flush()


def stored_platforms(session: Session) -> dict[str, Platform]:
    rows = session.execute(select(PlatformRow.name, cast(PlatformRow.profile, Text)))
    return {name: _parse(profile) for name, profile in rows}


@lru_cache(maxsize=64)
def _parse(profile: str) -> Platform:
    return Platform.model_validate_json(profile)
