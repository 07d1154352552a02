"""Find the jobs that follow a job: its dependents, and the next links of its singleton chain."""

import re
from collections.abc import Iterable

from rollout.schedulers.slurm.commands import expand, instant
from rollout.schedulers.slurm.queue import SlurmJob


def conditions_of(job: SlurmJob) -> list[str]:
    """Return what a job still waits for, in the form that `scontrol update` takes.

    All of them must be met. Alternatives, which are joined by `?`, count as one.
    """
    return re.findall(r"[^,]+", re.sub(r"\(\w+\)|_\*", "", job.row["Dependency"]))


def can_never_start(job: SlurmJob) -> bool:
    return "(failed)" in job.row["Dependency"] and "?" not in job.row["Dependency"]


def _has_same_name(one: SlurmJob, other: SlurmJob) -> bool:
    return all(one.row[key] == other.row[key] for key in ("UserName", "Name"))


def waits_for(queued: SlurmJob, conditions: str, job: SlurmJob) -> bool:
    """Return whether a job's exit might meet one of these conditions of a queued job."""
    if "singleton" in conditions and _has_same_name(job, queued):
        return True
    names = {job.id, job.address, job.row["ArrayJobID"]}
    return not names.isdisjoint(re.findall(r":([\d_]+)", conditions))


def followers_to_hold(job: SlurmJob, jobs: Iterable[SlurmJob]) -> list[SlurmJob]:
    """List the queued jobs that Slurm might start once this job exits."""
    return [
        each
        for each in jobs
        if each.is_waiting and (each.admin_comment.follows or not each.is_held)
        if waits_for(each, each.row["Dependency"], job) and not can_never_start(each)
    ]


def later_namesakes(job: SlurmJob, others: Iterable[SlurmJob], since: int) -> list[SlurmJob]:
    """List the jobs of the same user and name that have been submitted or started since then."""
    return [
        other
        for other in others
        if other is not job
        and _has_same_name(job, other)
        and not (other.has_ended or other.admin_comment.follows or other.is_moving)
        and (_submitted_at(other) if other.is_waiting else other.started_at) >= since
    ]


def was_submitted_by(job: SlurmJob, other: SlurmJob, since: int) -> bool:
    """Return whether `other` was submitted from one of this job's nodes since then."""
    host = other.row["AllocNodes"]
    return _submitted_at(other) >= since and host in expand(job.row["NodeList"])


def _submitted_at(job: SlurmJob) -> float:
    return instant(job.row["SubmitTime"]) or 0.0
