"""Draws the charts of pod times, progress and training throughput."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from rollout.model.events import Event
from rollout.model.plan import WithInterruptions
from rollout.model.text import count
from rollout.model.values import format_duration
from rollout.planning.audit.cost import losses
from rollout.planning.forecast.progress_curve import returns
from rollout.report.html.drawing import HALF, WIDE, Drawing, plot, round_seconds, steps
from rollout.report.text import minutes

# More bars or slices would show finer detail, but each would be only a few pixels wide.
_BARS = 40
_SLICES = 200
_ROOM_FOR_LABELS = 1.15
_FARTHEST_BUDGET = 4  # times the slowest pod: beyond that it would squash the bars

# The events and the end time of the "forecast" run and of the "actual" one.
Runs = Mapping[str, tuple[list[Event], float]]


def pod_times(taken: Sequence[float], p90: float, budget: float) -> Drawing:
    """Draw a histogram of pod times, with the P90 and the budget. All are in minutes."""
    shows_budget = budget <= _FARTHEST_BUDGET * max(taken)
    longest = max(*taken, budget * shows_budget, 1) * 60
    width = round_seconds(longest / _BARS)
    bars = Counter((math.ceil(each * 60 / width) or 1, each > budget) for each in taken)
    tallest = max(bars[n, False] + bars[n, True] for n, _ in bars)
    seconds = (math.ceil(longest / width) + 1) * width
    drawing, x, y = plot("Pod times against the budget", HALF, seconds, tallest)
    for (n, is_late), pods in sorted(bars.items()):
        below = bars[n, False] * is_late
        between = f"{format_duration((n - 1) * width)} to {format_duration(n * width)}"
        xs, ys = (x((n - 1) * width), x(n * width) - 1), (y(below), y(below + pods))
        drawing.box("lost" if is_late else "out", xs, ys, f"{count(pods, 'pod')}: {between}")
    drawing.key = {"out": "within the budget", "lost": "over it", "p90": f"P90, {p90:g} min"}
    drawing.line("p90", [(x(p90 * 60), y.end - 8), (x(p90 * 60), y.start)])
    if shows_budget:
        drawing.line("budget", [(x(budget * 60), y.end - 8), (x(budget * 60), y.start)])
    drawing.key["budget"] = f"budget, {minutes(budget)}" + " (off the chart)" * (not shows_budget)
    return drawing


def progress(runs: Runs, pods: int) -> Drawing:
    seconds = max(end for _, end in runs.values())
    drawing, x, y = plot("Pods back over time", HALF, seconds, pods)
    for style, (events, end) in runs.items():
        times = [0.0, *returns([event for event in events if not event.get("undoing")])]
        points = {x(t): y(back) for back, t in enumerate(times)}
        drawing.line(style, steps(list(points.items()), x(end)))
        drawing.key[style] = style
    return drawing


def throughput(runs: Runs, training_gpus: int) -> Drawing:
    seconds = max(end for _, end in runs.values())
    drawing, x, y = plot("Training throughput over time", WIDE, seconds, 100, "%")
    width = seconds / _SLICES
    for style, (events, end) in runs.items():
        lost = mean_gpus_lost(events, end, width)
        points = [
            (x(n * width), y(100 - 100 * gpus / training_gpus)) for n, gpus in enumerate(lost)
        ]
        drawing.line(style, steps(points, x(end)))
        drawing.key[style] = style
    return drawing


def patience(trade: Mapping[float, WithInterruptions]) -> Drawing:
    """Draw the GPU-hours lost against the time taken, with a point for each patience in hours."""
    seconds = max(found.hours_p50 for found in trade.values()) * 3600 * _ROOM_FOR_LABELS
    most = max(found.lost_gpu_hours for found in trade.values()) * _ROOM_FOR_LABELS
    drawing, x, y = plot("GPU-hours lost against the time taken", WIDE, seconds, max(most, 1))
    points = [(x(found.hours_p50 * 3600), y(found.lost_gpu_hours)) for found in trade.values()]
    drawing.line("actual", points)
    for (hours, found), (left, top) in zip(trade.items(), points, strict=True):
        tip = f"{found.hours_p50:,.1f} h, {found.lost_gpu_hours:,.0f} GPU-hours"
        drawing.box("actual", (left - 3, left + 3), (top - 3, top + 3), tip)
        drawing.label("", left + 6, top - 8, f"patience {format_duration(hours * 3600)}")
    drawing.key["actual"] = "GPU-hours lost, against the time that the rollout takes"
    return drawing


def mean_gpus_lost(events: list[Event], end: float, width: float) -> list[float]:
    """Return the mean GPUs lost in each slice of `width` seconds. The last may be shorter."""
    lost = [0.0] * max(math.ceil(end / width - 1e-9), 1)
    for start, until, gpus in losses(events, end):
        for n in range(int(start / width), min(int(until / width) + 1, len(lost))):
            left, right = n * width, min((n + 1) * width, end)
            if (overlap := min(until, right) - max(start, left)) > 0:
                lost[n] += gpus * overlap / (right - left)
    return lost
