"""Shows what `inventory probe` found, in the terminal."""

from collections.abc import Sequence

from rich.console import Group, RenderableType

from rollout.model.platform import Kind
from rollout.model.probe_report import ProbeReport, TargetFound
from rollout.model.text import count
from rollout.report.text import facts, plain, table

_PLACEHOLDERS = {
    "{expected}": "the components in its `expect`",
    "{first_expected}": "the first component in its `expect`",
}


def _listed(label: str, lines: Sequence[str], style: str = "") -> list[tuple[str, object]]:
    return [("" if number else label, plain(line, style)) for number, line in enumerate(lines)]


def _target(found: TargetFound) -> str:
    if found.problem:
        return f"can't be sent: {found.problem}"
    to = ", ".join(_PLACEHOLDERS.get(each, each) for each in found.targets)
    when = f", applied {found.apply_time}" if found.apply_time else ""
    return (f"sent to {to}" if to else "the device finds the parts itself") + when


def probe_view(report: ProbeReport) -> RenderableType:
    upload, cycle = report.upload, report.cycle
    by_how: dict[str, list[str]] = {}
    for name, found in report.targets.items() if upload else ():
        by_how.setdefault(_target(found), []).append(name)
    rows: list[tuple[str, object]] = [
        ("Device", ", ".join(filter(None, (report.vendor, report.product))) or "it doesn't say"),
        ("Serial", report.serial or "none"),
        (
            "Taken as",
            f"a {report.kind} device of {report.platform}, in the {report.dialect} dialect",
        ),
        ("Manager", report.manager or "none"),
        ("Upload", f"{upload.via} to {upload.uri}" if upload else "none"),
        *_listed("Targets", [f"{', '.join(names)}: {how}" for how, names in by_how.items()]),
        ("Staging", "offered" if upload and upload.stages else "not offered"),
    ]
    if report.kind is not Kind.POWER:
        rows += [
            ("System", report.system or "none"),
            ("Power cycle", f"{cycle.reset_type} to {cycle.uri}" if cycle else "none"),
            ("Booted when", report.booted),
            ("Leaks", count(len(report.leak_detectors), "detector")),
        ]
    rows += _listed("Unchecked", report.unchecked, "yellow")
    rows += _listed("Problems", report.problems, "bold red") or [("Problems", "none")]
    return Group(table(("Component", "Version"), report.firmware.items()), "", facts(rows))
