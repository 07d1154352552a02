"""Real rollouts, on PostgreSQL and a Temporal of its own, while things die on the way.

python -m benchmarks.faults [RUNS [FIRST_SEED]]
"""

import asyncio
import random
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import yaml
from sqlalchemy import select
from sqlalchemy.exc import OperationalError
from temporalio.service import RPCError

from benchmarks.harness import Bench, Targets
from clusters import wait_for
from clusters.postgres import Postgres
from clusters.temporal import Temporal
from rollout.db.database import Database
from rollout.db.tables import PodRow, RolloutPodRow, RolloutRow
from rollout.emulator.faults import Fault
from rollout.emulator.files import write_files
from rollout.emulator.layout import lay_out
from rollout.emulator.site import EmulatedSite
from rollout.files.home import Home
from rollout.model.jobs import Job
from rollout.model.states import Phase
from workflows.client import connect

_PROFILE = "extends: clemente\ncompute_trays: 9\ngpus_per_tray: 8\nswitch_trays: 2\n"
_POLICY = {
    "waves": [1, "100%"],
    "stage_while_running": True,
    "max_wait": "100d",
    "budget": {"p90": "100d"},
    "limits": {"pods_out": 2, "pods_staging": 2},
    "canary": {"soak": "0s"},
}
_JOBS: list[dict[str, object]] = [
    {"name": "gang", "replicas": [{"name": "r0", "pods": ["pod-02"]}]},
    {
        "name": "wide",
        "min_replicas": 1,
        "replicas": [{"name": "r0", "pods": ["pod-03"]}, {"name": "r1", "pods": ["pod-04"]}],
    },
]
_PODS, _SPEED = 4, 300
# A write for each image, and a cycle for each device.
_WRITES, _CYCLES = _PODS * (9 * 2 + 2), _PODS * 11
_NOTICED_WITHIN, _OUTAGE, _AT_ONCE = 30.0, 5.0, 4
_OTHER_FAULTS = ("freeze", "temporal", "postgres", "scheduler", "terminate", "sigterm")


