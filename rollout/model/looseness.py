"""Finds where one policy is less careful than another."""

from collections.abc import Iterator
from itertools import zip_longest

from rollout.model.policy import Canary, Limits, Policy


def looser_keys(own: Policy, site: Policy, pods: int) -> list[str]:
    """Return the keys of the waves, limits, budget and canary in which `own` allows more.

    A count and a share are compared as they work out for this many pods.
    """
    ours, theirs = _wave_sizes(own, pods), _wave_sizes(site, pods)
    pairs = zip_longest(ours, theirs[: len(ours)], fillvalue=theirs[-1])
    return [
        *(["waves"] if any(size > most for size, most in pairs) else []),
        *(f"limits.{key}" for key in _looser_limits(own.limits, site.limits, pods)),
        *(["budget.p90"] if own.budget.p90 > site.budget.p90 else []),
        *(f"canary.{key}" for key in _looser_canary(own.canary, site.canary)),
        *(["ethernet.links_down"] if _allows_more_links_down(own, site) else []),
    ]


def _wave_sizes(policy: Policy, pods: int) -> list[int]:
    """Return how many pods have been upgraded by each gate."""
    sizes = [size.of(pods) for size in policy.waves]
    sizes[0] = len(policy.canary.pods) or sizes[0]
    return sorted({min(max(size, sizes[0]), pods) for size in sizes})


def _looser_limits(own: Limits, site: Limits, pods: int) -> Iterator[str]:
    for key in ("pods_out", "pods_staging", "pods_closing", "failed_pods", "failed_devices"):
        ours, theirs = getattr(own, key), getattr(site, key)
        if ours.is_share == theirs.is_share:
            is_looser = ours.value > theirs.value
        elif key.startswith("failed"):
            # A share is of what has been attempted, which grows from one to the whole fleet.
            is_looser = ours.value > (0 if ours.is_share else theirs.of(1))
        else:
            is_looser = ours.of(pods) > theirs.of(pods)
        if is_looser:
            yield key
    for key in ("power_mw_per_minute", "upload_gbps"):
        if _exceeds(getattr(own, key), getattr(site, key)):
            yield key


def _looser_canary(own: Canary, site: Canary) -> Iterator[str]:
    if own.soak < site.soak:
        yield "soak"
    if _exceeds(own.rule_out, site.rule_out):
        yield "rule_out"
    if any(probe not in own.probes for probe in site.probes):
        yield "probes"
    if site.probes and own.probe_every > site.probe_every:
        yield "probe_every"


def _allows_more_links_down(own: Policy, site: Policy) -> bool:
    """A count and a share can't be compared, since planes differ in size."""
    ours, theirs = own.ethernet.links_down, site.ethernet.links_down
    return ours.value > (theirs.value if ours.is_share == theirs.is_share else 0)


def _exceeds(ours: float | None, most: float | None) -> bool:
    """Compare two bounds, of which None is no bound."""
    return most is not None and (ours is None or ours > most)
