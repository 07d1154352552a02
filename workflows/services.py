"""A site's scheduler and BMCs, reached as its `site.yaml` says."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import cached_property

import aiohttp

from rollout.devices.access import Access
from rollout.files.home import Home
from rollout.files.images import ImageStore
from rollout.inventory.database import Database
from rollout.inventory.halts import halt_in_force
from rollout.inventory.holds import all_labels
from rollout.model.bundle import Image
from rollout.model.jobs import Snapshot
from rollout.schedulers.base import Scheduler
from rollout.schedulers.http import HttpScheduler
from rollout.schedulers.none import NoScheduler
from workflows.batching import Batcher

# Each holds a file and a socket open. More at once would only share the same bandwidth.
_MOST_UPLOADS_AT_ONCE = 200


class Connections:
    """What one version of `site.yaml` gives."""

    def __init__(self, home: Home, database: Database, http: aiohttp.ClientSession) -> None:
        self.home = home
        self._database = database
        self._http = http

    @cached_property
    def scheduler(self) -> Scheduler:
        settings = self.home.scheduler
        if settings.kind == "none":
            return NoScheduler(lambda: self._database.reading(all_labels))
        return HttpScheduler(self._http, settings.url or "", self.home.scheduler_token())

    @cached_property
    def access(self) -> Access:
        return Access(self.home, self._http)


class Services:
    def __init__(self, home: Home, database: Database, http: aiohttp.ClientSession) -> None:
        self.database = database
        self.images = ImageStore(home.images)
        self.upload_slots = asyncio.Semaphore(_MOST_UPLOADS_AT_ONCE)
        self._home = home
        self.http = http
        self._site_changed_at = self._site_mtime()
        self._connections = Connections(home, database, http)
        self.halts: Batcher[str | None] = Batcher(lambda: database.reading(halt_in_force))
        self._snapshots: Batcher[Snapshot] = Batcher(lambda: self.connections.scheduler.state())

    @property
    def connections(self) -> Connections:
        """A running worker follows changes to `site.yaml`."""
        if (changed_at := self._site_mtime()) != self._site_changed_at:
            self._site_changed_at = changed_at
            self._connections = Connections(Home(self._home.path), self.database, self.http)
        return self._connections

    def check(self, images: Iterable[Image]) -> None:
        """Raises InputError unless the logins, the commands and these images are at hand."""
        self.connections.access.check()
        self.connections.access.check_commands()
        for image in images:
            self.images.path_of(image)

    async def snapshot(self) -> Snapshot:
        """The scheduler's state, read after this call began. Callers that overlap share a read."""
        return await self._snapshots.next_run()

    def _site_mtime(self) -> int | None:
        try:
            return self._home.site_file.stat().st_mtime_ns
        except OSError:
            return None


@asynccontextmanager
async def open_services(home: Home, database: Database) -> AsyncIterator[Services]:
    # No limit on connections: a request that queued for one would outlive its lease.
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(
        connector=connector, cookie_jar=aiohttp.DummyCookieJar()
    ) as http:
        yield Services(home, database, http)
