"""Assembles and runs the `rollout` command."""

import atexit
import gc
import io
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from rollout.cli import (
    api,
    bundles,
    converge,
    demo,
    directives,
    inventory,
    jobs,
    planning,
    pods,
    reliability,
    rollouts,
    schedules,
    servers,
    setup,
    status,
)
from rollout.cli.common import ExitCode
from rollout.cli.examples import add_examples, epilog
from rollout.model.errors import FailedError, InputError
from rollout.model.text import printable

app = typer.Typer(
    help="Roll firmware out across a GPU fleet while training keeps running.",
    no_args_is_help=True,
    epilog=epilog(""),
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for module in (demo, setup, planning, rollouts, converge, pods, status, reliability, servers, api):
    app.add_typer(module.app)
app.add_typer(inventory.app, name="inventory")
app.add_typer(bundles.app, name="bundle")
app.add_typer(directives.target_app, name="target")
app.add_typer(directives.pin_app, name="pin")
app.add_typer(directives.freeze_app, name="freeze")
app.add_typer(pods.pod_app, name="pod")
app.add_typer(jobs.app, name="job")
app.add_typer(schedules.app, name="schedule")
app.add_typer(reliability.interruptions_app, name="interruptions")
app.add_typer(api.token_app, name="token")
app.add_typer(servers.db_app, name="db")
add_examples(app)


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"rollout {version('rollout')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    context: typer.Context,
    home: Annotated[
        Path | None,
        typer.Option(envvar="ROLLOUT_HOME", help="Where the site's settings and state live."),
    ] = None,
    log_level: Annotated[LogLevel, typer.Option(help="How much to log to stderr.")] = LogLevel.INFO,
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Show rollout's version."
        ),
    ] = False,
) -> None:
    from rollout import logs

    context.obj = home
    logs.configure(log_level)


def _global_options_first(arguments: list[str]) -> list[str]:
    """Move --home and --log-level to the front, since people often put them after the command."""
    first, rest = [], []
    remaining = iter(arguments)
    for argument in remaining:
        name, has_value, _ = argument.partition("=")
        if argument == "--":
            rest += [argument, *remaining]
        elif name not in ("--home", "--log-level"):
            rest.append(argument)
        elif has_value:
            first.append(argument)
        elif (value := next(remaining, None)) is not None:
            first += [argument, value]
        else:
            return [argument]  # and let the parser say that its value is missing
    return first + rest


def main(arguments: list[str] | None = None) -> None:
    # Otherwise garbage collection during imports takes a quarter of a short command's time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may lack a character
    try:
        app(
            _global_options_first(sys.argv[1:] if arguments is None else arguments),
            prog_name="rollout",
        )
    except (InputError, FailedError) as error:
        for line in str(error).split("\n"):
            print(f"error: {printable(line)}", file=sys.stderr)
        sys.exit(ExitCode.FAILED if isinstance(error, FailedError) else ExitCode.BAD_INPUT)
