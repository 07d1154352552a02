"""Defines `rollout pod`, `holds` and `repair`, which deal with single pods and devices."""

from functools import partial
from typing import Annotated

import typer

from rollout.cli import common
from rollout.cli.common import Json, OverrideFreeze, PodName, Reason, Wait, Yes
from rollout.cli.completion import BUNDLES, DEVICES, ROLLOUTS
from rollout.cli.questions import ask_first, show_plan, show_repair
from rollout.cli.wait import (
    exit_code,
    finish,
    progress_display,
    report_status,
    wait_for_all,
    worst_exit_code,
)

app = typer.Typer()
pod_app = typer.Typer(help="Retry, skip, verify or hand off one pod.", no_args_is_help=True)

Which = Annotated[
    str | None,
    typer.Option(
        "--rollout",
        metavar="ID",
        help="Which rollout, if the pod is in more than one.",
        autocompletion=ROLLOUTS,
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
    """Try a failed or skipped pod again. If its rollout has ended, this starts one for the pod."""
    site = common.site_of(context)
    on_plan = show_plan if yes else None  # otherwise the question has shown it
    call = partial(site.pods.retry, pod, rollout_id=rollout_id, on_plan=on_plan, reason=reason)
    finish(site, ask_first(call, yes), wait, as_json)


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
    """Leave a pod on its old firmware. This works only until its upgrade begins."""
    site = common.site_of(context)
    finish(site, site.pods.skip(pod, rollout_id=rollout_id, reason=reason), wait, as_json)


@pod_app.command()
def verify(
    context: typer.Context,
    pod: PodName,
    bundle: Annotated[
        str | None,
        typer.Option(
            help="The bundle to check against. [default: whichever it runs]", autocompletion=BUNDLES
        ),
    ] = None,
    yes: Yes = False,
    wait: Annotated[bool, typer.Option(help="Wait for the result.")] = True,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Check a pod that you fixed by hand, and release its healthy nodes. It flashes nothing."""
    from rollout.report.plan import verify_view

    site = common.site_of(context)
    with progress_display() as on_status:
        status = site.pods.verify(
            pod,
            bundle=bundle,
            wait=wait,
            on_plan=lambda plan, layers: common.show(verify_view(pod, layers, plan), stderr=True),
            on_status=on_status,
            reason=reason,
        )
    report_status(status, as_json)
    if wait:
        has_failed = status.pods[pod].state == "blocked"
        raise typer.Exit(common.ExitCode.FAILED if has_failed else exit_code(status))


@pod_app.command()
def handoff(
    context: typer.Context,
    pod: PodName,
    yes: Yes = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Hand a pod to the repair team. It keeps its holds, and stops counting against the limits."""
    done = common.site_of(context).pods.handoff(pod, reason=reason)
    until = "Its holds stay until `rollout pod verify`, `pod retry` or `repair`."
    common.report(as_json, done, f"{pod} is {done.handed_off}. {until}")


@app.command()
def holds(context: typer.Context, as_json: Json = False) -> None:
    """Show every node that rollout keeps jobs off, and why."""
    from rollout.report.operations import holds_view

    held = common.as_documents(
        common.site_of(context).pods.holds(on_warning=partial(common.show, stderr=True))
    )
    common.report(
        as_json, {"holds": held}, holds_view(held) if held else "No nodes are held by rollout."
    )


@app.command()
def repair(
    context: typer.Context,
    devices: Annotated[list[str], typer.Argument(metavar="DEVICE...", autocompletion=DEVICES)],
    take_over: Annotated[
        bool, typer.Option("--take-over", help="Lift someone else's hold once it is verified.")
    ] = False,
    power_on: Annotated[
        bool, typer.Option("--power-on", help="Power it on even if it is found off.")
    ] = False,
    allow_mixed: Annotated[
        bool, typer.Option("--allow-mixed", help="Go ahead even if it can't fully match its pod.")
    ] = False,
    override_freeze: OverrideFreeze = False,
    yes: Yes = False,
    wait: Wait = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Flash replaced or left-behind devices to match their pods, whether that is newer or older.

    A job on one of them is moved, or waited for if it can't be.
    """
    from rollout.report.status import status_view

    site = common.site_of(context)
    call = partial(
        site.pods.repair_many,
        devices,
        take_over=take_over,
        power_on=power_on,
        allow_mixed=allow_mixed,
        override_freeze=override_freeze,
        on_preview=show_repair if yes else None,  # otherwise the question has shown it
        reason=reason,
    )
    statuses = ask_first(call, yes)
    ids, code = [status.id for status in statuses], common.ExitCode.DONE
    if wait:
        statuses = wait_for_all(site, ids)
        code = worst_exit_code(statuses)
    if as_json:  # a script that reads one status must see the worst
        worst = next(status for status in statuses if not wait or exit_code(status) == code)
        common.print_json(worst.model_dump(mode="json") | {"rollouts": ids})
    for status in () if as_json else statuses:
        common.show(status_view(status))
    raise typer.Exit(code)
