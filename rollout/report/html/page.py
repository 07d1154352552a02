"""Assembles the HTML report."""

from rollout.model.report_data import ReportData
from rollout.report.html import charts, tables
from rollout.report.html.drawing import Drawing
from rollout.report.html.fleet_map import fleet_map
from rollout.report.html.templating import templates
from rollout.report.html.timeline import minutes_out, timeline
from rollout.report.plan import plan_facts


def render(data: ReportData) -> str:
    """Return the report as a page that works offline, and has no script."""
    return templates().get_template("page.html").render(report_values(data))


def report_values(data: ReportData) -> dict[str, object]:
    """Return what the template report.html needs."""
    plan, history = data.plan, data.history
    runs = _runs(data)
    waves = {name: n for n, wave in enumerate(plan.waves, start=1) for name in wave.pods}
    waves |= {name: pod.wave for name, pod in history.status.pods.items()} if history else {}
    events, end = runs.get("actual" if history else "forecast", ([], 0.0))
    training_gpus = plan.draw.training_gpus if plan.draw else 0
    return {
        "data": data,
        "plan": plan,
        "history": history,
        "tables": tables,
        "facts": plan_facts(plan),
        "fleet": fleet_map(data),
        "timeline": timeline(events, waves, end),
        "pod_times": _pod_times(data),
        "progress": runs and charts.progress(runs, len(waves)),
        "training_gpus": training_gpus,
        "patience": plan.patience_trade and not history and charts.patience(plan.patience_trade),
        "throughput": runs and training_gpus and charts.throughput(runs, training_gpus),
    }


def _runs(data: ReportData) -> charts.Runs:
    runs = {}
    if (draw := data.plan.draw) and draw.events:
        runs["forecast"] = draw.events, max(event["t"] for event in draw.events)
    if history := data.history:
        runs["actual"] = history.events, history.end
    return {style: (events, end) for style, (events, end) in runs.items() if end > 0}


def _pod_times(data: ReportData) -> Drawing | None:
    plan, history = data.plan, data.history
    if history:
        taken = [pod.minutes or 0.0 for pod in history.pods_back.values()]
        p90, budget = history.attempt.pod_p90_minutes, history.attempt.budget_minutes
    else:
        taken = minutes_out(plan.draw.events) if plan.draw else []
        p90, budget = plan.forecast.pod_p90_minutes, plan.budget_minutes
    return charts.pod_times(taken, p90 or 0, budget) if taken else None
