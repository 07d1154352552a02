"""When each wave, pod and replica was out of service."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from rollout.model.events import Event
from rollout.model.text import count
from rollout.planning.audit.cost import MOVE_ENDS
from rollout.planning.forecast.progress_curve import POD_RETURNS, pauses
from rollout.report.events import clock
from rollout.report.html.drawing import WIDE, Axis, Drawing

_MOST_LANES = 36  # of pods, and of replicas
_LANE, _LEFT, _TOP = 17, 150, 8
_LONGEST_LABEL = 20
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
class _Spell:
    start: float
    end: float
    look: str
    name: str
    group: str  # its wave, or its job


def timeline(events: list[Event], waves: Mapping[str, int], end: float) -> Drawing | None:
    pods = sorted(_pod_spells(events, waves, end), key=lambda spell: spell.start)
    replicas = sorted(_replica_spells(events, end), key=lambda spell: spell.start)
    if not pods and not replicas:
        return None
    by_wave: dict[str, list[_Spell]] = {f"Wave {wave}": [] for wave in sorted(set(waves.values()))}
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
        for label, spells in lanes.items():
            tops.setdefault(label, top)
            _draw_lane(drawing, x, top, label, spells)
            top += _LANE
        top += _LANE
    for gate in (e for e in events if e["event"] == "gate" and not e.get("undoing")):
        at, lane = x(gate["t"]), tops.get(f"Wave {gate['wave']}", _TOP)
        tip = f"{gate['verdict']} at {clock(gate['t']).strip()}: {gate['reason']}"
        drawing.box(f"gate {gate['verdict']}", (at - 2, at + 2), (lane, lane + _LANE), tip)
    looks = {shape.look.removesuffix(" crowded") for shape in drawing.shapes}
    drawing.key = {look: meaning for look, meaning in _KEY.items() if look in looks}
    return drawing


def minutes_out(events: list[Event]) -> list[float]:
    spells = _pod_spells(events, defaultdict(int), max((e["t"] for e in events), default=0))
    return [(spell.end - spell.start) / 60 for spell in spells]


def _draw_lane(drawing: Drawing, x: Axis, top: int, label: str, spells: list[_Spell]) -> None:
    short = label if len(label) <= _LONGEST_LABEL else f"{label[:9]}…{label[-10:]}"
    drawing.label("end", _LEFT - 8, top + 12, short, label)
    crowded = " crowded" * (len({spell.name for spell in spells}) > 1)
    for spell in sorted(spells, key=lambda spell: spell.look == "lost"):
        drawing.box(
            spell.look + crowded,
            (x(spell.start), x(spell.end)),
            (top + 2, top + _LANE - 2),
            f"{spell.name}: {_when(spell.start, spell.end)}",
        )


def _when(start: float, end: float) -> str:
    return f"from {clock(start).strip()}, for {(end - start) / 60:,.1f} min"


def _name(spell: _Spell) -> str:
    return spell.name


def _group(spell: _Spell) -> str:
    return spell.group


def _lanes(spells: list[_Spell], label: Callable[[_Spell], str]) -> dict[str, list[_Spell]]:
    lanes = defaultdict(list)
    for spell in spells:
        lanes[label(spell)].append(spell)
    return lanes


def _replica_lanes(spells: list[_Spell]) -> dict[str, list[_Spell]]:
    """A lane for each replica, or else for each job, or else for the jobs that were down most."""
    for label in (_name, _group):
        if len(lanes := _lanes(spells, label)) <= _MOST_LANES:
            return lanes
    jobs = sorted(lanes, key=lambda job: sum(spell.start - spell.end for spell in lanes[job]))
    shown, rest = jobs[: _MOST_LANES - 1], jobs[_MOST_LANES - 1 :]
    others = [spell for job in rest for spell in lanes[job]]
    return {job: lanes[job] for job in shown} | {count(len(rest), "other job"): others}


def _pod_spells(events: list[Event], waves: Mapping[str, int], end: float) -> Iterator[_Spell]:
    def spell(out: Event, until: float, look: str = "") -> _Spell:
        if out.get("undoing"):
            return _Spell(out["t"], until, look or "undone", out["pod"], "Rollback")
        return _Spell(out["t"], until, look or "out", out["pod"], f"Wave {waves[out['pod']]}")

    are_out: dict[str, Event] = {}
    for event in events:
        name = event["event"]
        if name in ("pod_out", "pod_patching"):
            are_out[event["pod"]] = event
        elif name in (*POD_RETURNS, "pod_blocked") and (out := are_out.pop(event["pod"], None)):
            yield spell(out, event["t"], "lost" if name == "pod_quarantined" else "")
    yield from (spell(out, end) for out in are_out.values())


def _replica_spells(events: list[Event], end: float) -> Iterator[_Spell]:
    """Until it trains again, which is later than its start."""
    stopped: dict[tuple[str, str], float] = {}
    for event in events:
        if event["event"] == "replica_stop":
            stopped.setdefault((event["job"], event["replica"]), event["t"])
        elif event["event"] in MOVE_ENDS and event["event"] != "replica_start":
            job, replica = event["job"], event["replica"]
            if (start := stopped.pop((job, replica), None)) is not None:
                yield _Spell(start, event["t"], "down", f"{job}/{replica}", job)
    for (job, replica), start in stopped.items():
        yield _Spell(start, end, "down", f"{job}/{replica}", job)
