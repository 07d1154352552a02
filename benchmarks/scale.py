"""How rollout scales with more workers and a larger fleet. Every device is emulated.

python -m benchmarks.scale [workers] [decision] [million]    (by default all, in turn)
"""

import json
import statistics
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any
from urllib.request import urlopen

from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import text

import rollout
from benchmarks import planning, scenarios
from benchmarks.harness import Bench, Targets, cpu_by_program
from rollout.clock import utc_now
from rollout.control.execution.decisions import Reading, begin_reconcile, make_decision
from rollout.control.execution.site_faults import WorkerView
from rollout.control.operations import lifecycle
from rollout.control.plans.plans import find_plan
from rollout.db.command_log import Operator
from rollout.db.database import Database
from rollout.files.home import Home
from rollout.model.jobs import Snapshot
from rollout.processes import free_port

_SPEED, _WORKERS, _REPAIRS = 10, 4, 20
_ONE_REPLICA = {"waves": ["100%"], "limits": {"pods_out": 157, "pods_staging": 157}}
_ON_DEVICES = ("stage", "flash", "activate", "verify")


def plan_a_replica(bench: Bench, fleet: scenarios.Fleet) -> Any:
    pods = [f"--select=pod={pod}" for pod in fleet.jobs[0]["replicas"][0]["pods"]]
    bench.run("inventory", "scan", *pods)
    return bench.plan(*pods, **_ONE_REPLICA)


def judge(targets: Targets, bench: Bench, plan: Any, status: Any) -> None:
    forecast, audit = plan["forecast"], bench.run("audit", plan["id"], codes=(0, 1)).result
    print(
        f"       {status['hours']} h (forecast {forecast['hours_p50']}); pod P90 "
        f"{status['pod_p90_minutes']} min (forecast {forecast['pod_p90_minutes']})"
    )
    violations = audit["violations"] + bench.record()["violations"]
    targets.holds(f"a clean audit, and no violation on record {violations[:3]}", not violations)


def lock_waits(ports: list[int | None]) -> dict[tuple[str, str], float]:
    """Add up the workers' metrics of waiting, by name and lock."""
    totals: dict[tuple[str, str], float] = defaultdict(float)
    for port in ports:
        with urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
            families = text_string_to_metric_families(reply.read().decode())
        for sample in (sample for family in families for sample in family.samples):
            totals[sample.name, sample.labels.get("lock", "")] += sample.value
    return totals


def database_bytes(bench: Bench) -> int:
    with Database(Home(bench.path).database_url).read() as session:
        return int(session.scalar(text("SELECT pg_database_size(current_database())")) or 0)


def workers(targets: Targets) -> None:
    """Upgrade one replica of 128 pods with four workers, on PostgreSQL."""
    fleet = scenarios.replicated(jobs=1, fabrics=1, size=128, spares=6)
    with Bench() as bench:
        bench.emulate(fleet, _SPEED)
        bench.use_servers()
        bench.load()
        plan = plan_a_replica(bench, fleet)
        ports = [free_port() for _ in range(_WORKERS)]
        for port in ports:
            bench.spawn("worker", f"--metrics={port}", log=f"{port}")
        before, size = cpu_by_program(), database_bytes(bench)
        status = bench.run("start", plan["id"], "--yes", "--wait", codes=(0, 4)).result
        devices = 128 * 27
        cpu = {name: round(s / devices * 1000) for name, s in (cpu_by_program() - before).items()}
        judge(targets, bench, plan, status)
        status = bench.run("status", plan["id"]).result  # which has the phases
        measured = lock_waits(ports)
        pods: dict[str, Counter[object]] = defaultdict(Counter)  # by phase and worker
        for port in ports:
            lines = map(json.loads, (bench.path / f"{port}.log").read_text().splitlines())
            for phase, _ in {(line.get("phase"), line.get("pod")) for line in lines}:
                pods[phase][port] += 1
        grown = (database_bytes(bench) - size) // devices
        print(f"       for each device: {grown:,} bytes in the database, and ms of CPU: {cpu}")
    shares = [max(pods[phase].values()) / pods[phase].total() for phase in _ON_DEVICES]
    targets.at_most("% of the pods on one worker, in any phase", round(max(shares) * 100, 1), 40)
    waited = {lock: measured["rollout_lock_wait_seconds_sum", lock] for lock in ("pod", "site")}
    for lock, seconds in waited.items():
        writes = measured["rollout_lock_wait_seconds_count", lock]
        print(f"       {writes:,.0f} writes waited {seconds:,.0f} s for the {lock} lock")
    phases = (phase for pod in status["pods"].values() for phase in pod["phases"])
    share = sum(waited.values()) / (sum(p["minutes"] or 0 for p in phases) * 60 / _SPEED)
    targets.at_most("% of the pods' phases spent waiting for locks", round(share * 100, 1), 5)


