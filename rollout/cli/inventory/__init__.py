"""Defines the `rollout inventory` group of commands."""

import typer

from rollout.cli.inventory import devices, firmware, listing

app = typer.Typer(help="Load devices, read their firmware, and show them.", no_args_is_help=True)
app.add_typer(listing.app)
app.add_typer(devices.app)
app.add_typer(firmware.app)
