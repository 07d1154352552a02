"""Defines the `rollout schedule` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rollout.cli import common
from rollout.cli.common import Json, Reason, Select, Wait, Yes
from rollout.cli.completion import SCHEDULES
from rollout.cli.wait import follow_and_report

if TYPE_CHECKING:
    from rollout.model.documents.site import Schedule

app = typer.Typer(help="Try new bundles, or converge, on a schedule.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(autocompletion=SCHEDULES)]


@app.command()
def create(
    context: typer.Context,
    name: str,
    cron: Annotated[
        str, typer.Option(help="When it runs, as in a crontab, such as '0 9 * * mon-fri'.")
    ],
    timezone: Annotated[
        str, typer.Option(help="The zone of --cron, such as America/New_York.")
    ] = "UTC",
    policy: Annotated[
        Path | None, typer.Option(help="A policy file. [default: the site's]")
    ] = None,
    select: Select = None,
    window: Annotated[str, typer.Option(help="How late a run may still begin.")] = "30m",
    converge: Annotated[
        bool, typer.Option("--converge", help="Bring the fleet to its targets on each run.")
    ] = False,
    move_target: Annotated[
        bool, typer.Option("--move-target", help="Make a bundle that meets rule_out the target.")
    ] = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Schedule a canary wave, or `converge`.

    Each canary run tries the newest candidate bundle on a few pods. It then promotes the bundle,
    or bans it and rolls it back.
    """
    from rollout.files.yaml_file import load
    from rollout.model.policy import Policy

    rules = load(policy, Policy) if policy else None
    schedule = common.site_of(context).schedules.create(
        name,
        cron=cron,
        timezone=timezone,
        policy=rules,
        select=select or (),
        window=window,
        converge=converge,
        move_target=move_target,
        reason=reason,
    )
    _report(schedule, as_json)


@app.command("list")
def list_(context: typer.Context, as_json: Json = False) -> None:
    """Show each schedule, its next runs and how its last went."""
    from rollout.report.operations import schedules_view

    found = common.as_documents(common.site_of(context).schedules.list())
    view = (
        schedules_view(found) if found else "There are no schedules. Run `rollout schedule create`."
    )
    common.report(as_json, {"schedules": found}, view)


@app.command()
def pause(context: typer.Context, name: Name, reason: Reason = None, as_json: Json = False) -> None:
    """Stop a schedule from beginning runs. A run under way continues."""
    _report(common.site_of(context).schedules.pause(name, reason=reason), as_json)


@app.command()
def resume(
    context: typer.Context, name: Name, reason: Reason = None, as_json: Json = False
) -> None:
    """Let a schedule begin runs again. Runs that it missed are not made up."""
    _report(common.site_of(context).schedules.resume(name, reason=reason), as_json)


@app.command()
def trigger(
    context: typer.Context,
    name: Name,
    yes: Yes = False,
    wait: Wait = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Run a schedule now, unless its last run is still under way."""
    site = common.site_of(context)
    run = site.schedules.trigger(name, wait=wait, reason=reason)
    if not run.began:
        common.show(f"{run.rollout} is still under way, so no run was begun.", stderr=True)
    if wait and run.rollout:
        follow_and_report(site, run.rollout, as_json)
    _report(site.schedules.get(name), as_json)


@app.command()
def delete(
    context: typer.Context,
    name: Name,
    yes: Yes = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Delete a schedule. A run under way continues to its verdict."""
    common.site_of(context).schedules.delete(name, reason=reason)
    common.report(as_json, {"deleted": name}, f"{name} is deleted.")


def _report(schedule: "Schedule", as_json: bool) -> None:
    from rollout.report.operations import schedules_view

    common.report(as_json, schedule, schedules_view(common.as_documents([schedule])))
