"""Looks up the ids and names that begin with some text, for the shell's completion."""

from sqlalchemy import select
from sqlalchemy.exc import SQLAlchemyError

from rollout.db.database import Database
from rollout.db.tables import Base
from rollout.files.home import Home
from rollout.model.errors import FailedError, InputError

_MOST = 500  # more than anyone would read through at a prompt


def names_beginning(home: Home, table: str, column: str, beginning: str) -> list[str]:
    """Return the matching values of a column. It never fails, and never creates a database."""
    names = Base.metadata.tables[table].c[column]
    query = select(names).where(names.startswith(beginning, autoescape=True)).order_by(names)
    try:
        if not (home.site.database or (home.path / "inventory.db").exists()):
            return []
        with Database(home.database_url).read() as session:
            return list(session.scalars(query.limit(_MOST)))
    except (InputError, FailedError, SQLAlchemyError):
        return []  # the command itself will say what is wrong
