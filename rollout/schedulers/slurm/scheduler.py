"""Implement the scheduler interface for Slurm."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial

from rollout.clock import Clock
from rollout.files.site import SchedulerSettings
from rollout.model.documents.site import Check
from rollout.model.interruptions import NodeFailure
from rollout.model.jobs import Replica, Snapshot, reserved_label
from rollout.model.text import some
from rollout.schedulers.base import ReadContext, Scheduler, SchedulerError, StartRefusedError
from rollout.schedulers.groups import Member, jobs_of
from rollout.schedulers.slurm.checks import check_config, check_reservations
from rollout.schedulers.slurm.commands import Commands
from rollout.schedulers.slurm.failures import Failures
from rollout.schedulers.slurm.holds import Holds
from rollout.schedulers.slurm.nodes import (
    Node,
    Reservation,
    Use,
    holds_of,
    read_blocks,
    reservation_name,
)
from rollout.schedulers.slurm.queue import Constraints, SlurmJob, nodes_within
from rollout.schedulers.slurm.reader import JobReader
from rollout.schedulers.slurm.stops import (
    TOO_LATE,
    PendingAction,
    Stops,
    comment_without_marker,
    may_exit,
)

# Real seconds by which our reservation may start after its pod's last job ends. Beyond this it is
# made again. Less would remake it needlessly, and more would leave the pod idle.
_SLACK = 60.0
# More commands at once would list jobs sooner, but load the controller more.
_AT_ONCE = 8


@dataclass
class _Cluster:
    nodes: dict[str, Node]
    reservations: list[Reservation]
    jobs: dict[str, SlurmJob]
    blocks: list[frozenset[str]] = field(default_factory=list)  # read only if a node is blocked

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
        self._rules = settings.rules
        self._reader = JobReader(self._commands, settings.rules, read_context)
        self._stops = Stops(self._commands, clock)
        self._failures = Failures()
        self._old_nodes: dict[str, frozenset[str]] = {}
        self._has_pending = False

    async def _read(self, names: Sequence[str] | None = None) -> _Cluster:
        """Read every job and reservation, and these nodes or else all.

        Jobs come last, so one placed just before a hold is seen with it.
        """
        nodes, reservations = await self._holds.read(names)
        cluster = _Cluster(nodes, reservations, await self._reader.jobs())
        if any("blocked" in node.flags for node in nodes.values()):
            cluster.blocks = await read_blocks(self._commands)
        return cluster

    async def state(self) -> Snapshot:
        cluster = await self._read()
        self._failures.observe(cluster.jobs, cluster.nodes)
        self._has_pending = bool(self._pending_actions(cluster))
        return self._snapshot(cluster)

    async def state_of(self, pods: Sequence[str], nodes: Sequence[str]) -> Snapshot:
        found, reservations = await self._holds.read(nodes)
        if any(each.use is Use.START and not each.nodes.isdisjoint(found) for each in reservations):
            jobs = await self._reader.jobs()  # the job that they are for may still be in the queue
        else:
            jobs = await self._reader.jobs_on(found)
        return self._snapshot(_Cluster(found, reservations, jobs))

    def _snapshot(self, cluster: _Cluster) -> Snapshot:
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
        _add_blocked_nodes(members, cluster)
        listed = {node for member in members for node in member.replica.nodes}
        if unseen := [n for n, node in cluster.nodes.items() if node.is_busy and n not in listed]:
            replica = Replica(name="unlisted", nodes=unseen)
            members.append(
                Member("other work", replica, None, "squeue does not show us", can_restart=False)
            )
        return members

    def _pending_actions(self, cluster: _Cluster) -> list[list[PendingAction]]:
        """List what is still due: the steps of stops, and used reservations to delete.

        The actions in one list depend on each other, and the lists don't.
        """
        scontrol = partial(self._commands.run, "scontrol", ignore=(*TOO_LATE, "reservation is"))
        lists, starts = [], cluster.starts
        jobs = list(cluster.jobs.values())
        marked = [job for job in jobs if "rollout:" in job.row["Admin_Comment"]]
        exiting = [job for job in marked if may_exit(job)]
        for job in marked:
            lists.append(self._stops.pending(job, jobs, exiting))
            if job.mark and job.is_waiting and not job.is_held and job.id not in starts:
                lists.append([partial(scontrol, "hold", job.address)])
        for number, start in starts.items():
            its, actions = cluster.jobs.get(number), list[PendingAction]()
            if not (its and its.is_waiting and its.is_moving):
                # A job that is left in the reservation could never run anywhere else.
                if its and not its.has_ended and its.row["Reservation"] == start.name:
                    actions.append(
                        partial(scontrol, "update", f"JobId={its.address}", "Reservation=")
                    )
                lists.append(
                    [*actions, partial(scontrol, "delete", f"ReservationName={start.name}")]
                )
        return [actions for actions in lists if actions]

    async def advance_pending(self) -> None:
        """Run the pending actions. All are tried, so one job's failure doesn't hold up another."""
        failure = None
        if self._has_pending:
            async with self._holds.lock:
                for actions in self._pending_actions(await self._read(names=())):
                    try:
                        for action in actions:
                            await action()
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
        async with self._holds.lock:
            jobs = await self._reader.jobs()
            found = jobs.get(replica)
            if not (found and found.nodes and found.site.context.wants_stopped(job, replica, op)):
                return
            if found.mark and (found.mark.is_sent or found.has_checkpointed):
                return
            if found.terms is None:
                raise SchedulerError(
                    f"rollout will not stop job {replica}, which {found.fixed_because()}"
                )
            submission = await self._reader.submission(found)
            await self._stops.begin(op, found, found.terms, submission, list(jobs.values()))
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
            cluster = await self._read(nodes)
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
            limit = [f"TimeLimit={mark.limit}" for mark in [found.admin_comment.limit] if mark]
            await self._stops.keep_logs(found, await self._reader.submission(found))
            fields = (f"Reservation={name}", comment_without_marker(found), *now, *limit)
            await self._stops.update(found, *fields)
            await self._commands.run("scontrol", "release", found.address)
            await self._stops.update(found, stop=None, limit=None)

    async def _replicas_of(self, job: str) -> list[SlurmJob]:
        jobs = (await self._reader.jobs()).values()
        return [each for each in jobs if each.name == job and not each.has_ended]

    async def tell_owner(self, job: str, notice: str) -> None:
        """Write the notice in the job's admin comment, which `scontrol show job` shows."""
        async with self._holds.lock:
            for each in await self._replicas_of(job):
                if each.admin_comment.notice != (notice or None):
                    await self._stops.update(each, ignore=TOO_LATE, notice=notice or None)

    async def end(self, job: str) -> None:
        """Cancel the job. Slurm sends it TERM, and KILL after `KillWait`."""
        for each in await self._replicas_of(job):
            if each.nodes:
                await self._commands.run("scancel", each.address, ignore=TOO_LATE)

    async def describe_moves(self, jobs: Sequence[str]) -> dict[str, str]:
        if not jobs:
            return {}
        wanted, described, slots = set(jobs), dict[str, str](), asyncio.Semaphore(_AT_ONCE)

        async def describe(job: SlurmJob) -> None:
            async with slots:
                with suppress(SchedulerError):  # it may have just ended
                    if job.terms:
                        submission = await self._reader.submission(job)
                        described[job.name] = self._stops.describe(job, job.terms, submission)

        found = (await self._reader.jobs()).values()
        await asyncio.gather(*(describe(job) for job in found if job.nodes and job.name in wanted))
        return described

    async def check_settings(self, nodes: Sequence[str]) -> list[Check]:
        checks = [check_config(await self._reader.config(), self._rules)]
        known = (await self._holds.read())[0]
        if node := next((name for name in nodes if name in known), None):
            checks.append(await check_reservations(self._holds, node))
        return checks


def _add_blocked_nodes(members: list[Member], cluster: _Cluster) -> None:
    """Count the idle nodes that `--exclusive=topo` blocks as those of the job on their block."""
    on = {n: member.replica for member in members for n in member.replica.nodes if cluster.blocks}
    for block in cluster.blocks:
        if replica := next((on[node] for node in sorted(block) if node in on), None):
            idle = (block - on.keys()) & cluster.nodes.keys()
            blocked = {name for name in idle if "blocked" in cluster.nodes[name].flags}
            replica.nodes = sorted({*replica.nodes, *blocked})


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
