"""Builds the events about jobs that can't be moved, for a forecast and a real rollout alike."""

from rollout.model.jobs import Job
from rollout.model.notices import answer_command


def wanted_details(job: Job, pods: list[str]) -> dict[str, object]:
    """Return the fields of a `job_wanted` event."""
    about = {"job": job.name, "owner": job.owner, "pods": pods}
    return {**about, "end_after": job.end_after, "command": answer_command(job)}


def ending_details(job: Job, pods: list[str]) -> dict[str, object]:
    """Return the fields of a `job_ending` event."""
    allowed_by = "its owner" if job.ready_to_end else job.rule or "end_after"
    return {"job": job.name, "owner": job.owner, "pods": pods, "allowed_by": allowed_by}
