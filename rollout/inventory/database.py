"""Re-exports `rollout.db.database` at its earlier path, for scripts that use it."""

from rollout.db.database import SCHEMA_REVISION, Database, alembic_config

__all__ = ["SCHEMA_REVISION", "Database", "alembic_config"]
