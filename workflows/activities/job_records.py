"""Write our notices in the jobs' own records, and remove the ones that no longer stand."""

import asyncio
from contextlib import suppress

import structlog

from rollout.control.execution import notices
from rollout.db.database import Database
from rollout.model.jobs import Snapshot
from rollout.runtime.scheduler_link import SchedulerLink
from rollout.schedulers.base import SchedulerError

log = structlog.get_logger()

# Real seconds. What is left over is written the next time, so a slow scheduler holds nothing up.
_LONGEST = 15.0


async def update_records(database: Database, link: SchedulerLink, snapshot: Snapshot) -> None:
    """Bring the records of the snapshot's jobs up to date. A failure is only logged."""
    lines = await database.run_read(notices.lines_to_write, snapshot)
    with suppress(TimeoutError):
        async with asyncio.timeout(_LONGEST):
            for job, line in lines.items():
                try:
                    await link.client.tell_owner(job, line)
                except SchedulerError as error:
                    log.warning("a job's record can't be written", job=job, error=str(error))
