"""One form for a forecast's timeline and a real rollout's events."""

from typing import Any

# {"t": seconds of fleet time from the start, "event": its name, ...}
Event = dict[str, Any]


def event(t: float, name: str, **details: object) -> Event:
    return {"t": round(t, 1), "event": name, **details}
