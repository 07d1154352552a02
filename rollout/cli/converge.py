"""Defines `rollout converge`."""

from functools import partial
from typing import Annotated

import typer

from rollout.cli import common
from rollout.cli.common import ExitCode, Json, Reason, Select, Wait, Yes
from rollout.cli.questions import ask_first
from rollout.cli.wait import wait_for_all, worst_exit_code

app = typer.Typer()


@app.command()
def converge(
    context: typer.Context,
    select: Select = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what it would do, by the last scan.")
    ] = False,
    yes: Yes = False,
    wait: Wait = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Scan the fleet, and start the rollouts and repairs that bring it to its targets.

    It exits 4 if something needs a person.
    """
    from rollout.report.directives import convergence_view

    site = common.site_of(context)
    if dry_run:
        found = site.fleet.preview(select=select or ())
        common.report(as_json, found, convergence_view(found))
        return
    found = ask_first(partial(site.fleet.converge, select=select or (), reason=reason), yes)
    code = ExitCode.DONE
    while wait and (live := [*found.started, *found.under_way]):
        if code := worst_exit_code(wait_for_all(site, live)):
            break
        # A pod may need more than one step, such as a fix and then a bundle.
        done, found = found, ask_first(partial(site.fleet.converge, select=select or ()), yes)
        is_finished = not (found.started or found.under_way)
        found.rollouts[:0], found.repairs[:0] = done.rollouts, done.repairs
        if is_finished:
            break
    common.report(as_json, found, convergence_view(found))
    raise typer.Exit(code or (ExitCode.LEFT_BEHIND if found.needs_a_person else ExitCode.DONE))
