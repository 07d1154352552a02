"""Simulates a rollout, to forecast its duration and its cost."""

from rollout.planning.forecast.forecast import (
    DRAWS,
    REPAIRS_TAKE,
    ForecastResult,
    dealer,
    most_replicas_down,
    run_forecast,
    simulate,
)

Outlook, look_ahead = ForecastResult, run_forecast  # their former names

__all__ = [
    "DRAWS",
    "REPAIRS_TAKE",
    "ForecastResult",
    "Outlook",
    "dealer",
    "look_ahead",
    "most_replicas_down",
    "run_forecast",
    "simulate",
]
