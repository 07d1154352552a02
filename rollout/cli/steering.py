"""`rollout start`, `pause`, `resume`, `approve` and `abort`."""

from typing import Annotated

import typer

from rollout.cli import common
from rollout.cli.common import Json, Reason, RolloutId, Wait, Yes
from rollout.cli.completion import PLANS
from rollout.model.errors import InputError

app = typer.Typer()


@app.command()
def start(
    context: typer.Context,
    plan_id: Annotated[str, typer.Argument(metavar="PLAN", autocompletion=PLANS)],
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
    from rollout.inventory.bans import refuse_if_banned
    from rollout.inventory.bundles import catalogue
    from rollout.inventory.plans import find_plan
    from rollout.report.plan import plan_view

    desk = common.dispatch(context, reason)
    with desk.database.read() as session:
        plan = find_plan(session, plan_id)
        images = catalogue(session).release([plan.bundle]).images
        is_new = not steering.is_started(session, plan_id)
        refuse_if_banned(session, [plan.bundle] * is_new)
    if is_new:
        _ = desk.home.scheduler
        store = ImageStore(desk.home.images)
        for image in images:
            store.path_of(image)
        if plan.over_budget and not over_budget:
            raise InputError(
                f"Plan {plan_id} forecasts a pod P90 of {plan.forecast.pod_p90_minutes:g} min, "
                f"over its budget of {plan.budget_minutes:g}. Plan again with "
                "stage_while_running or a larger budget.p90, or pass --over-budget."
            )
    desk.connect()
    if is_new:
        common.show(plan_view(plan), stderr=True)
        common.show("", stderr=True)
        if not yes:
            common.ask("Start this rollout?")
    desk.steer(plan_id, lambda s: steering.start(s, plan, desk.home.site.speed, desk.operator))
    desk.finish(plan_id, wait, as_json)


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

    desk = common.dispatch(context, reason)
    with desk.database.read() as session:
        steering.live_run(session, rollout_id)
    try:
        desk.connect()
    except InputError as error:
        if wait:
            raise
        # It must be possible to keep a rollout from going on when its server comes back.
        common.show(f"{error} The pause is recorded all the same.", stderr=True)
    desk.steer(rollout_id, lambda s: steering.pause(s, rollout_id, desk.operator))
    desk.finish(rollout_id, wait, as_json)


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

    p90 = common.parsed("--budget", budget, lambda p90: Budget.model_validate({"p90": p90}).p90)
    slots = common.parsed(
        "--pods-out", pods_out, lambda n: Limits.model_validate({"pods_out": n}).pods_out
    )
    desk = common.dispatch(context, reason)
    with desk.database.read() as session:
        run = steering.live_run(session, rollout_id)
        steering.check_resume(run, desk.operator, p90)
    desk.connect()
    row = run.row
    if row.pause_cause and row.pause_cause.has_evidence and not yes:
        evidence = "; ".join(filter(None, (row.reason, row.trouble)))
        common.show(f"A gate stopped it: {evidence}", stderr=True)
        common.ask("Set that evidence aside, lift any ban that it caused, and go on?")
    desk.steer(rollout_id, lambda s: steering.resume(s, rollout_id, desk.operator, p90, slots))
    desk.finish(rollout_id, wait, as_json)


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

    desk = common.dispatch(context, reason)
    with desk.database.read() as session:
        steering.live_run(session, rollout_id)
    desk.connect()
    if not yes:
        common.ask(f"Abort {rollout_id}? It can't be resumed.")
    desk.steer(rollout_id, lambda s: steering.abort(s, rollout_id, desk.operator))
    desk.finish(rollout_id, wait, as_json)


@app.command()
def approve(
    context: typer.Context,
    rollout_id: RolloutId,
    yes: Yes = False,
    wait: Wait = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Pass a wave that waits for approval, or whose gate is inconclusive."""
    from rollout.inventory import steering

    desk = common.dispatch(context, reason)
    with desk.database.read() as session:
        run = steering.live_run(session, rollout_id)
        question = steering.check_approve(run)
    desk.connect()
    if run.row.inconclusive and not yes:
        common.show(question, stderr=True)
        common.ask("Go on without an answer?")
    desk.steer(rollout_id, lambda s: steering.approve(s, rollout_id, desk.operator))
    desk.finish(rollout_id, wait, as_json)
