"""Defines the `rollout target`, `pin` and `freeze` commands."""

from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from rollout.cli import common
from rollout.cli.common import BundleName, Json, Reason, Select, Yes
from rollout.cli.completion import FREEZES

if TYPE_CHECKING:
    from rollout.model.documents.directives import Directive

target_app = typer.Typer(help="Say which bundle pods should run.", no_args_is_help=True)
pin_app = typer.Typer(help="Keep pods on the firmware that they run.", no_args_is_help=True)
freeze_app = typer.Typer(help="Start no new work for a time.", no_args_is_help=True)

_UNTIL = typer.Option(
    metavar="TIME", help="When it ends: ISO 8601, or from now (14d). A date means its end, UTC."
)
Until = Annotated[str | None, _UNTIL]
Past = Annotated[bool, typer.Option("--all", help="Also show those that have ended.")]


@target_app.command("set")
def set_target(
    context: typer.Context,
    bundle: BundleName,
    select: Select = None,
    until: Until = None,
    yes: Yes = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Set the bundle that pods should run. `converge` then brings them to it."""
    ends = None if until is None else _time("--until", until)
    targets = common.site_of(context).targets
    _report_one(targets.set(bundle, select=select or (), until=ends, reason=reason), as_json)


@target_app.command("list")
def list_targets(context: typer.Context, past: Past = False, as_json: Json = False) -> None:
    """Show the targets. Where several match a pod, the last one wins."""
    _report("targets", common.site_of(context).targets.list(with_past=past), as_json)


@target_app.command()
def clear(
    context: typer.Context,
    which: Annotated[str | None, typer.Argument(metavar="[ID_OR_BUNDLE]")] = None,
    select: Select = None,
    yes: Yes = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Remove a target, by its id, its bundle or the selectors that it was set with."""
    targets = common.site_of(context).targets
    _report("targets", targets.clear(which, select=select or (), reason=reason), as_json)


@pin_app.command("add")
def add_pin(
    context: typer.Context,
    select: Select = None,
    until: Until = None,
    yes: Yes = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Keep pods on what they run, whatever their target. No plan takes them."""
    ends = None if until is None else _time("--until", until)
    _report_one(common.site_of(context).pins.add(select or (), until=ends, reason=reason), as_json)


@pin_app.command("list")
def list_pins(context: typer.Context, past: Past = False, as_json: Json = False) -> None:
    """Show the pins."""
    _report("pins", common.site_of(context).pins.list(with_past=past), as_json)


@pin_app.command("lift")
def lift_pin(
    context: typer.Context,
    which: Annotated[str | None, typer.Argument(metavar="[ID]")] = None,
    select: Select = None,
    yes: Yes = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Lift a pin, by its id or the selectors that it was added with."""
    pins = common.site_of(context).pins
    _report("pins", pins.lift(which, select=select or (), reason=reason), as_json)


@freeze_app.command("add")
def add_freeze(
    context: typer.Context,
    name: str,
    until: Annotated[str, _UNTIL],
    starts: Annotated[
        str | None, typer.Option("--from", metavar="TIME", help="When it begins. [default: now]")
    ] = None,
    select: Select = None,
    yes: Yes = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Write, reset and drain nothing new for a time. Work under way finishes."""
    freeze = common.site_of(context).freezes.add(
        name,
        until=_time("--until", until),
        starts_at=None if starts is None else _time("--from", starts),
        select=select or (),
        reason=reason,
    )
    _report_one(freeze, as_json)


@freeze_app.command("list")
def list_freezes(context: typer.Context, past: Past = False, as_json: Json = False) -> None:
    """Show the freezes that are in force or to come."""
    _report("freezes", common.site_of(context).freezes.list(with_past=past), as_json)


@freeze_app.command("lift")
def lift_freeze(
    context: typer.Context,
    name: Annotated[str, typer.Argument(autocompletion=FREEZES)],
    yes: Yes = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """End a freeze early, or call off one that has not begun."""
    _report("freezes", common.site_of(context).freezes.lift(name, reason=reason), as_json)


def _time(option: str, given: str) -> datetime:
    from rollout.clock import utc_now
    from rollout.files.times import parse_moment
    from rollout.service.arguments import parsed

    day_ends = option == "--until"
    return parsed(
        option, given, lambda t: parse_moment(t, utc_now(), day_ends=day_ends, ahead=True)
    )


def _report_one(directive: "Directive", as_json: bool) -> None:
    from rollout.report.directives import directives_view

    common.report(as_json, directive, directives_view([directive]))


def _report(kind: str, found: "Sequence[Directive]", as_json: bool) -> None:
    from rollout.report.directives import directives_view

    view = directives_view(found) if found else f"There are no {kind}."
    common.report(as_json, {kind: common.as_documents(found)}, view)
