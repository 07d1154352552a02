"""Holds the metrics that a worker measures itself. The others are read from SQL at each scrape."""

from prometheus_client import Histogram

LOCK_WAIT = Histogram(
    "rollout_lock_wait_seconds",
    "How long this worker's writes waited for their turn at the database.",
    ["lock"],
    registry=None,
)
DECISION = Histogram(
    "rollout_decision_seconds", "How long this worker's decisions took.", registry=None
)
