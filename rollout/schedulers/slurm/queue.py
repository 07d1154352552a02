"""Read Slurm's jobs, and describe each as a replica."""

import math
import re
import time
from collections.abc import Collection, Set
from dataclasses import dataclass
from functools import cached_property

from rollout.clock import Clock
from rollout.model.jobs import MarkedStop, Replica, ReplicaState
from rollout.model.terms import Terms
from rollout.schedulers.groups import Member
from rollout.schedulers.slurm.commands import Commands, expand, instant, seconds_in
from rollout.schedulers.slurm.consent import NO_SIGNAL, Consent, SiteTerms
from rollout.schedulers.slurm.marks import AdminComment, StopMark
from rollout.schedulers.slurm.nodes import Node, Reservation, batches

CHECKPOINTED = "rollout:checkpointed"  # a job puts it in its own comment

_FIELDS = [
    *("JobID", "State", "Reason", "UserName", "Name", "QOS", "Account", "WCKey", "Partition"),
    *("NodeList", "NumNodes", "ReqNodes", "Feature", "Reservation", "Requeue", "BatchFlag"),
    *("HetJobID", "ArrayJobID", "ArrayTaskID", "RestartCnt", "PriorityLong", "Dependency"),
    *("SubmitTime", "StartTime", "EndTime", "TimeLimit", "AllocNodes", "Command"),
    *("StdOut", "StdErr", "Admin_Comment", "Comment"),
]
_ENDED = {"COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL", "BOOT_FAIL", "PREEMPTED"}
_ENDED |= {"DEADLINE", "OUT_OF_MEMORY", "REVOKED", "LAUNCH_FAILED"}
_WAITING = {"PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
_THROTTLED = "JobArrayTaskLimit"
_UNLIMITED = ("UNLIMITED", "365-00:00:00")

# Where a job may run: its partitions, its features, and the sets of nodes that it can't use.
Constraints = tuple[str, str, tuple[frozenset[str], ...]]


@dataclass
class SlurmJob:
    """This wraps one row of squeue. A job in an unknown state is assumed to occupy its nodes."""

    row: dict[str, str]
    site: SiteTerms
    excluded: str = ""
    own_signal: str | None = None  # its `--signal`, read only if its consent depends on that
    is_succeeded: bool = False  # it has exited, and a successor carries on its work
    queued_tasks: Set[str] = frozenset()  # Slurm's reasons for the tasks of its array that wait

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

    @cached_property
    def admin_comment(self) -> AdminComment:
        return AdminComment.parse(self.row["Admin_Comment"])

    @property
    def time_limit(self) -> float:
        """Return the job's own time limit in seconds, or infinity if there is none."""
        shortened = self.admin_comment.limit
        return seconds_in(shortened.limit if shortened else self.row["TimeLimit"]) or math.inf

    @property
    def is_running(self) -> bool:
        return self.row["State"] == "RUNNING"

    @property
    def is_waiting(self) -> bool:
        return self.row["State"] in _WAITING

    @property
    def has_ended(self) -> bool:
        return self.row["State"] in _ENDED

    @property
    def is_held(self) -> bool:
        return self.row["PriorityLong"] == "0"

    @property
    def nodes(self) -> frozenset[str]:
        return frozenset() if self.is_waiting or self.has_ended else expand(self.row["NodeList"])

    @property
    def started_at(self) -> float:
        return instant(self.row["StartTime"]) or 0.0

    @property
    def ends_at(self) -> float | None:
        if self.admin_comment.limit:
            return self.started_at + self.time_limit
        return None if self.row["TimeLimit"] in _UNLIMITED else instant(self.row["EndTime"])

    @cached_property
    def consent(self) -> Consent:
        return Consent(self.row, self.address, self.site, self.own_signal)

    @property
    def terms(self) -> Terms | None:
        return self.consent.terms

    @cached_property
    def name(self) -> str:
        """Return its job's name. A stopped replica keeps that even if its comment changes."""
        moved = (job for job, replica in self.site.context.moves if replica == self.id)
        group = self.terms and self.terms.group
        return next(moved, f"{self.row['UserName']}/{group}" if group else self.id)

    @property
    def is_moving(self) -> bool:
        return (self.name, self.id) in self.site.context.moves

    @property
    def marked_stop(self) -> MarkedStop | None:
        """Describe our stop of this job, if its mark is still in force and no move has it."""
        stop = self.admin_comment.stop
        if not stop or self.mark or self.has_ended or self.has_restarted_since(stop):
            return None
        nodes = int(wanted) if (wanted := self.row["NumNodes"]).isdecimal() else None
        return MarkedStop(job=self.name, replica=self.id, stop_op=stop.op, nodes=nodes)

    def has_restarted_since(self, stop: StopMark) -> bool:
        return self.is_running and self.started_at > stop.at

    @cached_property
    def mark(self) -> StopMark | None:
        """Return our mark, unless it is from another stop or the job has been restarted since."""
        stop = self.admin_comment.stop
        move = stop and self.site.context.moves.get((self.name, self.id))
        is_in_force = stop and move and move.stop_op == stop.op
        return stop if stop and is_in_force and not self.has_restarted_since(stop) else None

    @property
    def has_checkpointed(self) -> bool:
        return CHECKPOINTED in self.row["Comment"]

    def is_ready_to_requeue(self) -> bool:
        """Return whether a job that we are stopping has checkpointed, exited or run out of time.

        An exit after our signal is the job's checkpoint. One that had no signal simply finished.
        """
        state, mark = self.row["State"], self.mark
        if mark is None or self.is_succeeded:
            return False
        if state == "RUNNING":
            is_overdue = mark.is_sent and mark.due is not None and time.time() >= mark.due
            return self.has_checkpointed or is_overdue
        if state == "TIMEOUT":
            return self.admin_comment.limit is not None
        return state == "FAILED" or (state == "COMPLETED" and not mark.is_unannounced)

    def _cannot_restart_because(self) -> str | None:
        row = self.row
        obstacles = {
            "is not a batch job": row["BatchFlag"] == "0",
            "is a heterogeneous job": row["HetJobID"],
            "would lose its turn to a queued task of its array": _THROTTLED in self.queued_tasks,
            "has queued tasks in its array, so Slurm before 24.11 would repeat our signal": (
                self.queued_tasks and self.site.config.is_before("24.11")
            ),
            "names its nodes": row["ReqNodes"],
            "runs in a reservation": row["Reservation"] and not self.is_moving,
            "has a constraint that is not a plain list": re.search(r"[^\w.:&,-]", row["Feature"]),
        }
        return next((reason for reason, applies in obstacles.items() if applies), None)

    def fixed_because(self) -> str | None:
        """Say why it can't be moved, in words that follow "a job which", or return None."""
        consent = self.consent
        if because := consent.lacking or self._cannot_restart_because():
            return because
        if self.row["Requeue"] == "0" and not consent.is_overridden:
            return "was submitted with --no-requeue"
        if self.row["State"] in ("SUSPENDED", "STOPPED"):
            return "is suspended"
        return consent.limit_on_its_rule()

    def member(self, start: Reservation | None, clock: Clock) -> Member | None:
        """Describe the job as a replica, or return None if it has ended or is merely queued.

        `start` is the reservation that we made to start it, if there is one.
        """
        state, nodes = self._state(start, clock), self.nodes
        if state is None:
            return None
        is_unplaced = start is not None and self.is_waiting
        nodes = start.nodes if start and is_unplaced else nodes
        reason = self.row["Reason"]
        replica = Replica(
            name=self.id,
            uid=self.address,
            state=state,
            nodes=[] if state is ReplicaState.STOPPED else sorted(nodes),
            waits_because=f"Slurm's reason is {reason}" if is_unplaced and reason else None,
        )
        if state is ReplicaState.STARTING and self.nodes:
            replica.starting_for = max(clock.since(self.started_at), 0.0)
        member = Member(
            self.name,
            replica,
            self.terms or Terms() if self.is_moving else self.terms,
            None if self.is_moving else self.fixed_because(),
            clock.until(self.ends_at) if self.ends_at and self.nodes else None,
            owner=self.row["UserName"],
            rule=self.consent.rule,
            can_restart=not self._cannot_restart_because(),
            notice=self.admin_comment.notice,
            refuses_ending=bool(self.consent.not_yet_because()),
        )
        if member.fixed_because and member.end_after is None and not member.refuses_ending:
            lacks_only_consent = (
                member.can_restart and self.row["Requeue"] != "0" and not self.terms
            )
            member.suggested_rule = self.consent.suggested_rule(lacks_only_consent)
        return member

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
        is_fresh = self.terms is not None and clock.since(self.started_at) < self.terms.restart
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


async def read_jobs_on(
    commands: Commands, site: SiteTerms, nodes: Collection[str]
) -> dict[str, SlurmJob]:
    """Read the jobs that occupy these nodes, with only what their own rows say of them."""
    return {
        row["JobID"]: SlurmJob(row, site)
        for batch in batches(nodes)
        for row in await commands.table(
            ["squeue", "--all", "--states=all", f"--nodelist={batch}"], _FIELDS
        )
    }


async def read_jobs(commands: Commands, site: SiteTerms) -> dict[str, SlurmJob]:
    # Without --array, squeue may fold a task that we have stopped into its array's queued tasks.
    squeue = ["squeue", "--all", "--array"]
    rows = await commands.table([*squeue, "--states=all"], _FIELDS)
    jobs: dict[str, SlurmJob] = {}
    queued: dict[str, set[str]] = {}  # by array
    for row in rows:
        reasons = queued.setdefault(row["ArrayJobID"], set())
        if first := jobs.get(row["JobID"]):
            first.row["ArrayTaskID"] = ""  # tasks that have never run are one job, with one id
        else:
            jobs[row["JobID"]] = SlurmJob(row, site, queued_tasks=reasons)
        is_queued_task = row["ArrayTaskID"] and row["State"] == "PENDING"
        if is_queued_task and not jobs[row["JobID"]].is_moving:
            reasons.add(row["Reason"])
    # 22.05 has this field only in the short form.
    if any(job.terms or job.consent.lacking == NO_SIGNAL for job in jobs.values()):
        for line in (await commands.run(*squeue, "-h", "-o", "%A %x")).split("\n"):
            number, _, excluded = line.strip().partition(" ")
            if number in jobs:
                jobs[number].excluded = excluded
    return jobs
