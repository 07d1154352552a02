"""Group what a scheduler runs into jobs of one or more replicas."""

from collections.abc import Iterable
from dataclasses import dataclass

from rollout.model.jobs import Job, Replica
from rollout.model.rules import MatchedRule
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
    # These seven are as in `Job`.
    owner: str | None = None
    rule: MatchedRule | None = None
    on_move: str | None = None
    can_restart: bool = True
    suggested_rule: str | None = None
    notice: str | None = None
    cannot_end_because: str | None = None
    refuses_ending: bool = False  # its own words, or a promise to it, win over `end_after`

    @property
    def end_after(self) -> float | None:
        may_end = not (self.refuses_ending or self.cannot_end_because)
        return self.rule.rule.end_after if self.rule and may_end else None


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
    notices = [member.end_after for member in group if member.end_after is not None]
    # The replica that is in the way, if one is, speaks for the job.
    first = next((member for member in group if member.fixed_because), group[0])
    return Job.model_validate(
        {
            "name": name,
            "movable": not first.fixed_because and all(member.terms for member in group),
            "fixed_because": first.fixed_because,
            "min_replicas": min(max(t.min_replicas or len(group) for t in terms), len(group)),
            "restart": format_duration(max(t.restart for t in terms)),
            "ends_in": format_duration(min(max(0, *ends), _LATEST_END))
            if len(ends) == len(group)
            else None,
            "owner": first.owner,
            "rule": first.rule and str(first.rule),
            "on_move": first.on_move,
            "end_after": format_duration(max(notices)) if len(notices) == len(group) else None,
            "can_restart": all(member.can_restart for member in group),
            "suggested_rule": first.suggested_rule,
            "notice": first.notice,
            "cannot_end_because": next(filter(None, (m.cannot_end_because for m in group)), None),
            "replicas": [member.replica for member in group],
        }
    )
