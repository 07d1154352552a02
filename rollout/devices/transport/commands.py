"""Run a site's commands. Values are passed as arguments and environment, never through a shell."""

import asyncio
import os
import re
import signal
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

# Only the end of the output is kept. It is where a failure shows, and it goes into the database.
KEPT_BYTES = 64 * 1024
# Real seconds to wait for output after the exit. A process that the command left running may keep
# the pipe open for ever.
_OUTPUT_GRACE = 1.0
# A shell exits with 126 or 127 if it can't run a command, and ssh with 255 if it can't connect.
_NEVER_RAN = (126, 127, 255)


@dataclass(frozen=True)
class CommandOutcome:
    """This says how a command ended. `failure` is None if it succeeded."""

    failure: str | None
    output: str  # the end of it
    has_verdict: bool = True  # it ran to its end, so its exit code means pass or fail
    code: int | None = None
    could_not_run: bool = False  # the program is missing, or may not be run
    errors: str = ""  # the end of stderr, where that is not part of `output`


def fill_in(argv: Sequence[str], values: Mapping[str, str]) -> list[str]:
    """Replace each `{name}` with its value.

    A value that looks like a placeholder stays as it is.
    """
    return [re.sub(r"\{(\w+)\}", lambda m: values.get(m[1], m[0]), word) for word in argv]


class _Listener(asyncio.SubprocessProtocol):
    def __init__(self) -> None:
        self.output = self.errors = b""
        self.exited, self.output_closed = asyncio.Event(), asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 1:
            self.output = (self.output + data)[-KEPT_BYTES:]
        else:
            self.errors = (self.errors + data)[-KEPT_BYTES:]

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self.output_closed.set()

    def process_exited(self) -> None:
        self.exited.set()


async def run_command(
    argv: Sequence[str],
    values: Mapping[str, str],
    seconds: float,
    folder: os.PathLike[str],
    hidden_variables: Collection[str] = (),
    with_stderr: bool = True,
) -> CommandOutcome:
    """Run a command in `folder`, and kill its process group if it takes more than `seconds`."""
    environment = {k: v for k, v in os.environ.items() if k not in hidden_variables}
    try:
        process, listener = await asyncio.get_running_loop().subprocess_exec(
            _Listener,
            *fill_in(argv, values),
            stdin=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.STDOUT if with_stderr else asyncio.subprocess.PIPE,
            env=environment | {f"ROLLOUT_{name.upper()}": value for name, value in values.items()},
            cwd=folder,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        return CommandOutcome(
            f"could not be run: {error}", "", has_verdict=False, could_not_run=True
        )
    try:
        with suppress(TimeoutError):
            await asyncio.wait_for(listener.exited.wait(), seconds)
            await asyncio.wait_for(listener.output_closed.wait(), _OUTPUT_GRACE)
    finally:
        if (code := process.get_returncode()) is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.get_pid(), signal.SIGKILL)
        with suppress(PermissionError):
            process.close()
    output = listener.output.decode(errors="replace")
    if code is None:
        return CommandOutcome("ran past its deadline", output, has_verdict=False)
    return CommandOutcome(
        f"exited with {code}" if code else None,
        output,
        code not in _NEVER_RAN,
        code,
        code in (126, 127),
        listener.errors.decode(errors="replace"),
    )
