"""Lost GPU-hours, from events: the same sum for a forecast and for a real rollout."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from rollout.model.events import Event
from rollout.model.jobs import Job
from rollout.model.platform import Platform

COST_EVENTS = ("replica_stop", "replica_start", "replica_running", "replica_gone", "pod_idle")


def stop_details(job: Job, pods: int, platform: Platform) -> dict[str, object]:
    """What a `replica_stop` event carries so that it can be costed later."""
    pods_in_job = sum(len(replica.pods) or pods for replica in job.replicas)
    return {
        "gpus": pods * platform.gpus_needed,
        "job_gpus": pods_in_job * platform.gpus_needed,
        "job_runs_on": job.spare_replicas > 0,
        "restart": job.restart,
        "leave_stall": job.leave_stall,
        "join_stall": job.join_stall,
    }


@dataclass
class _Span:
    start: float
    end: float
    gpus: int
    replica: str | None  # None: a stall, whose GPUs include those that are down


def lost_gpu_hours(events: Iterable[Event], until: float) -> float:
    """GPUs down, stalled or idle in a closed pod. What is still down counts up to `until`."""
    spans: dict[str, list[_Span]] = defaultdict(list)
    stops: dict[tuple[str, str], Event] = {}
    idle: dict[str, Event] = {}
    lost = 0.0
    for event in events:
        match event["event"]:
            case "replica_stop":
                stops[event["job"], event["replica"]] = event
            case "replica_start" | "replica_running" | "replica_gone":
                if stop := stops.pop((event["job"], event["replica"]), None):
                    returns = event["event"] == "replica_start"
                    spans[event["job"]] += _outage(stop, event["t"], returns)
            case "pod_idle":
                if before := idle.get(event["pod"]):
                    lost += before["gpus"] * (event["t"] - before["t"])
                idle[event["pod"]] = event
    for stop in stops.values():
        spans[stop["job"]] += _outage(stop, until, returns=False)
    lost += sum(event["gpus"] * max(until - event["t"], 0) for event in idle.values())
    return (lost + sum(map(_gpu_seconds, spans.values()))) / 3600


def _outage(stop: Event, started: float, returns: bool) -> list[_Span]:
    began, job_gpus = stop["t"], stop["job_gpus"]
    back = started + stop["restart"] if returns else started
    if not stop["job_runs_on"]:
        return [_Span(began, back, job_gpus, None)]
    left = began + stop["leave_stall"]
    spans = [_Span(began, back, stop["gpus"], stop["replica"])]
    if not returns:
        return [*spans, _Span(began, min(left, back), job_gpus, None)]
    joining = _Span(back, back + stop["join_stall"], job_gpus - stop["gpus"], None)
    return [*spans, _Span(began, left, job_gpus, None), joining]


def _gpu_seconds(spans: list[_Span]) -> float:
    """Stalls that overlap count once, and a replica that is down is not also stalled."""
    edges = [(s.start, 1, s) for s in spans] + [(s.end, -1, s) for s in spans]
    active: Counter[tuple[str | None, int]] = Counter()
    total = before = 0.0
    for time, change, span in sorted(edges, key=lambda edge: edge[0]):
        stalled = [gpus for replica, gpus in +active if replica is None]
        total += (time - before) * (max(stalled) if stalled else sum(g for _, g in +active))
        active[span.replica, span.gpus] += change
        before = time
    return total
