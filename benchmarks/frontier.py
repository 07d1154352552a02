"""`frontier` run for real: Temporal, SQL, and HTTP to every emulated tray. Images are 64 KiB.

python -m benchmarks.frontier [PODS_IN_A_REPLICA [SPEED]]    # 128 and 10; 13 is a tenth
"""

import os
import sys
from pathlib import Path

import yaml

from benchmarks import scenarios
from benchmarks.harness import Bench, Targets, peak_mb


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def main(size: int = 128, speed: int = 10) -> None:
    fleet = scenarios.replicated(jobs=1, fabrics=6, size=size, spares=max(size * 6 // 128, 2))
    with Bench() as bench:
        jobs, policy = bench.path / "jobs.yaml", bench.path / "policy.yaml"
        jobs.write_text(yaml.safe_dump({"jobs": fleet.jobs}))
        policy.write_text(yaml.safe_dump(scenarios.POLICY))
        site = ("--pods", len(fleet.pods), "--fabrics", 6, "--platform", "clemente", "--jobs", jobs)
        bench.serve("emulate", *site, "--speed", speed)
        worker = bench.serve("serve", "--port=0", "--ui-port=0")
        bench.run("inventory", "import", bench.files.inventory)
        bench.run("bundle", "add", bench.files.bundle)
        plan = bench.run("plan", bench.files.bundle_name, "--policy", policy).result
        before = cpu_seconds(worker)
        run = bench.run("start", plan["id"], "--yes", "--wait", codes=(0, 4))
        cpu, memory, record = cpu_seconds(worker) - before, peak_mb(worker), bench.record()
        audit = bench.run("audit", plan["id"], codes=(0, 1)).result
        status = bench.run("status", plan["id"])
    targets, devices = Targets(), record["devices"]
    targets.holds(f"{devices:,} devices, with a clean audit", audit["clean"])
    targets.holds("no violation in the emulator's record", not record["violations"])
    targets.at_most("minutes", round(run.seconds / 60, 1), 75)
    targets.at_most(
        "times the forecast", round(run.result["hours"] / plan["forecast"]["hours_p50"], 2), 1.2
    )
    targets.at_most("pod P90 in minutes", run.result["pod_p90_minutes"], 25)
    targets.at_most("the worker's MB", round(memory), 2000)
    targets.at_most("the worker's CPU ms a device", round(cpu / devices * 1000), 50)
    targets.at_most("requests a device", round(record["counts"]["requests"] / devices), 80)
    targets.at_most("seconds for `status`", round(status.seconds, 2), 1)
    targets.exit()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
