"""Implement the scheduler interface for Slurm."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from rollout.clock import Clock
from rollout.files.site import SchedulerSettings
from rollout.model.interruptions import NodeFailure
from rollout.model.jobs import Replica, Snapshot, reserved_label
from rollout.model.text import some
from rollout.schedulers.base import ReadContext, Scheduler, SchedulerError, StartRefusedError
from rollout.schedulers.groups import Member, jobs_of
from rollout.schedulers.slurm.commands import Commands
from rollout.schedulers.slurm.failures import Failures
from rollout.schedulers.slurm.holds import Holds
from rollout.schedulers.slurm.nodes import Node, Reservation, Use, holds_of, reservation_name
from rollout.schedulers.slurm.queue import (
    CHECKPOINTED,
    Constraints,
    SlurmJob,
    StopMark,
    nodes_within,
    read_jobs,
)

# Real seconds by which our reservation may start after its pod's last job ends. Beyond this it is
# made again. Less would remake it needlessly, and more would leave the pod idle.
_SLACK = 60.0
# Slurm says these when a job has ended or moved on since we read it.
_TOO_LATE = ("Invalid job id", "already finished", "already completing", "pending execution")

PendingAction = list[tuple[str, ...]]  # scontrol's arguments, in turn


@dataclass
class _Cluster:
    nodes: dict[str, Node]
    reservations: list[Reservation]
    jobs: dict[str, SlurmJob]

    @property
    def starts(self) -> dict[str, Reservation]:
        return {each.detail: each for each in self.reservations if each.use is Use.START}


class SlurmScheduler(Scheduler):
    has_agents = True

    def __init__(
        self, settings: SchedulerSettings, clock: Clock, read_context: ReadContext
    ) -> None:
        self._commands = Commands(settings.command_prefix)
        self._holds = Holds(self._commands, settings)
        self._clock = clock
        self._read_context = read_context
        self._failures = Failures()
        self._old_nodes: dict[str, frozenset[str]] = {}
        self._has_pending = False

    async def _read(self) -> _Cluster:
        """Read the cluster. Jobs come last, so one placed just before a hold is seen with it."""
        nodes, reservations = await self._holds.read()
        return _Cluster(
            nodes, reservations, await read_jobs(self._commands, await self._read_context())
        )

    async def state(self) -> Snapshot:
        cluster = await self._read()
        self._failures.observe(cluster.jobs, cluster.nodes)
        self._has_pending = bool(self._pending_actions(cluster))
        return Snapshot(
            jobs=jobs_of(self._members(cluster)),
            holds=holds_of(cluster.nodes, cluster.reservations),
            down={name for name, node in cluster.nodes.items() if node.is_down},
            closed=_closed(cluster),
            nodes=set(cluster.nodes),
            marked_stops=[stop for job in cluster.jobs.values() if (stop := job.marked_stop)],
        )

    def _members(self, cluster: _Cluster) -> list[Member]:
        """List the replicas. Busy nodes with no visible job become one job that can't be moved."""
        members, starts = [], cluster.starts
        allowed: dict[Constraints, frozenset[str]] = {}
        for job in cluster.jobs.values():
            if member := job.member(starts.get(job.id), self._clock):
                members.append(member)
                if job.terms and job.nodes:
                    constraints = job.constraints(cluster.reservations)
                    if constraints not in allowed:
                        allowed[constraints] = nodes_within(constraints, cluster.nodes)
                    member.replica.may_use = allowed[constraints]
        listed = {node for member in members for node in member.replica.nodes}
        if unseen := [n for n, node in cluster.nodes.items() if node.is_busy and n not in listed]:
            replica = Replica(name="unlisted", nodes=unseen)
            members.append(Member("other work", replica, None, "squeue does not show us"))
        return members

    def _pending_actions(self, cluster: _Cluster) -> list[PendingAction]:
        """List what is still due: jobs to requeue or hold, and used reservations to delete."""
        actions: list[PendingAction] = []
        starts = cluster.starts
        for job in cluster.jobs.values():
            if job.is_ready_to_requeue():
                actions.append([("requeuehold", job.address)])
            elif (
                job.mark and job.is_waiting and job.row["Priority"] != "0" and job.id not in starts
            ):
                actions.append([("hold", job.address)])  # it has requeued itself
        for number, start in starts.items():
            its = cluster.jobs.get(number)
            if not (its and its.is_waiting and its.is_moving):
                # A job that is left in the reservation could never run anywhere else.
                is_in_it = its and not its.has_ended and its.row["Reservation"] == start.name
                leave = (
                    [("update", f"JobId={its.address}", "Reservation=")] if its and is_in_it else []
                )
                actions.append([*leave, ("delete", f"ReservationName={start.name}")])
        return actions

    async def advance_pending(self) -> None:
        """Run the pending actions. All are tried, so one job's failure doesn't hold up another."""
        failure = None
        if self._has_pending:
            async with self._holds.lock:
                for action in self._pending_actions(await self._read()):
                    try:
                        for arguments in action:
                            await self._commands.run(
                                "scontrol", *arguments, ignore=(*_TOO_LATE, "reservation is")
                            )
                    except SchedulerError as error:
                        failure = error
        if failure:
            raise failure

    async def interruptions(self, since: datetime) -> list[NodeFailure]:
        return self._failures.since(since)

    async def hold(self, nodes: Sequence[str], label: str) -> set[str]:
        return await self._holds.hold(nodes, label) if nodes else set()

    async def reserve_until(self, nodes: Sequence[str], label: str, free_in: float) -> None:
        await self._holds.reserve_until(nodes, label, self._clock.to_real(free_in))

    async def release(self, nodes: Sequence[str], label: str) -> set[str]:
        return await self._holds.release(nodes, label) if nodes else set()

    async def stop(self, op: str, job: str, replica: str) -> None:
        """Mark the job and signal it. `advance_pending` requeues it once it has checkpointed."""
        scheduler_context = await self._read_context()
        found = (await read_jobs(self._commands, scheduler_context)).get(replica)
        if not (found and found.nodes and scheduler_context.wants_stopped(job, replica, op)):
            return
        if found.mark and (found.mark.is_sent or found.has_checkpointed):
            return
        if found.terms is None:
            raise SchedulerError(
                f"rollout will not stop job {replica}, which {found.fixed_because()}"
            )
        signal, wait = (found.terms.signal or "none").upper(), found.terms.wait
        now = int(time.time())
        due = None if wait is None else now + max(math.ceil(self._clock.to_real(wait)), 1)
        mark = StopMark(op, now, now if signal == "NONE" else due)
        # The mark goes first, so that a job that ends on the signal is never forgotten.
        await self._update(
            found, _admin_comment(found, mark), _comment_without_marker(found), "Requeue=1"
        )
        if signal != "NONE":
            to_script = ["--batch"] * signal.startswith("B:")
            named = f"--signal={signal.removeprefix('B:')}"
            await self._commands.run("scancel", *to_script, named, found.address)
        await self._update(
            found, _admin_comment(found, replace(mark, is_sent=True)), ignore=_TOO_LATE
        )
        self._old_nodes[replica], self._has_pending = found.nodes, True

    async def start(
        self,
        op: str,
        job: str,
        replica: str,
        pods: Sequence[str],
        nodes: Sequence[str],
        holder: str,
    ) -> None:
        """Move the nodes straight into a reservation for this job alone, and release the job.

        The nodes are never free in between, so no other job can take them.
        """
        async with self._holds.lock:
            cluster = await self._read()
            found, earlier = cluster.jobs.get(replica), cluster.starts.get(replica)
            if found is None or found.has_ended:
                raise StartRefusedError(f"Slurm no longer has job {replica}")
            if not found.is_waiting or (earlier and not found.mark):
                return
            _refuse_unless_free(cluster, found, nodes, holder)
            name = earlier.name if earlier else reservation_name(holder, Use.START, replica)
            if earlier is None:
                await self._holds.reserve(name, nodes, "OVERLAP", user=found.row["UserName"])
            elif earlier.nodes != set(nodes):
                await self._commands.run(
                    "scontrol", "update", f"ReservationName={name}", f"Nodes={','.join(nodes)}"
                )
            ours = [each for each in cluster.reservations if each.holder == holder]
            await self._holds.remove(set(nodes), ours)
            # Slurm delays a requeued job for as long as the old run's credential lasts.
            now = ["StartTime=now"] * self._old_nodes.pop(replica, frozenset(nodes)).isdisjoint(
                nodes
            )
            await self._update(found, f"Reservation={name}", _comment_without_marker(found), *now)
            await self._commands.run("scontrol", "release", found.address)
            await self._update(found, _admin_comment(found, None))

    async def _update(self, job: SlurmJob, *fields: str, ignore: Sequence[str] = ()) -> None:
        which = f"JobId={job.address}"
        await self._commands.run("scontrol", "update", which, *fields, ignore=ignore)


