"""Computes lost GPU-hours from events, in the same way for a forecast and a real rollout."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rollout.model.events import Event
from rollout.model.jobs import Job
from rollout.model.platform import Platform
from rollout.planning.actions import StopReplica
from rollout.planning.decide.move_groups import megawatts

MOVE_ENDS = ("replica_start", "replica_running", "replica_gone", "replica_handed_over")
COST_EVENTS = ("replica_stop", *MOVE_ENDS, "pod_idle")


def stop_details(stop: StopReplica, job: Job, platform: Platform) -> dict[str, object]:
    """Return the fields of a `replica_stop` event, which let it be costed and audited later."""
    pods = len(stop.origin)
    # A stopped replica has no pods, and is taken to be the size of this one.
    gpus = {r.name: r.gpus or (len(r.pods) or pods) * platform.gpus_needed for r in job.replicas}
    return {
        "job": stop.job,
        "replica": stop.replica,
        "move": stop.kind,
        "origin": stop.origin,
        "promised": stop.promised,
        "megawatts": round(megawatts(platform, pods, stop.trays), 6),
        "gpus": gpus[stop.replica],
        "job_gpus": sum(gpus.values()),
        "spare_replicas": job.spare_replicas,
        "restart": job.restart,
        "leave_stall": job.leave_stall,
        "join_stall": job.join_stall,
    }


@dataclass(eq=False)
class _Span:
    start: float
    end: float
    gpus: int
    replica: str | None  # None: a stall, whose GPUs include those that are down
    stop: Event


def lost_gpu_hours(events: Iterable[Event], until: float) -> float:
    return sum((end - start) * gpus for start, end, gpus in losses(events, until)) / 3600


def losses(events: Iterable[Event], until: float) -> Iterator[tuple[float, float, int]]:
    """Yield (start, end, GPUs) for each period in which GPUs were lost.

    They are lost while down, stalled, or idle in a closed pod. Whatever is still down counts up to
    `until`.
    """
    spans: dict[str, list[_Span]] = defaultdict(list)
    stops: dict[tuple[str, str], Event] = {}
    idle: dict[str, Event] = {}
    for event in events:
        match event["event"]:
            case "replica_stop":
                stops[event["job"], event["replica"]] = event
            case name if name in MOVE_ENDS:
                if stop := stops.pop((event["job"], event["replica"]), None):
                    returns = event["event"] == "replica_start"
                    spans[event["job"]] += _outage(stop, event["t"], returns)
            case "pod_idle":
                if before := idle.get(event["pod"]):
                    yield before["t"], event["t"], before["gpus"]
                idle[event["pod"]] = event
    for stop in stops.values():
        spans[stop["job"]] += _outage(stop, until, returns=False)
    for event in idle.values():
        yield event["t"], max(until, event["t"]), event["gpus"]
    for of_a_job in spans.values():
        yield from _without_overlaps(of_a_job)


def stopped_gpu_hours(events: Iterable[Event], until: float) -> float:
    """Return the lost GPU-hours without the stalls, which a scheduler shows as running."""
    alone = {"leave_stall": 0, "join_stall": 0, "spare_replicas": math.inf}
    return lost_gpu_hours((e | alone if e["event"] == "replica_stop" else e for e in events), until)


def _outage(stop: Event, started: float, returns: bool) -> list[_Span]:
    began, job_gpus = stop["t"], stop["job_gpus"]
    back = started + stop["restart"] if returns else started
    if not stop["spare_replicas"]:
        return [_Span(began, back, job_gpus, None, stop)]
    left = began + stop["leave_stall"]
    spans = [_Span(began, back, stop["gpus"], stop["replica"], stop)]
    if not returns:
        return [*spans, _Span(began, min(left, back), job_gpus, None, stop)]
    joining = _Span(back, back + stop["join_stall"], job_gpus - stop["gpus"], None, stop)
    return [*spans, _Span(began, left, job_gpus, None, stop), joining]


def _without_overlaps(spans: list[_Span]) -> Iterator[tuple[float, float, int]]:
    """Merge one job's spans so that no GPU is counted twice.

    Stalls that overlap count once, and a replica that is down is not also stalled.
    """
    edges = [(s.start, 1, s) for s in spans] + [(s.end, -1, s) for s in spans]
    active: set[_Span] = set()
    before = 0.0
    for time, change, span in sorted(edges, key=lambda edge: edge[0]):
        if active:
            yield before, time, _gpus_lost(active)
        if change > 0:
            active.add(span)
        else:
            active.discard(span)
        before = time


def _gpus_lost(spans: set[_Span]) -> int:
    down = {span.replica: span for span in spans if span.replica is not None}.values()
    stalled = [span.gpus for span in spans if span.replica is None]
    # With too many replicas down, the whole job stands still.
    stalled += [s.stop["job_gpus"] for s in down if len(down) > s.stop["spare_replicas"]]
    return max([*stalled, sum(span.gpus for span in down)])