def decision_timer(bench: Bench, fleet: scenarios.Fleet) -> Callable[[], float]:
    """Start a one-pod rollout, and return what measures a decision's CPU time, with SQLite's."""
    planning.load(bench, fleet)
    home, pod = Home(bench.path), fleet.jobs[0]["replicas"][0]["pods"][0]
    files = ("--jobs", bench.path / "jobs.yaml", "--policy", bench.path / "policy.yaml")
    plan = bench.run("plan", "reference", f"--select=pod={pod}", *files).result
    for replica in (replica for job in fleet.jobs for replica in job["replicas"]):
        replica["nodes"] = [f"{p}-c{n:02}" for p in replica["pods"] for n in range(1, 17)]
    state = json.dumps({"jobs": fleet.jobs, "holds": {}, "down": []})
    database = Database.open(home.database_url)
    with database.write() as session:
        lifecycle.start(session, find_plan(session, plan["id"]), home.clock, Operator("ada"))
        begin_reconcile(session, plan["id"], None)

    def seconds() -> float:
        reading = Reading(Snapshot.model_validate_json(state), utc_now(), "none", {})
        began = time.thread_time()
        with database.write() as session:
            make_decision(session, plan["id"], reading, WorkerView(None, None, None))
        return time.thread_time() - began

    return seconds


def decision(targets: Targets) -> None:
    with Bench() as first, Bench() as second:
        timers = (
            decision_timer(first, scenarios.frontier()),
            decision_timer(second, scenarios.million()),
        )
        # They take turns, because the machine's speed varies from minute to minute.
        rounds = [[statistics.median(t() for _ in range(11)) for t in timers] for _ in range(9)]
    small, large = map(statistics.median, zip(*rounds, strict=True))
    what = f"a decision takes {large * 1000:.0f} ms, and in frontier {small * 1000:.0f}; the ratio"
    targets.at_most(what, round(large / small, 2), 1.5)


def hours_beside_repairs(targets: Targets, fleet: scenarios.Fleet) -> float:
    """Upgrade one replica while twenty trays in other fabrics are replaced and repaired."""
    with Bench() as bench:
        bench.emulate(fleet, _SPEED)
        bench.serve("serve", "--port=0", "--ui-port=0")
        bench.load()
        bench.run("bundle", "add", bench.files.earlier_bundle)
        pods = [r["pods"][n] for r in fleet.jobs[0]["replicas"][2:] for n in (0, 1)][:_REPAIRS]
        trays = [f"{pod}-c18" for pod in pods]  # each is a spare tray, with no job on it
        bench.run("inventory", "scan", *(f"--select=pod={pod}" for pod in pods))
        plan = plan_a_replica(bench, fleet)
        with rollout.connect(bench.path) as site:
            repairs = [site.pods.repair(tray).id for tray in trays]
        status = bench.run("start", plan["id"], "--yes", "--wait", codes=(0, 4)).result
        judge(targets, bench, plan, status)
        with rollout.connect(bench.path) as site:
            ended = Counter(site.rollouts.wait(each).state.value for each in repairs)
        targets.holds(f"the repairs ended {dict(ended)}", "paused" not in ended)
        return float(status["hours"])


def million(targets: Targets) -> None:
    small, large = (
        hours_beside_repairs(targets, f()) for f in (scenarios.frontier, scenarios.million)
    )
    targets.at_most(
        "a replica's time in million over that in frontier", round(large / small, 2), 1.3
    )


def main(*names: str) -> None:
    targets, parts = Targets(), {"workers": workers, "decision": decision, "million": million}
    for name in names or parts:
        parts[name](targets)
    targets.exit()


if __name__ == "__main__":
    main(*sys.argv[1:])
