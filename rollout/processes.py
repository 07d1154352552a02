"""Manages our own process and its children."""

import asyncio
import ctypes
import gc
import random
import resource
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO

_PR_SET_PDEATHSIG = 1
# How long a child has to stop cleanly before it is killed. A hung one delays our exit this long.
_GRACE_SECONDS = 15
# Below the kernel's ephemeral ports, one of which a connection could take before a child binds it.
_SERVER_PORTS = range(12000, 30000)


def stop_signal() -> asyncio.Event:
    """Return an event that is set by Ctrl-C, SIGTERM or a closed terminal."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


def free_port(wanted: int = 0) -> int | None:
    """Return `wanted` if it is free on loopback, any free port if it is 0, and otherwise None."""
    for port in [wanted] if wanted else random.SystemRandom().sample(_SERVER_PORTS, 100):
        with socket.socket() as probe, suppress(OSError):
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(("127.0.0.1", port))
            return port
    return None


@contextmanager
def child_process(
    command: Sequence[str],
    stdout: IO[bytes] | int,
    stderr: IO[bytes],
    env: Mapping[str, str] | None = None,
) -> Iterator["subprocess.Popen[bytes]"]:
    """Run a child process until the block ends.

    On Linux it also ends if we are killed.

    It runs in a session of its own, so that on Ctrl-C we choose the order in which things stop.
    """
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
    child = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=stderr,
        env=env,
        start_new_session=True,
        preexec_fn=(lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)) if prctl else None,
    )
    with child:
        try:
            yield child
        finally:
            child.terminate()
            try:
                child.wait(_GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                child.kill()


def tune_for_many_devices() -> None:
    """Tune this process for talking to thousands of devices at once."""
    _raise_file_limit()
    collect_garbage_rarely()
    # The database's thread gives up the GIL at every row, and must wait this long to get it back.
    sys.setswitchinterval(0.0005)


def collect_garbage_rarely() -> None:
    """Collect garbage less often. With the defaults, collection takes a sixth of our time."""
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)


def _raise_file_limit() -> None:
    """Raise the limit on open files, often 1,024 or less: each device in flight needs a socket."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard, 10_240):  # macOS calls its hard limit infinite, and refuses that
        with suppress(ValueError, OSError):
            if wanted == resource.RLIM_INFINITY or wanted > soft:
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return
