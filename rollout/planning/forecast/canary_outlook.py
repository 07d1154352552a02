"""Forecasts what rise in interruptions a plan's first wave can rule out."""

import math
from dataclasses import dataclass

from rollout.model.plan import CanaryOutlook, RateSource
from rollout.model.policy import RATIOS, Policy
from rollout.planning.decide.index import FleetIndex
from rollout.planning.gates.canary import gpu_hours_to_rule_out
from rollout.planning.state import FleetState


@dataclass(frozen=True)
class Load:
    """Counts the running GPUs on upgraded pods, and on other pods of the same platforms."""

    canary: int = 0
    control: int = 0
    gpus_a_pod: int = 1

    def gpu_hours(self, ratio: int, between: float) -> float:
        if not self.control:
            return math.inf
        return gpu_hours_to_rule_out(ratio, self.canary / (self.canary + self.control), between)

    def hours(self, ratio: int, between: float) -> float:
        """Return how long this load must run to rule out a `ratio`-fold rise."""
        return self.gpu_hours(ratio, between) / self.canary if self.canary else math.inf


def load_of(state: FleetState, index: FleetIndex) -> Load:
    tried_on = {pod.pool[1] for pod in state.pods.values() if pod.upgraded}
    gpus = {True: 0, False: 0}
    for placed in index.placed.values():
        for pod in placed.pods:
            if pod.pool[1] in tried_on:
                gpus[pod.upgraded] += placed.gpus(state.platforms[pod.pool[1]]) // len(placed.pods)
    a_pod = max((state.platforms[name].gpus_needed for name in tried_on), default=1)
    return Load(gpus[True], gpus[False], a_pod)


def canary_outlook(
    load: Load, policy: Policy, soak: float, between: float, source: RateSource
) -> CanaryOutlook:
    """Return what a soak can rule out. `between` is the GPU-hours between interruptions."""
    within_soak = [ratio for ratio in RATIOS if load.hours(ratio, between) * 3600 <= soak]
    return CanaryOutlook(
        soak_hours=round(soak / 3600, 3),
        running_gpus=load.canary,
        control_gpus=load.control,
        gpu_hours_between_interruptions=round(between),
        source=source,
        rules_out=min(within_soak, default=None),
        pod_hours_to_rule_out={
            ratio: math.ceil(load.gpu_hours(ratio, between) / load.gpus_a_pod)
            for ratio in reversed(RATIOS)
            if load.control
        },
        probes=[probe.name for probe in policy.canary.probes],
    )
