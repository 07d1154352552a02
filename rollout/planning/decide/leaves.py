"""Takes out together the pods that share a leaf switch, which are each other's `peers`.

A leaf restarts only while all of its pods are out. So their replicas are stopped in one decision.
If the "replicas down" rule forbids that, some are first swapped onto spares, one at a time. If the
rules leave no way, the leaf is blocked, and its pods go out singly for their trays alone.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from rollout.model.states import NOT_OUT_YET, PodStep
from rollout.model.text import count, some
from rollout.planning.decide.context import RECHECKING, SHOWING_HOLDS, DecisionContext
from rollout.planning.decide.move_groups import MoveGroup
from rollout.planning.decide.moves import MORE_SPARES, Choice, Supply, begin, fits_on, obstacle
from rollout.planning.state import MoveKind, PodView, Pool

Pods = list[PodView]


@dataclass
class _Outage:
    """Holds the pods that would go out together, and the moves that would empty them."""

    linked: Pods  # whole sets of peers
    going_out: Pods  # with their replicas' pods that have no peers
    choices: list[Choice]


def take_out_peers(context: DecisionContext) -> None:
    """Begin each outage of pods that share leaves that can begin now, or say why it waits."""
    _block_for_lost_peers(context)
    sets = list(_candidates(context))
    # A leaf is judged before any pod is closed, or any job ended, for its sake.
    judged = sets + _with_unmovable_jobs(context)
    if impossible := [(pods, why) for pods in judged if (why := _never(context, pods))]:
        for pods, why in impossible:
            context.block_leaves(pods[0].peers, why)
        return  # the next decision can then stop each replica once, for all of its pods
    handled: set[str] = set()
    waiting = []
    for pods in sets:
        if pods[0].name not in handled:
            linked, reason = _begin(context, pods)
            handled.update(pod.name for pod in linked)
            waiting += [(linked, reason)] if reason else []
    # Last, since it keeps spares. An outage must get the same answer wherever it is in the order.
    for linked, reason in waiting:
        _wait(context, linked, reason)


def _peers(context: DecisionContext, pod: PodView) -> Pods:
    return [context.state.pods[name] for name in pod.peers]


def _sets_of(context: DecisionContext, pods: Pods) -> list[Pods]:
    """Return each set of peers that these pods are in, once."""
    return [_peers(context, pod) for pod in {pod.peers: pod for pod in pods}.values()]


def _groups(context: DecisionContext, pods: Pods) -> list[MoveGroup]:
    group_on = context.index.group_on
    return list(dict.fromkeys(group_on[pod.name] for pod in pods if pod.name in group_on))


def _idle(context: DecisionContext, pods: Pods) -> Pods:
    return [pod for pod in pods if pod.name not in context.index.occupants]


def _block_for_lost_peers(context: DecisionContext) -> None:
    lost = context.index.in_order(context.index.lost_peers.values())
    for peers, pod in {pod.peers: pod for pod in lost}.items():
        if all(peer.step is not PodStep.PREPARING for peer in _peers(context, pod)):
            context.block_leaves(peers, f"{pod.name} would have to be out, and is {pod.step}")


def _candidates(context: DecisionContext) -> Iterator[Pods]:
    """Yield the sets of peers that are prepared, and that have an idle pod or a free replica."""
    index = context.index
    seeds = [pod for pod in index.vacant.values() if pod.peers and context.is_due(pod)]
    for group, progress in index.with_work.items():
        if progress.linked and not (group.immovable or progress.unusable):
            if reason := obstacle(context, group, progress):
                context.wait(progress.due, reason)
            else:
                seeds += progress.linked
    # An outage that has its reservations goes on, and then come those that stop nothing.
    sets = _sets_of(context, index.in_order(seeds))
    sets.sort(key=lambda pods: (not all(p.holding for p in pods), bool(_groups(context, pods))))
    for pods in sets:
        if context.are_prepared(pods):
            yield pods
        elif all(pod.step in NOT_OUT_YET for pod in pods):
            context.wait(pods, "waits for its leaf's other pods to be checked or staged")


def _with_unmovable_jobs(context: DecisionContext) -> list[Pods]:
    """Return the sets of peers that are prepared, and that have a job that can't be moved."""
    index = context.index
    seeds = (
        pod for group, work in index.with_work.items() if group.immovable for pod in work.linked
    )
    sets = _sets_of(context, index.in_order(seeds))
    return [pods for pods in sets if context.are_prepared(pods)]


def _swaps_needed(context: DecisionContext, pods: Pods) -> tuple[list[MoveGroup], Counter[Pool]]:
    """Return the replicas that must leave before the rest stop, and the spares needed in all."""
    names, training = {pod.name for pod in pods}, context.policy.training
    by_job: dict[str, list[MoveGroup]] = defaultdict(list)
    size = {g: sum(p.name in names for p in g.pods) for g in _groups(context, pods)}
    for group in sorted((g for g in size if not g.immovable), key=lambda g: -size[g]):
        by_job[group.members[0].job.name].append(group)
    first: list[MoveGroup] = []
    spares: Counter[Pool] = Counter()
    for groups in by_job.values():
        most = training.most_down(groups[0].members[0].job.spare_replicas)
        first += [] if training.allow_pause else groups[most:]
        for group in groups:
            spares[group.pool] += size[group] * (group in first or not _may_wait(context, group))
    return first, +spares


