"""Completes ids and names in the shell."""

import re
from collections.abc import Callable
from pathlib import Path

import typer

# The shell inserts a completion unquoted, so only names that need no quotes are offered.
_IS_ONE_WORD = re.compile(r"\w[\w.:@+/-]*")


def names_in(table: str, column: str) -> Callable[[typer.Context, str], list[str]]:
    def complete(context: typer.Context, incomplete: str) -> list[str]:
        from rollout.files.home import Home
        from rollout.service.names import names_beginning

        named = context.find_root().params.get("home")
        names = names_beginning(Home(named and Path(named)), table, column, incomplete)
        return list(filter(_IS_ONE_WORD.fullmatch, names))

    return complete


PLANS = names_in("plans", "id")
ROLLOUTS = names_in("rollouts", "id")
BUNDLES = names_in("bundles", "name")
PODS = names_in("pods", "name")
DEVICES = names_in("devices", "name")
SCHEDULES = names_in("schedules", "name")
FREEZES = names_in("freezes", "name")
