"""Forecasts against real runs on the emulator, with the reference faults.

python -m benchmarks.accuracy [calm] [interrupted]    (by default both, in turn)
"""

import random
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import takewhile
from statistics import fmean
from typing import Any

from benchmarks import scenarios
from benchmarks.harness import Bench, Targets
from rollout.model.events import Event
from rollout.planning.audit.cost import INTERRUPTED, lost_gpu_hours
from rollout.planning.forecast.interruptions import interruptions_of

# Our own delays are multiplied by it too, and the forecast knows nothing of those.
_SPEED = 20
_SEEDS = range(6)
# GPU-hours. A job of 768 GPUs is then interrupted twice an hour, as `frontier` is.
_MTBI = 400


@dataclass
class Outcome:
    forecast: dict[str, Any]
    status: dict[str, Any]
    events: list[Event]
    record: dict[str, Any]
    is_clean: bool


def roll_out(fleet: scenarios.Fleet, seed: int, mtbi: float | None = None) -> Outcome:
    failing = ("--interrupt-jobs", "--gpu-hours-between", mtbi) if mtbi else ()
    with Bench() as bench:
        bench.emulate(fleet, _SPEED, "--seed", seed, *failing)
        bench.serve("serve", "--port=0", "--ui-port=0")
        bench.load()
        plan = bench.plan(*(("--mtbi", mtbi) if mtbi else ()))
        status = bench.run("start", plan["id"], "--yes", "--wait", codes=(0, 4)).result
        audit, record = bench.run("audit", plan["id"], codes=(0, 1)).result, bench.record()
        is_clean = audit["clean"] and not record["violations"]
        events = bench.run("events", plan["id"], "--all").result["events"]
        return Outcome(plan["forecast"], status, events, record, is_clean)


def added_cost(outcome: Outcome) -> float:
    """Return what a run lost, beyond what its interruptions would have cost with no rollout.

    With no rollout, replicas would also have failed while we had them down. Those are drawn.
    """
    events, end = outcome.events, outcome.status["hours"] * 3600
    stops = [each for each in events if each["event"] == "replica_stop"]
    started = {each["replica"]: each["t"] for each in events if each["event"] == "replica_start"}
    outages = outcome.record["outages"]
    began = next(each["t"] for each in outages if each["why"] == "stopped") - stops[0]["t"]
    hits = [
        stops[0] | each | {"event": INTERRUPTED, "t": each["t"] - began}
        for each in outages
        if each["why"] == "interrupted" and each["t"] > began
    ]
    dice, anyway = random.Random(0), []
    for _ in range(100):
        unfelt = [
            hit for stop in stops for hit in _while_down(stop, started[stop["replica"]], dice)
        ]
        anyway.append(lost_gpu_hours(hits + unfelt, end))
    return lost_gpu_hours(events + hits, end) - fmean(anyway)


def _while_down(stop: Event, started: float, dice: random.Random) -> Iterator[Event]:
    replica = {key: value for key, value in stop.items() if key not in ("t", "event", "time")}
    hits = interruptions_of(replica, _MTBI, dice, stop["t"])
    return takewhile(lambda hit: hit["t"] < started, hits)


def compare(targets: Targets, what: str, actual: float, expected: float) -> None:
    off = round(abs(actual / expected - 1) * 100, 1)
    targets.at_most(f"{what}, {actual:.6g} against {expected:.6g}; % off", off, 15)


def calm(targets: Targets) -> None:
    run = roll_out(scenarios.replicated(jobs=1, fabrics=2, size=14, spares=4), seed=0)
    targets.holds("a clean audit, and no violation in the emulator's record", run.is_clean)
    compare(targets, "hours", run.status["hours"], run.forecast["hours_p50"])
    compare(targets, "lost GPU-hours", run.status["lost_gpu_hours"], run.forecast["lost_gpu_hours"])


def interrupted(targets: Targets) -> None:
    fleet = scenarios.replicated(
        jobs=1, fabrics=2, size=2, spares=1, in_a_fabric=3
    )  # it must rotate
    with ThreadPoolExecutor(len(_SEEDS)) as pool:
        runs = list(pool.map(lambda seed: roll_out(fleet, seed, _MTBI), _SEEDS))
    hours, costs = [run.status["hours"] for run in runs], list(map(added_cost, runs))
    forecast = runs[0].forecast["with_interruptions"]
    print(f"       by seed: hours {hours}, lost GPU-hours {list(map(round, costs))}")
    print(f"       forecast with no interruptions: {runs[0].forecast['lost_gpu_hours']} GPU-hours")
    targets.holds("clean audits, and no violation on record", all(run.is_clean for run in runs))
    compare(targets, "mean hours", fmean(hours), forecast["hours_p50"])
    compare(targets, "mean lost GPU-hours", fmean(costs), forecast["lost_gpu_hours"])


def main(*names: str) -> None:
    targets, parts = Targets(), {"calm": calm, "interrupted": interrupted}
    for name in names or parts:
        parts[name](targets)
    targets.exit()


if __name__ == "__main__":
    main(*sys.argv[1:])
