"""Defines `rollout demo`."""

from typing import Annotated

import typer

from rollout.cli.common import ExitCode, Json

app = typer.Typer()


@app.command()
def demo(
    pods: Annotated[int, typer.Option(min=4, max=500, help="How many pods to emulate.")] = 16,
    keep: Annotated[
        bool, typer.Option("--keep", help="Serve the live page too, until Ctrl-C.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Run a whole rollout on an emulated site, in a temporary home."""
    from rollout.cli.demo_script import run_demo

    if not run_demo(pods, keep, as_json):
        raise typer.Exit(ExitCode.FAILED)
