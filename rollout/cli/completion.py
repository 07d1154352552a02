"""Completes ids and names in the shell."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

import typer

from rollout.model.errors import FailedError, InputError

if TYPE_CHECKING:
    from rollout.service.system import NameKind

# The shell inserts a completion unquoted, so only names that need no quotes are offered.
_IS_ONE_WORD = re.compile(r"\w[\w.:@+/-]*")


def names_in(kind: "NameKind") -> Callable[[typer.Context, str], list[str]]:
    def complete(context: typer.Context, incomplete: str) -> list[str]:
        from rollout.connection import connect_as_a_command

        try:
            with connect_as_a_command(context.find_root().params.get("home")) as site:
                names = site.system.names(kind, beginning=incomplete)
        except (InputError, FailedError):
            return []  # the command itself will say what is wrong
        return list(filter(_IS_ONE_WORD.fullmatch, names))

    return complete


PLANS = names_in("plans")
ROLLOUTS = names_in("rollouts")
BUNDLES = names_in("bundles")
PODS = names_in("pods")
DEVICES = names_in("devices")
SCHEDULES = names_in("schedules")
FREEZES = names_in("freezes")
