"""Putting the page together."""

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
    """Escaping stops markup. This stops control characters, such as those that reverse a line."""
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
    plan, course = data.plan, data.course
    courses = _courses(data)
    waves = {name: n for n, wave in enumerate(plan.waves, start=1) for name in wave.pods}
    waves |= {name: pod.wave for name, pod in course.status.pods.items()} if course else {}
    events, end = courses.get("actual" if course else "forecast", ([], 0.0))
    training_gpus = plan.draw.training_gpus if plan.draw else 0
    return templates.get_template("page.html").render(
        data=data,
        plan=plan,
        course=course,
        tables=tables,
        facts=plan_facts(plan),
        fleet=fleet_map(data),
        timeline=timeline(events, waves, end),
        pod_times=_pod_times(data),
        progress=courses and charts.progress(courses, len(waves)),
        training_gpus=training_gpus,
        throughput=courses and training_gpus and charts.throughput(courses, training_gpus),
    )


def _courses(data: ReportData) -> charts.Courses:
    courses = {}
    if (draw := data.plan.draw) and draw.events:
        courses["forecast"] = draw.events, max(event["t"] for event in draw.events)
    if course := data.course:
        courses["actual"] = course.events, course.end
    return {look: (events, end) for look, (events, end) in courses.items() if end > 0}


def _pod_times(data: ReportData) -> Drawing | None:
    plan, course = data.plan, data.course
    if course:
        taken = [pod.minutes or 0.0 for pod in course.pods_back.values()]
        p90, budget = course.attempt.pod_p90_minutes, course.attempt.budget_minutes
    else:
        taken = minutes_out(plan.draw.events) if plan.draw else []
        p90, budget = plan.forecast.pod_p90_minutes, plan.budget_minutes
    return charts.pod_times(taken, p90 or 0, budget) if taken else None
