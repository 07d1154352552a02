"""Draws a square for each pod, coloured by its state in a rollout or by its wave in a plan."""

from collections import Counter
from dataclasses import dataclass

from rollout.model.report_data import ReportData
from rollout.report.status import POD_STYLES

_SHADES = 5  # colours for waves; page.css defines this many
_USUAL = ("upgraded", "pending")  # every other state has its mark too, so colour isn't needed


@dataclass(frozen=True)
class Square:
    style: str
    mark: str
    meaning: str


@dataclass(frozen=True)
class FleetMap:
    fabrics: dict[str, list[tuple[Square, str]]]  # each with what its tip says
    key: dict[Square, int]


_ELSEWHERE = Square("elsewhere", "", "not in this plan")
_UP_TO_DATE = Square("up_to_date", "=", "up to date")


def _of_state(state: str) -> Square:
    return Square(state, "" if state in _USUAL else POD_STYLES[state][0], state.replace("_", " "))


def fleet_map(data: ReportData) -> FleetMap:
    plan, waves = data.plan, len(data.plan.waves)
    squares: dict[str, tuple[Square, str]] = {}
    for number, wave in enumerate(plan.waves, start=1):
        shade = round((number - 1) * (_SHADES - 1) / max(waves - 1, 1))
        square = Square(f"wave-{shade}", str(number), f"wave {number}")
        squares |= dict.fromkeys(wave.pods, (square, ""))
    squares |= {each.pod: (_of_state("blocked"), f": {each.reason}") for each in plan.blocked}
    squares |= dict.fromkeys(plan.up_to_date, (_UP_TO_DATE, ""))
    for name, pod in data.history.status.pods.items() if data.history else ():
        took = f", {pod.minutes:g} min" if pod.minutes is not None else ""
        why = f": {pod.reason}" if pod.reason else ""
        squares[name] = _of_state(pod.state), f", wave {pod.wave}{took}{why}"
    fabrics = {
        fabric: [
            (square, f"{name}: {square.meaning}{more}")
            for name in pods
            for square, more in [squares.get(name, (_ELSEWHERE, ""))]
        ]
        for fabric, pods in data.fabrics.items()
    }
    counts = Counter(square for pods in fabrics.values() for square, _ in pods)
    order = [*map(_of_state, POD_STYLES)] * bool(data.history)
    order += [*(square for square, _ in squares.values()), _ELSEWHERE]
    return FleetMap(fabrics, {square: counts[square] for square in order if counts[square]})
