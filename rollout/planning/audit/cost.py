"""Computes lost GPU-hours from events, in the same way for a forecast and a real rollout."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from rollout.model.events import Event
from rollout.model.jobs import Job
from rollout.model.platform import Platform
from rollout.planning.actions import StopReplica
from rollout.planning.decide.move_groups import megawatts

MOVE_ENDS = ("replica_start", "replica_running", "replica_gone", "replica_handed_over")
SLOWED = "training_slowed"  # by a drained plane; its `gpus` are what that amounts to
COST_EVENTS = ("replica_stop", *MOVE_ENDS, "pod_idle", SLOWED)
INTERRUPTED = "replica_interrupted"  # in a simulation; it is started again at once


def stop_details(stop: StopReplica, job: Job, platform: Platform) -> dict[str, object]:
    """Return the fields of a `replica_stop` event, which let it be costed and audited later."""
    pods = len(stop.origin)
    return {
        "job": stop.job,
        "replica": stop.replica,
        "move": stop.kind,
        "origin": stop.origin,
        "promised": stop.promised,
        "megawatts": round(megawatts(platform, pods, stop.trays), 6),
        **outage_details(job, stop.replica, pods, platform),
        **({} if stop.late_by is None else {"free": True, "late_by": round(stop.late_by, 1)}),
    }


def outage_details(job: Job, replica: str, pods: int, platform: Platform) -> dict[str, Any]:
    """Return what it takes to cost the time for which a replica on this many pods is down."""
    # A stopped replica has no pods, and is taken to be the size of this one.
    gpus = {r.name: r.gpus or (len(r.pods) or pods) * platform.gpus_needed for r in job.replicas}
    return {
        "job": job.name,
        "replica": replica,
        "gpus": gpus[replica],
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

    They are lost while down, stalled, slowed, or idle in a closed pod. Whatever is still down
    counts up to `until`.
    """
    events = list(events)
    idle: dict[str | None, Event] = {}
    for event in (each for each in events if each["event"] in ("pod_idle", SLOWED)):
        if before := idle.get(event.get("pod")):
            yield before["t"], event["t"], before["gpus"]
        idle[event.get("pod")] = event
    for event in idle.values():
        yield event["t"], max(until, event["t"]), event["gpus"]
    for of_a_job in _spans_by_job(events, until).values():
        yield from ((start, end, _gpus_lost(spans)) for start, end, spans in _periods(of_a_job))


def seconds_stopped(events: Iterable[Event], until: float) -> Counter[str]:
    """Return how long each job had too few replicas to train. Stalls don't count."""
    stopped: Counter[str] = Counter()
    for job, of_a_job in _spans_by_job(events, until).items():
        periods = _periods(of_a_job)
        stopped[job] = round(sum(end - start for start, end, at in periods if _stands_still(at)))
    return stopped


def _spans_by_job(events: Iterable[Event], until: float) -> dict[str, list[_Span]]:
    spans: dict[str, list[_Span]] = defaultdict(list)
    stops: dict[tuple[str, str], Event] = {}
    for event in events:
        name = event["event"]
        if name == "replica_stop":
            stops[event["job"], event["replica"]] = event
        elif name == INTERRUPTED:
            spans[event["job"]] += _outage(event, event["t"], returns=True)
        elif name in MOVE_ENDS and (stop := stops.pop((event["job"], event["replica"]), None)):
            spans[event["job"]] += _outage(stop, event["t"], returns=name == "replica_start")
    for stop in stops.values():
        spans[stop["job"]] += _outage(stop, until, returns=False)
    return spans


def stopped_gpu_hours(events: Iterable[Event], until: float) -> float:
    """Return the lost GPU-hours without the stalls, which a scheduler shows as running."""
    alone = {"leave_stall": 0, "join_stall": 0, "spare_replicas": math.inf}
    events = (event for event in events if event["event"] != SLOWED)
    return lost_gpu_hours((e | alone if e["event"] == "replica_stop" else e for e in events), until)


def _outage(stop: Event, started: float, returns: bool) -> list[_Span]:
    began, job_gpus = stop["t"], stop["job_gpus"]
    back = started + stop["restart"] if returns else started
    if stop.get("free"):
        # The interruption would have cost a restart and both stalls anyway.
        began = min(began - stop["late_by"] + stop["restart"], back)
    if not stop["spare_replicas"]:
        return [_Span(began, back, job_gpus, None, stop)] * (began < back)
    if stop.get("free"):
        return [_Span(began, back, stop["gpus"], stop["replica"], stop)] * (began < back)
    left = began + stop["leave_stall"]
    spans = [_Span(began, back, stop["gpus"], stop["replica"], stop)]
    if not returns:
        return [*spans, _Span(began, min(left, back), job_gpus, None, stop)]
    joining = _Span(back, back + stop["join_stall"], job_gpus - stop["gpus"], None, stop)
    return [*spans, _Span(began, left, job_gpus, None, stop), joining]


def _periods(spans: list[_Span]) -> Iterator[tuple[float, float, set[_Span]]]:
    """Cut one job's spans into periods that don't overlap, each with the spans that cover it."""
    edges = [(s.start, 1, s) for s in spans] + [(s.end, -1, s) for s in spans]
    active: set[_Span] = set()
    before = 0.0
    for time, change, span in sorted(edges, key=lambda edge: edge[0]):
        if active:
            yield before, time, active
        if change > 0:
            active.add(span)
        else:
            active.discard(span)
        before = time


def _gpus_lost(spans: set[_Span]) -> int:
    """Count each GPU once: stalls may overlap, and a replica that is down is not also stalled."""
    down = {span.replica: span for span in spans if span.replica is not None}.values()
    stalled = [span.gpus for span in spans if span.replica is None]
    # With too many replicas down, the whole job stands still.
    stalled += [s.stop["job_gpus"] for s in down if len(down) > s.stop["spare_replicas"]]
    return max([*stalled, sum(span.gpus for span in down)])


def _stands_still(spans: set[_Span]) -> bool:
    down = len({span.replica for span in spans} - {None})
    return any(max(down, 1) > span.stop["spare_replicas"] for span in spans)
