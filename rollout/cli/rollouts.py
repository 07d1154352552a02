"""`rollout start`, `pause`, `resume`, `approve`, `abort`, `rollback` and `halt`."""

from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from rollout.cli import common
from rollout.cli.common import Json, Reason, RolloutId, Wait, Yes
from rollout.cli.completion import BUNDLES, PLANS
from rollout.model.errors import InputError
from rollout.model.text import count, some

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from rollout.cli.dispatch import Dispatch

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
    from rollout.control.operations import lifecycle
    from rollout.control.plans.plans import find_plan
    from rollout.files.images import ImageStore
    from rollout.inventory.bans import refuse_if_banned
    from rollout.inventory.bundles import catalogue
    from rollout.report.plan import plan_view

    desk = common.dispatch(context, reason)
    with desk.database.read() as session:
        plan = find_plan(session, plan_id)
        images = catalogue(session).release([plan.bundle]).images
        is_new = not lifecycle.is_started(session, plan_id)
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
    desk.steer(plan_id, lambda s: lifecycle.start(s, plan, desk.home.clock, desk.operator))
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
    from rollout.control.operations import lifecycle

    desk = common.dispatch(context, reason)
    with desk.database.read() as session:
        lifecycle.find_live_rollout(session, rollout_id)
    try:
        desk.connect()
    except InputError as error:
        if wait:
            raise
        # It must be possible to keep a rollout from going on when its server comes back.
        common.show(f"{error} The pause is recorded all the same.", stderr=True)
    desk.steer(rollout_id, lambda s: lifecycle.pause(s, rollout_id, desk.operator))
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
    from rollout.control.operations import lifecycle
    from rollout.model.policy import Budget, Limits

    p90 = common.parsed("--budget", budget, lambda p90: Budget.model_validate({"p90": p90}).p90)
    slots = common.parsed(
        "--pods-out", pods_out, lambda n: Limits.model_validate({"pods_out": n}).pods_out
    )
    desk = common.dispatch(context, reason)
    with desk.database.read() as session:
        run = lifecycle.find_live_rollout(session, rollout_id)
        lifecycle.check_resume(run, desk.operator, p90)
    desk.connect()
    row = run.row
    if row.pause_cause and row.pause_cause.has_evidence and not yes:
        evidence = "; ".join(filter(None, (row.reason, row.trouble)))
        common.show(f"A gate stopped it: {evidence}", stderr=True)
        common.ask("Set that evidence aside, lift any ban that it caused, and go on?")
    desk.steer(rollout_id, lambda s: lifecycle.resume(s, rollout_id, desk.operator, p90, slots))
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
    from rollout.control.operations import lifecycle

    desk = common.dispatch(context, reason)
    with desk.database.read() as session:
        lifecycle.find_live_rollout(session, rollout_id)
    desk.connect()
    if not yes:
        common.ask(f"Abort {rollout_id}? It can't be resumed.")
    desk.steer(rollout_id, lambda s: lifecycle.abort(s, rollout_id, desk.operator))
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
    from rollout.control.operations import lifecycle

    desk = common.dispatch(context, reason)
    with desk.database.read() as session:
        run = lifecycle.find_live_rollout(session, rollout_id)
        question = lifecycle.check_approve(run)
    desk.connect()
    if run.row.inconclusive and not yes:
        common.show(question, stderr=True)
        common.ask("Go on without an answer?")
    desk.steer(rollout_id, lambda s: lifecycle.approve(s, rollout_id, desk.operator))
    desk.finish(rollout_id, wait, as_json)


@app.command()
def rollback(
    context: typer.Context,
    rollout_id: RolloutId,
    to: Annotated[
        str | None,
        typer.Option(
            metavar="BUNDLE", help="[default: what the plan says]", autocompletion=BUNDLES
        ),
    ] = None,
    yes: Yes = False,
    wait: Wait = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Ban a rollout's bundle, and put the earlier one back on the pods that it changed."""
    from rollout.control.operations import rollbacks
    from rollout.control.state.rollout import RolloutRecord

    desk = common.dispatch(context, reason)
    with desk.database.read() as session:
        run = RolloutRecord(session, rollout_id)
        is_under_way = rollbacks.is_being_undone(session, rollout_id)
        goals = None if is_under_way else rollbacks.goals_for(run, to)
    desk.connect()
    if goals is None:
        desk.steer(rollout_id, lambda _: None)
    elif run.row.state.ended:
        _undo_what_has_ended(desk, rollout_id, to, yes)
    else:
        where = f" to {some(goals.summary({}).to)}" if goals.of else ""
        if not yes:
            common.ask(f"Ban {run.row.bundle}, and roll {count(len(goals.of), 'pod')} back{where}?")
        desk.steer(
            rollout_id, lambda s: rollbacks.ask_for_rollback(s, rollout_id, to, desk.operator)
        )
    desk.finish(rollout_id, wait, as_json)


def _undo_what_has_ended(desk: "Dispatch", rollout_id: str, to: str | None, yes: bool) -> None:
    from rollout.control.operations import rollbacks
    from rollout.report.plan import plan_view

    snapshot = desk.snapshot()
    with desk.database.read() as session:
        planned = rollbacks.plan_rollback(session, rollout_id, to, snapshot, desk.home)
    if planned is None:
        raise InputError(
            f"No pod still has what {rollout_id} gave it, so there is nothing to undo."
        )
    common.show(plan_view(planned.plan), stderr=True)
    if not yes:
        common.ask(f"\nBan the bundle of {rollout_id}, and roll it back?")

    def begin(session: "Session") -> None:
        rollbacks.ask_for_rollback(session, rollout_id, to, desk.operator)
        rollbacks.hand_over(session, planned, desk.operator)

    desk.steer(rollout_id, begin)


@app.command()
def halt(
    context: typer.Context,
    lift: Annotated[bool, typer.Option("--lift", help="Let everything go on.")] = False,
    yes: Yes = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """The emergency stop: no upload or power-off starts anywhere. It needs only the database."""
    import time

    from rollout.control.execution.journal import LEASE_SECONDS
    from rollout.control.state import halts
    from rollout.db.database import Database

    database = Database.open(common.home_of(context).database_url_whatever_else_is_wrong())
    operator = common.operator(reason)
    if lift:
        with database.write() as session:
            was_halted = halts.lift(session, operator)
        with suppress(InputError):
            common.dispatch(context, reason).wake_all()
        text = "The halt is lifted." if was_halted else "Nothing was halted."
        return common.report(as_json, {"halted": False, "reason": None}, text)
    with database.write() as session:
        last_lease = halts.halt(session, operator)
        why = halts.halt_in_force(session)
    if last_lease:  # what was journalled a moment ago may still be sent
        time.sleep(min(max(last_lease.timestamp() - time.time(), 0), LEASE_SECONDS))
    text = (
        f"Everything is {why}. No upload or power-off will start, and writes under way run to "
        "their end. `rollout halt --lift` lets it all go on."
    )
    return common.report(as_json, {"halted": True, "reason": why}, text)
