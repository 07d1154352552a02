"""Run Slurm's commands, and parse what they print."""

import asyncio
import os
import re
import secrets
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache

from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

from rollout.schedulers.base import SchedulerError

# Real seconds. This allows for a busy controller on a large cluster, and still ends a hung command.
_TIMEOUT = 120.0
# These environment variables change what a command lists, or how, so they are removed.
_USERS_SETTINGS = ("SQUEUE_", "SINFO_", "SCONTROL_", "SCANCEL_", "SLURM_CLUSTERS", "SLURM_JSON")
_NOTHING = ("", "(null)", "N/A", "None")


class Commands:
    def __init__(self, prefix: Sequence[str]) -> None:
        self._prefix = prefix

    async def run(self, *argv: str, ignore: Sequence[str] = ()) -> str:
        """Run a command, and return its output.

        A failure that mentions text in `ignore` is fine.
        """
        env = {k: v for k, v in os.environ.items() if not k.startswith(_USERS_SETTINGS)}
        name = " ".join(argv[:3])[:80]
        try:
            process = await asyncio.create_subprocess_exec(
                *self._prefix,
                *argv,
                env=env | {"SLURM_TIME_FORMAT": "%s", "LC_ALL": "C"},
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
            )
        except (OSError, ValueError) as error:
            raise SchedulerError(f"`{name}` could not be run: {error}") from None
        try:
            out, err = await asyncio.wait_for(process.communicate(), _TIMEOUT)
        except TimeoutError:
            raise SchedulerError(f"`{name}` did not answer") from None
        finally:
            if process.returncode is None:
                process.kill()
        message = (err or out[-300:]).decode(errors="replace").strip()
        # Given a field that it doesn't know, squeue complains and exits with 0.
        failed = process.returncode or (err and "format specification" in message)
        if failed and not any(words in message for words in ignore):
            raise SchedulerError(f"`{name}` failed: {message[:300]}")
        return out.decode(errors="replace")

    async def table(self, argv: Sequence[str], fields: Sequence[str]) -> list[dict[str, str]]:
        """Run sinfo or squeue, and return these fields for each row.

        A job's comment can hold any character, so the separator is random.
        """
        mark = f"|{secrets.token_hex(6)}|"
        out = await self.run(*argv, "-h", "-O", ",".join(f"{field}:{mark}" for field in fields))
        *cells, rest = out.split(mark)
        if len(cells) % len(fields) or rest.strip():
            raise SchedulerError(f"what {argv[0]} printed is not understood: {out[:200]!r}")
        cells = ["" if (text := cell.strip()) in _NOTHING else text for cell in cells]
        return [
            dict(zip(fields, cells[start : start + len(fields)], strict=True))
            for start in range(0, len(cells), len(fields))
        ]


@lru_cache(maxsize=50_000)
def expand(hostlist: str) -> frozenset[str]:
    """Expand a host list such as `node[01-04]` into names."""
    try:
        nodes = () if hostlist in _NOTHING else NodeSet(hostlist, resolver=RESOLVER_NOGROUP)
        return frozenset(nodes)
    except NodeSetException:
        raise SchedulerError(f"the host list {hostlist[:80]!r} is not understood") from None


def instant(text: str) -> float | None:
    """Convert a time from Slurm to epoch seconds, or to None if it is not one.

    Slurm prints local time if something like sudo has dropped our SLURM_TIME_FORMAT.
    """
    try:
        return float(text) if text.isdigit() else datetime.fromisoformat(text).timestamp()
    except ValueError:
        return None


def seconds_in(text: str) -> float | None:
    """Convert a duration such as `2-03:00:00` or `10:00` to seconds, or to None if it isn't one."""
    days, _, clock = text.rpartition("-")
    if not re.fullmatch(r"\d+(:\d+)+", clock):
        return None
    parts = reversed([int(part) for part in clock.split(":")])
    within_a_day = sum(n * unit for n, unit in zip(parts, (1, 60, 3600), strict=False))
    return int(days or 0) * 86_400 + within_a_day
