"""The `rollout inventory` commands that say which devices there are."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from rollout.cli import common
from rollout.cli.common import DeviceName, Json, Reason, Select, Sheet, Yes
from rollout.cli.completion import DEVICES
from rollout.model.errors import InputError
from rollout.model.text import count, printable, some

app = typer.Typer()


@app.command("import")
def import_(
    context: typer.Context,
    source: Annotated[str, typer.Argument(metavar="FILE", help="Or, with --netbox, its address.")],
    netbox: Annotated[
        Path | None, typer.Option(metavar="MAPPING", help="It is NetBox's, to be read by this.")
    ] = None,
    topology: Annotated[
        Path | None, typer.Option(help="Take the pods from the blocks in Slurm's topology file.")
    ] = None,
    sheet: Sheet = None,
    retire_unlisted: Annotated[
        bool, typer.Option("--retire-unlisted", help="Of its pods, retire what it doesn't list.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would change, and change nothing.")
    ] = False,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Add or update devices from CSV, TSV, .xlsx or NetBox: all of them, or none."""
    from rollout.files.sources import is_address, read_devices
    from rollout.inventory import importer
    from rollout.processes import collect_garbage_rarely
    from rollout.report.inventory import change_line, holds_left_line

    collect_garbage_rarely()
    home, who = common.home_of(context), common.operator(reason)
    database, platforms = common.open_database(home), home.platforms
    listing, holds = read_devices(source, netbox, topology, sheet), {}
    with database.read() if dry_run else database.write() as session:
        found = importer.compare(session, listing, platforms, retire_unlisted)
        if not dry_run:
            holds = importer.apply(session, found, platforms, who)
            subject = str(listing.problems.source) if is_address(source) else Path(source).name
            who.did(session, "inventory import", subject)
    changes, counts = found.changes if dry_run else [], found.counts
    retired = f", {counts['retired']:,} retired" * bool(found.retired)
    summary = (
        f"{count(counts['added'], 'device')} {'would be ' * dry_run}added, {counts['updated']:,} "
        f"updated{retired} and {found.unchanged:,} unchanged, in {count(found.pods, 'pod')}."
    )
    if swapped := found.other_hardware:
        summary += f"\nOther hardware, whose versions need a scan: {printable(some(swapped))}."
    if as_json:
        common.print_json(counts | ({"changes": changes} if dry_run else {"holds_left": holds}))
    else:
        print(*map(change_line, changes), *holds_left_line(holds), summary, sep="\n")


@app.command()
def export(
    context: typer.Context,
    file: Annotated[
        Path | None, typer.Argument(help="A .csv, .tsv or .xlsx. By default, CSV on stdout.")
    ] = None,
    select: Select = None,
    as_json: Json = False,
) -> None:
    """Write the devices in the form that `import` reads."""
    from rollout.files import listing
    from rollout.files.saving import replacing
    from rollout.inventory.devices import select_pods
    from rollout.inventory.entries import stored_entries

    if file and file.suffix.lower() not in ("", ".csv", ".tsv", ".xlsx"):
        raise InputError(f"{file}: that format can't be written. End it in .csv, .tsv or .xlsx.")
    with common.open_database(common.home_of(context)).read() as session:
        pods, entries = set(select_pods(session, select or ())), stored_entries(session).values()
    in_order = sorted(entries, key=lambda entry: (entry.fabric, entry.pod, entry.name))
    devices = [entry._asdict() for entry in in_order if entry.pod in pods]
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
    """Take devices, or the selected pods, out of the inventory. Their history stays.

    A pod that stays keeps each retired tray's slot, excluded, until you `replace` it.
    """
    from dataclasses import asdict

    from rollout.inventory import retiring
    from rollout.inventory.devices import devices_of, find_device, select_pods
    from rollout.report.inventory import holds_left_line

    if bool(devices) == bool(select):
        raise InputError("Either name the devices to retire, or whole pods with --select pod=NAME.")
    database, who = common.open_database(common.home_of(context)), common.operator(reason)
    with database.read() as session:
        names = [find_device(session, name).name for name in devices or ()]
        if select:
            names += [device.name for device in devices_of(session, select_pods(session, select))]
    if not yes:
        common.ask(f"Retire {some(names)}?")
    with database.write() as session:
        done = retiring.retire(session, names, who)
        who.did(session, "inventory retire", " ".join([*(devices or ()), *(select or ())]))
    lines = [f"Retired {count(len(done.removed) + len(done.emptied), 'device')}."]
    if done.emptied:
        lines.append(f"Until `inventory replace`, these slots are excluded: {some(done.emptied)}.")
    common.report(as_json, asdict(done), "\n".join([*lines, *holds_left_line(done.holds_left)]))


@app.command()
def replace(
    context: typer.Context,
    device: DeviceName,
    serial: Annotated[str | None, typer.Option(help="By default, the next scan reads it.")] = None,
    bmc: Annotated[str | None, typer.Option(help="Its address, if that has changed.")] = None,
    reason: Reason = None,
    as_json: Json = False,
) -> None:
    """Record that a slot has other hardware. The history of the old stays."""
    from rollout.files.listing import Listing
    from rollout.files.problems import Problems
    from rollout.inventory import importer, retiring
    from rollout.inventory.entries import stored_entries

    home, who = common.home_of(context), common.operator(reason)
    with common.open_database(home).write() as session:
        retiring.refill(session, device, who)
        session.flush()
        entry = stored_entries(session)[device]._asdict()
        cells = {column: str(value or "") for column, value in entry.items()}
        cells |= {"serial": (serial or "").strip(), "bmc": bmc or cells["bmc"]}
        listing = Listing([(1, cells)], Problems(device, lambda _: device))
        found = importer.compare(session, listing, home.platforms, retire_unlisted=False)
        importer.apply(session, found, home.platforms, who)
        who.did(session, "inventory replace", device)
    common.report(
        as_json,
        {"name": device, "serial": cells["serial"] or None, "bmc": cells["bmc"]},
        f"{device} has new hardware. Once its pod has had a rollout, `rollout repair` flashes it.",
    )
