"""Builds the rows of the report's figures and lists."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from rollout.model.plan import Forecast, Plan
from rollout.model.report_data import Repair, ReportData, RolloutHistory
from rollout.model.states import Mode, Phase, Purpose
from rollout.model.text import command, count
from rollout.planning.gates.failures import nearest_rank
from rollout.report.events import clock
from rollout.report.text import grouped, hours, minutes

_SLOWEST = 5  # pods to name, which is about as many as fit on one line
_CONTROL_EVENTS = (
    "paused",
    "resumed",
    "approved",
    "aborted",
    "halted",
    "bundle_banned",
    "bundle_promoted",
)


@dataclass(frozen=True)
class Headline:
    label: str
    figure: str
    note: str
    is_bad: bool = False


@dataclass(frozen=True)
class PhaseTime:
    """Holds the minutes that a pod spends in one phase, as forecast and as measured."""

    phase: str
    forecast: float | None
    mean: float | None
    p90: float | None


def _with_interruptions(forecast: Forecast) -> str:
    found = forecast.with_interruptions
    return f"{found.lost_gpu_hours:,.0f} with interruptions" if found else "with no interruptions"


def headlines(data: ReportData) -> list[Headline]:
    found, ethernet = _pod_headlines(data), data.plan.ethernet
    if not (ethernet and ethernet.switches):
        return found
    planned, blocked = len(ethernet.switches), len(ethernet.blocked)
    own = Headline("Switches", f"{planned - blocked:,}", f"{blocked:,} blocked", bool(blocked))
    if data.history:
        states = Counter(each.state for each in data.history.status.switches.values())
        state = "rolled_back" if states["rolled_back"] else "upgraded"
        label, is_bad = f"Switches {state.replace('_', ' ')}", bool(states["quarantined"])
        own = Headline(label, f"{states[state]:,}", f"of {states.total():,}", is_bad)
    if data.plan.pods:
        return [found[0], own, *found[1:]]
    return [own, *(each for each in found if each.label in ("Time", "GPU-hours lost"))]


def _pod_headlines(data: ReportData) -> list[Headline]:
    plan, forecast = data.plan, data.plan.forecast
    budget = f"budget {minutes(plan.budget_minutes)}"
    if data.history is None:
        return [
            Headline("Pods", f"{plan.pods:,}", count(plan.gpus, "GPU")),
            Headline("Time", hours(forecast.hours_p50), f"P90 {hours(forecast.hours_p90)}"),
            Headline("Pod P90", f"{forecast.pod_p90_minutes:g} min", budget, plan.over_budget),
            Headline(
                "GPU-hours lost", f"{forecast.lost_gpu_hours:,.0f}", _with_interruptions(forecast)
            ),
            Headline("Blocked", f"{len(plan.blocked):,}", "pods", bool(plan.blocked)),
        ]
    status = data.history.status
    states, p90 = status.pods_by_state(), status.pod_p90_minutes
    verb, done = "upgraded", states["upgraded"] + states["degraded"]
    if status.rollback or plan.purpose is Purpose.ROLLBACK:
        verb, done = "rolled back", states["rolled_back"]
    elif plan.mode in (Mode.VERIFY, Mode.REPAIR):
        verb, done = "found healthy", states["upgraded"]
    degraded = f"; {states['degraded']:,} degraded" if states["degraded"] else ""
    left = f"about {hours(status.hours_left)} left" if status.hours_left else None
    repairs = [repair for repair in data.history.repairs if not repair.sequel]
    quarantined = sum(repair.device is None for repair in repairs)
    was_fixed = any(repair.sequel and not repair.device for repair in data.history.repairs)
    return [
        Headline(f"Pods {verb}", f"{done:,}", f"of {len(status.pods):,}{degraded}"),
        Headline("Time", hours(status.hours), left or f"forecast {hours(forecast.hours_p50)}"),
        Headline(
            "Pod P90",
            "none yet" if p90 is None else f"{p90:g} min",
            f"budget {minutes(status.budget_minutes)}",
            (p90 or 0) > status.budget_minutes,
        ),
        Headline(
            "GPU-hours lost",
            f"{status.lost_gpu_hours:,.0f}",
            f"forecast {forecast.lost_gpu_hours:,.0f}",
        ),
        Headline(
            "Devices to repair",
            f"{len(repairs) - quarantined:,}",
            f"{count(quarantined, 'pod')} {'still ' * was_fixed}quarantined",
            bool(repairs),
        ),
    ]


def against_forecast(plan: Plan, history: RolloutHistory) -> list[tuple[str, str, str, str]]:
    """Return rows of (figure, forecast, actual, ratio). Any rollback is left out of them."""
    forecast, actual = plan.forecast, history.attempt
    stops = sum(e["event"] == "replica_stop" and not e["undoing"] for e in history.events)
    figures = (
        ("Hours", forecast.hours_p50, actual.hours, 2),
        ("Pod P90, minutes", forecast.pod_p90_minutes, actual.pod_p90_minutes, 1),
        ("GPU-hours lost", forecast.lost_gpu_hours, actual.lost_gpu_hours, 0),
        ("Replica restarts", sum(forecast.restarts.values()), stops, 0),
    )
    is_complete = actual.state.ended and not actual.aborting
    return [
        (
            what,
            f"{expected:,.{digits}f}",
            "" if found is None else f"{found:,.{digits}f}",
            f"{found / expected:.2f}" if is_complete and expected and found is not None else "",
        )
        for what, expected, found, digits in figures
    ]


def phase_times(data: ReportData) -> list[PhaseTime]:
    forecast = data.plan.draw.phase_seconds if data.plan.draw else {}
    taken: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for name, pod in data.history.attempt.pods.items() if data.history else ():
        for each in pod.phases:
            if each.minutes is not None:
                taken[each.phase][name] += each.minutes
    return [
        PhaseTime(
            phase.replace("_", " "),
            forecast[phase] / 60 if phase in forecast else None,
            fmean(times) if times else None,
            nearest_rank(times, 90) if times else None,
        )
        for phase in Phase
        if (times := list(taken[phase].values())) or forecast.get(phase)
    ]


def slowest_pods(history: RolloutHistory) -> list[tuple[str, float]]:
    times = ((name, pod.minutes or 0.0) for name, pod in history.pods_back.items())
    return sorted(times, key=lambda each: -each[1])[:_SLOWEST]


def evidence(history: RolloutHistory) -> Iterator[tuple[str, str, str, str]]:
    """Yield (time, what, verdict, reason) for each gate, probe, pause and similar event."""
    for event in history.events:
        at, name = clock(event["t"]).strip(), event["event"]
        of = "Rollback: " if event["undoing"] else ""
        if name == "gate":
            yield at, f"{of}Wave {event['wave']}", event["verdict"], event["reason"]
        elif name == "probe":
            yield at, f"Probe {event['probe']}", event["verdict"], event["reason"]
        elif name in _CONTROL_EVENTS:
            what = of + name.replace("_", " ").capitalize()
            yield at, what, "", event.get("reason") or event.get("bundle", "")


def fix_command(repair: Repair, quarantined: list[str]) -> str:
    """Return the command that fixes this device or pod, or an empty string if none is needed."""
    if repair.sequel:
        return ""
    if repair.device is None:
        return command("pod", "retry", repair.pod)
    return "" if repair.pod in quarantined else command("repair", repair.device)


def switch_groups(data: ReportData) -> list[tuple[str, str, str, str, list[str]]]:
    """Return rows of (wave, fabric, plane or leaves, state, switches) for Ethernet switches."""
    ethernet, groups = data.plan.ethernet, defaultdict(list)
    found = data.history.status.switches if data.history else {}
    blocked = {each.switch: each.reason for each in ethernet.blocked} if ethernet else {}
    for group in (*ethernet.leaves, *ethernet.spines) if ethernet and not found else ():
        for name in (name for name in group.switches if name not in blocked):
            groups[group.wave, group.fabric, group.plane or "", "planned"].append(name)
    for name, reason in () if found else blocked.items():
        groups[0, "", "", f"blocked: {reason}"].append(name)
    for name, each in found.items():
        what = each.state + ", drained" * each.drained + (f": {each.reason}" if each.reason else "")
        groups[each.wave or 0, each.fabric, each.plane or "", what].append(name)
    return [
        (
            str(wave or ""),
            fabric,
            f"plane {plane}" if plane else "leaves" * bool(fabric),
            what,
            names,
        )
        for (wave, fabric, plane, what), names in sorted(groups.items())
    ]


def not_upgraded(data: ReportData) -> dict[str, list[str]]:
    """Group the pods that were blocked or skipped by their reason."""
    reasons = {pod.pod: pod.reason for pod in data.plan.blocked}
    for name, pod in data.history.status.pods.items() if data.history else ():
        reasons.pop(name, None)
        if pod.state in ("blocked", "skipped"):
            reasons[name] = f"{pod.state}: {pod.reason}"
    return grouped(reasons.items())
