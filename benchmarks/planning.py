"""`rollout plan` on the reference scenarios, each imported and with every version scanned."""

import csv
import sys

import yaml
from sqlalchemy import insert, update

from benchmarks import scenarios
from benchmarks.harness import Bench, Measured, Targets
from benchmarks.scenarios import Fleet
from rollout.db.database import Database
from rollout.db.tables import ComponentRow, DeviceRow
from rollout.emulator.firmware import NEW, OLD, families
from rollout.files.home import Home
from rollout.inventory.devices import devices_of
from rollout.inventory.discoveries import store_discoveries
from rollout.model.discovery import Discovery
from rollout.model.platform import Kind

_TRAYS = (Kind.COMPUTE, Kind.SWITCH)


def _discoveries(platform: str) -> dict[Kind, Discovery]:
    """What a scan of one emulated pod finds."""
    with Bench() as bench:
        bench.serve("emulate", "--pods", 1, "--platform", platform)
        bench.run("inventory", "import", bench.files.inventory)
        bench.run("inventory", "scan")
        with Database.open(Home(bench.path).database_url).read() as session:
            return {d.kind: d.discovery for d in devices_of(session, ["pod-01"]) if d.discovery}


def load(bench: Bench, fleet: Fleet) -> Measured:
    """No device is needed to plan, so what a scan would find is written straight to SQL."""
    platform, inventory = fleet.pods[0].platform, bench.path / "inventory.csv"
    devices = [
        (pod, kind, f"{pod.name}-{kind[0]}{number + 1:02}")
        for pod in fleet.pods
        for kind in _TRAYS
        for number in range(platform.trays(kind))
    ]
    with inventory.open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["fabric", "pod", "rack", "name", "kind", "platform", "bmc", "serial"])
        for pod, kind, name in devices:
            place = [pod.fabric, pod.name, pod.name]
            rows.writerow([*place, name, kind, platform.name, f"{name}.invalid", name])
    imported = bench.run("inventory", "import", inventory)
    carried = {kind: families(platform, kind, False) for kind in _TRAYS}
    with Database.open(Home(bench.path).database_url).write() as session:
        found = _discoveries(platform.name)
        digests = store_discoveries(session, found.values())
        for kind, each in found.items():
            scanned = {"manufacturer": "NVIDIA", "part_number": "1", "discovery": digests[id(each)]}
            session.execute(update(DeviceRow).filter_by(kind=kind).values(scanned))
        for start in range(0, len(devices), 10_000):
            components = [
                {"device": name, "name": component, "version": family.version(OLD)}
                for _, kind, name in devices[start : start + 10_000]
                for family in carried[kind]
                for component in family.ids
            ]
            session.connection().execute(insert(ComponentRow), components)

    (bench.path / "image.bin").write_bytes(b"firmware")
    images = [
        {"file": "image.bin", "platforms": platform.name, "kind": kind, "target": target}
        | {
            "expect": {
                i: f.version(NEW) for f in carried[Kind(kind)] if f.target == target for i in f.ids
            }
        }
        for kind, target in scenarios.TARGETS
    ]
    documents = {"bundle": {"name": "reference", "images": images}, "jobs": {"jobs": fleet.jobs}}
    for name, document in (*documents.items(), ("policy", scenarios.POLICY)):
        (bench.path / f"{name}.yaml").write_text(yaml.safe_dump(document))
    bench.run("bundle", "add", bench.path / "bundle.yaml")
    return imported


def plan(targets: Targets, fleet: Fleet, *options: str) -> Measured:
    with Bench() as bench:
        imported = load(bench, fleet)
        what = f"seconds to import {imported.result['added']:,} devices"
        targets.at_most(what, round(imported.seconds, 1), 30)
        if 40_000 < imported.result["added"] < 50_000:
            seconds = bench.time("inventory", "list", "--devices")
            targets.at_most("seconds for `inventory list --devices`", round(seconds, 1), 3)
        files = ("--jobs", bench.path / "jobs.yaml", "--policy", bench.path / "policy.yaml")
        return bench.run("plan", "reference", *files, *options)


def main() -> None:
    targets = Targets()
    frontier = plan(targets, scenarios.frontier())
    forecast = frontier.result["forecast"]
    targets.holds("frontier: no pod blocked", not frontier.result["blocked"])
    targets.at_most("frontier: hours, P50", forecast["hours_p50"], 8.5)
    print(f"       frontier: hours, P90: {forecast['hours_p90']}")
    targets.at_most("frontier: lost GPU-hours", forecast["lost_gpu_hours"], 120_000)
    targets.at_most("frontier: pod P90 in minutes", forecast["pod_p90_minutes"], 22)
    targets.at_most("frontier: replicas down at once", forecast["most_replicas_down"], 1)
    targets.at_most("frontier: seconds to plan", round(frontier.seconds, 1), 15)
    targets.at_most("frontier: MB to plan", round(frontier.peak_mb), 500)

    tenants = plan(targets, scenarios.tenants())
    forecast = tenants.result["forecast"]
    minutes = forecast["lost_gpu_hours"] * 60 / (282 * 64)
    targets.holds("tenants: no pod blocked", not tenants.result["blocked"])
    targets.at_most("tenants: minutes lost a GPU", round(minutes, 2), 12)
    targets.at_most("tenants: stops of one job", forecast["most_restarts"], 1)
    targets.at_most("tenants: hours, P50", forecast["hours_p50"], 22)
    print(f"       tenants: planned in {tenants.seconds:.1f} s")

    million = plan(targets, scenarios.million())
    targets.at_most("million: times frontier's", round(million.seconds / frontier.seconds, 1), 4)
    targets.at_most("million: MB to plan", round(million.peak_mb), 2000)
    print(f"       million: {million.result['forecast']['hours_p50']} hours")
    targets.exit()


def compare() -> None:
    for row in plan(Targets(), scenarios.frontier(), "--compare").result["comparison"]:
        forecast = row["forecast"]
        print(f"{forecast['hours_p50']:6.1f} h {forecast['lost_gpu_hours']:11,.0f}  {row['name']}")


if __name__ == "__main__":
    compare() if sys.argv[1:] == ["--compare"] else main()
