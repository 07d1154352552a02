"""What the commands share: options, output, questions and exit codes.

Commands import the rest of the product inside their bodies, so that `--help` stays quick.
"""

import getpass
import json
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from enum import IntEnum
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from rollout.cli.completion import BUNDLES, DEVICES, PODS, ROLLOUTS
from rollout.model.errors import InputError

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

    from rollout.cli.dispatch import Dispatch
    from rollout.db.command_log import Operator
    from rollout.db.database import Database
    from rollout.files.home import Home

T = TypeVar("T")

AT_THE_END = ExitStack()  # of the command

# Wide enough that a piped table has one line for each row.
_PIPED_WIDTH = 400


class ExitCode(IntEnum):
    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    PAUSED = 3
    LEFT_BEHIND = 4


Json = Annotated[bool, typer.Option("--json", help="Print one JSON document, and nothing else.")]
Reason = Annotated[str | None, typer.Option(help="Why, for the record.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Don't ask first.")]
Wait = Annotated[
    bool, typer.Option("--wait", help="Return when it has ended or settled into a pause.")
]
RolloutId = Annotated[
    str,
    typer.Argument(
        metavar="ID", help="The rollout's id, which is its plan's.", autocompletion=ROLLOUTS
    ),
]
DeviceName = Annotated[str, typer.Argument(metavar="DEVICE", autocompletion=DEVICES)]
PodName = Annotated[str, typer.Argument(metavar="POD", autocompletion=PODS)]
BundleName = Annotated[str, typer.Argument(metavar="BUNDLE", autocompletion=BUNDLES)]
Sheet = Annotated[str | None, typer.Option(help="Of an .xlsx file, where several would do.")]
Select = Annotated[
    list[str] | None,
    typer.Option(metavar="K=V", help="fabric, platform, pod or rack, with globs. Repeatable."),
]


def parsed(flag: str, given: str | None, parse: Callable[[str], T]) -> T | None:
    from pydantic import ValidationError

    from rollout.files.yaml_file import explain

    try:
        return None if given is None else parse(given)
    except ValidationError as error:
        raise InputError(f"{flag}: {explain(error.errors()[0])[1]}") from None
    except (ValueError, InputError) as error:
        raise InputError(f"{flag}: {error}") from None


def home_of(context: typer.Context) -> "Home":
    from rollout.files.home import Home

    return Home(context.find_root().obj)


def open_database(home: "Home") -> "Database":
    from rollout.db.database import Database

    url = home.database_url
    home.create()
    database = Database.open(url)
    AT_THE_END.callback(database.engine.dispose)
    return database


def operator(reason: str | None) -> "Operator":
    from rollout.db.command_log import Operator

    try:
        name = os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        name = f"uid {os.getuid()}"
    # A byte that is not UTF-8 can't be stored.
    return Operator(name, reason and reason.encode(errors="backslashreplace").decode())


def dispatch(context: typer.Context, reason: str | None) -> "Dispatch":
    from rollout.cli.dispatch import Dispatch

    return Dispatch(context, reason)


def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _PIPED_WIDTH
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def show(view: "RenderableType", stderr: bool = False) -> None:
    from rollout.model.text import printable

    out = console(stderr)
    with out.capture() as captured:
        if isinstance(view, str):
            out.print("\n".join(map(printable, view.split("\n"))), soft_wrap=True)
        else:
            out.print(view)
    lines = (line.rstrip() for line in captured.get().splitlines())
    print(*lines, sep="\n", file=out.file, flush=True)


def print_json(document: object) -> None:
    print(json.dumps(document), flush=True)


def report(as_json: bool, document: object, view: "RenderableType") -> None:
    if as_json:
        print_json(document)
    else:
        show(view)


def ask(question: str) -> None:
    """Go on only for a yes. The question goes to stderr, to keep stdout for the result."""
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline() if sys.stdin else ""
    if not answer:
        print(file=sys.stderr)
        raise InputError("There was nobody to answer. Pass --yes to go ahead without being asked.")
    if answer.strip().lower() not in ("y", "yes"):
        show("Nothing was changed.", stderr=True)
        raise typer.Exit(ExitCode.FAILED)
