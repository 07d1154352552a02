"""A rollout's status and its events, in the terminal."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from rollout.model.events import Event
from rollout.model.states import PauseCause, RolloutState
from rollout.model.status import PodStatus, Status
from rollout.model.text import count, printable, some
from rollout.planning.audit import Breach
from rollout.report.text import facts, grouped, hours, minutes, plain, table

# Each state has a mark of its own, so the picture reads without colour too.
_LOOKS = {
    "upgraded": ("#", "green"),
    "rolled_back": ("<", "magenta"),
    "degraded": ("d", "yellow"),
    "quarantined": ("Q", "bold red"),
    "blocked": ("B", "red"),
    "skipped": ("-", "yellow"),
    "upgrading": (">", "bold cyan"),
    "closing": ("c", "magenta"),
    "staged": ("s", "blue"),
    "pending": (".", "dim"),
}
_STATE_STYLES = {"running": "cyan", "complete": "green", "aborted": "red", "rolled_back": "red"}
_BAR_WIDTH = 24
_MOST_ROWS = 8
_COSTING_DETAILS = {
    "origin",
    "promised",
    "megawatts",
    "job_gpus",
    "spare_replicas",
    "restart",
    "leave_stall",
    "join_stall",
}


def status_view(status: Status) -> RenderableType:
    parts: list[RenderableType] = [facts(_summary(status))]
    if status.pods:
        parts += ["", table(("Wave", "", "Pods"), _waves(status))]
    pods = status.pods.items()
    busy = grouped((name, pod.phase.replace("_", " ")) for name, pod in pods if pod.phase)
    waiting = grouped(
        (n, p.reason) for n, p in pods if p.reason and not _is_final(p) and not p.phase
    )
    stuck = grouped(
        (name, f"{pod.state}: {pod.reason}")
        for name, pod in pods
        if pod.state in ("blocked", "quarantined", "skipped")
    )
    left = grouped(
        failure
        for pod in status.pods.values()
        if pod.state != "blocked"
        for failure in pod.failed_devices.items()
    )
    earlier = grouped(
        (name, some(faults, 2)) for _, pod in pods for name, faults in pod.earlier_faults.items()
    )
    for headings, groups in (
        (("In progress", "Phase"), busy),
        (("Waiting", "Why"), {} if status.state.ended else waiting),
        (("Needs attention", "Why"), stuck),
        (("Left behind", "Why"), left),
        (("Faulty before the upgrade", "And still"), earlier),
    ):
        if groups:
            rows = [(some(names, 3), why) for why, names in groups.items()]
            if len(rows) > _MOST_ROWS:
                rows[_MOST_ROWS:] = [("...", f"{len(rows) - _MOST_ROWS} more reasons in --json")]
            parts += ["", table(headings, rows)]
    if status.state is RolloutState.PAUSED and (choices := _choices(status)):
        parts += ["", plain("Next: " + " or ".join(f"`rollout {each}`" for each in choices))]
    return Group(*parts)


def _choices(status: Status) -> list[str]:
    if status.pause_cause is PauseCause.HALT:
        return ["halt --lift"]
    if status.aborting:
        return []
    go_on = {
        PauseCause.APPROVAL: f"approve {status.id}",
        PauseCause.BUDGET: f"resume {status.id} --reason WHY",
    }.get(status.pause_cause or PauseCause.OPERATOR, f"resume {status.id}")
    can_undo = status.purpose.judges_its_bundle and not status.rollback
    return [go_on, *[f"rollback {status.id}"] * can_undo, f"abort {status.id}"]


def _is_final(pod: PodStatus) -> bool:
    return pod.state in ("upgraded", "degraded", "quarantined", "blocked", "skipped", "rolled_back")


def _summary(status: Status) -> Iterator[tuple[str, object]]:
    state = plain(status.state, "bold " + _STATE_STYLES.get(status.state, "yellow"))
    if not status.state.ended:
        state.append(f", {_stage(status)}", "not bold default")
        if (status.aborting or status.state is RolloutState.PAUSED) and not status.settled:
            state.append(", letting work in flight finish", "not bold default")
    yield "Rollout", f"{status.id} of {status.bundle}"
    yield "State", state
    if status.reason:
        yield "Reason", status.reason
    speed = "" if status.speed == 1 else f" of emulated time, at speed {status.speed:g}"
    yield "Elapsed", hours(status.hours) + speed
    p90, budget = status.pod_p90_minutes, f"budget of {minutes(status.budget_minutes)}"
    if p90 is None:
        yield "Pod P90", f"no pod is back yet; {budget}"
    elif p90 > status.budget_minutes:
        yield "Pod P90", plain(f"{p90:g} min, over its {budget}", "bold red")
    else:
        yield "Pod P90", f"{p90:g} min, within its {budget}"
    down = f"; down now: {some(status.replicas_down)}" if status.replicas_down else ""
    yield "Cost", f"{status.lost_gpu_hours:,.0f} GPU-hours lost{down}"
    for gate in status.gates[-1:]:
        if gate.reason not in status.reason:
            yield "Gate", f"wave {gate.wave}, {gate.verdict}: {gate.reason}"
    shown = status.reason + "".join(gate.reason for gate in status.gates[-1:])
    if status.canary and status.canary.canary_gpu_hours and status.canary.figures not in shown:
        yield "Canary", status.canary.summary
    for probe in status.probes:
        yield (
            "Probe",
            f"{probe.name}, {'waived' if probe.waived else probe.verdict}: {probe.reason}",
        )


def _stage(status: Status) -> str:
    if status.rollback:
        return f"rolling back as {status.rollback}"
    return f"wave {status.wave} of {status.waves}"


def _waves(status: Status) -> Iterator[tuple[int, Text, str]]:
    for wave in range(1, status.waves + 1):
        states = Counter(pod.state for pod in status.pods.values() if pod.wave == wave)
        present = [state for state in _LOOKS if states[state]]
        scale = min(_BAR_WIDTH / max(states.total(), 1), 1)
        bar = Text()
        for state in present:
            mark, style = _LOOKS[state]
            bar.append(mark * max(round(states[state] * scale), 1), style)
        yield wave, bar, _tally(states)


def progress_line(status: Status) -> str:
    """For a log or a pipe: it changes only when the rollout does."""
    pods = _tally(status.pods_by_state())
    reason = f" ({status.reason})" if status.reason else ""
    return f"{status.state}{reason}, {_stage(status)}: {pods}"


def event_line(event: Event) -> str:
    details = [
        f"{key}={','.join(value) if isinstance(value, list) else value}"
        for key, value in event.items()
        if key not in {"t", "event", "at"} | _COSTING_DETAILS and value is not None
    ]
    return printable(f"{_clock(event['t'])}  {event['event']:18}  {' '.join(details)}")


def _clock(t: float) -> str:
    seconds = round(t)
    return f"{seconds // 3600:3}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def audit_view(events: int, breaches: Sequence[Breach]) -> RenderableType:
    if not breaches:
        return f"No rule was broken, in {count(events, 'event')}."
    rows = ((_clock(b.t), b.rule, b.subject, b.what) for b in breaches)
    summary = f"{count(len(breaches), 'violation')}, in {count(events, 'event')}."
    return Group(table(("At", "Rule", "Of", "What happened"), rows), "", plain(summary, "bold red"))


def rollouts_view(rollouts: Sequence[Mapping[str, Any]]) -> RenderableType:
    rows = (
        (r["id"], r["bundle"], r["state"], r["started_at"][:16], _tally(Counter(r["pods"])))
        for r in rollouts
    )
    return table(("Rollout", "Bundle", "State", "Started (UTC)", "Pods"), rows)


def _tally(states: Counter[str]) -> str:
    return ", ".join(f"{states[state]:,} {state}" for state in _LOOKS if states[state]) or "no pods"
