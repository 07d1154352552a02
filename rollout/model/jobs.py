"""Defines the jobs that run on the fleet, as a scheduler or a jobs file reports them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, PositiveInt, ValidationInfo, model_validator

from rollout.model.terms import Terms
from rollout.model.values import (
    IGNORE_UNKNOWN_KEYS,
    Duration,
    FileModel,
    Name,
    refuse_repeats,
    written,
)

# The assumed time from asking a replica to stop until its pods are free. It is used only to
# forecast and to price moves. A real rollout waits until the scheduler shows the stop.
CHECKPOINT_SECONDS = 60.0


# Whatever a job's owner called it: one odd name must not make the whole state unreadable.
AnyName = Annotated[str, Field(min_length=1)]


def _text_or_nothing(value: object, info: ValidationInfo) -> object:
    return value if isinstance(value, str) or info.context != IGNORE_UNKNOWN_KEYS else None


# Optional words for people. An `http` scheduler may already use the same key for something else.
Remark = Annotated[str | None, BeforeValidator(_text_or_nothing)]


class ReplicaState(StrEnum):
    RUNNING = "running"
    STOPPING = "stopping"
    STOPPED = "stopped"
    STARTING = "starting"


class Replica(FileModel):
    """Describes a part of a job that stops and starts as a whole."""

    name: AnyName
    uid: Remark = Field(default=None, exclude=True)  # tells it from a later one of the same name
    pods: list[Name] = Field(default_factory=list)
    nodes: list[AnyName] = Field(default_factory=list)
    gpus: PositiveInt | None = None
    state: ReplicaState = ReplicaState.RUNNING
    may_use: frozenset[str] | None = Field(default=None, exclude=True)  # nodes, if not all
    # Its nodes that run only a launcher or the like. They need not be in the inventory.
    without_gpus: frozenset[str] = Field(default=frozenset(), exclude=True)
    waits_because: Remark = None  # the scheduler's reason for not placing it after a start
    # How much of its job's `restart` has passed, once it is starting and has all its nodes.
    starting_for: Duration | None = Field(default=None, exclude=True)

    @model_validator(mode="after")
    def _runs_somewhere(self) -> Self:
        refuse_repeats(self.pods, "pod")
        if self.state is ReplicaState.RUNNING and not self.pods and not self.nodes:
            raise ValueError(f"the running replica {self.name!r} names no pods. List its `pods`.")
        return self


class Job(FileModel):
    """Describes a training job: its replicas, whether they can be moved, and what a move costs."""

    name: AnyName
    movable: bool = False
    fixed_because: str | None = None  # why it is not, as in "which ..."
    min_replicas: PositiveInt | None = None
    restart: Duration = written("10m")
    leave_stall: Duration = written("3m")
    join_stall: Duration = written("100s")
    ends_in: Duration | None = None
    owner: Remark = None  # a user or a namespace
    rule: Remark = None  # the site's rule that applies to it
    on_move: Remark = None  # what a move would do to it
    end_after: Duration | None = None  # it may be ended this long after its owner is told
    can_restart: bool = True  # False: no permission makes it movable, so it can only be ended
    cannot_end_because: Remark = Field(default=None, exclude=True)  # whatever anyone permits
    ready_to_end: bool = False  # its owner has agreed that it be ended when we need its nodes
    suggested_rule: Remark = None  # in YAML: a rule that would let a rollout have its nodes
    notice: Remark = None  # what we have written in its record
    replicas: Annotated[list[Replica], Field(min_length=1)]

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        refuse_repeats((replica.name for replica in self.replicas), "replica")
        if self.spare_replicas < 0:
            raise ValueError(f"min_replicas is over the {len(self.replicas)} replicas listed.")
        return self

    @property
    def pods(self) -> list[str]:
        return sorted({pod for replica in self.replicas for pod in replica.pods})

    @property
    def spare_replicas(self) -> int:
        """Return how many replicas the job can run without."""
        return len(self.replicas) - (self.min_replicas or len(self.replicas))


class UnknownNode(Job):
    """Stands for whatever may run on a node that the scheduler doesn't know. It has no owner."""


