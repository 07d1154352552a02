"""Defines `start`, `pause`, `resume`, `approve`, `abort`, `rollback`, `halt` and `recover`."""

from functools import partial
from typing import Annotated

import typer

from rollout.cli import common
from rollout.cli.common import Json, OverrideFreeze, Reason, RolloutId, Wait, Yes
from rollout.cli.completion import BUNDLES, PLANS
from rollout.cli.questions import ask_about_gate, ask_first, show_plan
from rollout.cli.wait import finish, wait_for_all, worst_exit_code

app = typer.Typer()

Revision = Annotated[
    int | None,
    typer.Option(metavar="N", help="Refuse if the revision in `status` is no longer this one."),
]


@app.command()
def start(
    context: typer.Context,
    plan_id: Annotated[str, typer.Argument(metavar="PLAN", autocompletion=PLANS)],
    yes: Yes = False,
    wait: Wait = False,
    over_budget: Annotated[
        bool, typer.Option("--over-budget", help="Start even if the forecast P90 is over budget.")
    ] = False,
    allow_downgrade: Annotated[
        bool, typer.Option("--allow-downgrade", help="Force older firmware on, or undo a fix.")
    ] = False,
    override_freeze: OverrideFreeze = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Show a plan, ask for confirmation, and run it. Starting it again changes nothing."""
    site = common.site_of(context)
    call = partial(
        site.rollouts.start,
        plan_id,
        allow_over_budget=over_budget,
        allow_downgrade=allow_downgrade,
        override_freeze=override_freeze,
        reason=reason,
    )
    finish(site, ask_first(call, yes, shows_evidence=True), wait, as_json)


@app.command()
def pause(
    context: typer.Context,
    rollout_id: RolloutId,
    yes: Yes = False,
    wait: Wait = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Stop taking pods out. Pods in progress finish, and stopped replicas start again."""
    site, warn = common.site_of(context), partial(common.show, stderr=True)
    status = site.rollouts.pause(rollout_id, require_temporal=wait, on_warning=warn, reason=reason)
    finish(site, status, wait, as_json)


@app.command()
def resume(
    context: typer.Context,
    rollout_id: RolloutId,
    yes: Yes = False,
    wait: Wait = False,
    budget: Annotated[str | None, typer.Option(help="A new P90 budget, such as 3h.")] = None,
    pods_out: Annotated[str | None, typer.Option(help="A new limits.pods_out: 12, or 15%.")] = None,
    revision: Revision = None,
    rebind: Annotated[
        bool,
        typer.Option("--rebind", help="Use the site's present profiles and scheduler address."),
    ] = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Continue a paused rollout, and retry its blocked pods. After a failed gate, it asks first."""
    site = common.site_of(context)
    call = partial(
        site.rollouts.resume,
        rollout_id,
        budget=budget,
        pods_out=pods_out,
        rebind=rebind,
        if_revision=revision,
        reason=reason,
    )
    finish(site, ask_about_gate(call, yes), wait, as_json)


@app.command()
def abort(
    context: typer.Context,
    rollout_id: RolloutId,
    yes: Yes = False,
    wait: Wait = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """End a rollout early. Pods in progress finish, and healthy nodes are freed."""
    site = common.site_of(context)
    call = partial(site.rollouts.abort, rollout_id, reason=reason)
    finish(site, ask_first(call, yes), wait, as_json)


@app.command()
def approve(
    context: typer.Context,
    rollout_id: RolloutId,
    yes: Yes = False,
    wait: Wait = False,
    revision: Revision = None,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Let a rollout go past a wave that needs approval, or whose gate is inconclusive."""
    site = common.site_of(context)
    call = partial(site.rollouts.approve, rollout_id, if_revision=revision, reason=reason)
    finish(site, ask_about_gate(call, yes), wait, as_json)


@app.command()
def rollback(
    context: typer.Context,
    rollout_id: RolloutId,
    to: Annotated[
        str | None,
        typer.Option(
            metavar="BUNDLE",
            help="The bundle to go back to. [default: the plan's]",
            autocompletion=BUNDLES,
        ),
    ] = None,
    yes: Yes = False,
    wait: Wait = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Ban a rollout's bundle, and put the earlier one back on the pods that it changed."""
    site = common.site_of(context)
    on_plan = show_plan if yes else None  # otherwise the question has shown it
    call = partial(site.rollouts.rollback, rollout_id, to=to, on_plan=on_plan, reason=reason)
    finish(site, ask_first(call, yes), wait, as_json)


@app.command()
def halt(
    context: typer.Context,
    lift: Annotated[
        bool, typer.Option("--lift", help="End the halt, so that rollouts continue.")
    ] = False,
    yes: Yes = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Emergency stop: start no upload or power-off anywhere. It needs only the database."""
    site = common.site_of(context)
    if lift:
        state = site.halt.lift(reason=reason)
        text = "The halt is lifted." if state.was_halted else "Nothing was halted."
    else:
        state = site.halt.place(reason=reason)
        text = (
            f"Everything is {state.reason}. No upload or power-off will start, and writes under "
            "way run to their end. `rollout halt --lift` ends the halt."
        )
    if state.warning:
        common.show(state.warning, stderr=True)
    common.report(as_json, state, text)


@app.command()
def recover(
    context: typer.Context,
    bundle: Annotated[
        str | None,
        typer.Option(
            help="What to finish pods with. [default: what they were getting]",
            autocompletion=BUNDLES,
        ),
    ] = None,
    yes: Yes = False,
    wait: Wait = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Put a restored database right, and power on the trays that are off under our holds."""
    from rollout.report.recovery import recovery_view

    site = common.site_of(context)
    found = ask_first(partial(site.system.recover, bundle=bundle, reason=reason), yes)
    ended = wait_for_all(site, found.rollouts if wait else ())
    common.report(as_json, found, recovery_view(found))
    raise typer.Exit(worst_exit_code(ended))
