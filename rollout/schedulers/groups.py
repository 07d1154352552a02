"""Group what a scheduler runs into jobs of one or more replicas."""

from collections.abc import Iterable
from dataclasses import dataclass

from rollout.model.jobs import Job, Replica
from rollout.model.terms import Terms
from rollout.model.values import format_duration

# Later end times are cut to ten years, which for planning is as good as never.
_LATEST_END = 3650 * 86_400.0


@dataclass
class Member:
    """A member is one replica, with the name of its job and its terms for being moved."""

    job: str
    replica: Replica
    terms: Terms | None  # None: it has not opted in
    fixed_because: str | None = None  # why it can't be moved; completes "a job which ..."
    ends_in: float | None = None


def jobs_of(members: Iterable[Member]) -> list[Job]:
    """Group members into jobs by their job's name."""
    groups: dict[str, list[Member]] = {}
    for member in members:
        groups.setdefault(member.job, []).append(member)
    return [_job(name, group) for name, group in groups.items()]


def _job(name: str, group: list[Member]) -> Job:
    """Build one job. Where its replicas' terms differ, the most cautious ones apply."""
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
            "ends_in": format_duration(min(max(0, *ends), _LATEST_END))
            if len(ends) == len(group)
            else None,
            "replicas": [member.replica for member in group],
        }
    )
