"""Computes rates of interruption, with their 95% confidence intervals."""

import math
from collections.abc import Callable

from rollout.model.interruptions import Rate

# Each tail of a two-sided 95% interval.
_TAIL = 0.025
# Rates are also reported per day for each 8,000 GPUs, so that fleets of any size compare.
_GPU_HOURS_A_DAY = 8_000 * 24


def _solve(falling: Callable[[float], float], goal: float, high: float) -> float:
    """Find by bisection where a decreasing function reaches `goal`, between 0 and `high`."""
    low = 0.0
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if falling(middle) > goal else (low, middle)
    return high


def poisson_interval(events: int) -> tuple[float, float]:
    """Return Garwood's exact interval for the mean of a Poisson count."""

    def at_most(number: int) -> Callable[[float], float]:
        return lambda mean: sum(
            math.exp(n * math.log(mean) - mean - math.lgamma(n + 1)) for n in range(number + 1)
        )

    high = 2.0 * events + 10
    lower = _solve(at_most(events - 1), 1 - _TAIL, high) if events else 0.0
    return lower, _solve(at_most(events), _TAIL, high)


def share_interval(hits: int, trials: int) -> tuple[float, float]:
    """Return the exact Clopper-Pearson interval for a binomial proportion."""

    def at_most(number: int) -> Callable[[float], float]:
        def chance(n: int, share: float) -> float:
            ways = math.lgamma(trials + 1) - math.lgamma(n + 1) - math.lgamma(trials - n + 1)
            return math.exp(ways + n * math.log(share) + (trials - n) * math.log1p(-share))

        return lambda share: sum(chance(n, share) for n in range(number + 1))

    lower = _solve(at_most(hits - 1), 1 - _TAIL, 1.0) if hits else 0.0
    return lower, _solve(at_most(hits), _TAIL, 1.0) if hits < trials else 1.0


def rate_of(bundle: str | None, platform: str, gpu_hours: float, interruptions: int) -> Rate:
    """Return a bundle's rate of interruption on one platform, with its intervals."""
    fewest, most = poisson_interval(interruptions)

    def between(events: float) -> float | None:
        return round(gpu_hours / events, 1) if events else None

    def daily(events: float) -> float | None:
        return round(events * _GPU_HOURS_A_DAY / gpu_hours, 2) if gpu_hours else None

    return Rate(
        bundle=bundle,
        platform=platform,
        gpu_hours=round(gpu_hours, 1),
        interruptions=interruptions,
        gpu_hours_between=between(interruptions),
        gpu_hours_between_interval=(between(most) or 0.0, between(fewest)),
        per_day_per_8000_gpus=daily(interruptions),
        per_day_per_8000_gpus_interval=(daily(fewest) or 0.0, daily(most)),
    )


def compare_rates(rate: Rate, earlier: Rate) -> None:
    """Compare `rate` with an earlier bundle's, and fill in its ratio and verdict.

    Given their sum, the split of two Poisson counts is binomial.
    """
    rate.replaced, rate.verdict = earlier.bundle, "unclear"
    both = rate.interruptions + earlier.interruptions
    if not (both and rate.gpu_hours and earlier.gpu_hours):
        return

    def ratio(share: float) -> float | None:
        return None if share == 1 else share / (1 - share) * earlier.gpu_hours / rate.gpu_hours

    def rounded(value: float | None) -> float | None:
        return None if value is None else round(value, 3)

    low, high = map(ratio, share_interval(rate.interruptions, both))
    rate.rate_ratio = rounded(ratio(rate.interruptions / both))
    rate.rate_ratio_interval = (rounded(low) or 0.0, rounded(high))
    if high is not None and high < 1:
        rate.verdict = "better"
    elif low is not None and low > 1:
        rate.verdict = "worse"
