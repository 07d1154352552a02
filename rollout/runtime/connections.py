"""Connects to a site's scheduler and BMCs, as its `site.yaml` describes them."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager

import aiohttp
import structlog

from rollout.control.state.halts import halt_in_force
from rollout.control.state.restores import Bookmark
from rollout.db.database import Database
from rollout.devices.transport.access import Access
from rollout.files.home import Home
from rollout.files.images import ImageStore
from rollout.files.site import SchedulerSettings
from rollout.model.bundle import Image
from rollout.model.errors import InputError
from rollout.runtime.batching import Batcher
from rollout.runtime.refused_logins import StoredRefusals
from rollout.runtime.scheduler_link import SchedulerLink

log = structlog.get_logger()

# Each upload holds a file and a socket open. More would only share the same bandwidth.
_MOST_UPLOADS_AT_ONCE = 200


class Runtime:
    """Holds what a process's activities share: the database, connections and upload slots."""

    def __init__(
        self,
        home: Home,
        database: Database,
        http: aiohttp.ClientSession,
        before_scheduler_change: Callable[[], None],
    ) -> None:
        self.database = database
        self.http = http
        self.images = ImageStore(home.images)
        self.upload_slots = asyncio.Semaphore(_MOST_UPLOADS_AT_ONCE)
        # A pod that is out of service must not queue behind thousands of staging uploads.
        self.urgent_upload_slots = asyncio.Semaphore(_MOST_UPLOADS_AT_ONCE)
        self.halts: Batcher[str | None] = Batcher(lambda: database.run_read(halt_in_force))
        self.settings_problem: str | None = None  # why the site.yaml on disk is not in use
        self.bookmark: Bookmark | None = (
            None  # the latest state that the database is known to have had
        )
        self._before_scheduler_change = before_scheduler_change
        self._refusals = StoredRefusals(database)
        self._use(home)
        self._site_changed_at = self._site_mtime()

    def _use(self, home: Home) -> None:
        self._home, self._access = home, Access(home, self.http, self._refusals)
        self._schedulers: dict[str, SchedulerLink] = {}

    def _reload(self) -> None:
        """Read `site.yaml` again if it has changed. If it is wrong, keep the last good settings."""
        if (changed_at := self._site_mtime()) == self._site_changed_at:
            return
        self._site_changed_at = changed_at
        try:
            if changed_at is None:
                raise InputError(f"{self._home.site_file} is missing. Put it back.")
            self._use(Home(self._home.path))
            self.settings_problem = None
        except InputError as error:
            log.warning("keeping the last good settings", error=str(error))
            self.settings_problem = str(error)

    @property
    def home(self) -> Home:
        self._reload()
        return self._home

    @property
    def access(self) -> Access:
        self._reload()
        return self._access

    def scheduler(self, bound: SchedulerSettings | None = None) -> SchedulerLink:
        """Return the site's scheduler, or the one that a rollout is `bound` to if that differs.

        So an edit to `site.yaml` never hides a job from work that is already in flight.
        """
        home = self.home
        current = home.site.scheduler
        is_other = bound and (current is None or current.identity != bound.identity)
        settings = bound if bound and is_other else home.scheduler
        if settings.identity not in self._schedulers:
            self._schedulers[settings.identity] = SchedulerLink(
                settings, home, self.database, self.http, self._before_scheduler_change
            )
        return self._schedulers[settings.identity]

    def check(self, images: Iterable[Image]) -> None:
        """Raise InputError unless the logins, the commands and these images are available."""
        self.access.check()
        self.access.check_commands()
        for image in images:
            self.images.path_of(image)

    def remember(self, bookmark: Bookmark | None) -> None:
        """Keep the later of this bookmark and the one that we had."""
        if bookmark and (self.bookmark is None or bookmark.at > self.bookmark.at):
            self.bookmark = bookmark

    def _site_mtime(self) -> int | None:
        try:
            return self._home.site_file.stat().st_mtime_ns
        except OSError:
            return None


@asynccontextmanager
async def open_runtime(
    home: Home, database: Database, before_scheduler_change: Callable[[], None] = lambda: None
) -> AsyncIterator[Runtime]:
    # No limit on connections: a request that queued for one would outlive its lease.
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(
        connector=connector, cookie_jar=aiohttp.DummyCookieJar()
    ) as http:
        yield Runtime(home, database, http, before_scheduler_change)
