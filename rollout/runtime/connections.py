"""Connects to a site's scheduler and BMCs, as its `site.yaml` describes them."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from functools import cached_property, partial

import aiohttp
import structlog
from pydantic import ValidationError

from rollout.control.state.halts import halt_in_force
from rollout.db.database import Database
from rollout.devices.transport.access import Access
from rollout.files.home import Home
from rollout.files.images import ImageStore
from rollout.inventory.in_use import all_labels
from rollout.model.bundle import Image
from rollout.model.errors import InputError
from rollout.model.jobs import Snapshot
from rollout.runtime.batching import Batcher
from rollout.schedulers.base import Scheduler, SchedulerError
from rollout.schedulers.http import HttpScheduler
from rollout.schedulers.none import NoScheduler
from rollout.telemetry.job_overrides import block_unknown_nodes, expected_nodes, scheduler_context

log = structlog.get_logger()

# Real seconds to cache the node list: it is large, and the scheduler is read many times a second.
_NODE_CACHE_SECONDS = 2.0
# Each upload holds a file and a socket open. More would only share the same bandwidth.
_MOST_UPLOADS_AT_ONCE = 200


class Connections:
    """Holds the scheduler client and the device logins for one version of `site.yaml`."""

    def __init__(self, home: Home, database: Database, http: aiohttp.ClientSession) -> None:
        self.home = home
        self._database = database
        self._http = http

    @cached_property
    def scheduler(self) -> Scheduler:
        settings, clock = self.home.scheduler, self.home.clock
        read_context = partial(self._database.run_read, scheduler_context)
        if settings.kind == "none":
            return NoScheduler(lambda: self._database.run_read(all_labels))
        if settings.kind == "http":
            return HttpScheduler(
                self._http, settings.url or "", self.home.scheduler_token(), read_context
            )
        if settings.kind == "slurm":
            from rollout.schedulers.slurm.scheduler import SlurmScheduler

            return SlurmScheduler(settings, clock, read_context)
        try:
            from rollout.schedulers.kubernetes.api import Api
            from rollout.schedulers.kubernetes.scheduler import KubernetesScheduler
        except ImportError:
            raise InputError("Kubernetes needs its extra: pip install '.[kubernetes]'") from None
        api = Api(settings.kubeconfig and self.home.resolve(settings.kubeconfig), settings.context)
        return KubernetesScheduler(api, settings.not_holds, clock, read_context)

    @cached_property
    def access(self) -> Access:
        return Access(self.home, self._http)


class Runtime:
    """Holds what a process's activities share: the database, connections and upload slots."""

    def __init__(
        self,
        home: Home,
        database: Database,
        http: aiohttp.ClientSession,
        before_scheduler_change: Callable[[], None],
    ) -> None:
        self._before_scheduler_change = before_scheduler_change
        self.database = database
        self.images = ImageStore(home.images)
        self.upload_slots = asyncio.Semaphore(_MOST_UPLOADS_AT_ONCE)
        # A pod that is out of service must not queue behind thousands of staging uploads.
        self.urgent_upload_slots = asyncio.Semaphore(_MOST_UPLOADS_AT_ONCE)
        self.at_work: list[tuple[str, str, bool]] = []  # a rollout, a pod, and whether it is out
        self._home = home
        self.http = http
        self._site_changed_at = self._site_mtime()
        self._connections = Connections(home, database, http)
        self.halts: Batcher[str | None] = Batcher(lambda: database.run_read(halt_in_force))
        self._snapshots: Batcher[Snapshot] = Batcher(self._read_scheduler, rest_share=10)
        self._advancing: Batcher[None] = Batcher(
            lambda: self.connections.scheduler.advance_pending()
        )
        self._expected: tuple[float, dict[str, bool]] = (0.0, {})

    @property
    def connections(self) -> Connections:
        """Return the connections, rebuilt if `site.yaml` has changed, so no restart is needed."""
        if (changed_at := self._site_mtime()) != self._site_changed_at:
            self._site_changed_at = changed_at
            self._connections = Connections(Home(self._home.path), self.database, self.http)
        return self._connections

    @property
    def scheduler(self) -> Scheduler:
        """Return the scheduler, for an activity that is about to change something in it."""
        self._before_scheduler_change()
        return self.connections.scheduler

    def check(self, images: Iterable[Image]) -> None:
        """Raise InputError unless the logins, the commands and these images are available."""
        self.connections.access.check()
        self.connections.access.check_commands()
        for image in images:
            self.images.path_of(image)

    async def snapshot(self) -> Snapshot:
        """Return the scheduler's state, read after this call began.

        Concurrent callers share one read.
        """
        return await self._snapshots.next_run()

    async def _read_scheduler(self) -> Snapshot:
        try:
            snapshot = await self.connections.scheduler.state()
        except ValidationError as error:
            problem = error.errors()[0]
            raise SchedulerError(
                f"its state is not understood: {problem['loc']}: {problem['msg']}"
            ) from None
        if snapshot.nodes is not None:
            if time.monotonic() > self._expected[0]:
                nodes = await self.database.run_read(expected_nodes)
                self._expected = (time.monotonic() + _NODE_CACHE_SECONDS, nodes)
            return block_unknown_nodes(snapshot, self._expected[1])
        return snapshot

    async def advance_pending(self) -> None:
        """Have the scheduler adapter take the next step of its unfinished operations.

        A failure is only logged, because each unfinished operation has its own deadline.
        """
        try:
            await self._advancing.next_run()
        except SchedulerError as error:
            log.warning("the scheduler refused a step", error=str(error))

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