def _admin_comment(job: SlurmJob, mark: StopMark | None) -> str:
    """Return the scontrol argument that sets or removes our mark, and keeps the site's comment."""
    return "AdminComment=" + f"{job.site_comment} {mark or ''}".strip()


def _comment_without_marker(job: SlurmJob) -> str:
    return f"Comment={job.row['Comment'].replace(CHECKPOINTED, '').strip()}"


def _refuse_unless_free(
    cluster: _Cluster, job: SlurmJob, names: Sequence[str], holder: str
) -> None:
    allowed = nodes_within(job.constraints(cluster.reservations), cluster.nodes)
    holds, reserved = holds_of(cluster.nodes, cluster.reservations), reserved_label(holder)
    unfit = [
        name
        for name in names
        if (node := cluster.nodes.get(name)) is None
        or name not in allowed
        or node.is_down
        or node.is_busy
        or holds.get(name, reserved) != reserved
    ]
    if unfit:
        raise StartRefusedError(f"{some(unfit)} is busy, down, held, or not allowed for this job")


def _closed(cluster: _Cluster) -> dict[str, str]:
    """Map each node in one of our future reservations to that reservation's label.

    A reservation whose jobs have ended early is left out, so that it is made again.
    """
    closing = [r for r in cluster.reservations if r.use is Use.CLOSED and not r.is_active]
    ends: dict[str, float] = {}
    for job in cluster.jobs.values() if closing else ():
        for node in job.nodes:
            ends[node] = max(ends.get(node, 0.0), job.ends_at or 0.0)
    return {
        node: each.label or ""
        for each in closing
        if each.starts_at <= max(ends.get(node, 0.0) for node in each.nodes) + _SLACK
        for node in each.nodes
    }
