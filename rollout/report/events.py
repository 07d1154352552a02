"""Shows a rollout's events and their audit in the terminal."""

from collections.abc import Sequence

from rich.console import Group, RenderableType

from rollout.model.documents.rollouts import Violation
from rollout.model.events import Event
from rollout.model.text import count, printable
from rollout.planning.audit.audit import Rule
from rollout.report.text import plain, table

_RULE_NAMES = {rule.value: f"{rule.label} ({rule.value})" for rule in Rule}
_COSTING_DETAILS = {
    "origin",
    "promised",
    "megawatts",
    "job_gpus",
    "spare_replicas",
    "restart",
    "leave_stall",
    "join_stall",
}


def event_line(event: Event) -> str:
    details = [
        f"{key}={','.join(value) if isinstance(value, list) else value}"
        for key, value in event.items()
        if key not in {"t", "event", "at"} | _COSTING_DETAILS and value is not None
    ]
    return printable(f"{clock(event['t'])}  {event['event']:18}  {' '.join(details)}")


def clock(t: float) -> str:
    """Format seconds from the start as `H:MM:SS`, padded so that lines align."""
    seconds = round(t)
    return f"{seconds // 3600:3}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def audit_view(events: int, violations: Sequence[Violation]) -> RenderableType:
    if not violations:
        return f"No rule was broken, in {count(events, 'event')}."
    rows = ((clock(v.t), _RULE_NAMES.get(v.rule, v.rule), v.subject, v.what) for v in violations)
    summary = f"{count(len(violations), 'violation')}, in {count(events, 'event')}."
    return Group(
        table(("At", "Rule", "Subject", "What happened"), rows), "", plain(summary, "bold red")
    )
