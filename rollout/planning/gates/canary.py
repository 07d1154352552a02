"""The sequential test of interruptions on upgraded pods against those on the rest.

Given that there was an interruption, a harmless bundle puts it on the canary with the chance `p`,
the canary's share of running GPUs. So the test needs no rate, and a bad day that hits the whole
fleet says nothing. By Ville's inequality, false alarms stay under 1 in 20 however often it looks.
"""

import math

from rollout.model.policy import RATIOS

ASSUMED_GPU_HOURS_BETWEEN = 50_000.0
_ALARM, _RULED_OUT = 20.0, 0.1
_LARGEST_LOG = 700.0  # that a float can hold the power of


class SequentialTest:
    def __init__(self) -> None:
        self._logs = dict.fromkeys(RATIOS, 0.0)
        self.evidence = 1.0
        self.ruled_out: int | None = None

    def observe(self, canary_share: float, hit_the_canary: bool) -> None:
        for ratio in RATIOS:
            factor = (ratio if hit_the_canary else 1) / (1 - canary_share + canary_share * ratio)
            self._logs[ratio] += math.log(factor)
            if self._logs[ratio] <= math.log(_RULED_OUT):
                self.ruled_out = min(ratio, self.ruled_out or ratio)
        products = [math.exp(min(log, _LARGEST_LOG)) for log in self._logs.values()]
        self.evidence = max(self.evidence, sum(products) / len(products))

    @property
    def alarm(self) -> bool:
        return self.evidence >= _ALARM


def gpu_hours_to_rule_out(ratio: int, canary_share: float, between: float) -> float:
    """On the canary, with none of its own, while the rest are interrupted at the usual rate."""
    if canary_share >= 1:
        return math.inf
    odds = max(canary_share, 1e-9) / (1 - canary_share)
    interruptions = -math.log(_RULED_OUT) / math.log1p(max(canary_share, 1e-9) * (ratio - 1))
    return interruptions * between * odds
