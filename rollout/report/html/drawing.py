"""Defines shapes and axes. The templates turn them into SVG, and escape their text."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from rollout.model.values import format_duration

WIDE, HALF = 1100, 530  # pixels: a chart that spans the page, and one of a pair
_MOST_TICKS = 8  # so that their labels don't overlap
_ROUND_SECONDS = (1, 5, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200)
_DAY = 86_400


@dataclass(frozen=True)
class Shape:
    tag: str
    style: str  # its CSS classes
    attributes: dict[str, object]
    text: str = ""
    tip: str = ""


@dataclass(frozen=True)
class Axis:
    """Maps values from zero to `most` onto the pixels from `start` to `end`."""

    most: float
    start: float
    end: float

    def __call__(self, value: float) -> float:
        share = min(max(value / self.most, 0), 1) if self.most else 0
        return round(self.start + share * (self.end - self.start), 1)


def round_step(least: float) -> float:
    """Round up to 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * times for times in (1, 2, 5, 10) if power * times >= least)


def round_seconds(least: float) -> float:
    return next((s for s in _ROUND_SECONDS if s >= least), None) or _DAY * math.ceil(least / _DAY)


def _multiples(step: float, most: float) -> list[float]:
    return [step * n for n in range(int(most / step + 1e-9) + 1)]


@dataclass
class Drawing:
    description: str
    width: int
    height: int
    shapes: list[Shape] = field(default_factory=list)
    key: dict[str, str] = field(default_factory=dict)  # what each style means

    def box(self, style: str, xs: tuple[float, float], ys: tuple[float, float], tip: str) -> None:
        """Add a rectangle. It is at least one pixel wide, so that a short time still shows."""
        size = {"width": round(max(xs[1] - xs[0], 1), 1), "height": round(abs(ys[1] - ys[0]), 1)}
        self.shapes.append(Shape("rect", style, {"x": xs[0], "y": min(ys), **size}, tip=tip))

    def line(self, style: str, points: Iterable[tuple[float, float]], tip: str = "") -> None:
        joined = " ".join(f"{x:g},{y:g}" for x, y in points)
        self.shapes.append(Shape("polyline", style, {"points": joined}, tip=tip))

    def label(self, style: str, x: float, y: float, text: str, tip: str = "") -> None:
        self.shapes.append(Shape("text", style, {"x": x, "y": y}, text, tip))

    def mark_times(self, x: Axis, top: float, bottom: float) -> None:
        for t in _multiples(round_seconds(x.most / _MOST_TICKS), x.most):
            self.line("grid", [(x(t), top), (x(t), bottom + 4)])
            self.label("tick", x(t), bottom + 17, format_duration(t) if t else "0")

    def mark_levels(self, y: Axis, x: Axis, named: Callable[[float], str]) -> None:
        for level in _multiples(round_step(max(y.most / 5, 1)), y.most):
            self.line("grid", [(x.start - 4, y(level)), (x.end, y(level))])
            self.label("tick end", x.start - 8, y(level) + 4, named(level))


def plot(
    description: str, width: int, seconds: float, most: float, unit: str = ""
) -> tuple[Drawing, Axis, Axis]:
    """Return an empty chart of something against time, with its two axes."""
    drawing = Drawing(description, width, 240)
    x, y = Axis(seconds, 52, width - 20), Axis(most, drawing.height - 24, 22)
    drawing.mark_times(x, y.end, y.start)
    drawing.mark_levels(y, x, lambda level: f"{level:,.0f}{unit}")
    return drawing, x, y


def steps(points: Sequence[tuple[float, float]], until: float) -> list[tuple[float, float]]:
    """Turn points into a step line, in which each level holds until the next point."""
    ends = [*(x for x, _ in points[1:]), until]
    return [(edge, y) for (x, y), end in zip(points, ends, strict=True) for edge in (x, end)]
