"""`rollout status`, `list`, `events`, `audit`, `report`, `output` and `log`. All read only SQL."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rollout.cli import common
from rollout.cli.common import Json, RolloutId, Wait
from rollout.cli.completion import PLANS, PODS
from rollout.model.errors import InputError

if TYPE_CHECKING:
    from rollout.files.home import Home

app = typer.Typer()


@app.command()
def status(
    context: typer.Context,
    rollout_id: RolloutId,
    watch: Annotated[bool, typer.Option("--watch", help="Keep showing it until it ends.")] = False,
    wait: Wait = False,
    pod: Annotated[
        str | None, typer.Option(help="Tell this pod's story instead.", autocompletion=PODS)
    ] = None,
    as_json: Json = False,
) -> None:
    """Show a rollout or one pod. With --wait or --watch, the exit code says how it went."""
    from rollout.cli.wait import follow_and_report, read_status, report_status

    if pod is not None and (watch or wait):
        raise InputError("--pod shows one pod as it is now. Leave out --watch and --wait.")
    home = common.home_of(context)
    if pod is not None:
        _tell_of_pod(home, rollout_id, pod, as_json)
    elif watch or wait:
        follow_and_report(home, common.open_database(home), rollout_id, as_json, watching=not wait)
    else:
        database = common.open_database(home)
        report_status(read_status(database, rollout_id, with_phases=as_json), as_json)


def _tell_of_pod(home: "Home", rollout_id: str, pod: str, as_json: bool) -> None:
    from rollout.queries.pod_detail import pod_details
    from rollout.report.pod import pod_view
    from workflows.contracts import RolloutRef
    from workflows.links import workflow_link

    with common.open_database(home).read() as session:
        details = pod_details(session, rollout_id, pod)
    for detail in details:
        rollout = RolloutRef(detail.id, bundle="")
        its_own = rollout.pod_workflow_id(pod, detail.has_gone_out)
        detail.temporal_ui = workflow_link(home, its_own if detail.devices else rollout.workflow_id)
    if as_json:
        first, *undoing = (detail.model_dump(mode="json") for detail in details)
        common.print_json(first | {"rollbacks": undoing})
        return
    for detail in details:
        common.show(pod_view(detail, is_latest=detail is details[-1]))
        # On a line of its own, so that no terminal folds it.
        link = detail.temporal_ui or "run `rollout serve`, or set temporal.ui in site.yaml"
        common.show(f"\nTemporal web UI: {link}" + "\n\n" * (detail is not details[-1]))


@app.command("list")
def list_(context: typer.Context, as_json: Json = False) -> None:
    """Show every rollout, oldest first."""
    from rollout.queries.status import list_rollouts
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
    from rollout.control.state.rollout import RolloutRecord
    from rollout.planning.audit.decision_log import BOOKKEEPING
    from rollout.queries.audit_input import every_event
    from rollout.report.events import event_line

    with common.open_database(common.home_of(context)).read() as session:
        if everything:
            happened = every_event(session, rollout_id)
        else:
            happened = [
                e
                for e in RolloutRecord(session, rollout_id).events()
                if e["event"] not in BOOKKEEPING
            ]
    common.report(as_json, {"events": happened}, "\n".join(map(event_line, happened)))


@app.command()
def audit(context: typer.Context, rollout_id: RolloutId, as_json: Json = False) -> None:
    """Check a rollout's events against the rules. Exits 1 if it broke any."""
    from dataclasses import asdict

    from rollout.planning.audit.audit import audit
    from rollout.queries.audit_input import every_event, ground_of
    from rollout.report.events import audit_view

    with common.open_database(common.home_of(context)).read() as session:
        happened, ground = every_event(session, rollout_id), ground_of(session, rollout_id)
    breaches = audit(happened, ground)
    document = {"id": rollout_id, "events": len(happened), "clean": not breaches}
    violations = {"violations": [asdict(breach) for breach in breaches]}
    common.report(as_json, document | violations, audit_view(len(happened), breaches))
    if breaches:
        raise typer.Exit(common.ExitCode.FAILED)


@app.command()
def report(
    context: typer.Context,
    plan_id: Annotated[
        str, typer.Argument(metavar="ID", help="A plan's or a rollout's.", autocompletion=PLANS)
    ],
    html: Annotated[Path, typer.Option(metavar="FILE", help="Where to write it.")],
    as_json: Json = False,
) -> None:
    """Write a plan or a rollout as one web page, which works offline."""
    from rollout.files.saving import replacing
    from rollout.queries.report_data import read_report_data
    from rollout.report.html.page import render

    with common.open_database(common.home_of(context)).read() as session:
        data = read_report_data(session, plan_id)
    with replacing(html) as draft:
        draft.write_text(render(data), encoding="utf-8")
    if html.is_file():  # else it may be stdout itself
        common.report(as_json, {"id": plan_id, "html": str(html)}, f"Wrote {html}.")


@app.command()
def output(
    context: typer.Context,
    rollout_id: RolloutId,
    pod: Annotated[str | None, typer.Option(help="Only this one.", autocompletion=PODS)] = None,
    as_json: Json = False,
) -> None:
    """Show what the site's hooks and health commands printed."""
    from rollout.queries.status import command_outputs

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
    from rollout.db.command_log import list_commands
    from rollout.report.text import table

    with common.open_database(common.home_of(context)).read() as session:
        commands = list_commands(session)
    rows = ((str(c["at"])[:19], c["by"], c["command"], c["subject"], c["reason"]) for c in commands)
    view = table(("When (UTC)", "Who", "Command", "Subject", "Reason"), rows)
    common.report(as_json, {"commands": commands}, view)
