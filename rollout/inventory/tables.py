"""Re-exports `rollout.db.tables` at its earlier path, for scripts that use it."""

from rollout.db.tables import *  # noqa: F403
