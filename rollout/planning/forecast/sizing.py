"""How many pods it takes: spares for a rollout, and a fleet for a number of active GPUs."""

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

_SLOW = 1.25  # times the median
_TRIALS = 200


def pods_for(active_gpus: int, platform: Platform, spare_pods: CountOrShare) -> tuple[int, int]:
    """The pods that train, and the spares beside them."""
    active = math.ceil(active_gpus / platform.gpus_needed)
    return active, spare_pods.of(active)


def spares_needed(scenario: Scenario) -> dict[Pool, int]:
    """Enough for each replica to be stopped once, and to wait for no slow pod nine times in ten.

    That is with the pods that the rollout will have damaged by its end.
    """
    request = scenario.request
    needy, training = set(request.needy), request.policy.training
    swapping: dict[Pool, int] = {}
    standing_in: dict[Pool, int] = {}
    bad_share = {
        platform: sum(not d.usable or d.out > _SLOW * deck.times.p50 for d in deck.draws)
        / len(deck.draws)
        for platform, deck in scenario.decks.items()
    }
    for group in set(scenario.index.group_on.values()):
        pool, pods = group.pool, sum(pod.name in needy for pod in group.pods)
        if group.immovable or not pods:
            continue
        if all(placed.job.spare_replicas for placed in group.members):
            standing_in[pool] = max(standing_in.get(pool, 0), _bad_pods(pods, bad_share[pool[1]]))
        else:
            swapping[pool] = max(swapping.get(pool, 0), pods)
    sizes = Counter(request.fleet[name].pool for name in needy)
    lost = {
        pool: _bad_pods(sizes[pool], fmean(not d.usable for d in scenario.decks[pool[1]].draws))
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
    dice = random.Random(0)
    trials = [sum(dice.random() < share for _ in range(pods)) for _ in range(_TRIALS)]
    return int(nearest_rank(trials, 90))
