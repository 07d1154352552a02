"""The gates' quality on 1,572 pods, over 1,000 seeded trials, through the code that a run uses."""

import math
import random
from statistics import median

from benchmarks.harness import Targets
from rollout.model.states import PodStep
from rollout.planning.gates.canary import ASSUMED_GPU_HOURS_BETWEEN
from rollout.planning.gates.exposure import Incident, PodExposure, compare, sweep
from rollout.planning.gates.failures import Evidence
from rollout.planning.state import PodView

_PODS, _GPUS, _TRIALS = 1572, 64, 1000
_CANARY = math.ceil(_PODS * 0.02)
_BUDGET = 7200.0
# A good bundle is watched for 25 times as long, since every further look is a chance of alarm.
_TO_CATCH, _GOOD_FOR = 40_000, 1_000_000


def is_failed(seed: int, ratio: float, canary_gpu_hours: float) -> bool:
    dice = random.Random(f"{seed}/{ratio}")
    pods = {str(n): PodExposure("clemente", _GPUS, ("new",) * (n < _CANARY)) for n in range(_PODS)}
    weights = [ratio] * _CANARY + [1.0] * (_PODS - _CANARY)
    a_second = sum(weights) * _GPUS / ASSUMED_GPU_HOURS_BETWEEN / 3600
    until, times = canary_gpu_hours / (_CANARY * _GPUS) * 3600, [dice.expovariate(a_second)]
    while times[-1] < until:
        times.append(times[-1] + dice.expovariate(a_second))
    struck = dice.choices(list(pods), weights, k=len(times))
    incidents = [Incident(at, [pod]) for at, pod in zip(times, struck, strict=True)]
    return compare(sweep(pods, [], incidents, 0, until), "new").alarm


def pods_until_halted(seed: int, late_share: float) -> float:
    dice, evidence = random.Random(f"{seed}/{late_share}"), Evidence(_PODS, _BUDGET)
    for number in range(1, _PODS + 1):
        took = _BUDGET * (2 if dice.random() < late_share else 0.5)
        evidence.record(PodView(str(number), ("f", "p"), PodStep.UPGRADED, out_at=0, back_at=took))
        if evidence.early_breach(took):
            return number
    return math.inf


def main() -> None:
    targets, seeds = Targets(), range(_TRIALS)

    def percent(outcomes: list[bool]) -> float:
        return 100 * sum(outcomes) / _TRIALS

    for hours in (_TO_CATCH, _GOOD_FOR):
        failed = percent([is_failed(seed, 1, hours) for seed in seeds])
        targets.at_most(f"% of good bundles failed in {hours:,} canary GPU-hours", failed, 5)
    caught = percent([is_failed(seed, 10, _TO_CATCH) for seed in seeds])
    targets.at_least(f"% of tenfold regressions caught in {_TO_CATCH:,}", caught, 90)
    halted = percent([pods_until_halted(seed, 0.02) <= _PODS for seed in seeds])
    targets.at_most("% of rollouts halted with 2% of pods late", halted, 1)
    pods = [pods_until_halted(seed, 0.3) for seed in seeds]
    targets.at_least(
        "% halted within 150 pods with 30% late", percent([n <= 150 for n in pods]), 99
    )
    print(f"       the median is halted after {median(pods):g} pods")
    targets.exit()


if __name__ == "__main__":
    main()
