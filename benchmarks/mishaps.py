"""What the `faults` benchmark does to a site. Each mishap is given a pod that is at work."""

import asyncio
import random
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import yaml
from temporalio.service import RPCError

import rollout
from benchmarks.harness import Bench
from clusters import wait_for
from rollout.db.database import Database
from rollout.db.tables import ClaimRow, PodRow, RolloutPodRow
from rollout.emulator.site import EmulatedSite
from rollout.files.home import Home
from workflows.client import connect

# An odd number of them, so that seeds in turn pair each with each of the eight phases.
MISHAPS = (
    *("kill", "freeze", "sigterm", "terminate"),
    *("temporal_outage", "postgres_outage", "scheduler_outage", "bmc_outage"),
    *("typo", "other_scheduler", "pause", "halt", "abort", "restore", "lose_temporal"),
)
# Real seconds. The longest is over an hour at the benchmark's speed, which is past the deadlines.
_OUTAGE = (1.0, 14.0)


class Mishaps:
    """This runs a site's servers and its workers, and makes things go wrong with them."""

    def __init__(
        self,
        bench: Bench,
        site: EmulatedSite,
        dice: random.Random,
        take_overs: dict[signal.Signals, float],
        workers: int,
    ) -> None:
        self._bench, self._site, self._dice, self._take_overs = bench, site, dice, take_overs
        self._postgres, self._temporal = bench.use_servers()
        self._file = Home(bench.path).site_file
        self._settings = yaml.safe_load(self._file.read_text())
        self._url = self._settings["database"]
        self.database = Database.open(self._url)
        bench.callback(self.database.engine.dispose)
        self._workers = [bench.spawn("worker") for _ in range(workers)]

    def _edit(self, changes: dict[str, object]) -> None:
        self._file.write_text(yaml.safe_dump(self._settings | changes))

    def _for_a_while(self, begin: Callable[[], object], end: Callable[[], object]) -> None:
        begin()
        time.sleep(self._dice.uniform(*_OUTAGE))
        end()
        if self._dice.random() < 0.5:  # so that a restore may go back to the middle of a rollout
            self.back_up()

    def _epoch(self, pod: str) -> int | None:
        with self.database.read() as session:
            claim = session.get(ClaimRow, pod)
            is_at_work = claim and session.get_one(RolloutPodRow, (claim.rollout, pod)).phase
            return session.get_one(PodRow, pod).epoch if is_at_work else None

    def _take_worker(self, pod: str) -> "subprocess.Popen[bytes]":
        """Take out of the list the worker that has the pod's phase, or else any."""

        async def identities() -> list[str]:
            client = await connect(Home(self._bench.path))
            query = f"Pod = '{pod}' AND ExecutionStatus = 'Running'"
            handles = [client.get_workflow_handle(f.id) async for f in client.list_workflows(query)]
            described = [(await handle.describe()).raw_description for handle in handles]
            return [a.last_worker_identity for d in described for a in d.pending_activities]

        pids = {identity.partition("@")[0] for identity in asyncio.run(identities())}
        self._workers.sort(key=lambda worker: str(worker.pid) in pids)
        return self._workers.pop()

    def _replace_worker(self, pod: str, how: signal.Signals) -> "subprocess.Popen[bytes]":
        old = self._take_worker(pod)
        old.send_signal(how)
        began, before = time.monotonic(), self._epoch(pod)
        wait_for(lambda: before is None or self._epoch(pod) != before, f"{pod}'s take-over", 120)
        self._take_overs[how] = time.monotonic() - began
        self._workers.append(self._bench.spawn("worker"))
        return old

    def kill(self, pod: str) -> None:
        self._replace_worker(pod, signal.SIGKILL)

    def freeze(self, pod: str) -> None:
        frozen = self._replace_worker(pod, signal.SIGSTOP)
        self._bench.callback(frozen.kill)
        time.sleep(self._dice.random() * 5)
        frozen.send_signal(signal.SIGCONT)
        time.sleep(2)  # for it to do its worst
        frozen.terminate()
        frozen.wait(60)

    def sigterm(self, pod: str) -> None:
        old = self._take_worker(pod)
        old.terminate()
        self._workers.append(self._bench.spawn("worker"))
        if code := old.wait(60):
            raise RuntimeError(f"SIGTERM ended a worker with {code}")

    def terminate(self, pod: str) -> None:
        """Terminate every workflow: the rollout's and its pods'."""

        async def terminate() -> None:
            client = await connect(Home(self._bench.path))
            async for found in client.list_workflows("ExecutionStatus = 'Running'"):
                with suppress(RPCError):
                    await client.get_workflow_handle(found.id).terminate()

        asyncio.run(terminate())

    def temporal_outage(self, pod: str) -> None:
        self._for_a_while(self._temporal.crash, self._temporal.start)

    def lose_temporal(self, pod: str) -> None:
        self._for_a_while(self._temporal.lose_data, self._temporal.start)

    def postgres_outage(self, pod: str) -> None:
        self._for_a_while(self._postgres.crash, self._postgres.start)

    def scheduler_outage(self, pod: str) -> None:
        answers = partial(setattr, self._site.scheduler, "answers")
        self._for_a_while(lambda: answers(False), lambda: answers(True))

    def bmc_outage(self, pod: str) -> None:
        cut_off = partial(self._site.cut_off, list(self._site.devices))
        self._for_a_while(cut_off, lambda: cut_off(False))

    def typo(self, pod: str) -> None:
        self._for_a_while(lambda: self._edit({"shceduler": {}}), lambda: self._edit({}))

    def other_scheduler(self, pod: str) -> None:
        none: dict[str, object] = {"scheduler": {"kind": "none"}}
        self._for_a_while(lambda: self._edit(none), lambda: self._edit({}))

    def halt(self, pod: str) -> None:
        with rollout.connect(self._bench.path) as site:
            self._for_a_while(site.halt.place, site.halt.lift)

    def pause(self, pod: str) -> None:
        with rollout.connect(self._bench.path) as site, suppress(rollout.Conflict):
            site.rollouts.pause(site.rollouts.list()[-1].id)

    def abort(self, pod: str) -> None:
        with rollout.connect(self._bench.path) as site, suppress(rollout.Conflict):
            site.rollouts.abort(site.rollouts.list()[-1].id)

    def back_up(self) -> None:
        self._postgres.run(
            "pg_dump", "--format=custom", f"--file={self._bench.path}/dump", self._url
        )

    def restore(self, pod: str) -> None:
        """Go back to the last backup, as docs/backup.md says."""
        for worker in self._workers:
            worker.kill()
            worker.wait()
        options = ("--clean", "--if-exists", "--single-transaction", f"--dbname={self._url}")
        self._postgres.run("pg_restore", *options, f"{self._bench.path}/dump")
        self._workers = [self._bench.spawn("worker") for _ in self._workers]
        time.sleep(self._dice.random() * 5)
        with rollout.connect(self._bench.path) as site:
            site.system.recover()
