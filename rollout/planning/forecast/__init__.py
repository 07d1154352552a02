"""Simulates a rollout, to forecast its duration and its cost."""

from rollout.planning.forecast.forecast import (
    DRAWS,
    REPAIRS_TAKE,
    ForecastResult,
    most_replicas_down,
    pod_sampler,
    run_forecast,
    simulate,
)

Outlook, look_ahead, dealer = ForecastResult, run_forecast, pod_sampler  # their former names

__all__ = [
    "DRAWS",
    "REPAIRS_TAKE",
    "ForecastResult",
    "Outlook",
    "dealer",
    "look_ahead",
    "most_replicas_down",
    "pod_sampler",
    "run_forecast",
    "simulate",
]
