"""`rollout interruptions` and `reliability`."""

from datetime import UTC, datetime, tzinfo
from pathlib import Path
from typing import Annotated

import typer

from rollout.cli import common
from rollout.cli.common import Json, Reason
from rollout.model.errors import InputError
from rollout.model.text import count

app = typer.Typer()
interruptions_app = typer.Typer(help="What interrupted training.", no_args_is_help=True)

Moment = Annotated[str | None, typer.Option(metavar="TIME", help="ISO 8601, or ago: 30d.")]


def _period(
    since: str | None, until: str | None, zone: tzinfo = UTC
) -> tuple[datetime | None, datetime | None]:
    from rollout.clock import utc_now
    from rollout.files.times import parse_moment

    def moment(text: str) -> datetime:
        return parse_moment(text, utc_now(), zone)

    start, end = common.parsed("--since", since, moment), common.parsed("--until", until, moment)
    if start and start > (end or utc_now()):
        raise InputError(f"--since {since} is after {'--until' if end else 'now'}. Check them.")
    return start, end


@interruptions_app.command("import")
def import_(
    context: typer.Context,
    file: Path,
    timezone: Annotated[str, typer.Option(help="Of times that have no offset.")] = "UTC",
    since: Moment = None,
    until: Moment = None,
    sheet: common.Sheet = None,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Load a table or JSON Lines, whole or not at all. --since and --until say what it covers."""
    from zoneinfo import ZoneInfo

    from rollout.clock import utc_now
    from rollout.files.interruptions import read_interruptions
    from rollout.model.windows import check_zone
    from rollout.telemetry import interruptions

    zone = ZoneInfo(common.parsed("--timezone", timezone, check_zone) or "UTC")
    start, end = _period(since, until, zone)
    desk, now = common.dispatch(context, reason), utc_now()
    with desk.database.read() as session:
        found = read_interruptions(file, interruptions.pods_by_any_name(session), zone, now, sheet)
    times = [*(each.time for each in found), *filter(None, (start, end and min(end, now)))]
    with desk.database.write() as session:
        added = interruptions.add_interruptions(session, found, "import")
        if times:
            interruptions.add_coverage(session, "import", min(times), max(times))
        desk.operator.did(session, "interruptions import", file.name)
    desk.wake_all()
    known = len(found) - added
    text = f"Imported {count(added, 'interruption')}" + f"; {known:,} known already" * bool(known)
    common.report(as_json, {"imported": added, "known": known}, f"{text}.")


@interruptions_app.command("list")
def list_(context: typer.Context, since: Moment = None, as_json: Json = False) -> None:
    """Show those on record, oldest first."""
    from rollout.report.text import table
    from rollout.telemetry.interruptions import list_interruptions

    start, _ = _period(since, None)
    with common.open_database(common.home_of(context)).read() as session:
        found = list_interruptions(session, start)
    rows = ((each["time"][:19], each["pod"], each["id"], each["source"]) for each in found)
    view = table(("When (UTC)", "Pod", "Id", "From"), rows) if found else "None is on record."
    common.report(as_json, {"interruptions": found}, view)


@app.command()
def reliability(
    context: typer.Context, since: Moment = None, until: Moment = None, as_json: Json = False
) -> None:
    """Did this firmware help? Interruptions for each bundle, and goodput in each rollout."""
    from rollout.control.plans.reliability import reliability
    from rollout.report.reliability import reliability_view

    start, end = _period(since, until)
    home = common.home_of(context)
    with common.open_database(home).read() as session:
        report = reliability(session, start, end, home.clock)
    common.report(as_json, report.model_dump(mode="json"), reliability_view(report))
