"""Simulating a rollout, to forecast its duration and its cost."""

from rollout.planning.forecast.forecast import (
    DRAWS,
    REPAIRS_TAKE,
    Outlook,
    dealer,
    look_ahead,
    most_replicas_down,
    simulate,
)

__all__ = [
    "DRAWS",
    "REPAIRS_TAKE",
    "Outlook",
    "dealer",
    "look_ahead",
    "most_replicas_down",
    "simulate",
]
