"""Follow the scheduler's jobs, whether or not a rollout is under way.

It records them and their interruptions, and keeps our notices in their records up to date. It also
places any hold that a scan has recorded and the scheduler lacks.
"""

import asyncio
import time
from contextlib import suppress

import structlog

from rollout.clock import utc_now
from rollout.control.execution import gate_inputs
from rollout.db.locks import SITE
from rollout.model.errors import InputError
from rollout.model.jobs import Snapshot
from rollout.runtime.connections import Runtime
from rollout.runtime.scan import place_holds
from rollout.schedulers.base import SchedulerError
from rollout.telemetry import interruptions
from workflows.activities.job_records import update_records

log = structlog.get_logger()

# Simulated seconds. Jobs run for hours, so a reading each minute measures them well enough.
_POLL_EVERY = 60.0
# Real seconds. This keeps a fast simulated clock from flooding the scheduler.
_SHORTEST_INTERVAL = 2.0
# Real seconds. A comparison reads its whole period, which is too slow to do for every decision.
_COMPARISON_LASTS = 5.0


class JobMonitor:
    """A monitor polls the scheduler, and keeps each rollout's canary comparison up to date."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._database = runtime.database
        self._compared: dict[str, tuple[int, float]] = {}

    async def run_forever(self) -> None:
        last_error = None
        while True:
            interval = _SHORTEST_INTERVAL
            try:
                home = self._runtime.home
                interval = max(home.clock.to_real(_POLL_EVERY), interval)
                if home.site.scheduler and (snapshot := await self.poll()):
                    await update_records(self._database, self._runtime.scheduler(), snapshot)
                    await place_holds(self._runtime, snapshot)
                last_error = None
            except Exception as error:  # keep going after a bad site.yaml or a database restart
                if last_error != (last_error := str(error)):
                    log.warning("the jobs can't be followed", error=last_error)
            await asyncio.sleep(interval)

    async def poll(self) -> Snapshot | None:
        """Read the jobs and any new interruptions from the scheduler, and record them."""
        link, reading = self._runtime.scheduler(), interruptions.SchedulerReading(utc_now())
        if link.settings.kind != "none":
            reading.snapshot = await link.snapshot()
            await link.advance_pending()
        since = await self._database.run_read(interruptions.next_to_ask_since, reading.read_at)
        try:
            reading.interruptions = await link.client.interruptions(since)
        except SchedulerError as error:
            reading.unreadable = str(error)
        await self._database.run_locked(SITE, interruptions.record_reading, reading)
        return reading.snapshot

    async def compare(self, rollout: str) -> None:
        """Update the rollout's canary comparison if it is out of date.

        At a gate this polls the scheduler first, so that no gate passes on stale data.
        """
        status = await self._database.run_read(gate_inputs.comparison_status, rollout)
        if status is None:
            self._compared.pop(rollout, None)
            return
        is_at_gate, latest = status
        last_compared, stale_at = self._compared.get(rollout, (-1, 0.0))
        if is_at_gate:
            with suppress(SchedulerError, InputError):  # the decision will find that out too
                await self.poll()
        if is_at_gate or latest != last_compared or time.monotonic() > stale_at:
            since, found = await self._database.run_read(gate_inputs.compare_canary, rollout)
            await self._database.run_locked(
                SITE, gate_inputs.record_comparison, rollout, since, found
            )
            self._compared[rollout] = (latest, time.monotonic() + _COMPARISON_LASTS)
