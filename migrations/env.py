"""Alembic's entry point.

`rollout` passes in its own connection. The `alembic` command, for writing a migration, uses the
database of the home in `ROLLOUT_HOME`.
"""

import os
from pathlib import Path
from typing import Literal

from alembic import context
from sqlalchemy import Connection

from rollout.db.database import Database
from rollout.db.tables import Base, UtcDateTime
from rollout.db.tables.base import AnyText
from rollout.files.home import Home


def render_item(kind: str, item: object, _context: object) -> str | Literal[False]:
    """A migration must not import the models, which go on changing."""
    plain: dict[type, str] = {UtcDateTime: "sa.DateTime()", AnyText: "sa.Text()"}
    return plain.get(type(item), False) if kind == "type" else False


def migrate(connection: Connection) -> None:
    context.configure(
        connection=connection,
        target_metadata=Base.metadata,
        render_as_batch=True,
        render_item=render_item,
    )
    with context.begin_transaction():
        context.run_migrations()


if given := context.config.attributes.get("connection"):
    migrate(given)
else:
    with Database(Home(Path(os.environ["ROLLOUT_HOME"])).database_url).write() as session:
        migrate(session.connection())
