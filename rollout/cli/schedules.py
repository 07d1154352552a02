"""`rollout schedule`."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rollout.cli import common
from rollout.cli.common import Json, Reason, Select, Wait, Yes
from rollout.cli.completion import SCHEDULES
from rollout.model.errors import FailedError, InputError

if TYPE_CHECKING:
    from temporalio.client import ScheduleHandle

    from rollout.cli.dispatch import Dispatch
    from rollout.db.tables import ScheduleRow

app = typer.Typer(help="Try new bundles on a few pods, on a schedule.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(autocompletion=SCHEDULES)]

_SHORTEST_WINDOW = 10.0  # Temporal's
_BEGINS_WITHIN = 600.0


@app.command()
def create(
    context: typer.Context,
    name: str,
    cron: Annotated[str, typer.Option(help="Such as '0 9 * * mon-fri'.")],
    timezone: Annotated[str, typer.Option(help="Such as America/New_York.")] = "UTC",
    policy: Annotated[Path | None, typer.Option(help="Its first wave and its canary.")] = None,
    select: Select = None,
    window: Annotated[str, typer.Option(help="How late a run may still begin.")] = "30m",
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Each run tries the newest candidate, and promotes it, or bans it and rolls it back."""
    import asyncio

    from rollout.db.tables import ScheduleRow
    from rollout.files.yaml_file import load
    from rollout.inventory.devices import select_pods
    from rollout.model.errors import suggest
    from rollout.model.policy import Policy
    from rollout.model.values import check_name, parse_duration
    from rollout.model.windows import check_zone
    from workflows import schedules

    common.parsed("NAME", name, check_name)
    zone = common.parsed("--timezone", timezone, check_zone)
    seconds = common.parsed("--window", window, parse_duration) or 0
    if seconds < _SHORTEST_WINDOW:
        raise InputError(f"--window {window}: no run could begin so soon. Give it 10s or more.")
    rules = load(policy, Policy) if policy else Policy()
    desk = common.dispatch(context, reason)
    with desk.database.read() as session:
        pods = select_pods(session, select or ())
        if session.get(ScheduleRow, name):
            raise InputError(f"There is a schedule named {name!r}. Delete it, or use another name.")
    for pod in set(rules.canary.pods) - set(pods):
        raise InputError(f"{policy}: canary.pods: {pod!r} is not selected. {suggest(pod, pods)}")
    row = ScheduleRow(name=name, cron=cron, timezone=zone, window=seconds, selectors=select or [])
    row.policy = rules.model_dump(mode="json")
    asyncio.run(schedules.create(desk.connect(), row))
    with desk.database.write() as session:
        session.add(row)
        desk.operator.did(session, "schedule create", name)
    _report(desk, name, as_json)


@app.command("list")
def list_(context: typer.Context, as_json: Json = False) -> None:
    """Show each schedule, its next runs and how its last went."""
    from rollout.control.operations.canary_runs import all_schedules
    from rollout.report.operations import schedules_view

    desk = common.dispatch(context, None)
    with desk.database.read() as session:
        found = [_described(desk, row) for row in all_schedules(session)]
    view = schedules_view(found) if found else "There are none. Run `rollout schedule create`."
    common.report(as_json, {"schedules": found}, view)


@app.command()
def pause(context: typer.Context, name: Name, reason: Reason = None, as_json: Json = False) -> None:
    """Begin no more runs. A trial under way goes on."""
    desk = common.dispatch(context, reason)
    _tell(desk, "pause", name, lambda handle: handle.pause(note=desk.operator.by("paused")))
    _report(desk, name, as_json)


@app.command()
def resume(
    context: typer.Context, name: Name, reason: Reason = None, as_json: Json = False
) -> None:
    """Begin runs again. Those that were missed are not made up for."""
    desk = common.dispatch(context, reason)
    _tell(desk, "resume", name, lambda handle: handle.unpause(note=desk.operator.by("resumed")))
    _report(desk, name, as_json)


@app.command()
def trigger(
    context: typer.Context,
    name: Name,
    yes: Yes = False,
    wait: Wait = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Run it now, unless its last trial is still under way."""
    from temporalio.client import ScheduleOverlapPolicy

    from rollout.control.operations.canary_runs import unfinished_canary_run

    desk = common.dispatch(context, reason)
    before = _row(desk, name).last_run_at
    with desk.database.read() as session:
        under_way = unfinished_canary_run(session, name)
    if under_way:
        common.show(f"{under_way.id} is still under way, so no run was begun.", stderr=True)
    else:
        # The last run's workflow may take another moment to close.
        _tell(desk, "trigger", name, lambda h: h.trigger(overlap=ScheduleOverlapPolicy.BUFFER_ONE))
    rollout = under_way.id if under_way else _await_run(desk, name, before) if wait else None
    if wait and rollout:
        desk.finish(rollout, wait, as_json)
    _report(desk, name, as_json)


def _await_run(desk: "Dispatch", name: str, before: object) -> str | None:
    import time

    from rollout.control.operations.canary_runs import NOTHING_TRIED

    gives_up = time.monotonic() + _BEGINS_WITHIN
    while (row := _row(desk, name)).last_run_at == before:
        if time.monotonic() > gives_up:
            raise FailedError(f"The run of {name} has not begun. Check that a worker is running.")
        time.sleep(0.2)
    if not row.last_rollout and not (row.last_outcome or "").startswith(NOTHING_TRIED):
        raise FailedError(f"{name}: {row.last_outcome}")
    return row.last_rollout


@app.command()
def delete(
    context: typer.Context,
    name: Name,
    yes: Yes = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Remove it. A trial under way goes on to its verdict."""
    import asyncio

    from rollout.control.operations.canary_runs import find_schedule
    from workflows import schedules

    desk = common.dispatch(context, reason)
    _row(desk, name)
    asyncio.run(schedules.delete(desk.connect(), name))
    with desk.database.write() as session:
        session.delete(find_schedule(session, name))
        desk.operator.did(session, "schedule delete", name)
    common.report(as_json, {"deleted": name}, f"{name} is deleted.")


def _row(desk: "Dispatch", name: str) -> "ScheduleRow":
    from rollout.control.operations.canary_runs import find_schedule

    with desk.database.read() as session:
        return find_schedule(session, name)


def _tell(
    desk: "Dispatch", command: str, name: str, call: Callable[["ScheduleHandle"], Awaitable[None]]
) -> None:
    import asyncio

    from workflows.schedules import handle_of

    _row(desk, name)
    client = desk.connect()

    async def tell() -> None:
        async with handle_of(client, name) as handle:
            await call(handle)

    asyncio.run(tell())
    with desk.database.write() as session:
        desk.operator.did(session, f"schedule {command}", name)


def _described(desk: "Dispatch", row: "ScheduleRow") -> dict[str, object]:
    import asyncio

    from rollout.model.values import format_duration
    from workflows.schedules import describe

    keys = ("name", "cron", "timezone", "selectors", "canary_pods", "last_outcome", "last_rollout")
    return (
        {key: getattr(row, key) for key in keys}
        | {"window": format_duration(row.window)}
        | {"last_run_at": row.last_run_at and row.last_run_at.isoformat()}
        | asyncio.run(describe(desk.connect(), row.name))
    )


def _report(desk: "Dispatch", name: str, as_json: bool) -> None:
    from rollout.report.operations import schedules_view

    schedule = _described(desk, _row(desk, name))
    common.report(as_json, schedule, schedules_view([schedule]))
