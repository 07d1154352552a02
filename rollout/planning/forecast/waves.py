"""Cutting the selected pods into waves."""

from collections import Counter
from collections.abc import Iterable
from itertools import zip_longest

from rollout.model.policy import Policy
from rollout.planning.decide.index import FleetIndex
from rollout.planning.decide.move_groups import MoveGroup, ends_in
from rollout.planning.state import PodView, Pool

Unit = list[PodView]  # pods that go in one wave, so that no replica is stopped twice


def count_spares(fleet: dict[str, PodView], index: FleetIndex) -> Counter[Pool]:
    return Counter(p.pool for p in fleet.values() if p.usable and p.name not in index.occupants)


def cut_waves(
    fleet: dict[str, PodView], selected: list[str], index: FleetIndex, policy: Policy
) -> list[list[str]]:
    named = [name for name in dict.fromkeys(policy.canary.pods) if name in selected]
    units = _units(fleet, [name for name in selected if name not in named], index, policy)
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
    fleet: dict[str, PodView], selected: list[str], index: FleetIndex, policy: Policy
) -> list[Unit]:
    """Spares, spread over pools; then whole replicas; then what must be waited for."""
    spares = count_spares(fleet, index)
    idle = [fleet[name] for name in selected if name not in index.occupants]
    # Where all are in the reserve, none can go out until an upgraded pod has come free.
    all_kept = {pool for pool, n in spares.items() if n <= policy.training.reserve_of(n)}
    kept = [[pod] for pod in idle if pod.usable and pod.pool in all_kept]
    idle = [pod for pod in idle if not (pod.usable and pod.pool in all_kept)]
    units = _spread([pod] for pod in sorted(idle, key=lambda pod: not pod.usable))

    def difficulty(group: MoveGroup) -> tuple[int, float]:
        usable_spares = spares[group.pool] - policy.training.reserve_of(spares[group.pool])
        if group.immovable:
            return 3, max(ends_in(placed.job) for placed in group.members)
        if len(group.pods) <= usable_spares:
            return 0, 0
        if policy.training.allow_pause or all(p.job.spare_replicas for p in group.members):
            return 1, 0
        return (2 if usable_spares else 4), 0

    left = set(selected)
    by_difficulty: dict[tuple[int, float], list[Unit]] = {}
    whole_jobs: dict[str, Unit] = {}
    move_groups = dict.fromkeys(
        index.group_on[placed.pods[0].name] for placed in index.placed.values()
    )
    for group in move_groups:
        pods, job = [pod for pod in group.pods if pod.name in left], group.members[0].job.name
        if pods and group.immovable and job in whole_jobs:
            whole_jobs[job] += pods
        elif pods:
            by_difficulty.setdefault(difficulty(group), []).append(pods)
            whole_jobs |= {job: pods} if group.immovable else {}
    for key in sorted(by_difficulty):
        units += _alternate_jobs(_spread(by_difficulty[key]), index)
    return units + kept


def _alternate_jobs(units: list[Unit], index: FleetIndex) -> list[Unit]:
    """A job's replicas must go one by one, but different jobs' can go side by side."""
    by_job: dict[str, list[Unit]] = {}
    for unit in units:
        by_job.setdefault(index.occupants[unit[0].name][0].job.name, []).append(unit)
    return [unit for rank in zip_longest(*by_job.values()) for unit in rank if unit]


def _spread(units: Iterable[Unit]) -> list[Unit]:
    """One from each pool in turn, so that a pool's spares are back before its next replica goes."""
    by_pool: dict[Pool, list[Unit]] = {}
    for unit in units:
        by_pool.setdefault(unit[0].pool, []).append(unit)
    by_platform: dict[str, list[list[Unit]]] = {}
    for pool in sorted(by_pool):
        by_platform.setdefault(pool[1], []).append(by_pool[pool])
    pools = [pool for rank in zip_longest(*by_platform.values()) for pool in rank if pool]
    return [unit for rank in zip_longest(*pools) for unit in rank if unit]
