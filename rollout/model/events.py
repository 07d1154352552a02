"""Defines the event format that forecasts and real rollouts share."""

from typing import Any

# {"t": simulated seconds from the start, "event": its name, ...}
Event = dict[str, Any]


def event(t: float, name: str, **details: object) -> Event:
    return {"t": round(t, 1), "event": name, **details}


# These events raise a rollout's revision, because they change what an operator would decide.
RAISE_THE_REVISION = frozenset(
    {"started", "paused", "resumed", "approved", "aborted", "handed_over", "ended", "recovered"}
    | {"gate", "halted", "halt_lifted", "pod_quarantined", "pod_degraded", "switch_quarantined"}
)
