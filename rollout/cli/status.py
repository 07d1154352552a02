"""Defines `rollout status`, `list`, `events`, `audit`, `report`, `output` and `log`.

All of them read only the database.
"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rollout.cli import common
from rollout.cli.common import Json, RolloutId, Wait
from rollout.cli.completion import PLANS, PODS, ROLLOUTS
from rollout.cli.moments import past_moment
from rollout.cli.wait import follow_and_report, report_status
from rollout.model.errors import InputError

if TYPE_CHECKING:
    from rollout.model.status import PodDetail

app = typer.Typer()


@app.command()
def status(
    context: typer.Context,
    rollout_id: Annotated[
        str | None,
        typer.Argument(
            metavar="[ID]",
            help="A rollout's id. With none, it shows the whole fleet.",
            autocompletion=ROLLOUTS,
        ),
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep showing it until it ends.")] = False,
    wait: Wait = False,
    pod: Annotated[
        str | None,
        typer.Option(help="Show what happened to this pod instead.", autocompletion=PODS),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show the fleet, a rollout or one pod.

    With --wait or --watch, the exit code says how the rollout went.
    """
    if rollout_id is None:
        given = {"--watch": watch, "--wait": wait, "--pod": pod is not None}
        for flag in filter(given.get, given):
            raise InputError(f"{flag} needs a rollout's id. `rollout list` shows them.")
        _report_fleet(context, as_json)
        return
    if pod is not None and (watch or wait):
        raise InputError("--pod shows one pod as it is now. Leave out --watch and --wait.")
    site = common.site_of(context)
    if pod is not None:
        _report_pod(site.rollouts.pod(rollout_id, pod), as_json)
    elif watch or wait:
        follow_and_report(site, rollout_id, as_json, watching=not wait)
    else:
        report_status(site.rollouts.status(rollout_id, with_phases=as_json), as_json)


def _report_fleet(context: typer.Context, as_json: bool) -> None:
    from rollout.report.fleet import fleet_view

    fleet = common.site_of(context).system.status()
    common.report(as_json, fleet, fleet_view(fleet, fits_screen=sys.stdout.isatty()))


def _report_pod(details: "list[PodDetail]", as_json: bool) -> None:
    from rollout.report.pod import pod_view

    if as_json:
        first, *rollbacks = common.as_documents(details)
        common.print_json(first | {"rollbacks": rollbacks})
        return
    for detail in details:
        common.show(pod_view(detail, is_latest=detail is details[-1]))
        # The link is printed outside the table, so that it is not wrapped.
        link = detail.temporal_ui or "run `rollout serve`, or set temporal.ui in site.yaml"
        common.show(f"\nTemporal web UI: {link}" + "\n\n" * (detail is not details[-1]))


@app.command("list")
def list_(context: typer.Context, as_json: Json = False) -> None:
    """Show every rollout, oldest first."""
    from rollout.report.status import rollouts_view

    rollouts = common.as_documents(common.site_of(context).rollouts.list())
    view = rollouts_view(rollouts) if rollouts else "There are no rollouts. Run `rollout plan`."
    common.report(as_json, {"rollouts": rollouts}, view)


@app.command()
def events(
    context: typer.Context,
    rollout_id: RolloutId,
    everything: Annotated[
        bool, typer.Option("--all", help="Include every hold, upload and power action.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show what happened in a rollout, in order."""
    from rollout.report.events import event_line

    found = common.site_of(context).rollouts.events(rollout_id, everything=everything)
    happened = [event.model_dump(mode="json", exclude_unset=True) for event in found]
    common.report(as_json, {"events": happened}, "\n".join(map(event_line, happened)))


@app.command()
def audit(context: typer.Context, rollout_id: RolloutId, as_json: Json = False) -> None:
    """Check a rollout's events against the safety rules. Exits 1 if it broke any."""
    from rollout.report.events import audit_view

    result = common.site_of(context).rollouts.audit(rollout_id)
    common.report(as_json, result, audit_view(result.events, result.violations))
    if not result.clean:
        raise typer.Exit(common.ExitCode.FAILED)


@app.command()
def report(
    context: typer.Context,
    plan_id: Annotated[
        str,
        typer.Argument(metavar="ID", help="The id of a plan or a rollout.", autocompletion=PLANS),
    ],
    html: Annotated[Path, typer.Option(metavar="FILE", help="Where to write it.")],
    as_json: Json = False,
) -> None:
    """Write a plan or a rollout as one web page, which works offline."""
    from rollout.files.saving import replacing

    page = common.site_of(context).rollouts.report(plan_id)
    with replacing(html) as draft:
        draft.write_text(page, encoding="utf-8")
    if html.is_file():  # otherwise the page may have gone to stdout
        common.report(as_json, {"id": plan_id, "html": str(html)}, f"Wrote {html}.")


@app.command()
def output(
    context: typer.Context,
    rollout_id: RolloutId,
    pod: Annotated[
        str | None, typer.Option(help="Show only this pod's.", autocompletion=PODS)
    ] = None,
    as_json: Json = False,
) -> None:
    """Show what the site's hooks and health commands printed."""
    outputs = common.site_of(context).rollouts.outputs(rollout_id, pod=pod)
    blocks = [
        f"== {o.device or o.pod}: {o.name} {o.failure or 'passed'}\n{o.output}" for o in outputs
    ]
    view = "\n".join(blocks) or "No command has run."
    common.report(as_json, {"outputs": common.as_documents(outputs)}, view)


@app.command()
def log(
    context: typer.Context,
    by: Annotated[str | None, typer.Option(metavar="GLOB", help="Who ran it.")] = None,
    command: Annotated[
        str | None, typer.Option(metavar="GLOB", help="The command, or its first words.")
    ] = None,
    subject: Annotated[
        str | None, typer.Option(metavar="GLOB", help="What it was run on, such as a device.")
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="In ISO 8601, or as an age (30d).")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="Likewise. A date means its end, UTC.")
    ] = None,
    limit: Annotated[int | None, typer.Option(metavar="N", help="Show only the latest N.")] = None,
    as_json: Json = False,
) -> None:
    """Show who changed what, when and why."""
    from rollout.report.text import table

    begins, ends = past_moment("--since", since), past_moment("--until", until, day_ends=True)
    found = common.site_of(context).system.log(
        by=by, command=command, subject=subject, since=begins, until=ends, limit=limit
    )
    commands = common.as_documents(found)
    rows = ((c["at"][:19], c["by"], c["command"], c["subject"], c["reason"]) for c in commands)
    view = table(("When (UTC)", "Who", "Command", "Subject", "Reason"), rows)
    common.report(
        as_json, {"commands": commands}, view if commands else "No such command is logged."
    )
