"""Works out how many spares a rollout needs, and how many pods a number of GPUs needs."""

import math
import random
from collections import Counter
from functools import lru_cache
from statistics import fmean

from rollout.model.platform import Platform
from rollout.model.values import CountOrShare
from rollout.planning.forecast.request import Scenario
from rollout.planning.gates.failures import nearest_rank
from rollout.planning.state import Pool

# A pod that takes this many times the median is worth replacing with a spare. Step times vary by
# about 10%, so a pod this slow has usually had a fault.
_SLOW = 1.25
# More trials would steady the 90th percentile, but each draws a number for every pod in a pool.
_TRIALS = 200


def pods_for(active_gpus: int, platform: Platform, spare_pods: CountOrShare) -> tuple[int, int]:
    """Return how many pods it takes to run `active_gpus`, and how many spares go with them."""
    active = math.ceil(active_gpus / platform.gpus_needed)
    return active, spare_pods.of(active)


def spares_needed(scenario: Scenario) -> dict[Pool, int]:
    """Return the spares that each pool needs, including its reserve.

    With that many, each replica is stopped once, and nine times in ten it waits for no slow pod.
    The count allows for the pods that the rollout will damage.
    """
    request = scenario.request
    pods_to_upgrade, training = set(request.pods_to_upgrade), request.policy.training
    swapping: dict[Pool, int] = {}
    standing_in: dict[Pool, int] = {}
    bad_share = {
        platform: sum(not d.usable or d.out > _SLOW * sample.times.p50 for d in sample.draws)
        / len(sample.draws)
        for platform, sample in scenario.samples.items()
    }
    for group in set(scenario.index.group_on.values()):
        pool, pods = group.pool, sum(pod.name in pods_to_upgrade for pod in group.pods)
        if group.immovable or not pods:
            continue
        if all(placed.job.spare_replicas for placed in group.members):
            standing_in[pool] = max(standing_in.get(pool, 0), _bad_pods(pods, bad_share[pool[1]]))
        else:
            swapping[pool] = max(swapping.get(pool, 0), pods)
    sizes = Counter(request.fleet[name].pool for name in pods_to_upgrade)
    lost = {
        pool: _bad_pods(sizes[pool], fmean(not d.usable for d in scenario.samples[pool[1]].draws))
        for pool in swapping | standing_in
    }
    # A swap may not plan on the reserve, but a stopped replica may use it.
    return {
        pool: max(
            standing_in[pool] + lost[pool] if pool in standing_in else 0,
            training.spares_for(swapping[pool] + lost[pool]) if pool in swapping else 0,
        )
        for pool in lost
    }


@lru_cache(maxsize=256)
def _bad_pods(pods: int, share: float) -> int:
    """Return the P90 of the number of bad pods, if each is bad with the chance `share`."""
    rng = random.Random(0)
    trials = [sum(rng.random() < share for _ in range(pods)) for _ in range(_TRIALS)]
    return int(nearest_rank(trials, 90))
