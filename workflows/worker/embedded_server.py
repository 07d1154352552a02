"""Run the embedded Temporal server and its web UI, on loopback."""

import asyncio
import subprocess
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from temporalio.client import Client
from temporalio.service import RPCError

from rollout.files.home import Home
from rollout.model.errors import InputError
from rollout.processes import child_process, free_port
from workflows.client import runtime
from workflows.contracts import KEYWORD_ATTRIBUTES, WAVE
from workflows.discovery import ServerInfo, announce, only_server
from workflows.worker.binary import temporal_binary

# These are Temporal's own defaults, so its tools work without flags.
_USUAL_PORT, _USUAL_UI_PORT = 7233, 8233
# Seconds. This is generous, so that a busy machine isn't mistaken for a failed start.
_STARTS_WITHIN = 60.0
_TUNING = (
    # Nearly triples the rate of activities.
    "--sqlite-pragma=journal_mode=WAL",
    "--sqlite-pragma=synchronous=NORMAL",
    # Otherwise no timer is shorter than a second, and each activity waits 100 ms.
    '--dynamic-config-value=history.timerProcessorMaxTimeShift="10ms"',
    "--dynamic-config-value=history.timerProcessorMaxPollRPS=500",
    "--dynamic-config-value=history.transferProcessorMaxPollRPS=500",
    # A frozen worker's requests for work stay open this long, and swallow any retry meanwhile.
    '--dynamic-config-value=matching.longPollExpirationInterval="7s"',
)


@asynccontextmanager
async def embedded_server(
    home: Home, port: int | None, ui_port: int | None
) -> AsyncIterator[tuple[ServerInfo, Client, "subprocess.Popen[bytes]"]]:
    """Run the server for the length of the block. Yield its addresses, a client and its process."""
    settings = home.site.temporal
    binary = await temporal_binary(settings.binary and home.resolve(settings.binary))
    with only_server(home), (home.temporal / "server.log").open("ab") as log_file:
        port = _choose_port("--port", port, _USUAL_PORT)
        ui_port = _choose_port("--ui-port", ui_port, _USUAL_UI_PORT)
        if port == ui_port:
            raise InputError(f"--port and --ui-port are both {port}. Change one.")
        command = server_command(binary, home.temporal, port, ui_port, settings.namespace)
        info = ServerInfo(f"127.0.0.1:{port}", f"http://127.0.0.1:{ui_port}")
        with child_process(command, log_file, log_file) as process:
            client = await _await_server(home, info, process)
            announce(home, info)
            yield info, client, process


def server_command(
    binary: Path, folder: Path, port: int, ui_port: int, namespace: str
) -> list[str]:
    """Return the command line that starts the server."""
    return [
        str(binary),
        *("server", "start-dev", "--ip=127.0.0.1", f"--port={port}", f"--ui-port={ui_port}"),
        f"--db-filename={folder / 'temporal.db'}",
        f"--namespace={namespace}",
        *_TUNING,
        *(f"--search-attribute={key.name}=Keyword" for key in KEYWORD_ATTRIBUTES),
        f"--search-attribute={WAVE.name}=Int",
    ]


def _choose_port(flag: str, asked: int | None, usual: int) -> int:
    port = free_port(asked) if asked is not None else free_port(usual) or free_port()
    if port is None:
        raise InputError(f"{flag} {asked}: that port is in use or not allowed. Choose another.")
    return port


async def _await_server(home: Home, info: ServerInfo, process: "subprocess.Popen[bytes]") -> Client:
    """Return a client once the server is ready, which is when a search attribute query works."""
    deadline = time.monotonic() + _STARTS_WITHIN
    query = " OR ".join(f"{key.name} IS NOT NULL" for key in (*KEYWORD_ATTRIBUTES, WAVE))
    while process.poll() is None and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
        try:
            client = await Client.connect(
                info.address, namespace=home.site.temporal.namespace, runtime=runtime()
            )
            await client.count_workflows(query)
        except (RuntimeError, RPCError):
            continue
        return client
    raise InputError(f"The Temporal server did not start. See {home.temporal / 'server.log'}.")
