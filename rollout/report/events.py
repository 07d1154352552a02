"""A rollout's events and their audit, in the terminal."""

from collections.abc import Sequence

from rich.console import Group, RenderableType

from rollout.model.documents.rollouts import Violation
from rollout.model.events import Event
from rollout.model.text import count, printable
from rollout.report.text import plain, table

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
    seconds = round(t)
    return f"{seconds // 3600:3}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def audit_view(events: int, breaches: Sequence[Violation]) -> RenderableType:
    if not breaches:
        return f"No rule was broken, in {count(events, 'event')}."
    rows = ((clock(b.t), b.rule, b.subject, b.what) for b in breaches)
    summary = f"{count(len(breaches), 'violation')}, in {count(events, 'event')}."
    return Group(table(("At", "Rule", "Of", "What happened"), rows), "", plain(summary, "bold red"))
