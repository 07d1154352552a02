"""Defines the event format that forecasts and real rollouts share."""

from typing import Any

# {"t": simulated seconds from the start, "event": its name, ...}
Event = dict[str, Any]


def event(t: float, name: str, **details: object) -> Event:
    return {"t": round(t, 1), "event": name, **details}
