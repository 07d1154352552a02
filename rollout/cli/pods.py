"""`rollout pod`, `holds` and `repair`: seeing to one pod or tray."""

from typing import TYPE_CHECKING, Annotated

import typer

from rollout.cli import common
from rollout.cli.common import DeviceName, Json, PodName, Reason, Wait, Yes
from rollout.cli.completion import BUNDLES, ROLLOUTS

if TYPE_CHECKING:
    from rollout.cli.dispatch import Dispatch
    from rollout.control.operations.pods import SinglePodPlan

app = typer.Typer()
pod_app = typer.Typer(help="See to one pod, during a rollout or after it.", no_args_is_help=True)

Which = Annotated[
    str | None,
    typer.Option(
        "--rollout", metavar="ID", help="Where it is in more than one.", autocompletion=ROLLOUTS
    ),
]


@pod_app.command()
def retry(
    context: typer.Context,
    pod: PodName,
    rollout_id: Which = None,
    yes: Yes = False,
    wait: Wait = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Upgrade a pod that was given up on. After its rollout has ended, it gets one of its own."""
    from rollout.control.operations import pods
    from rollout.inventory.bans import refuse_if_banned
    from rollout.report.plan import plan_view

    desk = common.dispatch(context, reason)
    with desk.database.read() as session:
        run = pods.rollout_of(session, pod, rollout_id)
        pods.check_retry(run, pod)
        refuse_if_banned(session, [run.row.bundle] * run.row.state.ended)
    desk.connect()
    if not run.row.state.ended:
        desk.steer(run.id, lambda s: pods.retry(s, run.id, pod, desk.operator))
        return desk.finish(run.id, wait, as_json)
    snapshot = desk.snapshot()
    with desk.database.read() as session:
        planned = pods.plan_retry(session, run.id, pod, snapshot, desk.home)
    common.show(plan_view(planned.plan), stderr=True)
    if not yes:
        common.ask(f"\n{run.id} has ended. Start this rollout of {pod} alone?")
    _start(desk, planned)
    return desk.finish(planned.plan.id, wait, as_json)


@pod_app.command()
def skip(
    context: typer.Context,
    pod: PodName,
    rollout_id: Which = None,
    yes: Yes = False,
    wait: Wait = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Leave a pod that has not gone out on its old firmware."""
    from rollout.control.operations import pods

    desk = common.dispatch(context, reason)
    with desk.database.write() as session:
        run = pods.rollout_of(session, pod, rollout_id)
        pods.skip(session, run.id, pod, desk.operator)
    desk.wake_all()
    desk.finish(run.id, wait, as_json)


@pod_app.command()
def verify(
    context: typer.Context,
    pod: PodName,
    bundle: Annotated[
        str | None,
        typer.Option(
            help="[default: the new or the old, whichever it runs]", autocompletion=BUNDLES
        ),
    ] = None,
    yes: Yes = False,
    wait: Annotated[bool, typer.Option(help="For the result.")] = True,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Check a pod that was mended by hand, and release what is sound. It writes nothing."""
    import asyncio

    from rollout.cli.wait import exit_code, follow, report_status
    from rollout.control.operations import pods
    from rollout.report.plan import verify_view
    from rollout.service.scan import scan_fleet

    desk = common.dispatch(context, reason)
    with desk.database.read() as session:
        may_run_either = pods.is_quarantined(session, pod) and not bundle
    desk.connect()
    if may_run_either:
        asyncio.run(
            scan_fleet(
                desk.home, desk.database, [f"pod={pod}"], desk.operator, False, lambda *_: None
            )
        )
    snapshot = desk.snapshot()
    with desk.database.read() as session:
        planned = pods.plan_verify(session, pod, bundle, snapshot, desk.home)
    common.show(verify_view(pod, planned.goal, planned.plan), stderr=True)
    _start(desk, planned)
    if not wait:
        return desk.finish(planned.plan.id, wait, as_json)
    status = follow(desk.home, desk.database, planned.plan.id)
    report_status(status, as_json)
    desk.wake_all()
    has_failed = status.pods[pod].state == "blocked"
    raise typer.Exit(common.ExitCode.FAILED if has_failed else exit_code(status))


def _start(desk: "Dispatch", planned: "SinglePodPlan") -> None:
    from rollout.control.operations.pods import start_single_pod

    clock = desk.home.clock
    desk.steer(planned.plan.id, lambda s: start_single_pod(s, planned, clock, desk.operator))


@pod_app.command()
def handoff(
    context: typer.Context,
    pod: PodName,
    yes: Yes = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Give a pod to repair. It keeps its holds, and stops counting against the limits."""
    from rollout.control.operations import pods

    desk = common.dispatch(context, reason)
    with desk.database.write() as session:
        pods.hand_off(session, pod, desk.operator)
        why = pods.find_pod(session, pod).handed_off
    desk.wake_all()
    text = f"{pod} is {why}. Its holds stay until `rollout pod verify`, `pod retry` or `repair`."
    common.report(as_json, {"pod": pod, "handed_off": why}, text)


@app.command()
def holds(context: typer.Context, as_json: Json = False) -> None:
    """Show every node that we hold, and why."""
    from rollout.control.state.holds import list_holds
    from rollout.report.operations import holds_view

    with common.open_database(common.home_of(context)).read() as session:
        held = list_holds(session)
    common.report(as_json, {"holds": held}, holds_view(held) if held else "We hold no node.")


@app.command()
def repair(
    context: typer.Context,
    device: DeviceName,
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

    from rollout.control.operations.repairs import Allowances, start_repair
    from rollout.report.plan import repair_view
    from rollout.service.repair import prepare_repair

    desk = common.dispatch(context, reason)
    found = asyncio.run(
        prepare_repair(
            desk.home, desk.database, device, Allowances(take_over, power_on, allow_mixed)
        )
    )
    desk.connect()
    common.show(
        repair_view(found.plan, found.device, found.observation, found.changes, found.takes_over),
        stderr=True,
    )
    if not yes:
        common.ask(f"Repair {device}?")
    desk.steer(found.plan.id, lambda s: start_repair(s, found, desk.home.clock, desk.operator))
    desk.finish(found.plan.id, wait, as_json)
