"""A whole rollout on Slurm 24.11, under three jobs that know nothing of it. It needs root.

python -m benchmarks.ordinary_jobs VENV    # with torch, lightning and submitit
"""

import asyncio
import re
import shutil
import sys
from functools import partial
from itertools import pairwise
from pathlib import Path

import yaml

from benchmarks.harness import Targets
from benchmarks.slurm_site import SlurmSite, on_slurm
from clusters import wait_for
from clusters.slurm import Slurm

_EXAMPLE = Path(__file__).parents[1] / "examples" / "ordinary-jobs"
_SUBMISSIONS = {
    "lightning": "sbatch with_lightning.sbatch",
    "submitit": "$PYTHON with_submitit.py",
    "chain": "sbatch chain.sbatch && sbatch chain.sbatch && sbatch chain.sbatch",
}
# At this speed a job has 20 real seconds to save, and its steps last for longer than the rollout.
_PODS, _SPEED, _STEPS = 5, 30, 500
# Real seconds. It is shorter than a power cycle, as at a real site.
_SLURMD_TIMEOUT = 15


def submit(slurm: Slurm, venv: Path, run: str, pace: float) -> dict[str, Path]:
    """Submit each job from a folder of its own, and return the folders."""
    folders = {job: slurm.work / run / job for job in _SUBMISSIONS}
    for job, folder in folders.items():
        shutil.copytree(_EXAMPLE, folder)
        # As root, since another user may not be able to read the environment.
        settings = (f"PYTHON={venv}/bin/python", f"STEPS={_STEPS}", f"PACE={pace}")
        slurm.run("env", "-C", str(folder), *settings, "sh", "-c", _SUBMISSIONS[job])
    return folders


def steps_in(folder: Path) -> list[tuple[int, str, float]]:
    """Return each step that the logs which Slurm wrote still show, with its process and time."""
    logs = "".join(log.read_text() for log in folder.glob("*.out*"))
    found = re.findall(r"^step (\d+) pid (\d+) time (\S+)\n", logs, re.M)
    return [(int(step), pid, float(at)) for step, pid, at in found]


def play(venv: Path, site: SlurmSite) -> Targets:
    slurm = site.slurm
    undisturbed = submit(slurm, venv, "undisturbed", pace=0)
    wait_for(lambda: not slurm.run("squeue", "-h"), "the undisturbed runs", 600)
    moved = submit(slurm, venv, "moved", pace=1)
    wait_for(lambda: all(map(steps_in, moved.values())), "training", 300)
    ids = dict(map(str.split, slurm.run("squeue", "-h", "-t", "R", "-o", "%j %i").splitlines()))
    scheduler = yaml.safe_load((_EXAMPLE / "site.yaml").read_text())["scheduler"]
    targets = site.roll_out(scheduler, ["upgraded"] * _PODS)
    for job, number in ids.items():
        restarts = slurm.run("squeue", "-h", "-t", "all", "-j", number, "-O", "RestartCnt")
        targets.holds(f"{job} was moved once: {restarts}", restarts == "1")
    wait_for(lambda: not slurm.run("squeue", "-h"), "the end of training", 3 * _STEPS)

    for job, folder in moved.items():
        ours, theirs = ((each / "result").read_text() for each in (folder, undisturbed[job]))
        targets.holds(f"{job} ends with the undisturbed weights, {theirs[:12]}", ours == theirs)
        steps = sorted(steps_in(folder), key=lambda step: step[2])
        changes = sum(before[1] != after[1] for before, after in pairwise(steps))
        runs = len({pid for _, pid, _ in steps})
        targets.holds(f"its {runs} runs never overlapped", changes == runs - 1)
        has_every_step = {step for step, _, _ in steps} == set(range(_STEPS))
        targets.holds(f"its log has every step; {len(steps) - _STEPS} ran twice", has_every_step)
    targets.holds("no node is held", not slurm.held_nodes())
    return targets


if __name__ == "__main__":
    playing = partial(play, Path(sys.argv[1]).absolute())
    asyncio.run(on_slurm(_PODS, _SPEED, playing, release="24.11", timeout=_SLURMD_TIMEOUT)).exit()
