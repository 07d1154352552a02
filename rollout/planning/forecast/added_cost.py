"""Works out what a simulated rollout's stops cost when interruptions fall among them.

Only an interruption during a stop costs more than it would have with no rollout. There are few of
those in one run, so each period of stops is costed many times over, with fresh interruptions.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from rollout.model.events import Event
from rollout.planning.audit.cost import INTERRUPTED, lost_gpu_hours, seconds_stopped
from rollout.planning.forecast.interruptions import interruptions_of

_SAMPLES = 24  # for each period. With them, the cost of `frontier` is steady to about 2%.


@dataclass
class Run:
    """Holds what is needed of one simulated rollout to add interruptions to it."""

    hours: float
    lost_gpu_hours: float
    moves: list[Event]  # each replica's stops and starts


@dataclass
class _Period:
    """Holds a time in which the rollout has one or more of a job's replicas down."""

    events: list[Event] = field(default_factory=list)
    down: list[tuple[str, float, float]] = field(default_factory=list)  # replica, from, until


def added_cost(
    run: Run, replicas: dict[str, list[dict[str, Any]]], gpu_hours_between: float, seed: int
) -> tuple[float, Counter[str]]:
    """Return the GPU-hours that a run loses beyond its interruptions', and its seconds stopped.

    `replicas` has the `outage_details` of each job's replicas.
    """
    dice, end = random.Random(f"costs {seed}"), run.hours * 3600
    lost, stopped = run.lost_gpu_hours, Counter[str]()
    for job, period in _periods(run.moves, end):
        stops = list(map(_from_its_interruption, period.events))
        causes = [
            _from_its_interruption(e) | {"event": INTERRUPTED}
            for e in period.events
            if e.get("free")
        ]
        calm = _difference(stops, causes, end)
        costs = []
        for _ in range(_SAMPLES):
            hits = list(_interruptions(period, replicas.get(job, []), gpu_hours_between, dice))
            felt = [hit for hit in hits if not _is_down(period, hit)]
            costs.append(_difference(stops + felt, causes + hits, end) if hits else calm)
        lost += sum(gpu_hours for gpu_hours, _ in costs) / _SAMPLES
        lost -= lost_gpu_hours(period.events, end)
        stopped[job] += round(sum(seconds for _, seconds in costs) / _SAMPLES)
    return lost, stopped


def _difference(ours: list[Event], anyway: list[Event], end: float) -> tuple[float, int]:
    return (
        lost_gpu_hours(ours, end) - lost_gpu_hours(anyway, end),
        seconds_stopped(ours, end).total() - seconds_stopped(anyway, end).total(),
    )


def _periods(moves: list[Event], end: float) -> Iterator[tuple[str, _Period]]:
    periods: dict[str, _Period] = defaultdict(_Period)
    since: dict[str, dict[str, float]] = defaultdict(dict)  # by job and replica
    for each in moves:
        job, replica = each["job"], each["replica"]
        periods[job].events.append(each)
        if each["event"] == "replica_stop":
            since[job][replica] = _from_its_interruption(each)["t"]
        elif each["event"] != "replica_start":
            periods[job].down.append((replica, since[job].pop(replica), each["t"]))
            if not since[job]:
                yield job, periods.pop(job)
    for job, period in periods.items():
        period.down += [(replica, began, end) for replica, began in since[job].items()]
        yield job, period


def _from_its_interruption(stop: Event) -> Event:
    """Turn a free stop into one whole outage, which takes the place of its interruption's."""
    return stop | {"t": stop["t"] - stop["late_by"], "free": False} if stop.get("free") else stop


def _interruptions(
    period: _Period, replicas: list[dict[str, Any]], gpu_hours_between: float, dice: random.Random
) -> Iterator[Event]:
    """Yield the interruptions that a job would have in this period with no rollout."""
    began, end = min(each[1] for each in period.down), max(each[2] for each in period.down)
    restarting = {e["replica"]: e["restart"] for e in period.events if e.get("free")}
    for replica in replicas:
        since = began + restarting.get(replica["replica"], 0.0)
        its = interruptions_of(replica, gpu_hours_between, dice, since)
        yield from takewhile(lambda interruption: interruption["t"] < end, its)


def _is_down(period: _Period, hit: Event) -> bool:
    return any(
        name == hit["replica"] and began <= hit["t"] <= end for name, began, end in period.down
    )
