"""The `rollout inventory` commands that read devices, or keep rollouts off them."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

from rollout.cli import common
from rollout.cli.common import DeviceName, ExitCode, Json, Reason, Select
from rollout.cli.completion import BUNDLES, DEVICES
from rollout.model.errors import InputError
from rollout.model.text import count, some

app = typer.Typer()


@app.command()
def scan(
    context: typer.Context,
    select: Select = None,
    repin: Annotated[
        bool, typer.Option("--repin", help="Trust the certificates and host keys seen now.")
    ] = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Read each device's serial number, versions and abilities. Exits 4 if some can't be read."""
    import asyncio
    from dataclasses import asdict

    from rich.progress import MofNCompleteColumn, Progress

    from rollout.report.text import grouped, table
    from rollout.service.scan import scan_fleet

    home = common.home_of(context)
    database = common.open_database(home)
    console = common.console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Scanning")

        def advance(read: int, total: int) -> None:
            bar.update(task, completed=read, total=total)

        who = common.operator(reason)
        done = asyncio.run(scan_fleet(home, database, select or (), who, repin, advance))
    summary = (
        f"{count(done.scanned, 'device')} read, {count(done.changes, 'version')} new or changed."
    )
    common.report(as_json, asdict(done), summary)
    if done.problems and not as_json:
        rows = ((some(names), why) for why, names in grouped(done.problems.items()).items())
        common.show(table(("Can't be upgraded", "Why"), rows))
    if done.failed:
        if not as_json:
            rows = ((some(names), why) for why, names in grouped(done.failed.items()).items())
            common.show(table(("Not read", "Why"), rows))
        raise typer.Exit(ExitCode.LEFT_BEHIND)


@app.command()
def probe(
    context: typer.Context,
    device: Annotated[str, typer.Argument(metavar="DEVICE_OR_ADDRESS", autocompletion=DEVICES)],
    save: Annotated[
        Path | None, typer.Option(help="Write an anonymised capture, for `emulate --capture`.")
    ] = None,
    platform: Annotated[
        str | None, typer.Option(help="Judge it by this profile. [default: its own, or a guess]")
    ] = None,
    kind: Annotated[
        Literal["compute", "switch", "power"] | None,
        typer.Option(help="What it is. [default: its own, or a guess]"),
    ] = None,
    as_json: Json = False,
) -> None:
    """Read one controller, and say how it would be upgraded. Exits 4 if there are problems.

    It changes nothing on the device, and an address needs no inventory.
    """
    import asyncio

    from rollout.model.platform import Kind
    from rollout.report.probe import probe_view
    from rollout.service.probe import probe_device

    home = common.home_of(context)
    report = asyncio.run(probe_device(home, device, platform, kind and Kind(kind), save))
    common.report(as_json, report.model_dump(mode="json"), probe_view(report))
    if save and not as_json:
        capture = shlex.quote(f"{report.kind}={save}")
        common.show(
            f"\nSaved {save}. To rehearse on it: rollout emulate --home rehearsal "
            f"--platform {shlex.quote(report.platform)} --capture {capture}"
        )
    raise typer.Exit(ExitCode.LEFT_BEHIND if report.problems else ExitCode.DONE)


@app.command("list")
def list_(
    context: typer.Context,
    select: Select = None,
    each_device: Annotated[bool, typer.Option("--devices", help="A row for each device.")] = False,
    as_of: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", help="ISO 8601, or ago: 30d. A date alone means its end, UTC."
        ),
    ] = None,
    serial: Annotated[str | None, typer.Option(help="Only this one, with each version.")] = None,
    as_json: Json = False,
) -> None:
    """Show the pods, or their devices. --json has every device, with its versions."""
    from rollout.inventory.devices import list_devices, select_pods
    from rollout.report.inventory import devices_view, pods_view

    if as_of or serial:
        return _list_as_of(context, as_of, serial, select or [], as_json)
    with common.open_database(common.home_of(context)).read() as session:
        devices = list_devices(session, select_pods(session, select or ()))
    if as_json:
        common.print_json({"devices": devices})
    elif devices:
        common.show(devices_view(devices) if each_device else pods_view(devices))
    else:
        common.show("The inventory is empty. Run `rollout inventory import FILE`.")
    return None


def _list_as_of(
    context: typer.Context, as_of: str | None, serial: str | None, select: list[str], as_json: bool
) -> None:
    from rollout.clock import utc_now
    from rollout.files.times import parse_moment
    from rollout.inventory.as_of import devices_as_of
    from rollout.inventory.devices import matching_pods
    from rollout.report.inventory import as_of_view

    now = utc_now()
    moment = common.parsed("--as-of", as_of, lambda t: parse_moment(t, now, day_ends=True)) or now
    with common.open_database(common.home_of(context)).read() as session:
        devices = devices_as_of(session, moment, serial)
    pods = set(matching_pods(devices, select))
    devices = [device for device in devices if device["pod"] in pods]
    if as_json:
        common.print_json({"as_of": moment.isoformat(), "devices": devices})
    else:
        common.show(as_of_view(devices, moment, serial))


@app.command()
def drift(
    context: typer.Context,
    bundle: Annotated[
        str | None, typer.Argument(help="By default, each pod's baseline.", autocompletion=BUNDLES)
    ] = None,
    select: Select = None,
    as_json: Json = False,
) -> None:
    """Show what differs from the baseline, what changed behind our back, and mixed pods.

    It goes by the last scan.
    """
    from rollout.inventory.devices import select_pods
    from rollout.inventory.drift import find_drift
    from rollout.report.inventory import drift_view

    with common.open_database(common.home_of(context)).read() as session:
        found = find_drift(session, select_pods(session, select or ()), bundle)
    common.report(as_json, found, drift_view(found))


@app.command()
def history(context: typer.Context, device: DeviceName, as_json: Json = False) -> None:
    """Show every version that a device has been seen with, and who changed it."""
    from rollout.inventory.devices import find_device
    from rollout.inventory.firmware import firmware_history
    from rollout.report.inventory import history_view

    with common.open_database(common.home_of(context)).read() as session:
        changes = firmware_history(session, find_device(session, device, even_if_retired=True).name)
    common.report(as_json, {"history": changes}, history_view(changes))


@app.command()
def exclude(
    context: typer.Context,
    device: DeviceName,
    lift: Annotated[bool, typer.Option("--lift", help="Take it back in.")] = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Keep rollouts off a device. A tray is left behind; a switch blocks its pod."""
    from rollout.inventory.devices import find_device
    from rollout.model.device import EMPTY_SLOT

    who = common.operator(reason)
    with common.open_database(common.home_of(context)).write() as session:
        row = find_device(session, device)
        if row.excluded == EMPTY_SLOT:
            raise InputError(f"{device} has no hardware. Run `rollout inventory replace` on it.")
        row.excluded = None if lift else reason or f"by {who.name}"
        who.did(session, "inventory exclude" + (" --lift" if lift else ""), device)
    common.report(
        as_json,
        {"name": device, "excluded": row.excluded},
        f"{device} is {'no longer ' if lift else ''}excluded.",
    )
