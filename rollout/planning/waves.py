"""Cutting the selected pods into waves."""

from collections import Counter
from itertools import zip_longest

from rollout.model.jobs import Job
from rollout.model.policy import Policy
from rollout.planning.board import Placed, place_replicas
from rollout.planning.closing import ends_in
from rollout.planning.state import PodView, Pool

Unit = list[PodView]  # pods that go in one wave, so that no replica is stopped twice


def count_spares(fleet: dict[str, PodView], jobs: list[Job]) -> Counter[Pool]:
    busy = {pod.name for placed in place_replicas(jobs, fleet) for pod in placed.pods}
    return Counter(pod.pool for pod in fleet.values() if pod.usable and pod.name not in busy)


def cut_waves(
    fleet: dict[str, PodView], selected: list[str], jobs: list[Job], policy: Policy
) -> list[list[str]]:
    named = [name for name in dict.fromkeys(policy.canary.pods) if name in selected]
    units = _units(fleet, [name for name in selected if name not in named], jobs, policy)
    waves = [named] if named else []
    placed = Counter(fleet[name].pool[1] for name in named)
    for size in policy.waves[len(waves) :]:
        wave: list[str] = []
        later = []
        target = size.of(len(selected))
        for unit in units:
            platform = unit[0].pool[1]
            if (placed.total() if size.is_share else placed[platform]) < target:
                wave += [pod.name for pod in unit]
                placed.update(pod.pool[1] for pod in unit)
            else:
                later.append(unit)
        units = later
        if wave:
            waves.append(wave)
    return waves


def _units(
    fleet: dict[str, PodView], selected: list[str], jobs: list[Job], policy: Policy
) -> list[Unit]:
    """Spares, spread over pools; then whole replicas; then what must be waited for."""
    placed = place_replicas(jobs, fleet)
    spares = count_spares(fleet, jobs)
    busy = {pod.name for replica in placed for pod in replica.pods}
    waited_for = {pod.name for replica in placed if replica.immovable for pod in replica.pods}

    idle: dict[Pool, list[PodView]] = {}
    for pod in sorted((fleet[n] for n in selected if n not in busy), key=lambda p: not p.usable):
        idle.setdefault(pod.pool, []).append(pod)
    units = [[pod] for rank in zip_longest(*_alternate_platforms(idle)) for pod in rank if pod]

    def difficulty(replica: Placed) -> tuple[int, float]:
        pool = replica.pods[0].pool
        usable_spares = spares[pool] - policy.training.reserve_of(spares[pool])
        if any(pod.name in waited_for for pod in replica.pods):
            return 3, ends_in(replica.job)
        if len(replica.pods) <= usable_spares:
            return 0, 0
        if replica.job.spare_replicas or policy.training.allow_pause:
            return 1, 0
        return (2 if usable_spares else 4), 0

    left = set(selected) & busy
    whole_jobs: dict[str, Unit] = {}
    for replica in sorted(placed, key=difficulty):
        pods = [pod for pod in replica.pods if pod.name in left]
        left.difference_update(pod.name for pod in pods)
        if pods and replica.job.name in whole_jobs:
            whole_jobs[replica.job.name] += pods
        elif pods:
            units.append(pods)
            if replica.immovable:
                whole_jobs[replica.job.name] = pods
    return units


def _alternate_platforms(idle: dict[Pool, list[PodView]]) -> list[list[PodView]]:
    by_platform: dict[str, list[list[PodView]]] = {}
    for pool in sorted(idle):
        by_platform.setdefault(pool[1], []).append(idle[pool])
    return [pods for rank in zip_longest(*by_platform.values()) for pods in rank if pods]
