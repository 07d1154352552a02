"""Running `rollout` in a process forked from one that has already imported it, to save 2 s."""

import multiprocessing
import os
import sys
from contextlib import contextmanager

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    ["rollout.cli.main", "workflows.worker.run", "workflows.worker.metrics", "rollout.http.server"]
)


def _run(arguments, environment, out, log):
    from rollout.cli.main import main

    os.environ.clear()
    os.environ.update(environment)
    os.dup2(out.fileno(), 1)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    sys.stdout = os.fdopen(1, "w", closefd=False)
    main(arguments)


@contextmanager
def forked(arguments, log):
    """Yields the process, and the first line that it prints."""
    ours, its = _FORKS.Pipe(duplex=False)
    process = _FORKS.Process(target=_run, args=(arguments, dict(os.environ), its, log))
    process.start()
    its.close()
    try:
        yield process, os.read(ours.fileno(), 4096)
    finally:
        process.kill()  # the Temporal server that it started ends with it
        process.join()
        ours.close()
