"""A whole rollout on a real Slurm, under a torchft job of three replicas. It needs root.

python -m benchmarks.training VENV    # with what examples/torchft/replica.sbatch lists
"""

import asyncio
import shutil
import sys
from functools import partial
from itertools import pairwise
from pathlib import Path

from benchmarks.harness import Bench, Targets
from benchmarks.slurm_site import SlurmSite, on_slurm
from clusters import wait_for
from clusters.slurm import Slurm
from rollout.processes import child_process

_EXAMPLE = Path(__file__).parents[1] / "examples" / "torchft"
# Three replicas, one spare that makes them rotate or swap, and one that someone has drained.
_PODS, _SPEED, _DRAINED = 5, 60, "pod-05-c01"

Step = tuple[float, int, str]  # when, which, and the weights after it


def steps_of(slurm: Slurm, job: str) -> list[Step]:
    log = slurm.work / f"steps-{job}.log"
    lines = map(str.split, log.read_text().split("\n")[:-1] if log.exists() else ())
    return [(float(at), int(step), weights) for at, step, weights, _ in lines]


def train(bench: Bench, slurm: Slurm, venv: Path) -> list[str]:
    shutil.copytree(_EXAMPLE, slurm.work, dirs_exist_ok=True, copy_function=shutil.copy)
    log = bench.enter_context((bench.path / "lighthouse.log").open("wb"))
    lighthouse = [str(venv / "bin" / "torchft_lighthouse"), "--bind=127.0.0.1:29510"]
    lighthouse += ["--min_replicas=2", "--join_timeout_ms=500", "--heartbeat_timeout_ms=2000"]
    bench.enter_context(child_process([*slurm.prefix, *lighthouse], log, log))
    settings = f"PYTHON={venv}/bin/python,ADVERTISE=127.0.0.1,GLOO_SOCKET_IFNAME=lo"
    settings += ",TORCHFT_LIGHTHOUSE=http://127.0.0.1:29510"
    # As root, since another user may not be able to read the environment.
    submit = ("sbatch", "--parsable", f"--chdir={slurm.work}", f"--export=ALL,{settings}")
    jobs = [slurm.run(*submit, str(_EXAMPLE / "replica.sbatch")) for _ in range(3)]

    def is_training() -> bool:
        if len(slurm.run("squeue", "-h").split("\n")) < len(jobs):
            sys.exit("".join(out.read_text()[-1500:] for out in slurm.work.glob("*.out")))
        return all(len(steps_of(slurm, job)) > 20 for job in jobs)

    wait_for(is_training, "training", 90)
    return jobs


def play(venv: Path, site: SlurmSite) -> Targets:
    slurm = site.slurm
    slurm.run("scontrol", "update", f"nodename={_DRAINED}", "state=drain", "reason=bad fan")
    jobs = train(site.bench, slurm, venv)
    rival = slurm.submit("-N2", "--wrap", "true")
    targets = site.roll_out({"kind": "slurm"}, ["upgraded"] * 4 + ["blocked"])

    logs = [steps_of(slurm, job) for job in jobs]
    reached: dict[int, float] = {}
    weights: dict[int, set[str]] = {}
    for at, step, digest in sorted(step for log in logs for step in log):
        reached.setdefault(step, at)
        weights.setdefault(step, set()).add(digest)
    stalls = sorted(later - earlier for earlier, later in pairwise(reached.values()))
    restarts = slurm.run("squeue", "-h", "-j", ",".join(jobs), "-O", "RestartCnt").split()
    targets.holds(f"each replica was moved once: {restarts}", restarts == ["1"] * 3)
    targets.holds(
        f"the step count only rose, to {max(reached):,}", list(reached) == sorted(reached)
    )
    targets.holds(
        "all three are at the last step", all(log[-1][1] > max(reached) - 9 for log in logs)
    )
    targets.holds("their weights agree at every step", all(len(w) == 1 for w in weights.values()))
    targets.holds(
        "the rival is still queued", slurm.run("squeue", "-h", "-j", rival, "-o", "%T") == "PENDING"
    )
    targets.holds(
        "their drain stands", slurm.run("sinfo", "-h", "-R", "-o", "%N %E") == f"{_DRAINED} bad fan"
    )
    usual = stalls[len(stalls) // 2]
    print(f"       longest stall {stalls[-1]:.1f} s, usual step {usual:.2f} s")
    return targets


if __name__ == "__main__":
    asyncio.run(on_slurm(_PODS, _SPEED, partial(play, Path(sys.argv[1]).absolute()))).exit()
