"""Stop a job in the way that it expects, so that it saves, and is requeued and held.

The job may confirm its checkpoint, requeue itself, or just exit. Meanwhile the jobs that follow it
are held, since its exit would start them.
"""

import math
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any

from rollout.clock import Clock
from rollout.model.terms import Terms
from rollout.model.values import format_duration
from rollout.schedulers.base import SchedulerError
from rollout.schedulers.slurm.chains import (
    can_never_start,
    conditions_of,
    followers_to_hold,
    waits_for,
)
from rollout.schedulers.slurm.commands import Commands
from rollout.schedulers.slurm.marks import LimitMark, StopMark
from rollout.schedulers.slurm.queue import CHECKPOINTED, SlurmJob
from rollout.schedulers.slurm.submissions import Submission

PendingAction = Callable[[], Awaitable[object]]

# Slurm says these when a job has ended or moved on since we read it.
TOO_LATE = ("Invalid job id", "already finished", "already completing", "pending execution")
# Real seconds. Slurm looks for jobs near their end every 30 s, and sends each its own signal. A
# job's end is brought this near, which is the default lead of `--signal`, for one such look.
_NEAR_END, _ONE_LOOK = 60, 32
# Real seconds. With a shorter `wait` there is no time for that look and a checkpoint after it.
_SHORTEST_WAIT_TO_ASK = 45
_LOG_SUFFIX = re.compile(r"\.restart\d+$")


