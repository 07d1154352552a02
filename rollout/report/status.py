"""Shows a rollout's status in the terminal."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from rollout.model.states import PauseCause, Phase, RolloutState
from rollout.model.status import Status
from rollout.model.text import command, some
from rollout.report.fitted_rows import FittedRows, Row, all_rows
from rollout.report.switches import switch_states, switches_given_up
from rollout.report.text import grouped, hours, minutes, plain, table

# Each state has a mark of its own, so the picture reads without colour too.
POD_STYLES = {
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
_BAR_WIDTH = 16  # leaves room for the counts on the same line
_MOST_ROWS = 8  # under one label, so that one kind of note doesn't crowd out the rest


def status_view(status: Status) -> RenderableType:
    return all_rows(_rows(status))


def watch_view(status: Status) -> RenderableType:
    """Return the status cut to fit the screen, for a display that refreshes in place."""
    return FittedRows(_rows(status), f"There is more in `{command('status', status.id)}`.")


def steady_lines(status: Status) -> list[str]:
    """Return the status as lines for a pipe, without those that change with the clock alone."""
    return [f"{row.label}: {row.text.plain}" for row in _rows(status) if not row.ticks]


def _rows(status: Status) -> list[Row]:
    return [*_summary(status), *_evidence(status), *_waves(status), *_notes(status), *_next(status)]


def _summary(status: Status) -> Iterator[Row]:
    state = plain(status.state, "bold " + _STATE_STYLES.get(status.state, "yellow"))
    if not status.state.ended:
        state.append(f", {_stage(status)}", "not bold default")
        if (status.aborting or status.state is RolloutState.PAUSED) and not status.settled:
            state.append(", letting work in flight finish", "not bold default")
    yield Row("Rollout", plain(f"{status.id} of {status.bundle}"))
    yield Row("State", state)
    if status.stalled:
        yield Row("Stalled", plain(f"nothing drives it: {status.stalled}", "bold red"), rank=-1)
    if status.reason:
        yield Row("Reason", plain(status.reason), rank=-1)
    if status.state is RolloutState.PAUSED:
        yield Row("Revision", plain(str(status.revision)), rank=4)
    yield Row("Time", plain(_time(status)), ticks=True)
    if status.pods or not status.switches:
        yield Row("Pods", plain(state_counts(status.pods_by_state())))
    if status.switches:
        yield Row("Switches", plain(state_counts(switch_states(status.switches))))
    if drained := [name for name, switch in status.switches.items() if switch.drained]:
        yield Row("Drained", plain(some(drained)), rank=0)
    if phases := Counter(pod.phase for pod in status.pods.values() if pod.phase):
        busy = (f"{phases[p]:,} {p.replace('_', ' ')}" for p in Phase if phases[p])
        yield Row("Phases", plain(", ".join(busy)))
    if status.pods or not status.switches:
        yield Row("Pod P90", _p90(status))
    lost, forecast = status.lost_gpu_hours, status.forecast_lost_gpu_hours
    yield Row("Cost", plain(f"{lost:,.0f} GPU-hours lost, of {forecast:,.0f} forecast"), ticks=True)
    if status.replicas_down:
        yield Row("Down now", plain(some(status.replicas_down)), rank=1)
    # Trays are off for minutes in every upgrade, which is news only if it isn't going on.
    is_held_up = status.stalled or status.site_fault or status.pause_cause is PauseCause.HALT
    if off := [d for p in status.pods.values() if p.is_final or is_held_up for d in p.powered_off]:
        yield Row("Powered off", plain(some(off), "bold red"), rank=0)


def _p90(status: Status) -> Text:
    p90, budget = status.pod_p90_minutes, f"budget of {minutes(status.budget_minutes)}"
    if p90 is None:
        return plain(f"no pod is back yet; {budget}")
    if p90 > status.budget_minutes:
        return plain(f"{p90:g} min, over its {budget}", "bold red")
    if status.pause_cause is PauseCause.BUDGET:
        text = f"{p90:g} min so far, but too many pods are late or quarantined for its {budget}"
        return plain(text, "bold red")
    return plain(f"{p90:g} min, within its {budget}")


def _time(status: Status) -> str:
    text = hours(status.hours)
    if status.hours_left is not None:
        left = hours(max(status.hours_left, 1 / 60))
        once = " once it goes on" if status.state is RolloutState.PAUSED else ""
        text += f" so far, about {left} left{once}"
    return text if status.speed == 1 else f"{text} (emulated, at speed {status.speed:g})"


def _evidence(status: Status) -> Iterator[Row]:
    for gate in status.gates[-1:]:
        if gate.reason not in status.reason:
            text = plain(f"wave {gate.wave}, {gate.verdict}: {gate.reason}")
            yield Row("Gate", text, rank=2, ticks=gate.verdict == "inconclusive")
    shown = status.reason + "".join(gate.reason for gate in status.gates[-1:])
    if status.canary and status.canary.canary_gpu_hours and status.canary.figures not in shown:
        yield Row("Canary", plain(status.canary.summary), rank=3, ticks=True)
    for probe in status.probes:
        verdict = "waived" if probe.waived else probe.verdict
        yield Row("Probe", plain(f"{probe.name}, {verdict}: {probe.reason}"), rank=3)


def _stage(status: Status) -> str:
    if status.rollback:
        return f"rolling back as {status.rollback}"
    return f"wave {status.wave} of {status.waves}"


def _waves(status: Status) -> Iterator[Row]:
    by_wave: dict[int, Counter[str]] = {}
    for pod in status.pods.values():
        by_wave.setdefault(pod.wave, Counter())[pod.state] += 1
    spines = [each for each in status.switches.values() if each.plane and each.wave]
    for spine in spines:
        by_wave.setdefault(spine.wave or 0, Counter())[spine.state] += 1
    of_spines = {spine.wave for spine in spines}
    bars = {wave: _bar(states) for wave, states in by_wave.items()}
    widest = max(map(len, bars.values()), default=0)
    for wave, bar in sorted(bars.items()):
        bar.append(" " * (widest - len(bar)) + f"  {state_counts(by_wave[wave])}")
        bar.append(" (spines)" * (wave in of_spines))
        yield Row(f"Wave {wave}", bar, rank=abs(wave - status.wave) / 2)


def _bar(states: Counter[str]) -> Text:
    """Draw a bar of pod states, with at least one mark for each state that any pod is in."""
    scale = min(_BAR_WIDTH / states.total(), 1)
    return Text.assemble(
        *(
            (mark * max(round(states[state] * scale), 1), style)
            for state, (mark, style) in POD_STYLES.items()
            if states[state]
        )
    )


def _notes(status: Status) -> Iterator[Row]:
    pods = status.pods.items()
    waiting: Iterator[tuple[str, str]]
    busy: Iterator[tuple[str, str]]
    waiting = ((n, p.reason) for n, p in pods if p.reason and not p.is_final and not p.phase)
    stuck = (
        (name, f"{pod.state}: {pod.reason}")
        for name, pod in pods
        if pod.state in ("blocked", "quarantined", "skipped")
    )
    left = (
        (device, f"{why} (cause: {p.causes[device]})" if device in p.causes else why)
        for _, p in pods
        for device, why in p.failed_devices.items()
        if p.state != "blocked"
    )
    repaired = (each for _, pod in pods for each in pod.repaired.items())
    earlier = ((n, some(faults, 2)) for _, p in pods for n, faults in p.earlier_faults.items())
    busy = ((name, pod.phase.replace("_", " ")) for name, pod in pods if pod.phase)
    switches = status.switches.items()
    spines = [(n, s.reason) for n, s in switches if s.plane and s.state in ("pending", "staged")]
    waiting = chain(waiting, ((name, why) for name, why in spines if why))
    busy = chain(busy, ((name, s.reason or s.phase) for name, s in switches if s.phase))
    for label, rank, groups in (
        ("Not placed", 0.5, grouped(status.replicas_not_placed.items())),
        ("Waiting", 0.5, {} if status.state.ended else grouped(waiting)),
        ("Attention", 0.5, switches_given_up(status.switches) | grouped(stuck)),
        ("Left behind", 1, grouped(left)),
        ("Since", 3, grouped(repaired)),
        ("Old faults", 3, grouped(earlier)),
        ("In progress", 5, grouped(busy)),
    ):
        lines = [
            Text.assemble(plain(some(names, 2), "cyan"), plain(f": {why}"))
            for why, names in groups.items()
        ]
        if len(lines) > _MOST_ROWS:
            lines[_MOST_ROWS:] = [plain(f"and {len(lines) - _MOST_ROWS} more reasons in --json")]
        yield from (Row(label, line, rank + n) for n, line in enumerate(lines))
    for n, note in enumerate(status.unchecked):
        yield Row("Unchecked", plain(note, "yellow"), 3 + n)


def _next(status: Status) -> Iterator[Row]:
    choices = status.next
    for n, choice in enumerate(choices):
        yield Row("Next", plain(f"or {choice}" if n else choice, "bold"), rank=-1)
    if not choices:
        stop = "" if status.aborting else f". To stop it: {command('pause', status.id)}"
        yield Row("Next", plain(f"nothing{stop}"))


def progress_line(status: Status) -> str:
    """Return one line of status for a log or a pipe. It changes only when the rollout does."""
    pods = progress_counts(status.pods_by_state(), switch_states(status.switches))
    reason = f" ({status.reason})" if status.reason else ""
    return f"{status.state}{reason}, {_stage(status)}: {pods}"


def rollouts_view(rollouts: Sequence[Mapping[str, Any]]) -> RenderableType:
    rows = (
        (
            r["id"],
            r["bundle"],
            r["state"] + ", stalled" * bool(r["stalled"]),
            r["started_at"][:16],
            progress_counts(r["pods"], r.get("switches", {})),
        )
        for r in rollouts
    )
    return table(("Rollout", "Bundle", "State", "Started (UTC)", "Pods"), rows)


def progress_counts(pods: Mapping[str, int], switches: Mapping[str, int]) -> str:
    more = f"; switches: {state_counts(Counter(switches))}" if switches else ""
    return state_counts(Counter(pods)) + more


def state_counts(states: Counter[str]) -> str:
    return (
        ", ".join(f"{states[state]:,} {state}" for state in POD_STYLES if states[state])
        or "no pods"
    )
