"""Lay out an emulated site's pods, and the jobs that it runs by default."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

from rollout.model.jobs import Job, Replica
from rollout.model.platform import Platform


@dataclass(frozen=True)
class PodSpec:
    name: str
    fabric: str
    platform: Platform


def lay_out(pods: int, platforms: Sequence[Platform], fabrics: int = 1) -> list[PodSpec]:
    """Spread pods evenly over fabrics.

    In each, the last platform gets the most, for the big job.
    """
    digits = max(len(str(pods)), 2)
    specs: list[PodSpec] = []
    for fabric in range(fabrics):
        size = pods // fabrics + (fabric < pods % fabrics)
        each = round(size * 0.75 / len(platforms))
        shares = [platform for platform in platforms[:-1] for _ in range(each)][:size]
        for platform in shares + [platforms[-1]] * (size - len(shares)):
            specs.append(PodSpec(f"pod-{len(specs) + 1:0{digits}}", f"hall-{fabric + 1}", platform))
    return specs


def usual_jobs(specs: list[PodSpec]) -> list[Job]:
    """Give each fabric one job that rotates its replicas, and gang jobs that swap onto spares."""
    pools: dict[tuple[str, str], list[str]] = {}
    for spec in specs:
        pools.setdefault((spec.fabric, spec.platform.name), []).append(spec.name)
    big = {fabric: (fabric, platform) for fabric, platform in pools}
    jobs: list[Job] = []
    for pool, pods in pools.items():
        if pool == big[pool[0]]:
            jobs += _replicated("pretrain" if len(big) == 1 else f"pretrain-{pool[0]}", pods)
        else:
            jobs += _gangs(pods, first=len(jobs) + 1)
    return jobs


def _replicated(name: str, pods: list[str]) -> list[Job]:
    # Each replica needs more pods than there are spares, so it can't simply swap.
    spares = int(len(pods) >= 5)
    busy = pods[spares:]
    size = max(len(busy) // 3, spares + 1)
    replicas = [
        Replica(name=f"r{start // size}", pods=busy[start : start + size])
        for start in range(0, len(busy), size)
    ]
    if len(replicas) < 2:
        return []
    return [Job(name=name, movable=True, min_replicas=len(replicas) - 1, replicas=replicas)]


def _gangs(pods: list[str], first: int) -> list[Job]:
    spares = max(min((len(pods) + 1) // 2, 3), len(pods) // 5)
    busy, sizes = pods[spares:], cycle((2, 1) if spares >= 3 else (1,))
    jobs: list[Job] = []
    while busy:
        size = next(sizes)
        replicas = [Replica(name="r0", pods=busy[:size])]
        jobs.append(Job(name=f"finetune-{first + len(jobs)}", movable=True, replicas=replicas))
        busy = busy[size:]
    return jobs
