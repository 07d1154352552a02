"""Running the real commands in a temporary home, and holding figures to their targets."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn
from urllib.request import urlopen

import yaml

from benchmarks import scenarios
from clusters.postgres import Postgres
from clusters.temporal import Temporal
from rollout.emulator.files import SiteFiles
from rollout.files.home import Home
from rollout.processes import child_process


@dataclass(frozen=True)
class Measured:
    result: Any
    seconds: float
    peak_mb: float


class Bench(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self.path = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="rollout-bench-")))
        self.files = SiteFiles.of(Home(self.path))

    def _command(self, arguments: tuple[object, ...]) -> list[str]:
        return [sys.executable, "-m", "rollout", "--home", str(self.path), *map(str, arguments)]

    def run(self, *arguments: object, codes: tuple[int, ...] = (0,)) -> Measured:
        began = time.monotonic()
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            child = subprocess.Popen([*self._command(arguments), "--json"], stdout=out, stderr=err)
            _, status, usage = os.wait4(child.pid, 0)
            seconds = time.monotonic() - began
            child.returncode = os.waitstatus_to_exitcode(status)
            out.seek(0)
            err.seek(0)
            if child.returncode not in codes:
                said = (out.read(2000) + err.read()[-2000:]).decode(errors="replace")
                sys.exit(f"rollout {arguments[0]} exited with {child.returncode}: {said}")
            return Measured(json.load(out), seconds, usage.ru_maxrss * 1024 / 1e6)

    def time(self, *arguments: object) -> float:
        """Return the seconds that a command takes to print its result for a person."""
        began = time.monotonic()
        subprocess.run(self._command(arguments), check=True, stdout=subprocess.DEVNULL)
        return time.monotonic() - began

    def serve(self, *arguments: object) -> int:
        """Returns its process id, once it is ready."""
        return self.spawn(*arguments).pid

    def spawn(self, *arguments: object, log: str = "") -> "subprocess.Popen[bytes]":
        file = self.path / f"{log or arguments[0]}.log"
        errors = self.enter_context(file.open("ab"))
        child = self.enter_context(child_process(self._command(arguments), subprocess.PIPE, errors))
        if not (child.stdout and child.stdout.readline().startswith(b"ready")):
            sys.exit(f"rollout {arguments[0]} did not start: {file.read_text()}")
        return child

    def emulate(self, fleet: scenarios.Fleet, speed: float, *options: object) -> int:
        """Emulate a scenario's pods and jobs, and return the emulator's process id."""
        jobs = self.path / "jobs.yaml"
        jobs.write_text(yaml.safe_dump({"jobs": fleet.jobs}))
        fabrics, platform = len({pod.fabric for pod in fleet.pods}), fleet.pods[0].platform.name
        site = ("--pods", len(fleet.pods), "--fabrics", fabrics, "--platform", platform)
        return self.serve("emulate", *site, "--jobs", jobs, "--speed", speed, *options)

    def use_servers(self) -> tuple[Postgres, Temporal]:
        """Start a PostgreSQL and a Temporal, and name them in the site's settings."""
        postgres, temporal = self.enter_context(Postgres()), self.enter_context(Temporal())
        file = Home(self.path).site_file
        servers = {"database": postgres.new_database(), "temporal": {"address": temporal.address}}
        file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | servers))
        return postgres, temporal

    def load(self) -> None:
        """Import the emulated site's inventory and its bundle."""
        self.run("inventory", "import", self.files.inventory)
        self.run("bundle", "add", self.files.bundle)

    def plan(self, *options: object, **policy: object) -> Any:
        """Plan the emulated site's bundle under the reference policy."""
        file = self.path / "reference-policy.yaml"
        file.write_text(yaml.safe_dump(scenarios.POLICY | policy))
        return self.run("plan", self.files.bundle_name, "--policy", file, *options).result

    def record(self) -> Any:
        """The emulator's own."""
        with urlopen(f"{Home(self.path).scheduler.url}/record") as reply:
            return json.load(reply)


def cpu_seconds(pid: int) -> float:
    """Linux only, like the next two."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def children(pid: int) -> list[int]:
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for each in lists for child in each.read_text().split()]


def cpu_by_program(pid: int | None = None) -> Counter[str]:
    """Return the CPU seconds of the servers that this benchmark has started."""
    totals: Counter[str] = Counter()
    for child in children(pid or os.getpid()):
        command = Path(f"/proc/{child}/cmdline").read_text()
        name = next((n for n in ("emulate", "worker", "temporal") if n in command[:200]), "other")
        totals["postgres" if command.startswith("postgres") else name] += cpu_seconds(child)  # type: ignore[assignment]
        totals += cpu_by_program(child)
    return totals


def peak_mb(pid: int) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e6


class Targets:
    def __init__(self) -> None:
        self._missed = False

    def at_most(self, what: str, figure: float, target: float) -> None:
        self.holds(f"{what}: {figure:,.6g} (at most {target:,.6g})", figure <= target)

    def at_least(self, what: str, figure: float, target: float) -> None:
        self.holds(f"{what}: {figure:,.6g} (at least {target:,.6g})", figure >= target)

    def holds(self, what: str, met: bool) -> None:
        self._missed |= not met
        print(f"{'ok    ' if met else 'MISSED'} {what}", flush=True)

    def exit(self) -> NoReturn:
        sys.exit(int(self._missed))
