"""Words what a job's owner is told, and the commands that free a job's nodes."""

from datetime import datetime

from rollout.model.jobs import Job
from rollout.model.text import command, printable
from rollout.model.values import format_duration


def job_command(verb: str, job: str, *options: str) -> str:
    """Return a `rollout job` command that is safe to paste, whatever the job is called."""
    if job.startswith("-"):
        return command("job", verb, *options, "--", job)
    return command("job", verb, job, *options)


def can_only_be_ended(job: Job) -> bool:
    """Return whether no permission would get a job moved, given that it is in a rollout's way."""
    return job.movable or not job.can_restart


def answer_command(job: Job) -> str:
    """Return the command with which a job's owner lets a rollout have its nodes."""
    return job_command("ready", job.name, *["--end"] * can_only_be_ended(job))


def notice_line(rollout: str, job: Job, deadline: datetime | None) -> str:
    """Return the line for a job's own record."""
    terms = ""
    if deadline and job.end_after is not None:
        terms = (
            f", and may end it {format_duration(job.end_after)} after this notice, "
            f"not before {deadline:%Y-%m-%d %H:%M} UTC"
        )
    does = "ended" if can_only_be_ended(job) else "moved"
    return printable(
        f"rollout {rollout} wants the nodes of this job for a firmware upgrade{terms}. "
        f"Once it may be {does}, run: {answer_command(job)}"
    )


def is_written(line: str, job: Job) -> bool:
    """Return whether a job's record has this line.

    Only the first sentence is compared. A scheduler may shorten or escape the job's name after it.
    """
    return line.partition(". ")[0] + "." in (job.notice or "")
