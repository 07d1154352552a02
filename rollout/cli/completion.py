"""What the shell offers for ids and names."""

import re
from collections.abc import Callable
from pathlib import Path

import typer

_MOST = 500
# The shell puts a choice on the command line unquoted.
_IS_ONE_WORD = re.compile(r"\w[\w.:@+/-]*")


def names_in(table: str, column: str) -> Callable[[typer.Context, str], list[str]]:
    def complete(context: typer.Context, incomplete: str) -> list[str]:
        from sqlalchemy import select
        from sqlalchemy.exc import SQLAlchemyError

        from rollout.db.database import Database
        from rollout.db.tables import Base
        from rollout.files.home import Home
        from rollout.model.errors import FailedError, InputError

        named = context.find_root().params.get("home")
        home, names = Home(named and Path(named)), Base.metadata.tables[table].c[column]
        query = select(names).where(names.startswith(incomplete, autoescape=True)).order_by(names)
        try:
            if not (home.site.database or (home.path / "inventory.db").exists()):
                return []
            with Database(home.database_url).read() as session:
                return list(filter(_IS_ONE_WORD.fullmatch, session.scalars(query.limit(_MOST))))
        except (InputError, FailedError, SQLAlchemyError):
            return []  # the command itself will say what is wrong

    return complete


PLANS = names_in("plans", "id")
ROLLOUTS = names_in("rollouts", "id")
BUNDLES = names_in("bundles", "name")
PODS = names_in("pods", "name")
DEVICES = names_in("devices", "name")
SCHEDULES = names_in("schedules", "name")