class Stops:
    def __init__(self, commands: Commands, clock: Clock) -> None:
        self._commands, self._clock = commands, clock

    def _asks_slurm(self, job: SlurmJob, terms: Terms, submission: Submission) -> bool:
        """Return whether the job may have a `--signal` that only Slurm itself knows."""
        if _signal(job, terms, submission) or submission.is_complete or terms.wait is None:
            return False
        has_time = job.ends_at is not None and job.ends_at > time.time() + 2 * _NEAR_END
        return has_time and self._clock.to_real(terms.wait) >= _SHORTEST_WAIT_TO_ASK

    def describe(self, job: SlurmJob, terms: Terms, submission: Submission) -> str:
        """Say what a move would do to a job, in words that follow "A rollout"."""
        signal = _signal(job, terms, submission) or "TERM"
        if self._asks_slurm(job, terms, submission):
            signal = "its own --signal if it has one, and then TERM"
        wait = (
            "until it has saved" if terms.wait is None else f"up to {format_duration(terms.wait)}"
        )
        stop = f"sends {signal}, waits {wait}, and requeues it"
        if signal == "NONE":
            stop = "requeues it with no warning"
        if not (logs := logs_to_keep(job, submission)):
            return stop
        if "StdErr" in logs and job.site.config.is_before("23"):
            return f"{stop}; its log goes on in a new file, but Slurm truncates its error log"
        return f"{stop}; its log is kept, and goes on in a new file"

    async def begin(
        self, op: str, job: SlurmJob, terms: Terms, submission: Submission, jobs: list[SlurmJob]
    ) -> None:
        """Mark the job and signal it. Its `pending` actions do the rest."""
        now, signal = int(time.time()), _signal(job, terms, submission)
        wait = None if terms.wait is None else max(math.ceil(self._clock.to_real(terms.wait)), 1)
        was_held = job.admin_comment.stop is not None and job.admin_comment.stop.is_held
        due = now if signal == "NONE" else wait and now + wait
        mark, limit = StopMark(op, now, due, is_held=was_held or not job.is_held), None
        if wait and self._asks_slurm(job, terms, submission):
            mark = replace(mark, term_at=now + (_ONE_LOOK + wait) // 2)
            limit = LimitMark(now + _ONE_LOOK, job.row["TimeLimit"])
        # The mark goes first, so that a job that ends on the signal is never forgotten.
        fields = (comment_without_marker(job), "Requeue=1")
        await self.update(job, *fields, stop=mark, limit=job.admin_comment.limit or limit)
        # A running job that is held runs on, and stays in the queue if it requeues itself.
        await self._commands.run("scontrol", "hold", job.address, ignore=TOO_LATE)
        for follower in followers_to_hold(job, jobs):
            await self._hold_follower(follower, job)
        if limit:
            await self.update(job, f"EndTime=now+{_NEAR_END}", ignore=TOO_LATE)
        elif signal is None:
            await self._terminate(job)
        elif signal != "NONE":
            to_script, name = ["--batch"] * signal.startswith("B:"), signal.removeprefix("B:")
            await self._send(job, name, *to_script)
        await self.update(job, ignore=TOO_LATE, stop=replace(mark, is_sent=True))

    async def _terminate(self, job: SlurmJob) -> None:
        """Send TERM to the job's steps, as preemption does, or to its script if it has none."""
        steps = await self._commands.run("squeue", "--steps", "-h", "-o", "%i", "-j", job.address)
        to_all = [] if re.search(r"\.\d+\s*$", steps, re.M) else ["--full"]
        await self._send(job, "TERM", *to_all)

    async def _send(self, job: SlurmJob, signal: str, *options: str) -> None:
        # Without --ctld, scancel signals a task again and again while its array has queued tasks.
        once = ["--ctld"] * (job.address != job.id)
        await self._commands.run("scancel", *once, *options, f"--signal={signal}", job.address)

    def pending(
        self, job: SlurmJob, jobs: list[SlurmJob], exiting: list[SlurmJob]
    ) -> list[PendingAction]:
        """List what is now due for a job that has any mark of ours, in order.

        `exiting` are the jobs for which `may_exit` holds.
        """
        marks, mark, now = job.admin_comment, job.mark, time.time()
        actions: list[PendingAction] = []
        scontrol = partial(self._commands.run, "scontrol", ignore=TOO_LATE)
        is_live = job.is_running or job.is_waiting
        if (
            marks.limit
            and is_live
            and (now >= marks.limit.restore_at or job.is_waiting or not mark)
        ):
            restore = f"TimeLimit={marks.limit.limit}"
            actions.append(partial(self.update, job, restore, ignore=TOO_LATE, limit=None))
        taken = marks.follows
        if taken and job.is_waiting and not any(waits_for(job, taken, each) for each in exiting):
            actions.append(partial(self._release_follower, job))
        if may_exit(job):
            held = followers_to_hold(job, jobs)
            actions += [partial(self._hold_follower, follower, job) for follower in held]
        if job.is_ready_to_requeue():
            actions.append(partial(scontrol, "requeuehold", job.address))
        elif mark and mark.term_at and job.is_running and now >= mark.term_at:
            actions.append(partial(self._terminate, job))
            sent = replace(mark, term_at=None)
            actions.append(partial(self.update, job, ignore=TOO_LATE, stop=sent))
        elif marks.stop and marks.stop.is_held and job.is_running and not mark:
            # We have given up on this stop, so a later requeue must not leave the job held.
            actions.append(partial(scontrol, "release", job.address))
            lifted = replace(marks.stop, is_held=False)
            actions.append(partial(self.update, job, ignore=TOO_LATE, stop=lifted))
        return actions

    async def _hold_follower(self, follower: SlurmJob, job: SlurmJob) -> None:
        """Hold a follower, and take off its conditions on a job, which Slurm tests even then.

        Its other conditions stay, since Slurm may meet one and forget that job meanwhile.
        """
        conditions = conditions_of(follower)
        on_job = [each for each in conditions if waits_for(follower, each, job)]
        rest = ",".join(each for each in conditions if each not in on_job)
        fields, mark = ("Priority=0", f"Dependency={rest}"), _with_those_taken(follower, on_job)
        await self.update(follower, *fields, ignore=TOO_LATE, follows=mark)
        follower.row["Dependency"] = rest

    async def _release_follower(self, job: SlurmJob) -> None:
        dependency = _with_those_taken(job, conditions_of(job))
        try:
            if not can_never_start(job):
                await self.update(job, f"Dependency={dependency}")
        except SchedulerError as error:
            if "dependency problem" not in str(error):
                raise
            notice = f"left held, since Slurm no longer accepts its dependency {dependency}"
            await self.update(job, follows=None, notice=notice)
        else:
            await self._commands.run("scontrol", "release", job.address, ignore=TOO_LATE)
            await self.update(job, ignore=TOO_LATE, follows=None)

    async def update(
        self, job: SlurmJob, *fields: str, ignore: tuple[str, ...] = (), **marks: Any
    ) -> None:
        """Change a job's fields, and these parts of its admin comment, in one command."""
        comment = replace(job.admin_comment, **marks)
        fields += (f"AdminComment={comment}",) * bool(marks)
        await self._commands.run(
            "scontrol", "update", f"JobId={job.address}", *fields, ignore=ignore
        )
        job.admin_comment = comment

    async def keep_logs(self, job: SlurmJob, submission: Submission) -> None:
        """Point a requeued job at new log files, if Slurm would truncate its old ones."""
        for field in logs_to_keep(job, submission):
            path = f"{_LOG_SUFFIX.sub('', job.row[field])}.restart{job.row['RestartCnt']}"
            await self.update(job, f"{field}={path}", ignore=("not supported",))


def logs_to_keep(job: SlurmJob, submission: Submission) -> list[str]:
    """Return the fields that name a log which a restart of the job would truncate."""
    appends, row = submission.appends, job.row
    if job.site.config.is_on("JobFileAppend") if appends is None else appends:
        return []
    # 22.05 shows the output file as StdErr too when the job has not named one.
    has_one = row["StdErr"] == row["StdOut"] and job.site.config.is_before("23")
    fields = ["StdOut"] if has_one else ["StdOut", "StdErr"]
    return [field for field in fields if row[field] and not row[field].startswith("/dev/")]


def comment_without_marker(job: SlurmJob) -> str:
    """Return the scontrol argument that takes an old confirmation out of the job's comment."""
    return f"Comment={job.row['Comment'].replace(CHECKPOINTED, '').strip()}"


def _signal(job: SlurmJob, terms: Terms, submission: Submission) -> str | None:
    """Return the signal to send, if any is named. The job's own `--signal` wins over a rule's."""
    is_the_rules = job.consent.has_rules_signal
    signal = (
        submission.signal or terms.signal if is_the_rules else terms.signal or submission.signal
    )
    return signal and signal.upper()


def may_exit(job: SlurmJob) -> bool:
    """Return whether we are stopping this job, and it is not yet safely back in the queue."""
    if job.mark is None or job.is_waiting:
        return False
    return job.is_ready_to_requeue() or not job.has_ended


def _with_those_taken(follower: SlurmJob, conditions: list[str]) -> str:
    """Join conditions to those that we have taken off a follower."""
    taken = (follower.admin_comment.follows or "").split(",")
    return ",".join(dict.fromkeys(filter(None, (*taken, *conditions))))
