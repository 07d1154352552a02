"""Assembles the HTML report."""

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from rich.text import Text

from rollout.model.report_data import ReportData
from rollout.model.text import count, printable, some
from rollout.report.html import charts, tables
from rollout.report.html.drawing import Drawing
from rollout.report.html.fleet_map import fleet_map
from rollout.report.html.timeline import minutes_out, timeline
from rollout.report.plan import plan_facts


def _as_text(value: object) -> object:
    """Spell out control characters, such as those that reverse a line, which escaping leaves in."""
    if isinstance(value, Markup):
        return value
    if isinstance(value, Text):
        return value.plain
    return "" if value is None else printable(str(value))


def render(data: ReportData) -> str:
    templates = Environment(
        loader=PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals |= {"count": count, "some": some}
    plan, history = data.plan, data.history
    runs = _runs(data)
    waves = {name: n for n, wave in enumerate(plan.waves, start=1) for name in wave.pods}
    waves |= {name: pod.wave for name, pod in history.status.pods.items()} if history else {}
    events, end = runs.get("actual" if history else "forecast", ([], 0.0))
    training_gpus = plan.draw.training_gpus if plan.draw else 0
    return templates.get_template("page.html").render(
        data=data,
        plan=plan,
        history=history,
        tables=tables,
        facts=plan_facts(plan),
        fleet=fleet_map(data),
        timeline=timeline(events, waves, end),
        pod_times=_pod_times(data),
        progress=runs and charts.progress(runs, len(waves)),
        training_gpus=training_gpus,
        throughput=runs and training_gpus and charts.throughput(runs, training_gpus),
    )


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
