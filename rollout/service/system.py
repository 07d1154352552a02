"""Shows the site's status, health and command log, and upgrades or recovers its database."""

from datetime import datetime
from typing import Literal

from sqlalchemy import select, union_all

from rollout.db.command_log import LogFilter, list_commands
from rollout.db.database import SCHEMA_REVISION, Database
from rollout.db.tables import Base
from rollout.files.images import ImageStore
from rollout.inventory.bundles import record_stamps
from rollout.model.documents.fleet import FleetStatus
from rollout.model.documents.site import Health, LoggedCommand, Recovery
from rollout.model.errors import Conflict, Invalid
from rollout.service.arguments import require_time_zones
from rollout.service.calling import Calling
from rollout.service.resource import Resource, use_case

NameKind = Literal["plans", "rollouts", "bundles", "pods", "devices", "schedules", "freezes"]
_MOST_NAMES = 500  # more than anyone would read through at a prompt


class System(Resource[Calling]):
    name = "system"

    @use_case
    async def doctor(self, *, bmcs: int = 12) -> Health:
        """Check the database, Temporal, the workers, the scheduler and a sample of the BMCs."""
        from rollout.service.doctor import Doctor  # which loads every client library

        if bmcs < 1:
            raise Invalid(f"--bmcs {bmcs}: give 1 or more.")
        checks = await Doctor(self._context, bmcs).examine()
        return Health(ok=all(check.ok for check in checks), checks=checks)

    @use_case
    async def recover(
        self,
        *,
        bundle: str | None = None,
        ask_first: bool = False,
        if_revision: int | None = None,
        reason: str | None = None,
    ) -> Recovery:
        """Compare the database with Temporal, the scheduler and the devices, and put it right.

        It takes over our holds, stopped replicas and half-done pods, and powers on the trays that
        are off under our holds. `bundle` says what to finish them with, if no record does.
        """
        from rollout.service.recovery import run_recovery  # which loads every client library

        return await run_recovery(self._context, bundle, ask_first, if_revision, reason)

    @use_case
    async def upgrade_database(self) -> str:
        """Bring the database to this version's schema, and return that. Stop the workers first."""
        await self._context.run(self._upgrade)
        return SCHEMA_REVISION

    def _upgrade(self) -> None:
        self._context.home.create()
        database = Database(self._context.home.database_url)
        try:
            before = database.revision()
            if before and before > SCHEMA_REVISION:
                raise Conflict(
                    f"The database has schema {before}, which is newer. Upgrade rollout."
                )
            if before != SCHEMA_REVISION:
                database.upgrade()
                with database.write() as session:
                    record_stamps(session, ImageStore(self._context.home.images))
                    self._context.operator(None).record(session, "db upgrade", SCHEMA_REVISION)
        finally:
            database.engine.dispose()

    @use_case
    async def log(
        self,
        *,
        by: str | None = None,
        command: str | None = None,
        subject: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        limit: int | None = None,
    ) -> list[LoggedCommand]:
        """Return who changed what, when and why, oldest first.

        `by`, `command` and `subject` are globs. `limit` keeps only the latest so many.
        """
        require_time_zones(since=since, until=until)
        if since and until and since > until:
            raise Invalid("--since is later than --until. Swap them.")
        if limit is not None and limit < 1:
            raise Invalid(f"--limit {limit}: give 1 or more.")
        wanted = LogFilter(by, command, subject, since, until, limit)
        return await self._context.read(list_commands, wanted)

    @use_case
    async def names(self, kind: NameKind, *, beginning: str = "") -> list[str]:
        """Return the first few hundred ids or names that begin with some text, for completion."""
        if not self._context.home.has_database:
            return []
        tables = [kind, "ethernet_switches"] if kind == "devices" else [kind]
        key = "id" if kind in ("plans", "rollouts") else "name"
        columns = (Base.metadata.tables[table].c[key] for table in tables)
        found = (select(c).where(c.startswith(beginning, autoescape=True)) for c in columns)
        query = union_all(*found).order_by(key).limit(_MOST_NAMES)
        return await self._context.read(lambda session: list(session.scalars(query)))

    @use_case
    async def status(self) -> FleetStatus:
        """Return what the whole fleet runs and should run, and what needs a person."""
        from rollout.queries.fleet import fleet_status  # which loads the planner
        from rollout.service.rollout_records import has_no_server

        return await self._context.read(fleet_status, has_no_server(self._context.home))
