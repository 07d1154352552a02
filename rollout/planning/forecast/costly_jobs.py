"""Works out what each job that can't be moved costs a rollout, from one simulated run."""

from collections import defaultdict
from collections.abc import Iterator

from rollout.model.events import Event
from rollout.model.jobs import Job
from rollout.model.notices import answer_command, can_only_be_ended, job_command
from rollout.model.plan import CostlyJob
from rollout.planning.audit.cost import lost_gpu_hours


def costly_jobs(jobs: list[Job], events: list[Event], until: float) -> list[CostlyJob]:
    """Return the jobs that a run waited for: by pods blocked, then idle GPU-hours, then delay.

    A pod's idle time is put down to the jobs that were the last to be in its way.
    """
    named: dict[str, list[Event]] = defaultdict(list)
    for event in events:
        named[event["event"]].append(event)
    wanted = {event["job"]: event for event in named["job_wanted"]}
    waited_until = dict.fromkeys(wanted, until) | {e["job"]: e["t"] for e in named["job_released"]}
    blocked_at = {event["pod"]: event["t"] for event in named["pod_blocked"]}
    ended = {event["job"] for event in named["job_ended"]}
    idle: dict[str, float] = defaultdict(float)
    for job, gpu_hours in _idle_shares(wanted, waited_until, named["pod_idle"], until):
        idle[job] += gpu_hours

    def cost_of(job: Job) -> CostlyJob:
        pods, left = wanted[job.name]["pods"], waited_until[job.name]
        allow = job_command("allow", job.name, "--reason", "WHY")
        return CostlyJob(
            job=job.name,
            owner=job.owner,
            pods=pods,
            pods_blocked=sum(blocked_at[pod] <= left for pod in pods if pod in blocked_at),
            idle_gpu_hours=round(idle[job.name], 1),
            delay_hours=round((left - wanted[job.name]["t"]) / 3600, 2),
            is_ended=job.name in ended,
            rule=job.suggested_rule,
            owner_command=answer_command(job),
            operator_command=None if can_only_be_ended(job) else allow,
        )

    costs = (cost_of(job) for job in jobs if job.name in wanted)
    return sorted(costs, key=lambda c: (-c.pods_blocked, -c.idle_gpu_hours, -c.delay_hours, c.job))


def _idle_shares(
    wanted: dict[str, Event], waited_until: dict[str, float], idling: list[Event], until: float
) -> Iterator[tuple[str, float]]:
    """Yield a job and GPU-hours for each share of each pod's idle time."""
    jobs_on: dict[str, list[str]] = defaultdict(list)
    for job, event in wanted.items():
        for pod in event["pods"]:
            jobs_on[pod].append(job)
    by_pod: dict[str, list[Event]] = defaultdict(list)
    for event in idling:
        by_pod[event["pod"]].append(event)
    for pod in sorted(by_pod.keys() & jobs_on.keys()):
        latest = max(waited_until[job] for job in jobs_on[pod])
        last = [job for job in jobs_on[pod] if waited_until[job] == latest]
        yield from ((job, lost_gpu_hours(by_pod[pod], until) / len(last)) for job in last)
