"""A backtest of `reliability --suspects` on the InfiniteHBD trace, using only the past."""

import csv
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

from benchmarks.harness import Bench, Targets
from rollout import connect
from rollout.files.fault_trace import DAY, read_fault_trace

TRACE = Path(__file__).parents[2] / "shared" / "data" / "traces" / "infinitehbd-faults.json"
_SERVERS, _TOP = 400, 20
_FIRST_DAY, _DAYS_AHEAD = 30, 14


def _write(path: Path, rows: list[list[str]]) -> Path:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def main(path: Path) -> None:
    trace = read_fault_trace(path)
    began = datetime.now(UTC) - timedelta(seconds=trace.seconds + DAY)
    faults = [
        (began + timedelta(seconds=outage.at), f"server-{number}")
        for number, outages in enumerate(trace.outages.values())
        for outage in outages
    ]
    names = [f"server-{number}" for number in range(_SERVERS)]
    servers = [["f", name, "r", name, "compute", "hgx-h100", f"{name}.invalid"] for name in names]
    columns = ["fabric", "pod", "rack", "name", "kind", "platform", "bmc"]
    rows = [["time", "device"], *([at.isoformat(), name] for at, name in faults)]
    caught = total = 0
    with Bench() as bench:
        bench.run("inventory", "import", _write(bench.path / "servers.csv", [columns, *servers]))
        bench.run("interruptions", "import", _write(bench.path / "faults.csv", rows))
        with connect(bench.path) as site:
            for day in range(_FIRST_DAY, int(trace.seconds / DAY) - _DAYS_AHEAD):
                today = began + timedelta(days=day)
                report = site.interruptions.reliability(since=today, until=today, suspects=_TOP)
                top = {each.device for each in report.suspects}
                ahead = [n for at, n in faults if today < at <= today + timedelta(days=_DAYS_AHEAD)]
                caught, total = caught + sum(name in top for name in ahead), total + len(ahead)
    targets = Targets()
    what = f"the top 5% have {caught / total:.1%} of the next 14 days' faults; times their share"
    targets.at_least(what, round(caught / total * _SERVERS / _TOP, 2), 3)
    targets.exit()


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else TRACE)
