"""Provides what the commands share: options, output and exit codes.

Commands import the rest of the product inside their bodies, so that `--help` stays quick.
"""

import json
import sys
from collections.abc import Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from rollout.cli.completion import BUNDLES, DEVICES, PODS, ROLLOUTS

if TYPE_CHECKING:
    from pydantic import BaseModel
    from rich.console import Console, RenderableType

    from rollout.files.home import Home
    from rollout.service.calling import Blocking
    from rollout.service.site import Site

T = TypeVar("T")

# Wide enough that a piped table has one line for each row.
_PIPED_WIDTH = 400


class ExitCode(IntEnum):
    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    PAUSED = 3
    LEFT_BEHIND = 4


Json = Annotated[bool, typer.Option("--json", help="Print one JSON document, and nothing else.")]
Reason = Annotated[
    str | None, typer.Option(help="Why you are doing this. It is kept in `rollout log`.")
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Don't ask for confirmation.")]
Wait = Annotated[
    bool,
    typer.Option(
        "--wait", help="Wait until the rollout ends, or is paused with nothing in progress."
    ),
]
OverrideFreeze = Annotated[
    bool, typer.Option("--override-freeze", help="Work during a freeze. It needs a --reason.")
]
RolloutId = Annotated[
    str,
    typer.Argument(
        metavar="ID", help="The rollout's id, which is also its plan's id.", autocompletion=ROLLOUTS
    ),
]
DeviceName = Annotated[str, typer.Argument(metavar="DEVICE", autocompletion=DEVICES)]
PodName = Annotated[str, typer.Argument(metavar="POD", autocompletion=PODS)]
BundleName = Annotated[str, typer.Argument(metavar="BUNDLE", autocompletion=BUNDLES)]
Sheet = Annotated[str | None, typer.Option(help="The sheet to read, if an .xlsx file has several.")]
Select = Annotated[
    list[str] | None,
    typer.Option(
        metavar="K=V",
        help="Select by fabric, platform, pod, rack or device. K!=V excludes. Globs work.",
    ),
]


def home_of(context: typer.Context) -> "Home":
    from rollout.files.home import Home

    return Home(context.find_root().obj)


def site_of(context: typer.Context) -> "Site[Blocking]":
    """Open the site until the command ends."""
    from rollout.connection import connect_as_a_command

    return context.with_resource(connect_as_a_command(context.find_root().obj))


def console(stderr: bool = False) -> "Console":
    from rich.console import Console

    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _PIPED_WIDTH
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def show(view: "RenderableType", stderr: bool = False) -> None:
    from rollout.model.text import printable

    out = console(stderr)
    if isinstance(view, str):
        text = "\n".join(map(printable, view.split("\n"))) + "\n"
    else:
        with out.capture() as captured:
            out.print(view)
        text = captured.get()
    print("\n".join(line.rstrip() for line in text.splitlines()), file=out.file, flush=True)


def as_documents(models: "Sequence[BaseModel]") -> list[dict[str, Any]]:
    return [model.model_dump(mode="json") for model in models]


def print_json(document: object) -> None:
    print(json.dumps(document), flush=True)


def report(as_json: bool, document: object, view: "RenderableType") -> None:
    """Print the result: as JSON, or for a person."""
    from pydantic import BaseModel

    if not as_json:
        show(view)
    else:
        print_json(
            document.model_dump(mode="json") if isinstance(document, BaseModel) else document
        )
