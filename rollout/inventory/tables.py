"""The earlier import path of `rollout.db.tables`, kept for scripts that use it."""

from rollout.db.tables import *  # noqa: F403
