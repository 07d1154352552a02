"""Defines `rollout inventory versions` and `drift`. Both use the last scan, and read no device."""

from typing import Annotated

import typer

from rollout.cli import common
from rollout.cli.common import ExitCode, Json, Select
from rollout.cli.completion import BUNDLES
from rollout.cli.moments import AsOf, past_moment

app = typer.Typer()


@app.command()
def versions(
    context: typer.Context,
    component: Annotated[
        str | None, typer.Option(metavar="GLOB", help="Show only these components.")
    ] = None,
    version: Annotated[
        str | None, typer.Option(metavar="V", help="Show only the devices that run this version.")
    ] = None,
    as_of: AsOf = None,
    select: Select = None,
    as_json: Json = False,
) -> None:
    """Show which devices run which versions, and the devices for which that is not known.

    It uses the last scan, and reads no device.
    """
    from rollout.clock import utc_now
    from rollout.processes import collect_garbage_rarely
    from rollout.report.firmware import versions_view

    collect_garbage_rarely()
    moment = past_moment("--as-of", as_of, day_ends=True)
    found = common.site_of(context).inventory.versions(
        component=component, version=version, as_of=moment, select=select or ()
    )
    common.report(as_json, found, versions_view(found, utc_now()))


@app.command()
def drift(
    context: typer.Context,
    bundle: Annotated[
        str | None,
        typer.Argument(
            help="The bundle to compare with. By default, each pod's baseline and targets.",
            autocompletion=BUNDLES,
        ),
    ] = None,
    select: Select = None,
    check: Annotated[
        bool, typer.Option("--check", help="Exit 4 on any drift or unknown device.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show firmware that is off its baseline or target, mixed pods, and unknown devices.

    It uses the last scan, and reads no device.
    """
    from rollout.clock import utc_now
    from rollout.processes import collect_garbage_rarely
    from rollout.report.firmware import drift_view

    collect_garbage_rarely()
    found = common.site_of(context).inventory.drift(bundle, select=select or ())
    common.report(as_json, found, "" if as_json else drift_view(found, bundle, utc_now()))
    if check and not found.is_clean:
        raise typer.Exit(ExitCode.LEFT_BEHIND)
