"""Shows interruptions by bundle, and goodput by rollout, in the terminal."""

from rich.console import Group, RenderableType

from rollout.model.interruptions import Rate, Reliability, Suspect
from rollout.model.text import count
from rollout.report.text import hours, plain, table

_BEFORE = "(before its first rollout)"


def _figure(value: float | None, interval: tuple[float, float | None], digits: int) -> str:
    low, high = interval
    if high is None:
        bounds = f"over {low:,.{digits}f}"
        return bounds if value is None else f"{value:,.{digits}f} ({bounds})"
    return f"{value or 0:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"


def _verdict(rate: Rate) -> str:
    against = f"{rate.replaced or 'the firmware before it'} on {rate.platform}"
    answer = {"better": "is better than", "worse": "is worse than"}.get(rate.verdict or "")
    text = f"{rate.bundle} {answer or 'cannot yet be told apart from'} {against}"
    if rate.rate_ratio_interval is None:
        return f"{text}: neither has been interrupted."
    ratio = _figure(rate.rate_ratio, rate.rate_ratio_interval, 2)
    return f"{text}: {ratio} times as many interruptions."


def _suspects(suspects: list[Suspect]) -> RenderableType:
    if not suspects:
        return plain(
            "No tray is suspect. An interruption counts only if it names a node or device."
        )
    rows = ((each.device, each.pod, f"{each.score:.2f}", each.reason) for each in suspects)
    return table(("Suspect tray", "Pod", "Score", "Why"), rows)


def reliability_view(report: Reliability, with_suspects: bool = False) -> RenderableType:
    parts: list[RenderableType] = []
    if report.bundles:
        rows = (
            (
                rate.bundle or _BEFORE,
                rate.platform,
                f"{rate.gpu_hours:,.0f}",
                rate.interruptions,
                _figure(rate.gpu_hours_between, rate.gpu_hours_between_interval, 0),
                _figure(rate.per_day_per_8000_gpus, rate.per_day_per_8000_gpus_interval, 1),
            )
            for rate in report.bundles
        )
        headings = ("Bundle", "Platform", "GPU-hours", "Interruptions")
        parts += [table((*headings, "GPU-hours between", "A day for 8,000 GPUs"), rows), ""]
        parts += [plain(_verdict(rate), "bold") for rate in report.bundles if rate.verdict]
        span = f"{report.periods[0][0]:%Y-%m-%d %H:%M} to {report.periods[-1][1]:%Y-%m-%d %H:%M}"
        note = f"From {span} UTC, where interruptions are on record. Intervals are at 95%."
        if report.left_out:
            incidents = count(report.left_out, "incident")
            note += f" Left out: {incidents} that a rollout caused, or on mixed bundles."
        parts.append(plain(note))
    else:
        parts.append(
            plain("No training is on record. Run a worker, or `rollout interruptions import FILE`.")
        )
    if report.rollouts:
        each = (
            (
                r.id,
                r.bundle,
                hours(r.hours),
                f"{r.lost_gpu_hours:,.0f}",
                "no training" if r.goodput is None else f"{r.goodput:.1%}",
            )
            for r in report.rollouts
        )
        parts += ["", table(("Rollout", "Bundle", "Took", "GPU-hours lost", "Goodput"), each)]
    if with_suspects:
        parts += ["", _suspects(report.suspects)]
    return Group(*parts)
