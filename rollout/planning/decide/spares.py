"""Upgrades the pods that run no job, and keeps them for the replicas that need them."""

from itertools import islice

from rollout.model.states import PodStep
from rollout.planning.actions import Unreserve
from rollout.planning.decide.context import SHOWING_HOLDS, DecisionContext
from rollout.planning.state import PodView, Pool


def take_idle_pods(context: DecisionContext) -> None:
    """Take out each due pod that has no job, as far as the limits and the reserve allow."""
    index, wave = context.index, context.state.wave
    idle = index.in_order(
        pod for pod in index.vacant.values() if pod.wave <= wave and not pod.peers
    )
    # Pods that we hold are idle on our account, so they go first.
    idle.sort(key=lambda pod: not pod.holding)
    closed_to_more: dict[Pool, str] = {}
    for position, pod in enumerate(idle):
        if reason := _obstacle(context, pod):
            context.wait([pod], reason)
        elif not pod.quarantined and (reason := context.slots_lacking(1)):
            if not index.quarantined:
                context.wait(islice(idle, position, None), reason)
                return
            context.wait([pod], reason)
        elif reason := closed_to_more.get(pod.pool) or _too_soon(context, pod):
            closed_to_more[pod.pool] = reason
            context.wait([pod], reason)
        elif reason := _in_reserve(context, pod):
            context.wait([pod], reason)
        else:
            context.spend_slot(pod)
            shown = context.keep([pod])
            context.pacing.record_power_change(
                pod.pool[0], context.platform(pod).megawatts, for_real=shown
            )
            if shown:
                context.take_out(pod)
            else:
                context.wait([pod], SHOWING_HOLDS)


def _obstacle(context: DecisionContext, pod: PodView) -> str | None:
    if pod.other_rollout:
        return f"waits for rollout {pod.other_rollout}"
    return "is kept for a stopped replica" if pod.name in context.kept else pod.frozen


def _too_soon(context: DecisionContext, pod: PodView) -> str | None:
    pacing, fabric = context.pacing, pod.pool[0]
    return (
        pacing.window(context.state.times[pod.pool[1]].p90 + pacing.upload_time(pod, 1))
        or pacing.uploads(fabric)
        or pacing.ramp(fabric, context.platform(pod).megawatts)
    )


def _in_reserve(context: DecisionContext, pod: PodView) -> str | None:
    spares = context.spares(pod.pool)
    if pod.holding or spares.above_reserve or pod not in spares:
        return None
    spares.old_spares_waiting = max(spares.old_spares_waiting, 1)
    return f"is in its fabric's reserve of {spares.reserve} (training.spare_reserve)"


def keep_spares(context: DecisionContext) -> None:
    """Keep spares from queued jobs while a replica can use them. The reserve is never held."""
    for pool, index in context.index.pools.items():
        if not index.backlog or not (index.settled or index.unsettled):
            continue
        spares = context.spares(pool)
        # An old spare in the reserve can go out only once another has been released in its place.
        room = len(spares) - spares.reserve - spares.old_spares_waiting
        if room <= 0:
            continue
        allowance = spares.above_reserve
        vacated = [pod for pod in spares.unsettled.values() if pod.holding and context.is_due(pod)]
        candidates = spares.destinations() + context.index.in_order(vacated)
        kept = []
        for pod in candidates[: max(min(spares.backlog, room), 0)]:
            if pod.holding or (pod.upgraded and allowance):
                allowance -= not pod.holding
                kept.append(pod)
        context.keep(kept)


def lift_unneeded_holds(context: DecisionContext) -> None:
    """Lift each reservation that no step of this decision asked to keep."""
    holding = context.index.holding
    for pod in context.index.in_order(holding[name] for name in holding.keys() - context.kept):
        if pod.step is not PodStep.OUT:
            context.do(Unreserve(pod.name))