def _may_wait(context: DecisionContext, group: MoveGroup) -> bool:
    return all(context.may_be_down(placed.job) for placed in group.members)


def _spares_in_all(context: DecisionContext, pool: Pool) -> int:
    """Count a pool's spares above the reserve, with those that are out and will be back."""
    spares, index = context.spares(pool), context.index.pools[pool]
    return len(index.settled) + len(index.unsettled) + spares.returning - spares.reserve


def _never(context: DecisionContext, pods: Pods) -> str | None:
    """Return why the rules won't ever let these pods be out together, or None."""
    usable = {pool: _spares_in_all(context, pool) for pool in {pod.pool for pod in pods}}
    if len(pods) <= min(context.out_limit, *usable.values()):
        return None  # each could have a spare to itself
    together = f"{some([pod.name for pod in pods])} must be out together"
    if len(pods) > context.out_limit:
        return f"{together}, and limits.pods_out is {context.out_limit}"
    first, swaps = _swaps_needed(context, pods)
    own = Counter(pod.pool for pod in _idle(context, pods) if pod in context.spares(pod.pool))
    unheld = {pod.pool for pod in _idle(context, pods) if not pod.holding}
    for pool, needed in (swaps + own).items():
        if needed <= usable[pool] or not (swaps[pool] or pool in unheld):
            continue
        if first:
            job = first[0].members[0].job.name
            return f"{together}, which would stop more replicas of {job} than it can spare"
        if swaps[pool]:
            return f"{together}, and their jobs would need {count(swaps[pool], 'spare')} to move to"
        return f"{together}, which would take from the reserve (training.spare_reserve)"
    return None


def _begin(context: DecisionContext, pods: Pods) -> tuple[Pods, str | None]:
    """Begin the outage of these pods. Return its peers, and why they wait if they do."""
    outage = _outage(context, pods)
    if isinstance(outage, str):
        return pods, outage
    if not outage.linked:  # a replica moves out of the way first
        return pods, begin(context, outage.choices, outage.going_out)
    outage = _widened(context, outage)
    for choice in (choice for choice in outage.choices if choice.kind is not MoveKind.SWAP):
        supply, spares = Supply(context, choice.group.pool), context.spares(choice.group.pool)
        if spares.returning and len(supply.ready) < supply.expected:
            return outage.linked, MORE_SPARES
    return outage.linked, begin(context, outage.choices, outage.going_out)


def _widened(context: DecisionContext, outage: _Outage) -> _Outage:
    """Add the stopping replicas' other sets of peers where the rules allow, to save later stops."""
    tried = {pod.peers for pod in outage.linked}
    while others := [
        pod
        for choice in outage.choices
        for pod in context.index.with_work[choice.group].linked
        if pod.peers not in tried
    ]:
        sets = _sets_of(context, others)
        tried.update(pod.peers for pod in others)
        # Usually they all fit, so they are tried together, and halved only if they don't.
        batches = [[pods for pods in sets if context.are_prepared(pods)]]
        while batches and (batch := batches.pop()):
            wider = _outage(context, outage.linked + [pod for pods in batch for pod in pods])
            if isinstance(wider, _Outage) and wider.linked and _fits(context, outage, wider):
                outage = wider
            elif half := len(batch) // 2:
                batches += [batch[half:], batch[:half]]
    return outage


def _fits(context: DecisionContext, outage: _Outage, wider: _Outage) -> bool:
    def loads(each: _Outage) -> int:
        return len(each.choices) + len(_idle(context, each.linked))

    is_heavier = context.policy.limits.power_mw_per_minute and loads(wider) > loads(outage)
    return len(wider.going_out) <= context.usable_slots and not is_heavier


def _outage(context: DecisionContext, pods: Pods) -> _Outage | str:
    """Work out the moves that would let these pods go out now, or return why there are none."""
    groups = _groups(context, pods)
    if reason := _in_the_way(context, pods, groups):
        return reason
    ready = _destinations(context, pods)
    if isinstance(ready, str):
        return ready
    if stuck := next((g for g in groups if not (ready[g.pool] or _may_wait(context, g))), None):
        context.short_of_spares.add(stuck.pool)  # the usual answer, so it is found early
        return MORE_SPARES
    first, swaps = _swaps_needed(context, pods)
    if lacking := {pool for pool in swaps if len(ready[pool]) < swaps[pool]}:
        context.short_of_spares |= lacking
        return MORE_SPARES
    groups = first[:1] or sorted(groups, key=lambda group: _may_wait(context, group))
    stopping: dict[str, set[str]] = defaultdict(set)
    for placed in (placed for group in groups for placed in group.members):
        stopping[placed.job.name].add(placed.replica.name)
        may_pause = context.policy.training.allow_pause
        if not (may_pause or context.may_stop(placed.job, stopping[placed.job.name])):
            return f"waits for another replica of {placed.job.name} to run again (its min_replicas)"
    outage = _Outage([], [], []) if first else _Outage(pods, list(pods), [])
    for group in groups:
        choice = _choice(context, group, pods, ready[group.pool], outage, must_swap=bool(first))
        if choice is None:
            context.short_of_spares.add(group.pool)
            return MORE_SPARES
        outage.choices.append(choice)
        outage.going_out += [p for p in choice.leaving if context.is_due(p) and not p.peers]
        ready[group.pool] = [pod for pod in ready[group.pool] if pod not in choice.destination]
    return outage


