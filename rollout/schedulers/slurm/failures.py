"""Detect jobs that a node's failure ended or requeued, without needing Slurm's accounting."""

import time
from dataclasses import dataclass
from datetime import UTC, datetime

from rollout.model.interruptions import NodeFailure
from rollout.schedulers.slurm.commands import expand, instant
from rollout.schedulers.slurm.nodes import Node
from rollout.schedulers.slurm.queue import SlurmJob

_BY_A_NODE = ("NODE_FAIL", "BOOT_FAIL", "LAUNCH_FAILED")
# Real seconds. Failures stay in memory long enough for a late poll to collect them, and no longer.
_KEPT_FOR = 6 * 3600.0
# Real seconds. A drain this near a job's failure is taken for its cause. Health checks commonly
# run every five minutes, and a job may hang for ten before it fails.
_DRAINED_WITHIN = 900.0


@dataclass(frozen=True)
class _Run:
    """This holds one run of a job, from its start to its end or requeue."""

    restarts: str
    nodes: frozenset[str]
    began: float


class Failures:
    """This finds node failures by comparing each reading of the queue with the ones before.

    A single reading is not enough, because a requeued job keeps no trace of where it ran, and a
    health check may drain the node minutes after the job has failed.
    """

    def __init__(self) -> None:
        self._running: dict[str, _Run] = {}
        self._unexplained: dict[_Run, float] = {}  # runs that failed or were requeued, and when
        self._explained: dict[_Run, float] = {}
        self._found: dict[str, list[NodeFailure]] = {}

    def observe(self, jobs: dict[str, SlurmJob], nodes: dict[str, Node]) -> None:
        """Record the failures that have happened since the last reading."""
        now, before, self._running = time.time(), self._running, {}
        for job in jobs.values():
            row, run = job.row, before.get(job.id)
            is_requeued = run is not None and run.restarts != row["RestartCnt"]
            if job.is_running:
                self._running[job.id] = _Run(row["RestartCnt"], job.nodes, job.started_at)
            elif run and not (is_requeued or job.has_ended):
                self._running[job.id] = run
            if job.has_ended and not run and row["State"] in (*_BY_A_NODE, "FAILED"):
                run = _Run(row["RestartCnt"], expand(row["NodeList"]), job.started_at)
            if run and (is_requeued or job.has_ended) and run not in self._explained:
                self._note_end(job, run, nodes, now if is_requeued else instant(row["EndTime"]))
        for run, at in list(self._unexplained.items()):
            if drained := _drained_by_others(run, at, nodes):
                self._record(drained)
                self._explained[run] = self._unexplained.pop(run)
        for runs in (self._unexplained, self._explained):
            for run in [run for run, at in runs.items() if now - at > _DRAINED_WITHIN]:
                del runs[run]

    def _note_end(self, job: SlurmJob, run: _Run, nodes: dict[str, Node], at: float | None) -> None:
        row = job.row
        down = {n: nodes[n].since for n in run.nodes if n in nodes and "down" in nodes[n].flags}
        if row["State"] == "FAILED":  # it may have failed long before we power cycled the node
            down = {name: since for name, since in down.items() if not nodes[name].our_drain}
        if down or row["State"] in _BY_A_NODE:
            self._record(down or dict.fromkeys(run.nodes, row["EndTime"]))
            self._explained[run] = at or time.time()
        elif at and not job.mark and (row["State"] == "FAILED" or not job.has_ended):
            self._unexplained.setdefault(run, at)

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


def _drained_by_others(run: _Run, ended: float, nodes: dict[str, Node]) -> dict[str, str]:
    """Return the run's nodes that someone drained near its end, with the time of each drain."""
    return {
        name: node.since
        for name in run.nodes
        if (node := nodes.get(name)) and node.drained_for
        if not (node.our_drain or node.awaits_reboot)
        if (instant(node.since) or 0) >= max(run.began, ended - _DRAINED_WITHIN)
    }
