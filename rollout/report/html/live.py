"""Assembles the live pages.

A page is a view inside a frame. The view is the same for everyone, so it can be shared. The frame
is made for each request, and adds the viewer's name, the view's age and the script that updates it.
"""

from base64 import b64encode
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from hashlib import sha256
from importlib.resources import files
from urllib.parse import quote

from markupsafe import Markup

from rollout.model.overview import Overview
from rollout.model.report_data import ReportData
from rollout.model.status import Status
from rollout.report.html import verdicts
from rollout.report.html.page import report_values
from rollout.report.html.templating import templates
from rollout.report.status import POD_STYLES
from rollout.report.text import age, grouped, hours


@dataclass(frozen=True)
class TemporalLinks:
    """Holds a rollout's addresses in the Temporal web UI."""

    workflow: str
    all_workflows: str
    pods: dict[str, str] = field(default_factory=dict)  # those being worked on


@dataclass(frozen=True)
class View:
    subject: str  # for the tab's title
    verdict: verdicts.Verdict
    html: Markup
    root: str  # the fleet's page, relative to this one


def fleet_view(overview: Overview, links: Mapping[str, TemporalLinks | None]) -> View:
    """Draw the fleet. `links` has an entry for each live rollout."""
    fleet = overview.fleet
    values = {
        "fleet": fleet,
        "overview": overview,
        "tasks": verdicts.tasks_of(fleet),
        "links": links,
        "page_of": lambda rollout_id: f"rollouts/{quote(rollout_id, safe='')}",
        "ago": lambda instant: f"{age(instant, fleet.at)} ago",
        "hours": hours,
        "in_order": _in_order,
    }
    return _view("fleet.html", "Fleet", verdicts.fleet_verdict(fleet), "./", values)


def rollout_view(data: ReportData, status: Status, links: TemporalLinks | None) -> View:
    """Draw a rollout's report, under what it needs now."""
    idle = (
        (n, p.reason) for n, p in status.pods.items() if p.reason and not (p.is_final or p.phase)
    )
    values = report_values(data) | {
        "status": status,
        "commands": verdicts.next_commands(status),
        "busy": {name: pod for name, pod in status.pods.items() if pod.phase},
        "waiting": {} if status.state.ended else grouped(idle),
        "links": links,
    }
    subject = f"{status.bundle}, rollout {status.id}"
    return _view("rollout.html", subject, verdicts.rollout_verdict(status), "../", values)


def _view(
    template: str, subject: str, verdict: verdicts.Verdict, root: str, values: Mapping[str, object]
) -> View:
    html = templates().get_template(template).render(values, verdict=verdict)
    return View(subject, verdict, Markup(html), root)


def _in_order(states: Mapping[str, int]) -> dict[str, int]:
    """Return the counts of pods by state, from those that are done to those that have not begun."""
    counts = Counter(states)
    return {state: counts[state] for state in POD_STYLES if counts[state]}


def framed(view: View, viewer: str, read_at: datetime, seconds_old: float) -> str:
    """Return the whole page."""
    return (
        templates()
        .get_template("frame.html")
        .render(
            view=view,
            viewer=viewer,
            read_at=read_at,
            seconds_old=seconds_old,
            style=_style(),
            script=_script(),
            edition=_digest(_style() + _script()),
        )
    )


def content_security_policy() -> str:
    """Return the header that lets a page run its own script and no other."""
    return "; ".join(
        (
            "default-src 'none'",
            f"script-src '{_digest(_script())}'",
            f"style-src '{_digest(_style())}'",
            "style-src-attr 'unsafe-inline'",  # the widths of bars
            "img-src data:",
            "connect-src 'self'",
            "form-action 'self'",
            "base-uri 'none'",
            "frame-ancestors 'none'",
        )
    )


def _style() -> Markup:
    return _asset("page.css") + _asset("live.css")


def _script() -> Markup:
    return _asset("live.js")


@cache
def _asset(name: str) -> Markup:
    return Markup(files(__package__).joinpath("templates", name).read_text(encoding="utf-8"))


def _digest(text: str) -> str:
    return "sha256-" + b64encode(sha256(text.encode()).digest()).decode()
