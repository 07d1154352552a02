"""Defines `rollout interruptions` and `reliability`."""

from datetime import UTC, datetime, tzinfo
from pathlib import Path
from typing import Annotated

import typer

from rollout.cli import common
from rollout.cli.common import Json, Reason
from rollout.model.text import count

app = typer.Typer()
interruptions_app = typer.Typer(
    help="Import and list interruptions of training.", no_args_is_help=True
)

Moment = Annotated[str | None, typer.Option(metavar="TIME", help="In ISO 8601, or as an age: 30d.")]


def _period(
    since: str | None, until: str | None, zone: tzinfo = UTC
) -> tuple[datetime | None, datetime | None]:
    from rollout.clock import utc_now
    from rollout.files.times import parse_moment
    from rollout.service.arguments import parsed

    def moment(flag: str, text: str | None) -> datetime | None:
        if text is None:
            return None
        return parsed(flag, text, lambda text: parse_moment(text, utc_now(), zone))

    return moment("--since", since), moment("--until", until)


@interruptions_app.command("import")
def import_(
    context: typer.Context,
    file: Path,
    timezone: Annotated[str, typer.Option(help="The zone of times that have no offset.")] = "UTC",
    since: Moment = None,
    until: Moment = None,
    sheet: common.Sheet = None,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Import interruptions from a table or JSON Lines: all of them, or none.

    --since and --until give the period that the file covers.
    """
    from zoneinfo import ZoneInfo

    from rollout.model.windows import check_zone
    from rollout.service.arguments import parsed

    start, end = _period(since, until, ZoneInfo(parsed("--timezone", timezone, check_zone)))
    done = common.site_of(context).interruptions.import_file(
        file, timezone=timezone, since=start, until=end, sheet=sheet, reason=reason
    )
    for warning in done.warnings:
        common.show(f"warning: {warning}", stderr=True)
    known = f"; {done.known:,} known already" * bool(done.known)
    common.report(as_json, done, f"Imported {count(done.imported, 'interruption')}{known}.")


@interruptions_app.command("list")
def list_(context: typer.Context, since: Moment = None, as_json: Json = False) -> None:
    """Show the recorded interruptions, oldest first."""
    from rollout.report.text import table

    start, _ = _period(since, None)
    found = common.as_documents(common.site_of(context).interruptions.list(since=start))
    rows = ((each["time"][:19], each["pod"], each["id"], each["source"]) for each in found)
    view = (
        table(("When (UTC)", "Pod", "Id", "From"), rows)
        if found
        else "No interruptions are on record."
    )
    common.report(as_json, {"interruptions": found}, view)


@app.command()
def reliability(
    context: typer.Context,
    since: Moment = None,
    until: Moment = None,
    suspects: Annotated[
        int, typer.Option(metavar="N", help="Also list the N trays with the most recent faults.")
    ] = 0,
    as_json: Json = False,
) -> None:
    """Show how often training was interrupted on each bundle, and the goodput of each rollout."""
    from rollout.report.reliability import reliability_view

    start, end = _period(since, until)
    report = common.site_of(context).interruptions.reliability(
        since=start, until=end, suspects=suspects
    )
    common.report(as_json, report, reliability_view(report, bool(suspects)))
