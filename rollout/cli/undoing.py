"""`rollout rollback` and `halt`."""

from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from rollout.cli import common
from rollout.cli.common import Json, Reason, RolloutId, Wait, Yes
from rollout.cli.completion import BUNDLES
from rollout.model.errors import InputError
from rollout.model.text import count, some

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from rollout.cli.dispatch import Dispatch

app = typer.Typer()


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
    from rollout.inventory import rollbacks
    from rollout.inventory.run import Run

    desk = common.dispatch(context, reason)
    with desk.database.read() as session:
        run = Run(session, rollout_id)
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
    from rollout.inventory import rollbacks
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

    from rollout.inventory import halts
    from rollout.inventory.database import Database
    from rollout.inventory.journal import LEASE_SECONDS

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
