"""Detect jobs that a node's failure ended or requeued, without needing Slurm's accounting."""

import time
from datetime import UTC, datetime

from rollout.model.interruptions import NodeFailure
from rollout.schedulers.slurm.commands import expand, instant
from rollout.schedulers.slurm.nodes import Node
from rollout.schedulers.slurm.queue import SlurmJob

_BY_A_NODE = ("NODE_FAIL", "BOOT_FAIL", "LAUNCH_FAILED")
# Real seconds. Failures stay in memory long enough for a late poll to collect them, and no longer.
_KEPT_FOR = 6 * 3600.0


class Failures:
    """This finds node failures by comparing each reading of the queue with the one before.

    A single reading is not enough, because a requeued job keeps no trace of where it ran.
    """

    def __init__(self) -> None:
        self._running: dict[str, tuple[str, frozenset[str]]] = {}
        self._found: dict[str, list[NodeFailure]] = {}

    def observe(self, jobs: dict[str, SlurmJob], nodes: dict[str, Node]) -> None:
        """Record the failures that have happened since the last reading."""
        for job in jobs.values():
            row = job.row
            restarts, ran_on = self._running.get(job.id, (row["RestartCnt"], frozenset()))
            has_failed = row["State"] in _BY_A_NODE
            if has_failed or (ran_on and (restarts != row["RestartCnt"] or job.has_ended)):
                ran_on = ran_on or expand(row["NodeList"])
                failed = {
                    n: nodes[n].since for n in ran_on if n in nodes and "down" in nodes[n].flags
                }
                if has_failed and not failed:
                    failed = dict.fromkeys(ran_on, row["EndTime"])
                self._record(failed)
        self._running = {
            job.id: (job.row["RestartCnt"], job.nodes)
            for job in jobs.values()
            if job.row["State"] == "RUNNING"
        } | {
            number: before
            for number, before in self._running.items()
            if number in jobs and jobs[number].row["State"] == "COMPLETING"
        }

    def _record(self, failed: dict[str, str]) -> None:
        """Record one failure.

        Its id comes from the node and the time, so all workers agree on it.
        """
        times = [at for at in map(instant, failed.values()) if at]
        if times:
            name, at = (
                f"slurm:{min(failed)}@{min(times):.0f}",
                datetime.fromtimestamp(min(times), UTC),
            )
            self._found[name] = [NodeFailure(id=name, time=at, node=node) for node in failed]

    def since(self, since: datetime) -> list[NodeFailure]:
        oldest = time.time() - _KEPT_FOR
        self._found = {k: v for k, v in self._found.items() if v[0].time.timestamp() > oldest}
        return [each for failure in self._found.values() for each in failure if each.time >= since]