class Jobs(FileModel):
    jobs: list[Job]  # required: an empty file must not pass for an idle fleet

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        refuse_repeats((job.name for job in self.jobs), "job")
        return self


class MarkedStop(FileModel):
    """Describes a replica that carries our own mark of a stop, which no move accounts for."""

    job: AnyName
    replica: AnyName
    stop_op: str
    nodes: int | None = None  # that it needs, if the scheduler says


class Snapshot(Jobs):
    """Holds a scheduler's state at one moment.

    `jobs`, `holds` and `down` are required, so that a missing key isn't mistaken for an empty one.
    """

    holds: dict[str, str]
    down: set[str]
    closed: dict[str, str] = Field(default_factory=dict)  # only work that ends in time may start
    leaving: dict[str, list[str]] = Field(default_factory=dict)  # by node: what is being evicted
    nodes: set[str] | None = None  # all that it knows, where it says
    marked_stops: list[MarkedStop] = Field(default_factory=list)

    @cached_property
    def occupants(self) -> list[tuple[str, set[str], set[str]]]:
        """Return the job, pods and nodes of each replica that is not stopped."""
        return [
            (job.name, set(replica.pods), set(replica.nodes))
            for job in self.jobs
            for replica in job.replicas
            if replica.state is not ReplicaState.STOPPED
        ]

    @classmethod
    def of(cls, jobs: list[Job]) -> "Snapshot":
        return cls(jobs=jobs, holds={}, down=set())


@dataclass(frozen=True)
class Moving:
    """Identifies a move in progress, by the operation that stopped its replica."""

    stop_op: str
    is_placed: bool = False  # it has been given its new pods


@dataclass(frozen=True)
class SchedulerContext:
    """Holds what a scheduler needs from our database: job overrides and moves in progress."""

    overrides: Mapping[str, Terms] = field(default_factory=dict)  # by job
    moves: Mapping[tuple[str, str], Moving] = field(default_factory=dict)  # by job and replica
    # By job: the only replicas that its override is for, if its owner gave it.
    uids: Mapping[str, Collection[str]] = field(default_factory=dict)

    def wants_stopped(self, job: str, replica: str, op: str) -> bool:
        """Return whether this stop still applies. A late repeat must not stop a replica again."""
        return self.moves.get((job, replica)) == Moving(op)

    def terms_of(self, own: Terms | None, uid: str, names: Sequence[str]) -> Terms | None:
        """Merge a job's own terms with an operator's override.

        Return None if there is no override. The override only fills in what the job's owner has not
        set.
        """
        its = (name for name in names if uid in self.uids.get(name, [uid]))
        override = next(filter(None, map(self.overrides.get, its)), None)
        if override and own:
            said = {"signal": own.signal, "wait": own.wait} if own.signal else {}
            return own.model_copy(update={"signal": override.signal, "wait": override.wait} | said)
        return override


def holder_label(rollout_id: str) -> str:
    return f"rollout:{rollout_id}"


def is_our_label(label: str) -> bool:
    return label.startswith(holder_label(""))


def reserved_label(holder: str) -> str:
    """Return the label for a healthy node that we keep from queued jobs."""
    return f"{holder}/reserved"


def holder_of(label: str) -> str:
    return label.removesuffix(reserved_label(""))


def jobs_on(snapshot: Snapshot, pod: str, nodes: set[str]) -> list[str]:
    """Return the jobs that run anywhere in a pod, given the pod's name and all of its nodes."""
    return [job for job, pods, its in snapshot.occupants if pod in pods or nodes & its]


def jobs_that_may_be_on(
    snapshot: Snapshot, pod: str, nodes: set[str], drained: set[str]
) -> list[str]:
    """Return the jobs that may be running on these nodes of a pod.

    A replica that lists no nodes may be on any node of its pod that is up and not `drained`.
    """
    in_doubt = bool(nodes - drained - snapshot.down)
    return [
        job
        for job, pods, its in snapshot.occupants
        if (nodes & its if its else in_doubt and pod in pods)
    ]
