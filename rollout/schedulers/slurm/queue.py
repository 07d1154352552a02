"""Read Slurm's jobs, and what their comments say about moving them."""

import math
import re
import time
from dataclasses import dataclass
from functools import cached_property

from rollout.clock import Clock
from rollout.model.jobs import MarkedStop, Replica, ReplicaState, SchedulerContext
from rollout.model.terms import OPT_IN, Terms, words_of
from rollout.schedulers.groups import Member
from rollout.schedulers.slurm.commands import Commands, expand, instant
from rollout.schedulers.slurm.nodes import Node, Reservation

CHECKPOINTED = "rollout:checkpointed"  # a job puts it in its own comment
# This matches a `StopMark` in a job's admin comment.
_STOP_MARK = re.compile(r" ?rollout:stop@([\w-]+)@(\d+)@(\d*)(@sent)?")

_FIELDS = ["JobID", "State", "UserName", "NodeList", "ReqNodes", "Feature", "Partition"]
_FIELDS += ["Reservation", "Requeue", "BatchFlag", "HetJobID", "RestartCnt", "StartTime"]
_FIELDS += [
    "EndTime",
    "TimeLimit",
    "Priority",
    "NumNodes",
    "ArrayJobID",
    "ArrayTaskID",
    "Admin_Comment",
    "Comment",
]
_ENDED = {"COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL", "BOOT_FAIL", "PREEMPTED"}
_ENDED |= {"DEADLINE", "OUT_OF_MEMORY", "REVOKED", "LAUNCH_FAILED"}
_WAITING = {"PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
_UNLIMITED = ("UNLIMITED", "365-00:00:00")

# Where a job may run: its partitions, its features, and the sets of nodes that it can't use.
Constraints = tuple[str, str, tuple[frozenset[str], ...]]


@dataclass(frozen=True)
class StopMark:
    """This records a stop in the job's admin comment, so that any worker can finish it.

    It holds its own deadline, since the job's terms may change during the stop.
    """

    op: str
    at: int  # when the stop began
    due: int | None  # when to requeue the job even if it has not checkpointed
    is_sent: bool = False  # the job has been signalled

    def __str__(self) -> str:
        return f"rollout:stop@{self.op}@{self.at}@{self.due or ''}" + "@sent" * self.is_sent


@dataclass
class SlurmJob:
    """This wraps one row of squeue. A job in an unknown state is assumed to occupy its nodes."""

    row: dict[str, str]
    scheduler_context: SchedulerContext
    excluded: str = ""

    @property
    def id(self) -> str:
        return self.row["JobID"]

    @property
    def address(self) -> str:
        """Return how to name just this job in a command.

        One task of an array has the array's own id, which to a command would mean every task.
        """
        task = self.row["ArrayTaskID"]
        return f"{self.row['ArrayJobID']}_{task}" if task.isdigit() else self.id

    @property
    def site_comment(self) -> str:
        """Return the admin comment without our mark."""
        return _STOP_MARK.sub("", self.row["Admin_Comment"])

    @property
    def time_limit(self) -> float:
        """Return the time limit in seconds, or infinity if there is none."""
        days, _, clock = self.row["TimeLimit"].rpartition("-")
        if not re.fullmatch(r"\d+(:\d+)+", clock):
            return math.inf
        parts = reversed([int(part) for part in clock.split(":")])
        return int(days or 0) * 86_400 + sum(
            n * unit for n, unit in zip(parts, (1, 60, 3600), strict=False)
        )

    @property
    def is_waiting(self) -> bool:
        return self.row["State"] in _WAITING

    @property
    def has_ended(self) -> bool:
        return self.row["State"] in _ENDED

    @property
    def nodes(self) -> frozenset[str]:
        return frozenset() if self.is_waiting or self.has_ended else expand(self.row["NodeList"])

    @property
    def ends_at(self) -> float | None:
        return None if self.row["TimeLimit"] in _UNLIMITED else instant(self.row["EndTime"])

    @cached_property
    def _terms(self) -> Terms | str | None:
        """Return its terms for being moved, what is wrong with them, or None if it has none."""
        comment, own, problem = self.row["Comment"], None, None
        if OPT_IN in re.split(r"[\s,;]+", comment):
            try:
                own = Terms.of(words_of(comment))
            except ValueError as error:
                problem = f"has a comment whose {error}"
        group = [f"{self.row['UserName']}/{own.group}"] if own and own.group else []
        if override := self.scheduler_context.terms_of(own, self.id, *group):
            return override
        # A signal kills a job that doesn't catch it, and a requeue without one loses its work.
        return "names no `signal=` in its comment" if own and not own.signal else own or problem

    @property
    def terms(self) -> Terms | None:
        return self._terms if isinstance(self._terms, Terms) else None

    @cached_property
    def name(self) -> str:
        """Return its job's name. A stopped replica keeps that even if its comment changes."""
        moved = (job for job, replica in self.scheduler_context.moves if replica == self.id)
        group = self.terms and self.terms.group
        return next(moved, f"{self.row['UserName']}/{group}" if group else self.id)

    @property
    def is_moving(self) -> bool:
        return (self.name, self.id) in self.scheduler_context.moves

    @property
    def marked_stop(self) -> MarkedStop | None:
        """Describe our stop of this job, if its mark is still in force and no move has it."""
        found = _STOP_MARK.search(self.row["Admin_Comment"])
        if not found or self.mark or self.has_ended or self._has_restarted_since(int(found[2])):
            return None
        nodes = int(wanted) if (wanted := self.row["NumNodes"]).isdecimal() else None
        return MarkedStop(job=self.name, replica=self.id, stop_op=found[1], nodes=nodes)

    def _has_restarted_since(self, time: int) -> bool:
        return self.row["State"] == "RUNNING" and (instant(self.row["StartTime"]) or 0) > time

    @cached_property
    def mark(self) -> StopMark | None:
        """Return our mark, unless it is from another stop or the job has been restarted since."""
        found = _STOP_MARK.search(self.row["Admin_Comment"])
        move = self.scheduler_context.moves.get((self.name, self.id))
        if not (found and move and move.stop_op == found[1]):
            return None
        if self._has_restarted_since(int(found[2])):
            return None
        return StopMark(found[1], int(found[2]), int(found[3] or 0) or None, bool(found[4]))

    @property
    def has_checkpointed(self) -> bool:
        return CHECKPOINTED in self.row["Comment"]

    def is_ready_to_requeue(self) -> bool:
        """Return whether a job that we are stopping has checkpointed, ended or run out of time.

        A job that exits on our signal is requeued too, unless it may simply have finished.
        """
        state, mark = self.row["State"], self.mark
        if mark is None or state not in ("RUNNING", "COMPLETED", "FAILED"):
            return False
        if self.has_checkpointed or state == "FAILED":
            return True
        if state == "COMPLETED":
            return mark.due is not None and mark.due > mark.at
        return mark.is_sent and mark.due is not None and time.time() >= mark.due

    def fixed_because(self) -> str | None:
        """Say why it can't be moved, in words that follow "a job which", or return None."""
        row = self.row
        if not isinstance(self._terms, Terms):
            return self._terms or f"has no `{OPT_IN}` in its comment"
        obstacles = {
            "is not a batch job": row["BatchFlag"] == "0",
            "is a heterogeneous job": row["HetJobID"],
            "was submitted with --no-requeue": row["Requeue"] == "0"
            and not self.scheduler_context.overrides.keys() & {self.id, self.name},
            "names its nodes": row["ReqNodes"],
            "runs in a reservation": row["Reservation"] and not self.is_moving,
            "has a constraint that is not a plain list": re.search(r"[^\w.:&,-]", row["Feature"]),
            "is suspended": row["State"] in ("SUSPENDED", "STOPPED"),
        }
        return next((reason for reason, applies in obstacles.items() if applies), None)

    def member(self, start: Reservation | None, clock: Clock) -> Member | None:
        """Describe the job as a replica, or return None if it has ended or is merely queued.

        `start` is the reservation that we made to start it, if there is one.
        """
        state, nodes = self._state(start, clock), self.nodes
        if state is None:
            return None
        nodes = start.nodes if start and self.is_waiting else nodes
        replica = Replica(
            name=self.id, state=state, nodes=[] if state is ReplicaState.STOPPED else sorted(nodes)
        )
        ends_in = clock.until(self.ends_at) if self.ends_at and self.nodes else None
        if self.is_moving:
            return Member(self.name, replica, self.terms or Terms(), None, ends_in)
        return Member(self.name, replica, self.terms, self.fixed_because(), ends_in)

    def _state(self, start: Reservation | None, clock: Clock) -> ReplicaState | None:
        if self.has_ended:
            return ReplicaState.STOPPING if self.is_ready_to_requeue() else None
        if self.mark and (self.mark.is_sent or self.has_checkpointed or self.is_waiting):
            return ReplicaState.STOPPED if self.is_waiting else ReplicaState.STOPPING
        if start or self.row["State"] == "CONFIGURING":
            return ReplicaState.STARTING
        if not self.nodes:
            return ReplicaState.STOPPED if self.is_moving or self.name != self.id else None
        if self.row["State"] == "COMPLETING":
            return ReplicaState.STOPPING
        # Slurm can't tell when a job is training again, so the job's `restart` time is trusted.
        age = clock.since(instant(self.row["StartTime"]) or 0)
        is_fresh = self.terms is not None and age < self.terms.restart
        return ReplicaState.STARTING if is_fresh else ReplicaState.RUNNING

    def constraints(self, reservations: list[Reservation]) -> Constraints:
        """Return the limits on where the job may run.

        Other people's future reservations count if a fresh start would run into them.
        """
        until = time.time() + self.time_limit
        ahead = [
            r.nodes for r in reservations if not (r.holder or r.is_active) and r.starts_at < until
        ]
        return self.row["Partition"], self.row["Feature"], (expand(self.excluded), *ahead)


def nodes_within(constraints: Constraints, nodes: dict[str, Node]) -> frozenset[str]:
    """Return the nodes that meet a job's constraints."""
    partitions, features = (
        set(constraints[0].split(",")),
        set(re.findall(r"[^&,]+", constraints[1])),
    )
    return frozenset(
        name
        for name, node in nodes.items()
        if node.partitions & partitions
        and (not features or features <= set(node.features.split(",")))
    ).difference(*constraints[2])


async def read_jobs(commands: Commands, scheduler_context: SchedulerContext) -> dict[str, SlurmJob]:
    rows = await commands.table(["squeue", "--all", "--states=all"], _FIELDS)
    jobs = {row["JobID"]: SlurmJob(row, scheduler_context) for row in rows}
    if any(job.terms for job in jobs.values()):  # 22.05 has this field only in the short form
        for line in (await commands.run("squeue", "--all", "-h", "-o", "%A %x")).split("\n"):
            number, _, excluded = line.strip().partition(" ")
            if number in jobs:
                jobs[number].excluded = excluded
    return jobs
