"""`status`, `inventory drift`, `inventory versions` and the device metrics on `frontier`."""

import time

from sqlalchemy import insert, literal, select, update

from benchmarks import scenarios
from benchmarks.harness import Bench, Targets
from benchmarks.planning import load
from rollout.clock import utc_now
from rollout.db.database import Database
from rollout.db.tables import ComponentRow, DeviceRow, FirmwareChangeRow
from rollout.files.home import Home
from rollout.queries.metrics import devices_by_fabric


def record_a_scan(database: Database) -> None:
    """Write the times and the history that a scan would have."""
    now, part = utc_now(), ComponentRow
    seen_at = literal(now, FirmwareChangeRow.seen_at.type)
    seen = select(part.device, part.device.label("serial"), part.name, part.version, seen_at)
    columns = ("device", "serial", "component", "version", "seen_at")
    with database.write() as session:
        session.execute(update(DeviceRow).values(scanned_at=now))
        session.execute(insert(FirmwareChangeRow).from_select(columns, seen))


def main() -> None:
    targets = Targets()
    with Bench() as bench:
        load(bench, scenarios.frontier())
        database = Database.open(Home(bench.path).database_url)
        record_a_scan(database)

        def measure(what: str, most: float, *command: str) -> None:
            targets.at_most(f"seconds for {what}", round(bench.run(*command).seconds, 1), most)

        measure("drift, with none", 5, "inventory", "drift")
        measure("versions", 5, "inventory", "versions")
        measure("versions --as-of", 10, "inventory", "versions", "--as-of", "0s")
        bench.run("target", "set", "reference")
        measure("drift, with every device off target", 10, "inventory", "drift")
        measure("status", 5, "status")
        (bench.path / "site.yaml").write_text("scheduler: {kind: none}\n")
        measure("converge --dry-run", 30, "converge", "--dry-run")
        began = time.monotonic()
        with database.read() as session:
            devices_by_fabric(session)
        targets.at_most("seconds for the device metrics", round(time.monotonic() - began, 1), 3)
    targets.exit()


if __name__ == "__main__":
    main()
