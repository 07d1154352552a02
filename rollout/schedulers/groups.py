"""Putting what a scheduler runs together as jobs of one or more replicas."""

from collections.abc import Iterable
from dataclasses import dataclass

from rollout.model.jobs import Job, Replica
from rollout.model.terms import Terms
from rollout.model.values import format_duration

_FAR_OFF = 3650 * 86_400.0


@dataclass
class Member:
    job: str
    replica: Replica
    terms: Terms | None  # None: it has not opted in
    fixed_because: str | None = None
    ends_in: float | None = None


def jobs_of(members: Iterable[Member]) -> list[Job]:
    groups: dict[str, list[Member]] = {}
    for member in members:
        groups.setdefault(member.job, []).append(member)
    return [_job(name, group) for name, group in groups.items()]


def _job(name: str, group: list[Member]) -> Job:
    """Where its replicas' terms differ, the most careful hold."""
    terms = [member.terms or Terms() for member in group]
    ends = [member.ends_in for member in group if member.ends_in is not None]
    fixed_because = next((m.fixed_because for m in group if m.fixed_because), None)
    return Job.model_validate(
        {
            "name": name,
            "movable": not fixed_because and all(member.terms for member in group),
            "fixed_because": fixed_because,
            "min_replicas": min(max(t.min_replicas or len(group) for t in terms), len(group)),
            "restart": format_duration(max(t.restart for t in terms)),
            "ends_in": format_duration(min(max(0, *ends), _FAR_OFF))
            if len(ends) == len(group)
            else None,
            "replicas": [member.replica for member in group],
        }
    )
