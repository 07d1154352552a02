"""Shows which versions devices run, and how those differ from what they should, in the terminal."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta

from rich.console import Group, RenderableType

from rollout.model.documents.inventory import DeviceRead, Drift, OffBaseline, Versions
from rollout.model.text import count, some
from rollout.report.text import age, grouped, plain, table

_MOST_ROWS = 40  # of one table; a fleet's versions may all differ
_OLD = timedelta(days=1)  # a clean result mentions a reading that is older than this


def versions_view(found: Versions, now: datetime) -> RenderableType:
    if not found.devices:
        return f"The inventory {'was' if found.as_of else 'is'} empty."
    parts: list[RenderableType] = []
    if found.versions:
        most = 2 if found.version is None else 10
        rows = [
            (each.component, each.version, f"{each.count:,}", some(each.devices, most))
            for each in found.versions
        ]
        parts += [_capped(("Component", "Version", "Devices", ""), rows), ""]
    if found.unknown:
        parts += [_by_reason("Unknown", grouped(found.unknown.items())), ""]
    parts.append(plain(_verdict(found)))
    if found.oldest_read:
        parts.append(plain(_oldest(found.oldest_read, now)))
    return Group(*parts)


def _verdict(found: Versions) -> str:
    when = f"As of {found.as_of:%Y-%m-%d %H:%M:%S} UTC" if found.as_of else "As of the last scan"
    unknown = f"{len(found.unknown):,} unknown"
    if found.version is None:
        return f"{when}: {count(found.devices, 'device')}, {unknown}."
    running = len({name for each in found.versions for name in each.devices})
    doubt = ", which may run it" * bool(found.unknown)
    of_all = f"{running:,} of {count(found.devices, 'device')}"
    return f"{when}: {of_all} seen with {found.version}, and {unknown}{doubt}."


def _oldest(read: DeviceRead, now: datetime) -> str:
    return f"The oldest reading is that of {read.device}, {age(read.at, now)} ago."


def drift_view(drift: Drift, bundle: str | None, now: datetime) -> RenderableType:
    """Show how devices differ from `bundle`, or from their baselines and targets if it is None."""
    changed = (
        (c.device, f"{c.component} went from {c.previous} to {c.version}")
        for c in drift.unexplained_changes
    )
    mixed = ((m.pod, f"{m.component}: {', '.join(m.versions)}") for m in drift.mixed_pods)
    unverified = ((n, "not verified yet") for n in drift.replaced if n not in drift.unknown)
    uncompared = ((name, "it has no baseline and no target") for name in drift.not_compared)
    sections = {f"Differs from {bundle or 'the baseline'}": _differences(drift.off_baseline)}
    for target in dict.fromkeys(each.target for each in drift.off_target):
        its_own = [each for each in drift.off_target if each.target == target]
        sections[f"Differs from the target {target}"] = _differences(its_own)
    sections |= {
        "Changed outside a rollout": changed,
        "Mixed firmware": mixed,
        "Replaced": unverified,
        "Not known": [*drift.unknown.items(), *uncompared],
    }
    parts: list[RenderableType] = []
    for heading, reasons in sections.items():
        if groups := grouped(reasons):
            parts += ["", _by_reason(heading, groups)]
    parts = parts[1:] or [plain("No drift, as of the last scan.")]
    if drift.oldest_read and now - drift.oldest_read.at > _OLD:
        parts += ["", plain(_oldest(drift.oldest_read, now))]
    return Group(*parts)


def _differences(found: Iterable[OffBaseline]) -> Iterable[tuple[str, str]]:
    return (
        (d.device, f"{d.component} is {d.version or 'missing'}, not {d.expected[0]}") for d in found
    )


def _by_reason(heading: str, groups: Mapping[str, list[str]]) -> RenderableType:
    return _capped((heading, ""), [(some(names, 3), why) for why, names in groups.items()])


def _capped(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> RenderableType:
    shown = table(headings, rows[:_MOST_ROWS])
    more = len(rows) - _MOST_ROWS
    return Group(shown, plain(f"and {count(more, 'more row')} in --json")) if more > 0 else shown
