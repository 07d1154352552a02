"""Shows the whole fleet's status in the terminal."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.text import Text

from rollout.model.documents.directives import Directive, Freeze
from rollout.model.documents.fleet import Attention, Baseline, FleetStatus, TargetProgress
from rollout.model.documents.rollouts import RolloutSummary
from rollout.model.text import count, some
from rollout.report.fitted_rows import FittedRows, Row, all_rows
from rollout.report.status import progress_counts
from rollout.report.switches import switch_count
from rollout.report.text import age, plain

_MOST_ROWS = 3  # under one label
_MOST_ITEMS = 8  # that need a person, at two lines each
_LONGEST_REASON = 160  # characters, which is two lines of a small terminal


def fleet_view(fleet: FleetStatus, fits_screen: bool) -> RenderableType:
    """Return the status, which `fits_screen` cuts to the terminal's height."""
    if not (fleet.pods or fleet.devices.total or fleet.attention):
        return "The inventory is empty. Run `rollout inventory import FILE`."
    rows = [
        *_summary(fleet),
        *_capped("Runs", [*map(_baseline, fleet.baselines)], "inventory list"),
        *_capped(
            "Target", [_target(t) for t in fleet.targets if t.pods or t.switches], "target list"
        ),
        *_capped("Pin", [_directive(pin) for pin in fleet.pins], "pin list"),
        *_capped("Freeze", [_freeze(freeze) for freeze in fleet.freezes], "freeze list"),
        *_capped("Rollout", [*map(_rollout, fleet.rollouts)], "list"),
        *_attention(fleet.attention),
    ]
    hint = "There is more in `rollout status --json`."
    return FittedRows(rows, hint) if fits_screen else all_rows(rows)


def _summary(fleet: FleetStatus) -> Iterator[Row]:
    devices = fleet.devices
    size = (count(fleet.pods, "pod"), count(devices.total, "device"), count(fleet.gpus, "GPU"))
    yield Row("Fleet", plain(", ".join(size)), rank=-1)
    if devices.oldest_read and devices.newest_read_at:
        newest, oldest = (
            age(at, fleet.at) for at in (devices.newest_read_at, devices.oldest_read.at)
        )
        text = f"{newest} ago; the oldest reading is {oldest} old ({devices.oldest_read.device})"
        yield Row("Scanned", plain(text), rank=-1)
    else:
        yield Row("Scanned", plain("never"), rank=-1)
    drift = [f"{devices.off_target:,} off target"] * bool(fleet.targets)
    drift += [f"{devices.off_baseline:,} off baseline", f"{devices.unknown:,} unknown"]
    yield Row("Devices", plain(", ".join(drift)), rank=-1)


def _capped(label: str, lines: list[str], lists_all: str) -> Iterator[Row]:
    if len(lines) > _MOST_ROWS + 1:
        lines[_MOST_ROWS:] = [f"and {len(lines) - _MOST_ROWS:,} more: rollout {lists_all}"]
    yield from (Row(label, plain(line), rank=n) for n, line in enumerate(lines))


def _baseline(group: Baseline) -> str:
    runs = " + ".join(group.layers) or "no known bundle"
    return f"{runs} on {count(len(group.pods), f'{group.platform} pod')}"


def _target(target: TargetProgress) -> str:
    others = {"off": target.off_target, "unknown": target.unknown, "pinned": target.pinned}
    counts = [f"{len(target.on_target):,} of {count(len(target.pods), 'pod')} on it"]
    counts += [f"{len(pods):,} {state}" for state, pods in others.items() if pods]
    counts = counts * bool(target.pods) + [switch_count(len(target.switches))] * bool(
        target.switches
    )
    scope = f" for {some(target.selectors, 2)}" if target.selectors else ""
    return f"{target.bundle}{scope}: {', '.join(counts)}"


def _directive(directive: Directive) -> str:
    until = f" until {directive.until:%Y-%m-%d %H:%M} UTC" if directive.until else ""
    why = f": {_shortened(directive.reason)}" if directive.reason else ""
    switches = f" and {switch_count(len(directive.switches))}" if directive.switches else ""
    return f"{count(len(directive.pods), 'pod')}{switches}{until}, by {directive.by}{why}"


def _freeze(freeze: Freeze) -> str:
    begins = f"from {freeze.starts_at:%Y-%m-%d %H:%M}" if freeze.state == "upcoming" else "now"
    return f"{freeze.name}, {begins}: {_directive(freeze)}"


def _rollout(rollout: RolloutSummary) -> str:
    state = "stalled" if rollout.stalled else rollout.state
    counts = progress_counts(rollout.pods, rollout.switches)
    return f"{rollout.id} of {rollout.bundle}, {state}: {counts}"


def _attention(items: Sequence[Attention]) -> Iterator[Row]:
    for n, item in enumerate(items[:_MOST_ITEMS]):
        # Only the first few outrank the rest of the screen.
        rank = n / 4 - 1
        what = plain(f": {_shortened(item.what)}")
        yield Row("Attention", Text.assemble(plain(some(item.subjects, 2), "cyan"), what), rank)
        yield Row("Attention", plain(f"  {item.command}", "bold"), rank)
    if more := items[_MOST_ITEMS:]:
        yield Row("Attention", plain(f"and {len(more):,} more: rollout status --json"), rank=1)
    if not items:
        yield Row("Attention", plain("nothing needs a person"), rank=-1)


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_REASON else text[: _LONGEST_REASON - 1] + "…"
