"""A square for each pod: by its state in a run, and by its wave in a plan."""

from collections import Counter
from dataclasses import dataclass

from rollout.model.report_data import ReportData
from rollout.report.status import LOOKS

_SHADES = 5  # of waves
_USUAL = ("upgraded", "pending")  # every other state has its mark too, for those who miss colour


@dataclass(frozen=True)
class Square:
    look: str
    mark: str
    meaning: str


@dataclass(frozen=True)
class FleetMap:
    fabrics: dict[str, list[tuple[Square, str]]]  # each with what its tip says
    key: dict[Square, int]


_ELSEWHERE = Square("elsewhere", "", "not in this plan")
_UP_TO_DATE = Square("up_to_date", "=", "up to date")


def _of_state(state: str) -> Square:
    return Square(state, "" if state in _USUAL else LOOKS[state][0], state.replace("_", " "))


def fleet_map(data: ReportData) -> FleetMap:
    plan, waves = data.plan, len(data.plan.waves)
    squares: dict[str, tuple[Square, str]] = {}
    for number, wave in enumerate(plan.waves, start=1):
        shade = round((number - 1) * (_SHADES - 1) / max(waves - 1, 1))
        square = Square(f"wave-{shade}", str(number), f"wave {number}")
        squares |= dict.fromkeys(wave.pods, (square, ""))
    squares |= {each.pod: (_of_state("blocked"), f": {each.reason}") for each in plan.blocked}
    squares |= dict.fromkeys(plan.up_to_date, (_UP_TO_DATE, ""))
    for name, pod in data.course.status.pods.items() if data.course else ():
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
    tally = Counter(square for pods in fabrics.values() for square, _ in pods)
    order = [*map(_of_state, LOOKS)] * bool(data.course)
    order += [*(square for square, _ in squares.values()), _ELSEWHERE]
    return FleetMap(fabrics, {square: tally[square] for square in order if tally[square]})
