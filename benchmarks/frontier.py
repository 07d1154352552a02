"""`frontier` run for real: Temporal, PostgreSQL, two workers, and HTTP to every emulated tray.

python -m benchmarks.frontier [whole] [tenth]    (by default both, in turn)

SPEED in the environment sets the emulator's speed. At the default of 5, each takes up to 2.5 hours.
With PICTURE set, it also retakes the README's picture of the report.
"""

import os
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

from benchmarks import histories, scenarios
from benchmarks.harness import Bench, Measured, Targets, cpu_by_program, peak_mb
from rollout.files.home import Home

_SPEED = float(os.environ.get("SPEED", 5))
_STATUS_READS = 5
_WORKERS = 2  # one for each core


@dataclass
class Outcome:
    forecast: dict[str, Any]
    run: Measured
    record: dict[str, Any]
    breaches: list[object]
    cpu_ms: float  # the workers' together, for each device
    temporal_cpu_ms: float
    worker_mb: float
    status_seconds: float
    largest: histories.Largest


def roll_out(fleet: scenarios.Fleet) -> Outcome:
    with Bench() as bench:
        bench.emulate(fleet, _SPEED)
        bench.use_servers()
        bench.load()
        workers = [bench.spawn("worker", log=f"worker-{n}").pid for n in range(_WORKERS)]
        bench.run("inventory", "scan")
        scan_requests = bench.record()["counts"]["requests"]
        plan = bench.plan()
        before = cpu_by_program()
        run = bench.run("start", plan["id"], "--yes", "--wait", codes=(0, 4))
        spent = cpu_by_program() - before
        if os.environ.get("PICTURE"):
            take = [sys.executable, "docs/pictures/take.py", "report"]
            subprocess.run([*take, bench.path, plan["id"]], check=False)
        record = bench.record()
        record["counts"]["requests"] -= scan_requests
        reads = sorted(bench.run("status", plan["id"]).seconds for _ in range(_STATUS_READS))
        return Outcome(
            forecast=plan["forecast"],
            run=run,
            record=record,
            breaches=bench.run("audit", plan["id"], codes=(0, 1)).result["violations"],
            cpu_ms=spent["worker"] / record["devices"] * 1000,
            temporal_cpu_ms=spent["temporal"] / record["devices"] * 1000,
            worker_mb=max(map(peak_mb, workers)),
            status_seconds=reads[_STATUS_READS // 2],
            largest=histories.largest(Home(bench.path)),
        )


def judge_either(targets: Targets, outcome: Outcome) -> None:
    record, status, forecast = outcome.record, outcome.run.result, outcome.forecast
    print(
        f"{record['devices']:,} devices, {record['devices_on_target']:,} on target: "
        f"{status['state']} in {status['hours']} h (forecast {forecast['hours_p50']}), "
        f"{status['lost_gpu_hours']:,} GPU-hours lost (forecast {forecast['lost_gpu_hours']:,}); "
        f"Temporal's CPU {outcome.temporal_cpu_ms:.1f} ms a device; {outcome.largest}"
    )
    targets.holds(f"a clean audit {outcome.breaches[:3]}", not outcome.breaches)
    targets.holds(f"no violation on record {record['violations'][:3]}", not record["violations"])
    targets.at_most("the workers' CPU ms a device", round(outcome.cpu_ms, 1), 40)
    requests = record["counts"]["requests"] / record["devices"]
    targets.at_most("requests a device", round(requests, 1), 50)
    targets.at_most("events in a history", outcome.largest.events, 10_000)
    targets.at_most("bytes in a payload", outcome.largest.payload_bytes, 32_000)


def judge_whole(targets: Targets, whole: Outcome) -> None:
    status = whole.run.result
    print(f"       it took {whole.run.seconds / 60:.1f} real minutes")
    over = status["hours"] / whole.forecast["hours_p50"]
    targets.at_most("times the forecast", round(over, 2), 1.15)
    targets.at_most("pod P90 in minutes", status["pod_p90_minutes"], 25)
    targets.at_most("a worker's MB", round(whole.worker_mb), 2000)
    targets.at_most("seconds for `status`", round(whole.status_seconds, 2), 1)


def main(*sizes: str) -> None:
    fleets = {
        "whole": scenarios.frontier(),
        "tenth": scenarios.replicated(jobs=1, fabrics=6, size=12, spares=2),
    }
    targets, outcomes = Targets(), {}
    for size in sizes or fleets:
        outcomes[size] = roll_out(fleets[size])
        judge_either(targets, outcomes[size])
        if size == "whole":
            judge_whole(targets, outcomes[size])
    if len(outcomes) == len(fleets):
        times = outcomes["whole"].cpu_ms / outcomes["tenth"].cpu_ms
        targets.at_most("times the CPU a device at a tenth", round(times, 2), 1.3)
    targets.exit()


if __name__ == "__main__":
    main(*sys.argv[1:])
