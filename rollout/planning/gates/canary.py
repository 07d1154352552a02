"""Tests whether upgraded pods are interrupted more often than the rest.

If a bundle is harmless, each interruption falls on the canary with a chance equal to the canary's
share of running GPUs. So the test needs no base rate, and a bad day for the whole fleet doesn't
count against the bundle. The test is sequential: by Ville's inequality, false alarms stay under 1
in 20 however often it is checked.
"""

import math

from rollout.model.policy import RATIOS

# GPU-hours between interruptions, until a site has recorded enough of its own. At this rate a fleet
# of 100,000 GPUs is interrupted twice an hour.
ASSUMED_GPU_HOURS_BETWEEN = 50_000.0
# Likelihood ratios. An alarm at 20 is false at most 1 time in 20, and a real rise is wrongly ruled
# out at most 1 time in 10.
_ALARM, _RULED_OUT = 20.0, 0.1
# math.exp overflows a little above 709.
_LARGEST_LOG = 700.0


class SequentialTest:
    """Keeps a likelihood ratio for each rise in `RATIOS`, against no rise at all."""

    def __init__(self) -> None:
        self._logs = dict.fromkeys(RATIOS, 0.0)
        self.evidence = 1.0
        self.ruled_out: int | None = None

    def observe(self, canary_share: float, hit_the_canary: bool) -> None:
        """Count one interruption, given the canary's share of the GPUs that were running."""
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
    """Return the canary GPU-hours needed to rule out a `ratio`-fold rise.

    This assumes that the canary is never interrupted, and that the other pods are interrupted once
    in `between` GPU-hours.
    """
    if canary_share >= 1:
        return math.inf
    odds = max(canary_share, 1e-9) / (1 - canary_share)
    interruptions = -math.log(_RULED_OUT) / math.log1p(max(canary_share, 1e-9) * (ratio - 1))
    return interruptions * between * odds