class Run:
    """Seeds in turn kill the worker in each phase, and add each of the other faults."""

    def __init__(self, seed: int, bench: Bench, site: EmulatedSite) -> None:
        self.problems: list[str] = []
        self.story: list[str] = []
        self.take_overs: dict[signal.Signals, float] = {}  # seconds, by how the worker stopped
        self._seed, self._bench, self._site = seed, bench, site
        self._dice, self._home = random.Random(seed), Home(bench.path)

    def play(self) -> None:
        bench = self._bench
        self._postgres = bench.enter_context(Postgres())
        self._temporal = bench.enter_context(Temporal())
        self._set_up()
        kill = ("kill", list(Phase)[self._seed % len(Phase)])
        other = _OTHER_FAULTS[self._seed % len(_OTHER_FAULTS)]
        faults = [kill, (other, self._dice.choice(list(Phase)[:-1]))]
        for name, phase in self._dice.sample(faults, 2):
            if pod := self._await_phase(phase):
                self.story.append(f"{name} in {phase}")
                self._strike(name, pod)
        status = bench.run("status", self._id, "--wait", codes=(0, 1, 3, 4)).result
        self._judge(status)

    def _strike(self, fault: str, pod: str) -> None:
        if fault in ("temporal", "postgres"):
            server = self._temporal if fault == "temporal" else self._postgres
            self._outage(server.crash, server.start)
        else:
            getattr(self, f"_{fault}")(pod)

    def _set_up(self) -> None:
        bench, url = self._bench, self._postgres.new_database()
        settings = yaml.safe_load(self._home.site_file.read_text())
        settings |= {"database": url, "temporal": {"address": self._temporal.address}}
        self._home.site_file.write_text(yaml.safe_dump(settings))
        bench.files.policy.write_text(yaml.safe_dump(_POLICY))
        bench.run("inventory", "import", bench.files.inventory)
        bench.run("bundle", "add", bench.files.bundle)
        self._database = Database(url)
        bench.callback(self._database.engine.dispose)
        self._worker = bench.spawn("worker")
        plan = bench.run("plan", bench.files.bundle_name, "--policy", bench.files.policy)
        self._id = plan.result["id"]
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda _: bench.run("start", self._id, "--yes"), range(2)))

    def _await_phase(self, phase: Phase) -> str | None:
        """None if the rollout comes to rest first."""
        query = select(RolloutPodRow.pod).filter_by(phase=phase)
        while True:
            with suppress(OperationalError), self._database.read() as session:
                pod = session.scalar(query)
                if pod or session.scalar(select(RolloutRow.state)) != "running":
                    if phase not in (Phase.CHECK, Phase.DRAIN, Phase.RELEASE):
                        time.sleep(self._dice.random() * 0.4)
                    return pod
            time.sleep(0.01)

    def _progress(self, pod: str) -> object:
        with self._database.read() as session:
            epoch = session.get_one(PodRow, pod).epoch
            return epoch if session.get_one(RolloutPodRow, (self._id, pod)).phase else None

    def _replace_worker(self, pod: str, how: signal.Signals) -> "subprocess.Popen[bytes]":
        old, began = self._worker, time.monotonic()
        old.send_signal(how)
        self._worker, before = self._bench.spawn("worker"), self._progress(pod)
        wait_for(lambda: before is None or self._progress(pod) != before, f"{pod}'s take-over", 120)
        self.take_overs[how] = time.monotonic() - began
        self.story[-1] += f", taken over in {self.take_overs[how]:.0f} s"
        return old

    def _kill(self, pod: str) -> None:
        self._replace_worker(pod, signal.SIGKILL)

    def _sigterm(self, pod: str) -> None:
        old = self._worker
        old.terminate()
        self._worker = self._bench.spawn("worker")
        if code := old.wait(30):
            self.problems.append(f"SIGTERM ended a worker with {code}")

    def _freeze(self, pod: str) -> None:
        frozen = self._replace_worker(pod, signal.SIGSTOP)
        time.sleep(self._dice.random() * _OUTAGE)
        frozen.send_signal(signal.SIGCONT)
        self._bench.callback(frozen.kill)

    def _outage(self, begin: Callable[[], None], end: Callable[[], None]) -> None:
        begin()
        time.sleep(self._dice.uniform(1, _OUTAGE))
        end()

    def _scheduler(self, pod: str) -> None:
        answers = partial(setattr, self._site.scheduler, "answers")
        self._outage(lambda: answers(False), lambda: answers(True))

    def _terminate(self, pod: str) -> None:
        async def terminate() -> None:
            client = await connect(self._home)
            for work in ("prepare", "upgrade"):
                with suppress(RPCError):
                    await client.get_workflow_handle(f"rollout-{self._id}-{work}-{pod}").terminate()

        asyncio.run(terminate())

    def _judge(self, status: dict[str, object]) -> None:
        bench, record = self._bench, self._bench.record()
        listed = {
            d["name"]: d["firmware"] for d in bench.run("inventory", "list").result["devices"]
        }
        actual = {
            name: {part: each.active.version for part, each in device.parts.items()}
            for name, device in self._site.devices.items()
        }
        counts, ending = record["counts"], (status["state"], status["reason"])
        found = {
            "it ended": ending != ("complete", "") and ending,
            "violations": record["violations"],
            "off target": record["off_target"],
            "holds": record["holds"],
            "replicas down": record["replicas_down"],
            "writes": counts["writes"] != _WRITES and counts["writes"],
            "power cycles": counts["power_cycles"] != _CYCLES and counts["power_cycles"],
            "the inventory differs": [name for name in actual if actual[name] != listed[name]],
            "the audit": bench.run("audit", self._id, codes=(0, 1)).result["violations"],
            "rollouts": bench.run("list").result["rollouts"][1:],
        }
        self.problems += [f"{what}: {detail}" for what, detail in found.items() if detail]


async def _play(seed: int) -> Run:
    with Bench() as bench:
        (bench.path / "platforms").mkdir()
        (bench.path / "platforms" / "small.yaml").write_text(_PROFILE)
        home = Home(bench.path)
        site = EmulatedSite(lay_out(_PODS, [home.platforms["small"]]), _SPEED, seed, False)
        for pod in site.pods.values():  # so that each has a late tray
            pod.trays[0].add_fault(Fault.SLOW_RESTART)
        for job in _JOBS:
            site.scheduler.submit(Job.model_validate(job | {"movable": True}))
        async with site.serving():
            write_files(site, home, 2048)
            run = Run(seed, bench, site)
            await asyncio.to_thread(run.play)
            return run


def play(seed: int) -> Run:
    return asyncio.run(_play(seed))


def main(runs: int = 100, first: int = 0) -> None:
    targets, slowest = Targets(), dict[signal.Signals, float]()
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        for seed, run in enumerate(pool.map(play, range(first, first + runs)), start=first):
            targets.holds("; ".join([f"seed {seed}", *run.story, *run.problems]), not run.problems)
            slowest |= {how: max(s, slowest.get(how, 0)) for how, s in run.take_overs.items()}
    for how, seconds in slowest.items():
        targets.at_most(f"seconds to take over on {how.name}", round(seconds, 1), _NOTICED_WITHIN)
    targets.exit()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
