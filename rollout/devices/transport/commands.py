"""Running a site's commands. Values go as arguments and environment, never through a shell."""

import asyncio
import os
import re
import signal
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

KEPT_BYTES = 64 * 1024
# Real seconds. Something that a command left running may keep its output open for ever.
_LAST_WORDS = 1.0
# From a shell that could not run it, and from ssh that could not connect.
_NEVER_RAN = (126, 127, 255)


@dataclass(frozen=True)
class Ran:
    failure: str | None
    output: str  # the end of it
    has_verdict: bool = True  # it ran to its end, and said yes or no
    code: int | None = None


def fill_in(argv: Sequence[str], values: Mapping[str, str]) -> list[str]:
    """In one pass, so that a value that looks like a placeholder stays as it is."""
    return [re.sub(r"\{(\w+)\}", lambda m: values.get(m[1], m[0]), word) for word in argv]


class _Listener(asyncio.SubprocessProtocol):
    def __init__(self) -> None:
        self.output = b""
        self.exited, self.fell_silent = asyncio.Event(), asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.output = (self.output + data)[-KEPT_BYTES:]

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self.fell_silent.set()

    def process_exited(self) -> None:
        self.exited.set()


async def run_command(
    argv: Sequence[str],
    values: Mapping[str, str],
    seconds: float,
    folder: os.PathLike[str],
    hidden_variables: Collection[str] = (),
    with_stderr: bool = True,
) -> Ran:
    """At its deadline it is killed, with its process group."""
    environment = {k: v for k, v in os.environ.items() if k not in hidden_variables}
    try:
        process, listener = await asyncio.get_running_loop().subprocess_exec(
            _Listener,
            *fill_in(argv, values),
            stdin=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.STDOUT if with_stderr else asyncio.subprocess.DEVNULL,
            env=environment | {f"ROLLOUT_{name.upper()}": value for name, value in values.items()},
            cwd=folder,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        return Ran(f"could not be run: {error}", "", has_verdict=False)
    try:
        with suppress(TimeoutError):
            await asyncio.wait_for(listener.exited.wait(), seconds)
            await asyncio.wait_for(listener.fell_silent.wait(), _LAST_WORDS)
    finally:
        if (code := process.get_returncode()) is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.get_pid(), signal.SIGKILL)
        with suppress(PermissionError):
            process.close()
    output = listener.output.decode(errors="replace")
    if code is None:
        return Ran("ran past its deadline", output, has_verdict=False)
    return Ran(f"exited with {code}" if code else None, output, code not in _NEVER_RAN, code)
