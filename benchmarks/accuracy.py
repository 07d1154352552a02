"""A forecast against a real run on the emulator: 64 pods, with the reference faults."""

import sys

import yaml

from benchmarks import scenarios
from benchmarks.harness import Bench, Targets

# Our own delays are multiplied by it too, and the forecast knows nothing of those.
_SPEED = 20


def main(seed: int) -> None:
    fleet = scenarios.replicated(jobs=1, fabrics=2, size=14, spares=4)
    with Bench() as bench:
        jobs, policy = bench.path / "jobs.yaml", bench.path / "policy.yaml"
        jobs.write_text(yaml.safe_dump({"jobs": fleet.jobs}))
        policy.write_text(yaml.safe_dump(scenarios.POLICY))
        site = ("--pods", len(fleet.pods), "--fabrics", 2, "--platform", "clemente", "--jobs", jobs)
        bench.serve("emulate", *site, "--speed", _SPEED, "--seed", seed)
        bench.serve("serve", "--port=0", "--ui-port=0")
        bench.run("inventory", "import", bench.files.inventory)
        bench.run("bundle", "add", bench.files.bundle)
        plan = bench.run("plan", bench.files.bundle_name, "--policy", policy).result
        status = bench.run("start", plan["id"], "--yes", "--wait", codes=(0, 4)).result
        audit, record = bench.run("audit", plan["id"], codes=(0, 1)).result, bench.record()
    targets, forecast = Targets(), plan["forecast"]
    targets.holds(f"a clean audit of {audit['events']:,} events", audit["clean"])
    targets.holds("no violation in the emulator's record", not record["violations"])
    for what, expected, actual in (
        ("hours", forecast["hours_p50"], status["hours"]),
        ("lost GPU-hours", forecast["lost_gpu_hours"], status["lost_gpu_hours"]),
    ):
        off = round(abs(actual / expected - 1) * 100, 1)
        targets.at_most(f"{what}, {actual:g} against {expected:g}; % off", off, 15)
    print(f"       pod P90: {status['pod_p90_minutes']} against {forecast['pod_p90_minutes']} min")
    targets.exit()


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 0)
