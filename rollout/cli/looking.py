"""`rollout status`, `list`, `events`, `audit`, `output` and `log`. They read SQL alone."""

from typing import Annotated

import typer

from rollout.cli import common
from rollout.cli.common import Json, RolloutId, Wait

app = typer.Typer()


@app.command()
def status(
    context: typer.Context,
    rollout_id: RolloutId,
    watch: Annotated[bool, typer.Option("--watch", help="Keep showing it until it ends.")] = False,
    wait: Wait = False,
    as_json: Json = False,
) -> None:
    """Show a rollout. With --wait or --watch, the exit code says how it went."""
    from rollout.cli.following import follow_and_report, read_status, report_status

    home = common.home_of(context)
    database = common.open_database(home)
    if watch or wait:
        follow_and_report(home, database, rollout_id, as_json, through_pauses=not wait)
    else:
        report_status(read_status(database, rollout_id), as_json)


@app.command("list")
def list_(context: typer.Context, as_json: Json = False) -> None:
    """Show every rollout, oldest first."""
    from rollout.inventory.status import list_rollouts
    from rollout.report.status import rollouts_view

    with common.open_database(common.home_of(context)).read() as session:
        rollouts = list_rollouts(session)
    view = rollouts_view(rollouts) if rollouts else "There are no rollouts. Run `rollout plan`."
    common.report(as_json, {"rollouts": rollouts}, view)


@app.command()
def events(
    context: typer.Context,
    rollout_id: RolloutId,
    everything: Annotated[
        bool, typer.Option("--all", help="With every hold, upload and power action.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show what happened in a rollout, in order."""
    from rollout.inventory.auditing import every_event
    from rollout.inventory.run import Run
    from rollout.planning.witness import BOOKKEEPING
    from rollout.report.status import event_line

    with common.open_database(common.home_of(context)).read() as session:
        if everything:
            happened = every_event(session, rollout_id)
        else:
            happened = [
                e for e in Run(session, rollout_id).events() if e["event"] not in BOOKKEEPING
            ]
    common.report(as_json, {"events": happened}, "\n".join(map(event_line, happened)))


@app.command()
def audit(context: typer.Context, rollout_id: RolloutId, as_json: Json = False) -> None:
    """Check a rollout's events against the rules. Exits 1 if it broke any."""
    from dataclasses import asdict

    from rollout.inventory.auditing import every_event, ground_of
    from rollout.planning.audit import audit
    from rollout.report.status import audit_view

    with common.open_database(common.home_of(context)).read() as session:
        happened, ground = every_event(session, rollout_id), ground_of(session, rollout_id)
    breaches = audit(happened, ground)
    document = {"id": rollout_id, "events": len(happened), "clean": not breaches}
    violations = {"violations": [asdict(breach) for breach in breaches]}
    common.report(as_json, document | violations, audit_view(len(happened), breaches))
    if breaches:
        raise typer.Exit(common.ExitCode.FAILED)


@app.command()
def output(
    context: typer.Context,
    rollout_id: RolloutId,
    pod: Annotated[str | None, typer.Option(help="Only this one.")] = None,
    as_json: Json = False,
) -> None:
    """Show what the site's hooks and health commands printed."""
    from rollout.inventory.status import command_outputs

    with common.open_database(common.home_of(context)).read() as session:
        outputs = command_outputs(session, rollout_id, pod)
    blocks = [
        f"== {o['device'] or o['pod']}: {o['name']} {o['failure'] or 'passed'}\n{o['output']}"
        for o in outputs
    ]
    common.report(as_json, {"outputs": outputs}, "\n".join(blocks) or "No command has run.")


@app.command()
def log(context: typer.Context, as_json: Json = False) -> None:
    """Show who changed what, when and why."""
    from rollout.inventory.commands import list_commands
    from rollout.report.text import table

    with common.open_database(common.home_of(context)).read() as session:
        commands = list_commands(session)
    rows = ((str(c["at"])[:19], c["by"], c["command"], c["subject"], c["reason"]) for c in commands)
    view = table(("When (UTC)", "Who", "Command", "Subject", "Reason"), rows)
    common.report(as_json, {"commands": commands}, view)
