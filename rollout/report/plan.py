"""A plan, in the terminal."""

from rich.console import Group, RenderableType

from rollout.model.plan import Plan
from rollout.model.text import count, some
from rollout.report.text import facts, grouped, hours, minutes, plain, table

_MOST_RESERVES_SHOWN = 12


def plan_view(plan: Plan) -> RenderableType:
    forecast = plan.forecast
    moves = [
        count(n, kind.replace("_", " ").replace("rotate", "rotation"))
        for kind, n in forecast.moves.items()
    ]
    p90 = f"{forecast.pod_p90_minutes:g} min, against a budget of {minutes(plan.budget_minutes)}"
    rows: list[tuple[str, object]] = [
        ("Plan", plan.id),
        ("Bundle", plan.bundle),
        ("Scope", f"{count(plan.pods, 'pod')}, {count(plan.gpus, 'GPU')}"),
    ]
    if plan.up_to_date:
        rows.append(("Up to date", f"{count(len(plan.up_to_date), 'pod')}, left alone"))
    if plan.pods:
        rows += [
            ("Staging", "while jobs run" if plan.staging else "off (stage_while_running)"),
            ("Moves", ", ".join(moves) or "no job is stopped"),
            ("Duration", f"{hours(forecast.hours_p50)} (P50), {hours(forecast.hours_p90)} (P90)"),
            ("Pod P90", plain(p90, "bold red" if plan.over_budget else "")),
            ("Cost", f"{forecast.lost_gpu_hours:,.0f} GPU-hours lost"),
        ]
    parts: list[RenderableType] = [facts(rows)]
    if plan.waves:
        waves = ((n, len(w.pods), some(w.pods, 6)) for n, w in enumerate(plan.waves, start=1))
        parts += ["", table(("Wave", "Pods", "Which"), waves)]
    if plan.reserves and len(plan.reserves) <= _MOST_RESERVES_SHOWN:
        reserves = ((r.fabric, r.platform, r.spares, r.reserve) for r in plan.reserves)
        parts += ["", table(("Fabric", "Platform", "Spares", "Kept in reserve"), reserves)]
    if plan.blocked:
        blocked = grouped((pod.pod, pod.reason) for pod in plan.blocked)
        parts += ["", table(("Blocked", "Why"), ((some(p), why) for why, p in blocked.items()))]
    for warning in plan.warnings:
        parts += ["", plain(warning, "yellow")]
    return Group(*parts)
