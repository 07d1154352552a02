"""Draws when each wave, pod and replica was out of service."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from rollout.model.events import Event
from rollout.model.text import count
from rollout.planning.audit.cost import MOVE_ENDS
from rollout.planning.forecast.progress_curve import POD_RETURNS, pauses
from rollout.report.events import clock
from rollout.report.html.drawing import WIDE, Axis, Drawing

_MOST_LANES = 36  # of pods, and of replicas; more are grouped to keep the chart short
_LANE, _LEFT, _TOP = 17, 150, 8  # pixels: a lane's height, and the margins
_LONGEST_LABEL = 20  # characters that fit in the left margin
_KEY = {
    "out": "pod out",
    "lost": "pod quarantined",
    "undone": "pod rolling back",
    "down": "replica down",
    "pause": "paused",
    "gate pass": "gate passed",
    "gate inconclusive": "gate inconclusive",
    "gate fail": "gate failed",
}


@dataclass(frozen=True)
class _Interval:
    start: float
    end: float
    style: str
    name: str
    group: str  # its wave, or its job


def timeline(events: list[Event], waves: Mapping[str, int], end: float) -> Drawing | None:
    pods = sorted(_pod_intervals(events, waves, end), key=lambda interval: interval.start)
    replicas = sorted(_replica_intervals(events, end), key=lambda interval: interval.start)
    if not pods and not replicas:
        return None
    by_wave: dict[str, list[_Interval]] = {
        f"Wave {wave}": [] for wave in sorted(set(waves.values()))
    }
    by_wave |= _lanes(pods, _group)
    by_pod = _lanes(pods, _name) if len(waves) <= _MOST_LANES else {}
    sections = [by_wave, by_pod, _replica_lanes(replicas)]
    sections = [lanes for lanes in sections if lanes]
    bottom = _TOP + sum(len(lanes) + 1 for lanes in sections) * _LANE - _LANE
    drawing = Drawing("When each wave, pod and replica was out", WIDE, bottom + 24)
    x = Axis(end, _LEFT, WIDE - 20)
    drawing.mark_times(x, _TOP, bottom)
    for start, until in pauses(events, end):
        drawing.box("pause", (x(start), x(until)), (_TOP, bottom), f"paused {_when(start, until)}")
    tops: dict[str, int] = {}
    top = _TOP
    for lanes in sections:
        for label, intervals in lanes.items():
            tops.setdefault(label, top)
            _draw_lane(drawing, x, top, label, intervals)
            top += _LANE
        top += _LANE
    for gate in (e for e in events if e["event"] == "gate" and not e.get("undoing")):
        at, lane = x(gate["t"]), tops.get(f"Wave {gate['wave']}", _TOP)
        tip = f"{gate['verdict']} at {clock(gate['t']).strip()}: {gate['reason']}"
        drawing.box(f"gate {gate['verdict']}", (at - 2, at + 2), (lane, lane + _LANE), tip)
    styles = {shape.style.removesuffix(" crowded") for shape in drawing.shapes}
    drawing.key = {style: meaning for style, meaning in _KEY.items() if style in styles}
    return drawing


def minutes_out(events: list[Event]) -> list[float]:
    intervals = _pod_intervals(events, defaultdict(int), max((e["t"] for e in events), default=0))
    return [(interval.end - interval.start) / 60 for interval in intervals]


def _draw_lane(drawing: Drawing, x: Axis, top: int, label: str, intervals: list[_Interval]) -> None:
    short = label if len(label) <= _LONGEST_LABEL else f"{label[:9]}…{label[-10:]}"
    drawing.label("end", _LEFT - 8, top + 12, short, label)
    crowded = " crowded" * (len({interval.name for interval in intervals}) > 1)
    for interval in sorted(intervals, key=lambda interval: interval.style == "lost"):
        drawing.box(
            interval.style + crowded,
            (x(interval.start), x(interval.end)),
            (top + 2, top + _LANE - 2),
            f"{interval.name}: {_when(interval.start, interval.end)}",
        )


def _when(start: float, end: float) -> str:
    return f"from {clock(start).strip()}, for {(end - start) / 60:,.1f} min"


def _name(interval: _Interval) -> str:
    return interval.name


def _group(interval: _Interval) -> str:
    return interval.group


def _lanes(
    intervals: list[_Interval], label: Callable[[_Interval], str]
) -> dict[str, list[_Interval]]:
    lanes = defaultdict(list)
    for interval in intervals:
        lanes[label(interval)].append(interval)
    return lanes


def _replica_lanes(intervals: list[_Interval]) -> dict[str, list[_Interval]]:
    """Give each replica a lane if they fit, or else each job, or else the jobs down longest."""
    for label in (_name, _group):
        if len(lanes := _lanes(intervals, label)) <= _MOST_LANES:
            return lanes
    jobs = sorted(
        lanes, key=lambda job: sum(interval.start - interval.end for interval in lanes[job])
    )
    shown, rest = jobs[: _MOST_LANES - 1], jobs[_MOST_LANES - 1 :]
    others = [interval for job in rest for interval in lanes[job]]
    return {job: lanes[job] for job in shown} | {count(len(rest), "other job"): others}


def _pod_intervals(
    events: list[Event], waves: Mapping[str, int], end: float
) -> Iterator[_Interval]:
    def interval(out: Event, until: float, style: str = "") -> _Interval:
        if out.get("undoing"):
            return _Interval(out["t"], until, style or "undone", out["pod"], "Rollback")
        return _Interval(out["t"], until, style or "out", out["pod"], f"Wave {waves[out['pod']]}")

    are_out: dict[str, Event] = {}
    for event in events:
        name = event["event"]
        if name in ("pod_out", "pod_patching"):
            are_out[event["pod"]] = event
        elif name in (*POD_RETURNS, "pod_blocked") and (out := are_out.pop(event["pod"], None)):
            yield interval(out, event["t"], "lost" if name == "pod_quarantined" else "")
    yield from (interval(out, end) for out in are_out.values())


def _replica_intervals(events: list[Event], end: float) -> Iterator[_Interval]:
    """Yield each period that a replica was down, from its stop until it trained again."""
    stopped: dict[tuple[str, str], float] = {}
    for event in events:
        if event["event"] == "replica_stop":
            stopped.setdefault((event["job"], event["replica"]), event["t"])
        elif event["event"] in MOVE_ENDS and event["event"] != "replica_start":
            job, replica = event["job"], event["replica"]
            if (start := stopped.pop((job, replica), None)) is not None:
                yield _Interval(start, event["t"], "down", f"{job}/{replica}", job)
    for (job, replica), start in stopped.items():
        yield _Interval(start, end, "down", f"{job}/{replica}", job)
