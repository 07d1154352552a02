"""Documents about the site as a whole: halts, jobs, schedules, interruptions and health."""

from pydantic import Field

from rollout.model.documents.base import Document, Timestamp
from rollout.model.jobs import Job


class HaltState(Document):
    halted: bool
    reason: str | None
    was_halted: bool = Field(exclude=True)  # before this call
    warning: str | None = Field(default=None, exclude_if=lambda warning: warning is None)


class ScheduledJob(Job):
    """One of the scheduler's jobs."""

    override: str | None = None  # who allowed it to be moved or ended, why, and until when


class JobOverride(Document):
    job: str
    override: str | None
    warning: str | None = Field(default=None, exclude_if=lambda warning: warning is None)


class Schedule(Document):
    name: str
    cron: str
    timezone: str
    window: str
    selectors: list[str]
    converge: bool = False  # otherwise it runs canary waves
    move_target: bool = False
    canary_pods: list[str]
    last_run_at: Timestamp | None
    last_outcome: str | None
    last_rollout: str | None
    paused: bool | None  # None: Temporal has lost it
    running: bool
    next_runs: list[Timestamp]
    trouble: str | None = Field(default=None, exclude_if=lambda trouble: trouble is None)


class Triggered(Document):
    began: bool  # False: the schedule's last rollout is still under way
    rollout: str | None  # the one to follow, if it is known yet


class RecordedInterruption(Document):
    id: str
    time: Timestamp
    pod: str
    source: str


class InterruptionsImported(Document):
    imported: int
    known: int
    warnings: list[str] = Field(default_factory=list, exclude_if=lambda warnings: not warnings)


class LoggedCommand(Document):
    at: Timestamp
    by: str
    command: str
    subject: str
    reason: str | None


class Check(Document):
    check: str
    ok: bool
    detail: str


class Health(Document):
    ok: bool
    checks: list[Check]


class Recovery(Document):
    """What `recover` has found, and takes over."""

    out_of_date: str | None  # the evidence that the database was restored
    # These seven were ordered after the backup, and are ordered again.
    halt: str | None
    bans: dict[str, str]
    aborts: list[str]
    exclusions: list[str]  # of devices
    handoffs: list[str]  # of pods
    pins: list[str]  # each one's selectors
    freezes: list[str]
    # These two give the bundles that each is finished with.
    pods: dict[str, list[str]]
    trays: dict[str, list[str]]
    powered_off: list[str]  # under our holds
    reserved: list[str]  # nodes
    replicas: list[str]  # that are started again
    assumed: list[str]  # those of them that no record shows we stopped
    left: list[str]  # what a person must see to
    rollouts: list[str] = Field(default_factory=list)  # that do the work
