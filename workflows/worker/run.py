"""Run a worker, with or without the embedded server, until it is told to stop."""

import asyncio
from collections.abc import Callable, Sequence

from rollout.db.database import Database
from rollout.files.home import Home
from rollout.processes import stop_signal, tune_for_many_devices
from rollout.runtime.connections import open_runtime
from workflows.activities.heartbeat import refuse_if_frozen
from workflows.client import connect
from workflows.worker.embedded_server import embedded_server
from workflows.worker.worker import run_worker

# Seconds. The check is cheap, and the worker can do nothing once its server has died.
_SERVER_CHECKED_EVERY = 0.5


async def serve_worker(
    home: Home, database: Database, fabrics: Sequence[str], say: Callable[[str], None]
) -> None:
    """Run a worker against a Temporal server that is already running."""
    stop = stop_signal()
    tune_for_many_devices()
    client = await connect(home)
    ready = f"ready: a worker for {', '.join(fabrics) or 'every fabric'}"
    async with open_runtime(home, database, refuse_if_frozen) as runtime:
        await run_worker(client, runtime, fabrics, lambda: say(ready), stop)


async def serve_embedded(
    home: Home,
    database: Database,
    port: int | None,
    ui_port: int | None,
    say: Callable[[str], None],
) -> bool:
    """Run the embedded server and a worker until stopped. Return False if the server died."""
    stop = stop_signal()
    tune_for_many_devices()
    async with (
        embedded_server(home, port, ui_port) as (info, client, process),
        open_runtime(home, database, refuse_if_frozen) as runtime,
    ):
        ready = f"ready: Temporal at {info.address}, web UI at {info.ui}"
        worker = asyncio.create_task(run_worker(client, runtime, (), lambda: say(ready), stop))
        while process.poll() is None:
            if (await asyncio.wait([worker], timeout=_SERVER_CHECKED_EVERY))[0]:
                worker.result()
                return True
        stop.set()
        await asyncio.wait([worker], timeout=5)
        return False
