"""Divides the selected pods into waves."""

from collections import Counter
from collections.abc import Iterable
from itertools import zip_longest

from rollout.model.policy import Policy
from rollout.planning.decide.index import FleetIndex
from rollout.planning.decide.move_groups import MoveGroup, ends_in
from rollout.planning.state import PodView, Pool

Batch = list[PodView]  # pods that go in one wave, so that no replica is stopped twice


def count_spares(fleet: dict[str, PodView], index: FleetIndex) -> Counter[Pool]:
    return Counter(p.pool for p in fleet.values() if p.usable and p.name not in index.occupants)


def cut_waves(
    fleet: dict[str, PodView], selected: list[str], index: FleetIndex, policy: Policy
) -> list[list[str]]:
    """Return the pods of each of the policy's waves, of which some may be empty.

    A wave grows past its size rather than split a replica, or pods that share a leaf switch.
    """
    canary = (name for name in policy.canary.pods if name in selected)
    named = list(dict.fromkeys(peer for name in canary for peer in fleet[name].peers or [name]))
    batches = _batches(fleet, [name for name in selected if name not in named], index, policy)
    batches = _with_peers_together(batches)
    waves = [named] if named else []
    placed = Counter(fleet[name].pool[1] for name in named)
    for size in policy.waves[len(waves) :]:
        wave: list[str] = []
        later = []
        target = size.of(len(selected))
        for batch in batches:
            platform = batch[0].pool[1]
            if (placed.total() if size.is_share else placed[platform]) < target:
                wave += [pod.name for pod in batch]
                placed.update(pod.pool[1] for pod in batch)
            else:
                later.append(batch)
        batches = later
        waves.append(wave)
    return waves


def _with_peers_together(batches: list[Batch]) -> list[Batch]:
    """Move the pods that share a leaf into the last of their batches."""
    last = {pod.peers: n for n, batch in enumerate(batches) for pod in batch if pod.peers}
    joined: list[Batch] = [[] for _ in batches]
    for number, batch in enumerate(batches):
        for pod in batch:
            joined[last.get(pod.peers, number)].append(pod)
    return list(filter(None, joined))


def _batches(
    fleet: dict[str, PodView], selected: list[str], index: FleetIndex, policy: Policy
) -> list[Batch]:
    """Order the pods for the waves: spares, then whole replicas, then jobs that can't move."""
    spares = count_spares(fleet, index)
    idle = [fleet[name] for name in selected if name not in index.occupants]
    # Where all are in the reserve, none can go out until an upgraded pod has come free.
    all_kept = {pool for pool, n in spares.items() if n <= policy.training.reserve_of(n)}
    kept = [[pod] for pod in idle if pod.usable and pod.pool in all_kept]
    idle = [pod for pod in idle if not (pod.usable and pod.pool in all_kept)]
    batches = _spread([pod] for pod in sorted(idle, key=lambda pod: not pod.usable))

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
    by_difficulty: dict[tuple[int, float], list[Batch]] = {}
    whole_jobs: dict[str, Batch] = {}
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
        batches += _alternate_jobs(_spread(by_difficulty[key]), index)
    return batches + kept


def _alternate_jobs(batches: list[Batch], index: FleetIndex) -> list[Batch]:
    """Interleave different jobs, which can move side by side while one job's replicas can't."""
    by_job: dict[str, list[Batch]] = {}
    for batch in batches:
        by_job.setdefault(index.occupants[batch[0].name][0].job.name, []).append(batch)
    return [batch for rank in zip_longest(*by_job.values()) for batch in rank if batch]


def _spread(batches: Iterable[Batch]) -> list[Batch]:
    """Take one batch from each pool in turn.

    That gives a pool's spares time to come back before its next replica goes.
    """
    by_pool: dict[Pool, list[Batch]] = {}
    for batch in batches:
        by_pool.setdefault(batch[0].pool, []).append(batch)
    by_platform: dict[str, list[list[Batch]]] = {}
    for pool in sorted(by_pool):
        by_platform.setdefault(pool[1], []).append(by_pool[pool])
    pools = [pool for rank in zip_longest(*by_platform.values()) for pool in rank if pool]
    return [batch for rank in zip_longest(*pools) for batch in rank if batch]
