"""A Temporal server apart from any worker, as in production."""

import asyncio
import tempfile
from contextlib import ExitStack
from pathlib import Path

from clusters import wait_for
from rollout.processes import child_process, free_port
from workflows.worker.binary import temporal_binary
from workflows.worker.embedded_server import server_command


class Temporal(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._path = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="temporal-")))
        self.port = free_port() or 0
        self.address = f"127.0.0.1:{self.port}"
        self._binary = asyncio.run(temporal_binary())
        self._running = self.enter_context(ExitStack())
        self.start()

    def start(self) -> None:
        log = self._running.enter_context((self._path / "log").open("wb"))
        command = server_command(self._binary, self._path, self.port, free_port() or 0, "default")
        self._running.callback(self._running.enter_context(child_process(command, log, log)).kill)
        wait_for(lambda: b"UI:" in (self._path / "log").read_bytes(), "Temporal")

    def crash(self) -> None:
        self._running.close()

    def lose_data(self) -> None:
        """Crash, and forget every workflow and search attribute."""
        self.crash()
        for file in self._path.glob("temporal.db*"):
            file.unlink()
