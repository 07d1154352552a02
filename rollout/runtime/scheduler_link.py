"""Connects to one scheduler, and shares its reads among a process's activities."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import cached_property

import aiohttp
import structlog
from pydantic import ValidationError

from rollout.db.database import Database
from rollout.files.home import Home
from rollout.files.site import SchedulerSettings
from rollout.inventory.in_use import all_labels
from rollout.inventory.layout import layout_of
from rollout.model.errors import InputError
from rollout.model.jobs import Moving, SchedulerContext, Snapshot
from rollout.runtime.batching import Batcher
from rollout.schedulers.base import Scheduler, SchedulerError
from rollout.schedulers.http import HttpScheduler
from rollout.schedulers.none import NoScheduler
from rollout.telemetry.job_overrides import block_unknown_nodes, scheduler_context

log = structlog.get_logger()


class SchedulerLink:
    """Holds the client for the scheduler that `settings` describe."""

    def __init__(
        self,
        settings: SchedulerSettings,
        home: Home,
        database: Database,
        http: aiohttp.ClientSession,
        before_change: Callable[[], None],
    ) -> None:
        self.settings = settings
        # Moves that the database has forgotten. Slurm and Kubernetes show no stop without its move.
        self.forgotten_moves: dict[tuple[str, str], Moving] = {}
        self._home, self._database, self._http = home, database, http
        self._before_change = before_change
        self._snapshots: Batcher[Snapshot] = Batcher(self._read)
        self._advancing: Batcher[None] = Batcher(lambda: self.client.advance_pending())
        self._pods_wanted: set[str] = set()
        self._pod_snapshots: Batcher[Snapshot] = Batcher(self._read_pods)

    @cached_property
    def client(self) -> Scheduler:
        settings, home = self.settings, self._home
        read_context = self._read_context
        if settings.kind == "none":
            return NoScheduler(lambda: self._database.run_read(all_labels))
        if settings.kind == "http":
            token = home.secret("scheduler.token", settings.token_env, settings.token_file)
            return HttpScheduler(self._http, settings.url or "", token, read_context)
        if settings.kind == "slurm":
            from rollout.schedulers.slurm.scheduler import SlurmScheduler

            return SlurmScheduler(settings, home.clock, read_context)
        try:
            from rollout.schedulers.kubernetes.api import Api
            from rollout.schedulers.kubernetes.scheduler import KubernetesScheduler
        except ImportError:
            raise InputError("Kubernetes needs its extra: pip install '.[kubernetes]'") from None
        api = Api(settings.kubeconfig and home.resolve(settings.kubeconfig), settings.context)
        return KubernetesScheduler(
            api, settings.not_holds, home.clock, read_context, settings.rules, settings.hold_labels
        )

    async def _read_context(self) -> SchedulerContext:
        stored = await self._database.run_read(scheduler_context)
        return replace(stored, moves={**stored.moves, **self.forgotten_moves})

    @property
    def to_change(self) -> Scheduler:
        """Return the client, for an activity that is about to change something in the scheduler."""
        self._before_change()
        return self.client

    async def snapshot(self) -> Snapshot:
        """Return the scheduler's state, read after this call began.

        Concurrent callers share one read.
        """
        return await self._snapshots.next_run()

    async def snapshot_of(self, pod: str) -> Snapshot:
        """Return what `Scheduler.state_of` says of a pod, read after this call began.

        Concurrent callers share one read.
        """
        self._pods_wanted.add(pod)
        return await self._pod_snapshots.next_run()

    async def _read(self) -> Snapshot:
        snapshot = await _understood(self.client.state())
        if snapshot.nodes is None:
            return snapshot
        layout = await self._database.run_read(layout_of)
        return block_unknown_nodes(snapshot, layout.pod_of, layout.excluded)

    async def _read_pods(self) -> Snapshot:
        pods, self._pods_wanted = sorted(self._pods_wanted), set()
        layout = await self._database.run_read(layout_of)
        nodes = [node for pod in pods for node in layout.trays.get(pod, ())]
        snapshot = await _understood(self.client.state_of(pods, nodes))
        return block_unknown_nodes(snapshot, nodes, layout.excluded)

    async def advance_pending(self) -> None:
        """Have the scheduler adapter take the next step of its unfinished operations.

        A failure is only logged, because each unfinished operation has its own deadline.
        """
        try:
            await self._advancing.next_run()
        except SchedulerError as error:
            log.warning("the scheduler refused a step", error=str(error))


async def _understood(reading: Awaitable[Snapshot]) -> Snapshot:
    try:
        return await reading
    except ValidationError as error:
        problem = error.errors()[0]
        raise SchedulerError(
            f"its state is not understood: {problem['loc']}: {problem['msg']}"
        ) from None
