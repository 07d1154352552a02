"""`rollout start`, `repair`, `pause`, `resume` and `abort`.

Each writes to SQL, and then wakes the rollout's workflow.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from rollout.cli import common
from rollout.cli.common import Json, Reason, RolloutId, Wait, Yes
from rollout.model.errors import InputError

if TYPE_CHECKING:
    from sqlalchemy.orm import Session
    from temporalio.client import Client

    from rollout.files.home import Home
    from rollout.inventory.database import Database

app = typer.Typer()
T = TypeVar("T")


@app.command()
def start(
    context: typer.Context,
    plan_id: Annotated[str, typer.Argument(metavar="PLAN")],
    yes: Yes = False,
    wait: Wait = False,
    over_budget: Annotated[
        bool, typer.Option("--over-budget", help="Start though the forecast P90 is over budget.")
    ] = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Show a plan, ask, and run it. Starting it again changes nothing."""
    from rollout.files.images import ImageStore
    from rollout.inventory import steering
    from rollout.inventory.bundles import catalogue
    from rollout.inventory.plans import find_plan
    from rollout.report.plan import plan_view

    home = common.home_of(context)
    database = common.open_database(home)
    with database.read() as session:
        plan = find_plan(session, plan_id)
        images = catalogue(session).release([plan.bundle]).images
        is_new = not steering.is_started(session, plan_id)
    if is_new:
        _ = home.scheduler
        store = ImageStore(home.images)
        for image in images:
            store.path_of(image)
        if plan.over_budget and not over_budget:
            raise InputError(
                f"Plan {plan_id} forecasts a pod P90 of {plan.forecast.pod_p90_minutes:g} min, "
                f"over its budget of {plan.budget_minutes:g}. Plan again with "
                "stage_while_running or a larger budget.p90, or pass --over-budget."
            )
    client = _connect(home)
    if is_new:
        common.show(plan_view(plan), stderr=True)
        common.show("", stderr=True)
        if not yes:
            common.ask("Start this rollout?")
    who = common.operator(reason)
    _steer(database, client, plan_id, lambda s: steering.start(s, plan, home.site.speed, who))
    _finish(home, database, plan_id, wait, as_json)


@app.command()
def repair(
    context: typer.Context,
    device: str,
    take_over: Annotated[
        bool, typer.Option("--take-over", help="Lift someone else's hold once it is verified.")
    ] = False,
    power_on: Annotated[bool, typer.Option("--power-on", help="Even if it is found off.")] = False,
    allow_mixed: Annotated[
        bool, typer.Option("--allow-mixed", help="Even if it can't be made to match its pod.")
    ] = False,
    yes: Yes = False,
    wait: Wait = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Bring a replaced or left-behind device to its pod's baseline, up or down."""
    import asyncio

    from rollout.inventory.repairs import Allowances, start_repair
    from rollout.report.plan import repair_view
    from workflows.repairing import prepare_repair

    home = common.home_of(context)
    database = common.open_database(home)
    found = asyncio.run(
        prepare_repair(home, database, device, Allowances(take_over, power_on, allow_mixed))
    )
    client = _connect(home)
    common.show(
        repair_view(found.plan, found.device, found.sighting, found.changes, found.takes_over),
        stderr=True,
    )
    if not yes:
        common.ask(f"Repair {device}?")
    who = common.operator(reason)
    _steer(database, client, found.plan.id, lambda s: start_repair(s, found, home.site.speed, who))
    _finish(home, database, found.plan.id, wait, as_json)


@app.command()
def pause(
    context: typer.Context,
    rollout_id: RolloutId,
    yes: Yes = False,
    wait: Wait = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Admit no more pods. Those in flight finish, and stopped replicas start again."""
    from rollout.inventory import steering

    home = common.home_of(context)
    database = common.open_database(home)
    with database.read() as session:
        steering.live_run(session, rollout_id)
    try:
        client = _connect(home)
    except InputError as error:
        if wait:
            raise
        # It must be possible to keep a rollout from going on when its server comes back.
        common.show(f"{error} The pause is recorded all the same.", stderr=True)
        client = None
    who = common.operator(reason)
    _steer(database, client, rollout_id, lambda s: steering.pause(s, rollout_id, who))
    _finish(home, database, rollout_id, wait, as_json)


@app.command()
def resume(
    context: typer.Context,
    rollout_id: RolloutId,
    yes: Yes = False,
    wait: Wait = False,
    budget: Annotated[str | None, typer.Option(help="A new P90 budget, such as 3h.")] = None,
    pods_out: Annotated[str | None, typer.Option(help="A new limits.pods_out: 12, or 15%.")] = None,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Go on after a pause, and try blocked pods again. After a failed gate it asks first."""
    from rollout.inventory import steering
    from rollout.model.policy import Budget, Limits
    from rollout.model.states import PauseCause

    p90 = _parsed("--budget", budget, lambda: Budget.model_validate({"p90": budget}).p90)
    slots = _parsed(
        "--pods-out", pods_out, lambda: Limits.model_validate({"pods_out": pods_out}).pods_out
    )
    home = common.home_of(context)
    database = common.open_database(home)
    with database.read() as session:
        row = steering.live_run(session, rollout_id).row
    client = _connect(home)
    if row.pause_cause is PauseCause.GATE and not yes:
        evidence = "; ".join(filter(None, (row.reason, row.trouble)))
        common.show(f"A gate failed: {evidence}", stderr=True)
        common.ask("Set that evidence aside, and go on?")
    who = common.operator(reason)
    _steer(database, client, rollout_id, lambda s: steering.resume(s, rollout_id, who, p90, slots))
    _finish(home, database, rollout_id, wait, as_json)


@app.command()
def abort(
    context: typer.Context,
    rollout_id: RolloutId,
    yes: Yes = False,
    wait: Wait = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """End a rollout early. Pods in flight finish, replicas start again, sound nodes are freed."""
    from rollout.inventory import steering

    home = common.home_of(context)
    database = common.open_database(home)
    with database.read() as session:
        steering.live_run(session, rollout_id)
    client = _connect(home)
    if not yes:
        common.ask(f"Abort {rollout_id}? It can't be resumed.")
    who = common.operator(reason)
    _steer(database, client, rollout_id, lambda s: steering.abort(s, rollout_id, who))
    _finish(home, database, rollout_id, wait, as_json)


def _parsed(flag: str, given: str | None, parse: Callable[[], T]) -> T | None:
    from pydantic import ValidationError

    from rollout.files.yaml_file import explain

    try:
        return None if given is None else parse()
    except ValidationError as error:
        raise InputError(f"{flag}: {explain(error.errors()[0])[1]}") from None


def _connect(home: "Home") -> "Client":
    import asyncio

    from workflows.client import connect

    return asyncio.run(connect(home))


def _steer(
    database: "Database",
    client: "Client | None",
    rollout_id: str,
    change: Callable[["Session"], None],
) -> None:
    import asyncio

    from rollout.inventory.run import Run
    from workflows.client import wake
    from workflows.contracts import RolloutRef

    with database.write() as session:
        change(session)
        row = Run(session, rollout_id).row
    if client and not row.state.ended:
        asyncio.run(wake(client, RolloutRef(rollout_id, row.bundle)))


def _finish(home: "Home", database: "Database", rollout_id: str, wait: bool, as_json: bool) -> None:
    from rollout.cli.following import follow_and_report, read_status, report_status

    if wait:
        follow_and_report(home, database, rollout_id, as_json)
    report_status(read_status(database, rollout_id), as_json)
