"""Running a site's commands. Values go as arguments and environment, never through a shell."""

import asyncio
import os
import re
import signal
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

KEPT_BYTES = 64 * 1024


@dataclass(frozen=True)
class Ran:
    failure: str | None
    output: str  # the end of it


def fill_in(argv: Sequence[str], values: Mapping[str, str]) -> list[str]:
    """In one pass, so that a value that looks like a placeholder stays as it is."""
    return [re.sub(r"\{(\w+)\}", lambda m: values.get(m[1], m[0]), word) for word in argv]


async def run_command(
    argv: Sequence[str],
    values: Mapping[str, str],
    seconds: float,
    folder: os.PathLike[str],
    hidden_variables: Collection[str] = (),
    with_stderr: bool = True,
) -> Ran:
    """At its deadline it is killed, with everything that it started."""
    environment = {k: v for k, v in os.environ.items() if k not in hidden_variables}
    try:
        process = await asyncio.create_subprocess_exec(
            *fill_in(argv, values),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT if with_stderr else asyncio.subprocess.DEVNULL,
            env=environment | {f"ROLLOUT_{name.upper()}": value for name, value in values.items()},
            cwd=folder,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        return Ran(f"could not be run: {error}", "")
    output = b""
    try:
        async with asyncio.timeout(seconds):
            while process.stdout and (chunk := await process.stdout.read(KEPT_BYTES)):
                output = (output + chunk)[-KEPT_BYTES:]
            code = await process.wait()
        failure = f"exited with {code}" if code else None
    except TimeoutError:
        failure = "ran past its deadline"
    finally:
        if process.returncode is None or (process.stdout and not process.stdout.at_eof()):
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
    return Ran(failure, output.decode(errors="replace"))
