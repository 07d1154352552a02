"""Defines the `rollout inventory` commands that import, export, retire and replace devices."""

import json
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rollout.cli import common
from rollout.cli.common import DeviceName, Json, Reason, Select, Sheet, Yes
from rollout.cli.completion import DEVICES
from rollout.cli.questions import ask_first
from rollout.model.errors import InputError
from rollout.model.text import count, printable, some

if TYPE_CHECKING:
    from rollout.model.documents.inventory import Imported, ImportPreview

app = typer.Typer()


@app.command("import")
def import_(
    context: typer.Context,
    source: Annotated[
        str, typer.Argument(metavar="FILE", help="The file, or with --netbox the server's URL.")
    ],
    netbox: Annotated[
        Path | None,
        typer.Option(metavar="MAPPING", help="Read NetBox's data, using this mapping file."),
    ] = None,
    topology: Annotated[
        Path | None, typer.Option(help="Take the pods from the blocks in Slurm's topology file.")
    ] = None,
    sheet: Sheet = None,
    retire_unlisted: Annotated[
        bool,
        typer.Option(
            "--retire-unlisted", help="In the file's pods, retire the devices that it doesn't list."
        ),
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would change, and change nothing.")
    ] = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Add or update devices from CSV, TSV, .xlsx or NetBox: all of them, or none."""
    from rollout.model.documents.inventory import ImportPreview
    from rollout.processes import collect_garbage_rarely
    from rollout.report.inventory import change_line, holds_left_line, skipped_lines

    collect_garbage_rarely()
    done = common.site_of(context).inventory.import_file(
        source,
        netbox=netbox,
        topology=topology,
        sheet=sheet,
        retire_unlisted=retire_unlisted,
        dry_run=dry_run,
        reason=reason,
    )
    for warning in done.warnings:
        common.show(f"warning: {warning}", stderr=True)
    if as_json:
        _print_import(done)
        return
    if isinstance(done, ImportPreview):
        lines = []
        for change in done.changes:
            print(change_line(change.model_dump(mode="json")))
    else:
        lines = holds_left_line(done.holds_left) + skipped_lines(done.skipped)
    if done.moved:
        lines.append(
            f"{count(done.moved, 'device')} {'would move' if dry_run else 'moved'} to another pod."
        )
    retired = f", {done.retired:,} retired" * bool(done.retired)
    lines.append(
        f"{count(done.added, 'device')} {'would be ' * dry_run}added, {done.updated:,} "
        f"updated{retired} and {done.unchanged:,} unchanged, in {count(done.pods, 'pod')}."
    )
    if swapped := done.other_hardware:
        lines.append(f"These slots have new hardware, so scan them: {printable(some(swapped))}.")
    print(*lines, sep="\n")


def _print_import(done: "Imported | ImportPreview") -> None:
    """Print the result as JSON. A whole fleet's changes go out one by one, to save memory."""
    document = done.model_dump(mode="json", exclude={"changes"})
    if (changes := getattr(done, "changes", None)) is None:
        return common.print_json(document)
    print(json.dumps(document).removesuffix("}"), end=', "changes": [')
    for index, change in enumerate(changes):
        print(", " * bool(index), json.dumps(change.model_dump(mode="json")), sep="", end="")
    return print("]}", flush=True)


@app.command()
def export(
    context: typer.Context,
    file: Annotated[
        Path | None, typer.Argument(help="A .csv, .tsv or .xlsx. By default, CSV on stdout.")
    ] = None,
    select: Select = None,
    no_versions: Annotated[
        bool, typer.Option("--no-versions", help="Write only the columns that `import` reads.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Write the devices and their versions, in a form that `import` reads."""
    from rollout.files import listing
    from rollout.files.saving import replacing

    if file and file.suffix.lower() not in ("", ".csv", ".tsv", ".xlsx"):
        raise InputError(f"{file}: that format can't be written. End it in .csv, .tsv or .xlsx.")
    left_out = {"scanned_at", "firmware"} if no_versions else None
    found = common.site_of(context).inventory.export(select=select or ())
    devices = [device.model_dump(mode="json", exclude=left_out) for device in found]
    if file:
        with replacing(file) as draft:
            listing.write_file(devices, draft, file.suffix.lower())
        done = f"Wrote {count(len(devices), 'device')} to {file}."
        common.report(as_json, {"exported": len(devices), "file": str(file)}, done)
    elif as_json:
        common.print_json({"devices": devices})
    else:
        listing.write_text(devices, sys.stdout)


@app.command()
def retire(
    context: typer.Context,
    devices: Annotated[
        list[str] | None, typer.Argument(metavar="[DEVICE]...", autocompletion=DEVICES)
    ] = None,
    select: Select = None,
    yes: Yes = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Take the named or the selected devices out of the inventory. Their history stays.

    A pod that stays keeps each retired tray's slot, excluded, until you `replace` it.
    """
    from rollout.report.inventory import holds_left_line, skipped_lines

    inventory = common.site_of(context).inventory
    done = ask_first(
        partial(inventory.retire, devices or (), select=select or (), reason=reason), yes
    )
    lines = [f"Retired {count(len(done.removed) + len(done.emptied), 'device')}."]
    if done.emptied:
        lines.append(f"Until `inventory replace`, these slots are excluded: {some(done.emptied)}.")
    lines += holds_left_line(done.holds_left) + skipped_lines(done.skipped)
    common.report(as_json, done, "\n".join(lines))


@app.command()
def replace(
    context: typer.Context,
    device: DeviceName,
    serial: Annotated[
        str | None, typer.Option(help="The new serial number. By default, the next scan reads it.")
    ] = None,
    bmc: Annotated[str | None, typer.Option(help="The BMC's address, if that has changed.")] = None,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Record that a device was replaced by other hardware. The old hardware's history stays."""
    done = common.site_of(context).inventory.replace(device, serial=serial, bmc=bmc, reason=reason)
    then = "`rollout repair` brings it to its pod's firmware." if done.bmc else "Scan it."
    common.report(as_json, done, f"{device} has new hardware. {then}")
