"""How long `rollout --help` takes."""

import statistics
import subprocess
import sys
import timeit
from functools import partial

from benchmarks.harness import Targets


def main() -> None:
    command = [sys.executable, "-m", "rollout", "--help"]
    run = partial(subprocess.run, command, capture_output=True, check=True)
    seconds = statistics.median(timeit.repeat(run, number=1, repeat=9))
    targets = Targets()
    targets.at_most("seconds for `--help`", round(seconds, 2), 0.3)
    targets.exit()


if __name__ == "__main__":
    main()
