"""Shows targets, pins and freezes, and what converging does, in the terminal."""

from collections.abc import Sequence
from datetime import datetime

from rich.console import Group, RenderableType

from rollout.model.documents.directives import Convergence, Directive, Freeze, Target
from rollout.model.text import count, some
from rollout.report.text import grouped, hours, plain, table

# A fleet's reasons may all differ, and the rest are in the JSON.
_MOST_REASONS = 20


def directives_view(directives: Sequence[Directive]) -> RenderableType:
    """Return a table of targets, of pins or of freezes."""
    rows = [_cells(each) for each in directives]
    return table(list(rows[0]), (list(row.values()) for row in rows))


def _cells(directive: Directive) -> dict[str, object]:
    cells: dict[str, object] = {"Id": directive.id}
    if isinstance(directive, Target):
        cells["Bundle"] = directive.bundle
    if isinstance(directive, Freeze):
        cells["Freeze"] = directive.name
    begins = directive.starts_at if isinstance(directive, Freeze) else directive.created_at
    return cells | {
        "State": directive.state + (f" by {directive.lifted_by}" if directive.lifted_by else ""),
        "Select": " ".join(directive.selectors) or "every pod",
        "Pods": f"{len(directive.pods):,}",
        "From (UTC)": _time(begins),
        "Until (UTC)": _time(directive.lifted_at or directive.until),
        "By": directive.by,
        "Reason": directive.reason,
    }


def _time(moment: datetime | None) -> str:
    return f"{moment:%Y-%m-%d %H:%M}" if moment else "no end"


def convergence_view(found: Convergence) -> RenderableType:
    parts: list[RenderableType] = [plain(f"{count(found.on_target, 'pod')} on target.")]
    rows = [
        (
            step.id or "not started",
            f"repair {some(step.devices)}" if step.devices else f"upgrade {some(step.pods)}",
            step.bundle,
            f"{hours(step.hours_p50)}, {step.lost_gpu_hours:,.0f} GPU-hours lost",
        )
        for step in (*found.rollouts, *found.repairs)
    ]
    parts += ["", table(("Rollout", "Work", "To", "Forecast"), rows)] if rows else []
    if found.under_way:
        parts += ["", plain(f"Already under way: {some(found.under_way)}.")]
    for heading, reasons in (("Waiting", found.waiting), ("Needs a person", found.needs_a_person)):
        groups = [(some(names), why) for why, names in grouped(reasons.items()).items()]
        if len(groups) > _MOST_REASONS:
            groups[_MOST_REASONS:] = [("and others", "--json lists them all")]
        parts += ["", table((heading, "Why"), groups)] if groups else []
    return Group(*parts)
