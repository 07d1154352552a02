"""Defines the `rollout inventory` commands that read, show or exclude devices."""

import shlex
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from rollout.cli import common
from rollout.cli.common import DeviceName, ExitCode, Json, Reason, Select
from rollout.cli.completion import DEVICES
from rollout.cli.moments import AsOf, past_moment
from rollout.model.text import count, some

app = typer.Typer()


@app.command()
def scan(
    context: typer.Context,
    select: Select = None,
    repin: Annotated[
        bool, typer.Option("--repin", help="Trust the certificates and host keys seen now.")
    ] = False,
    retry_logins: Annotated[
        bool,
        typer.Option("--retry-logins", help="Send logins that devices have refused, once more."),
    ] = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Read each device's serial number, versions and abilities. Exits 4 if some can't be read."""
    from rich.progress import MofNCompleteColumn, Progress

    from rollout.report.text import grouped, table

    site = common.site_of(context)
    console = common.console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Scanning")

        def advance(read: int, total: int) -> None:
            bar.update(task, completed=read, total=total)

        done = site.inventory.scan(
            select=select or (),
            repin=repin,
            retry_logins=retry_logins,
            on_progress=advance,
            reason=reason,
        )
    summary = (
        f"{count(done.scanned, 'device')} read, {count(done.changes, 'version')} new or changed."
    )
    common.report(as_json, done, summary)
    if done.problems and not as_json:
        rows = ((some(names), why) for why, names in grouped(done.problems.items()).items())
        common.show(table(("Can't be upgraded", "Why"), rows))
    if done.held and not as_json:
        rows = ((some(names), why) for why, names in grouped(done.held.items()).items())
        common.show(table(("Held until verified", "Why"), rows))
    for warning in done.warnings:
        common.show(warning, stderr=True)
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
        typer.Option(help="The kind of device. [default: its own, or a guess]"),
    ] = None,
    as_json: Json = False,
) -> None:
    """Read one controller, and say how it would be upgraded. Exits 4 if there are problems.

    It changes nothing on the device, and an address needs no inventory.
    """
    from rollout.files.captures import write_capture
    from rollout.report.probe import probe_view

    on_capture = partial(write_capture, save) if save else None
    site = common.site_of(context)
    report = site.inventory.probe(device, platform=platform, kind=kind, on_capture=on_capture)
    common.report(as_json, report, probe_view(report))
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
    each_device: Annotated[
        bool, typer.Option("--devices", help="Show a row for each device.")
    ] = False,
    as_of: AsOf = None,
    serial: Annotated[
        str | None, typer.Option(help="Show only the device with this serial number.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show the pods, or their devices. --json has every device, with its versions."""
    from rollout.processes import collect_garbage_rarely
    from rollout.report.inventory import devices_view, pods_view, switches_view

    if as_of or serial:
        return _list_as_of(context, as_of, serial, select or [], as_json)
    collect_garbage_rarely()
    found = common.site_of(context).inventory.list(select=select or ())
    if as_json:
        common.print_json({"devices": common.as_documents(found)})
    elif found and each_device:
        common.show(devices_view(list(map(vars, found))))
    elif found:
        for view, is_ethernet in ((pods_view, False), (switches_view, True)):
            if devices := [vars(d) for d in found if (d.kind == "ethernet") == is_ethernet]:
                common.show(view(devices))
    else:
        common.show("The inventory is empty. Run `rollout inventory import FILE`.")
    return None


def _list_as_of(
    context: typer.Context, as_of: str | None, serial: str | None, select: list[str], as_json: bool
) -> None:
    from rollout.clock import utc_now
    from rollout.report.inventory import as_of_view

    moment = past_moment("--as-of", as_of, day_ends=True) or utc_now()
    found = common.site_of(context).inventory.as_of(moment, serial=serial, select=select)
    devices = common.as_documents(found)
    if as_json:
        common.print_json({"as_of": moment.isoformat(), "devices": devices})
    else:
        common.show(as_of_view(devices, moment, serial))


@app.command()
def history(context: typer.Context, device: DeviceName, as_json: Json = False) -> None:
    """Show every version that a device has been seen with, and who changed it."""
    from rollout.report.inventory import history_view

    changes = common.as_documents(common.site_of(context).inventory.history(device))
    common.report(as_json, {"history": changes}, history_view(changes))


@app.command()
def exclude(
    context: typer.Context,
    device: DeviceName,
    lift: Annotated[bool, typer.Option("--lift", help="Let rollouts upgrade it again.")] = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Keep rollouts off a device. A tray is left behind; a switch blocks its pod."""
    inventory = common.site_of(context).inventory
    done = (inventory.include if lift else inventory.exclude)(device, reason=reason)
    text = f"{device} is {'no longer ' if lift else ''}excluded."
    if done.already_sent:
        text += (
            f" It is too late for what was already on its way: {'; '.join(done.already_sent)}. "
            "Nothing more is sent, so it stays held as it is, and may be off."
        )
    common.report(as_json, done, text)
