"""Works out when a job that can't be moved will be gone: by itself, or because we end it."""

import math
from dataclasses import dataclass

from rollout.model.jobs import CHECKPOINT_SECONDS, Job
from rollout.model.values import format_duration
from rollout.planning.decide.context import DecisionContext
from rollout.planning.decide.move_groups import MoveGroup, Placed, ends_in
from rollout.planning.state import PodView

# A job that outlives a request to end it is asked again, a few times. After that it is waited for
# like any other, so that its pods don't stay closed behind a request that will never work.
END_AGAIN_AFTER, MOST_END_REQUESTS = 900.0, 4


@dataclass
class Ending:
    """Holds the jobs that share pods, so that ending any is of use only if all of them go."""

    jobs: list[Job]
    pods: list[PodView]  # the due ones
    due_in: float
    obstacle: str | None  # why the pods could not be taken anyway


class JobEnds:
    """Answers how long each job will stay, for the length of one decision."""

    def __init__(self, context: DecisionContext) -> None:
        self._context = context
        self._endings: dict[str, Ending] = {}

    def deadline_in(self, job: Job) -> float:
        """Return how long until we are allowed to end a job. That is infinite if we aren't."""
        wanted, now = self._context.state.wanted.get(job.name), self._context.now
        if wanted is None:
            return math.inf
        if wanted.end_requests >= MOST_END_REQUESTS and not self.is_being_ended(job):
            return math.inf
        if job.ready_to_end:
            return 0.0
        if job.end_after is None or job.end_after != wanted.end_after or wanted.told_at is None:
            return math.inf
        return max(wanted.told_at + job.end_after - now, 0.0)

    def is_being_ended(self, job: Job) -> bool:
        wanted = self._context.state.wanted.get(job.name)
        asked_at = wanted.end_requested_at if wanted else None
        return asked_at is not None and self._context.now < asked_at + END_AGAIN_AFTER

    def soonest(self, job: Job) -> float:
        """Return how long a job would stay if nothing kept us from ending it on time."""
        return min(ends_in(job), self.deadline_in(job))

    def expected(self, job: Job) -> float:
        """Return how long a job will stay as things stand."""
        ending = self.ending(job)
        if ending is None or ending.obstacle:
            return ends_in(job)
        return min(ends_in(job), ending.due_in)

    def ending(self, job: Job) -> Ending | None:
        """Return what ending a job involves, or None if it has no deadline."""
        if self.deadline_in(job) == math.inf:
            return None
        if job.name not in self._endings:
            ending = self._ending(job)
            self._endings |= {job.name: ending} | {each.name: ending for each in ending.jobs}
        return self._endings[job.name]

    def describe(self, job: Job) -> str | None:
        """Say when we will end a job or why we won't, if a rule or its owner allows that at all."""
        wanted, ending = self._context.state.wanted.get(job.name), self.ending(job)
        if wanted is None or (job.end_after is None and not job.ready_to_end):
            return None
        if wanted.end_failure:
            return f"it could not be ended: {wanted.end_failure}"
        if wanted.end_requests:
            return "the scheduler has been asked to end it"
        if ending is None:
            return "its end_after has not begun, because our notice is not in its record"
        if ending.obstacle:
            return f"it is not ended, because {ending.obstacle}"
        if job.ready_to_end:
            return "its owner has agreed that it be ended"
        return f"it may be ended {format_duration(job.end_after or 0)} after its owner was told"

    def _ending(self, job: Job) -> Ending:
        context = self._context
        groups = self._linked_groups(job)
        members = [placed for group in groups for placed in group.members]
        fixed = {placed.job.name: placed.job for placed in members if placed.immovable}
        jobs = [fixed[name] for name in sorted(fixed)]
        pods = context.index.in_order(p for g in groups for p in g.pods if context.is_due(p))
        neighbours = [placed for placed in members if placed.job.name not in fixed]
        due_in = max(map(self.soonest, jobs), default=math.inf)
        if due_in < math.inf and not any(map(self.is_being_ended, jobs)):
            takes = max(context.state.times[pod.pool[1]].p90 for pod in pods)
            delay = context.pacing.delay(CHECKPOINT_SECONDS + takes, due_in)
            due_in += math.inf if delay is None else delay
        return Ending(jobs, pods, due_in, self._obstacle(jobs, pods, neighbours))

    def _linked_groups(self, job: Job) -> list[MoveGroup]:
        """Return the groups on due pods that a job is in, and those that their other jobs are."""
        index = self._context.index
        groups: dict[MoveGroup, None] = {}
        seen, unvisited = {job.name}, [job]
        while unvisited:
            each = unvisited.pop()
            for replica in each.replicas:
                placed = index.placed.get((each.name, replica.name))
                if not (placed and placed.immovable):
                    continue
                group = index.group_on[placed.pods[0].name]
                if group not in groups and any(map(self._context.is_due, group.pods)):
                    groups[group] = None
                    others = {p.job.name: p.job for p in group.members if p.immovable}
                    unvisited += [others[name] for name in others.keys() - seen]
                    seen.update(others)
        return list(groups)

    def _obstacle(
        self, jobs: list[Job], pods: list[PodView], neighbours: list[Placed]
    ) -> str | None:
        context = self._context
        if context.paused:
            return "the rollout is paused"
        if staying := next((job for job in jobs if self.soonest(job) == math.inf), None):
            return f"{staying.name} would stay on its pods"
        for pod in pods:
            if not pod.usable_after:
                return f"{pod.name} failed its check"
            if pod.other_rollout:
                return f"rollout {pod.other_rollout} has {pod.name}"
        if context.usable_slots < 1:
            return "quarantined pods fill limits.pods_out"
        needy = [placed for placed in neighbours if not context.may_be_down(placed.job)]
        if needy:
            pool = needy[0].pods[0].pool
            spares = len(context.index.pools[pool].settled) - context.state.reserves.get(pool, 0)
            if spares < len({pod.name for placed in needy for pod in placed.pods}):
                return f"there is no spare to move {needy[0].name} to"
        return None