def _in_the_way(context: DecisionContext, pods: Pods, groups: list[MoveGroup]) -> str | None:
    for pod in pods:
        if pod.other_rollout:
            return f"waits for rollout {pod.other_rollout}"
        if pod.frozen:
            return pod.frozen
    if any(pod.name in context.kept for pod in _idle(context, pods)):
        return "waits for a pod of its leaf that is kept for a stopped replica"
    for group in groups:
        progress = context.index.with_work[group]
        if group.immovable or progress.unusable:
            return f"waits for {group.name} to leave another pod of its leaf"
        if reason := obstacle(context, group, progress):
            return reason
    return None


def _destinations(context: DecisionContext, pods: Pods) -> dict[Pool, Pods] | str:
    """Return the spares that replicas may move to, once the idle pods are taken from the spares."""
    ready = {}
    for pool in {pod.pool for pod in pods}:
        spares = context.spares(pool)
        taken = sum(pod in spares and not pod.holding for pod in pods)
        if taken > spares.above_reserve:
            context.short_of_spares.add(pool)
            return f"its leaf serves the reserve of {spares.reserve} (training.spare_reserve)"
        ready[pool] = [] if spares.shortfall else spares.reservable(less=taken)
    return ready


def _choice(
    context: DecisionContext,
    group: MoveGroup,
    pods: Pods,
    ready: Pods,
    outage: _Outage,
    must_swap: bool,
) -> Choice | None:
    """Choose how one replica leaves these pods. Its pods that have no peers go too, if they can."""
    progress, names = context.index.with_work[group], {pod.name for pod in pods}
    ready = [pod for pod in ready if fits_on(context, group, pod)]
    needed = progress.unfit + [pod for pod in progress.due if pod.usable and pod.name in names]
    room = max(context.usable_slots - len(outage.going_out), 0)
    leaving = needed + [pod for pod in progress.due if pod.usable and not pod.peers][:room]
    if len(ready) < len(leaving) and _may_wait(context, group) and not must_swap:
        leaving.sort(key=lambda pod: pod.usable and pod.usable_after)
        lost = sum(not (pod.usable and pod.usable_after) for pod in leaving)
        jobs = [placed.job for each in _groups(context, pods) for placed in each.members]
        rotates = all(0 < jobs.count(p.job) <= p.job.spare_replicas for p in group.members)
        kind = MoveKind.ROTATE if rotates else MoveKind.PAUSE
        return Choice(group, kind, leaving, ready[:lost]) if lost <= len(ready) else None
    if len(ready) < len(needed):
        return None
    leaving = leaving[: len(ready)]
    kind = MoveKind.SWAP if len(leaving) >= len(progress.due) else MoveKind.PARTIAL_SWAP
    return Choice(group, kind, leaving, ready[: len(leaving)])


def _wait(context: DecisionContext, pods: Pods, reason: str) -> None:
    """Record why these pods wait, and keep those that a replica has left for them."""
    groups = _groups(context, pods)
    waited_for = {pod.name for group in groups if group.immovable for pod in group.pods}
    context.wait([pod for pod in pods if pod.name not in waited_for], reason)
    for group in (group for group in groups if not group.immovable):
        context.wait(context.index.with_work[group].due, reason)
    if not (waited_for or reason in (SHOWING_HOLDS, RECHECKING) or any(p.frozen for p in pods)):
        for pod in (pod for pod in _idle(context, pods) if pod.holding):
            context.keep([pod])
    for spares in map(context.spares, {pod.pool for pod in pods}):
        unheld = sum(pod in spares and not pod.holding for pod in pods)
        spares.old_spares_waiting = max(spares.old_spares_waiting, unheld)


def give_up_a_leaf(context: DecisionContext) -> bool:
    """Block one set of leaves if nothing can start for lack of spares, and return True if so.

    Its pods can then go out singly. The spares among them are upgraded, and replicas can move.
    """
    pods = context.index.in_order(
        pod
        for wave in context.index.waves.values()
        for pod in wave.old.values()
        if pod.peers and pod.pool in context.short_of_spares and context.is_due(pod)
    )
    for pod in (_idle(context, pods) or pods)[:1]:
        why = f"{some(pod.peers)} must be out together, and their fabric has too few other spares"
        context.block_leaves(pod.peers, why)
    return bool(pods)
