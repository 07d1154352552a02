"""Following the jobs and their interruptions, whether or not a rollout is under way."""

import asyncio
import time
from contextlib import suppress

import structlog

from rollout.clock import utc_now
from rollout.control.execution import gate_inputs
from rollout.runtime.connections import Runtime
from rollout.schedulers.base import SchedulerError
from rollout.telemetry import interruptions

log = structlog.get_logger()

_EVERY = 60.0  # fleet seconds
# Real seconds.
_SHORTEST_REST = 2.0
_FIGURES_LAST = 5.0


class JobMonitor:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._database = runtime.database
        self._weighed: dict[str, tuple[int, float]] = {}

    async def run_forever(self) -> None:
        trouble = None
        while True:
            rest = _SHORTEST_REST
            try:
                home = self._runtime.connections.home
                rest = max(home.clock.to_real(_EVERY), rest)
                if home.site.scheduler:
                    await self.look()
                trouble = None
            except Exception as error:  # it must outlast a bad site.yaml, or a database's restart
                if trouble != (trouble := str(error)):
                    log.warning("the jobs can't be followed", error=trouble)
            await asyncio.sleep(rest)

    async def look(self) -> None:
        connections, look = self._runtime.connections, interruptions.SchedulerReading(utc_now())
        if connections.home.scheduler.kind != "none":
            look.snapshot = await self._runtime.snapshot()
            await self._runtime.advance_pending()
        since = await self._database.run_read(interruptions.next_to_ask_since, look.read_at)
        try:
            look.interruptions = await connections.scheduler.interruptions(since)
        except SchedulerError as error:
            look.unreadable = str(error)
        await self._database.run_write(interruptions.record_reading, look)

    async def compare(self, rollout: str) -> None:
        """At a gate it takes a look of its own, so that nothing passes on old news."""
        news = await self._database.run_read(gate_inputs.news, rollout)
        if news is None:
            self._weighed.pop(rollout, None)
            return
        is_at_gate, latest = news
        weighed, stale_at = self._weighed.get(rollout, (-1, 0.0))
        if is_at_gate:
            with suppress(SchedulerError):  # the decision will find that out too
                await self.look()
        if is_at_gate or latest != weighed or time.monotonic() > stale_at:
            since, found = await self._database.run_read(gate_inputs.compare_canary, rollout)
            await self._database.run_write(gate_inputs.record_comparison, rollout, since, found)
            self._weighed[rollout] = (latest, time.monotonic() + _FIGURES_LAST)
