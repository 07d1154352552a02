"""Chooses the move that loses the fewest GPU-hours, among those that finish in time."""

import math
from dataclasses import dataclass

from rollout.model.jobs import CHECKPOINT_SECONDS, Job
from rollout.planning.decide.context import DecisionContext
from rollout.planning.decide.move_groups import GroupProgress, MoveGroup
from rollout.planning.state import MoveKind


@dataclass(slots=True)
class Option:
    kind: MoveKind
    cost: float  # GPU-seconds, for this group
    takes: float  # until all that is left of its job and its pool is done the same way
    companions: list[MoveGroup]  # other replicas of its job that stop with it
    hurried: bool = False  # a cheaper move would be too slow


# Only pausing several replicas together can cost less than a swap, so this one needs no price.
_PLAIN_SWAP = Option(MoveKind.SWAP, 0, 0, [])


def best_option(
    context: DecisionContext, group: MoveGroup, leaving: int, spares: int
) -> Option | None:
    """Return the best way to move a group off `leaving` pods, or None if there is no way.

    `spares` counts the upgraded spares that its pool will have without any further move.
    """
    tactics = context.state.tactics
    training = context.policy.training
    is_timed = tactics.aim is not None or (training.patience and context.policy.deadline)
    has_alternatives = is_timed or training.allow_pause
    if spares >= leaving and not has_alternatives and MoveKind.SWAP in tactics.moves:
        return _PLAIN_SWAP
    options = [o for o in _options(context, group, leaving, spares) if o.kind in tactics.moves]
    if not options:
        return None
    cheapest = min(options, key=lambda option: option.cost)
    aim = tactics.aim
    if aim is None or cheapest.takes <= aim - context.now:
        return cheapest
    in_time = [option for option in options if option.takes <= aim - context.now]
    best = min(in_time, key=lambda o: o.cost) if in_time else min(options, key=lambda o: o.takes)
    best.hurried = True
    return best


def _options(context: DecisionContext, group: MoveGroup, leaving: int, spares: int) -> list[Option]:
    times, job = context.state.times[group.pool[1]], group.members[0].job
    restart = CHECKPOINT_SECONDS + max(placed.job.restart for placed in group.members)
    siblings = _siblings(context, group)
    turns = math.ceil((1 + len(siblings)) / context.policy.training.most_down(job.spare_replicas))
    can_rotate = all(placed.job.spare_replicas for placed in group.members)
    stay_down = restart + max(times.p90, times.slowest(leaving))
    fits = leaving <= context.out_limit and context.pacing.ever_fits(stay_down)
    may_rotate = fits and can_rotate and MoveKind.ROTATE in context.state.tactics.moves
    options = []

    if spares and (spares >= leaving or not may_rotate):
        stops = math.ceil(leaving / spares)
        # Each handful of pods must be upgraded before the next can move onto it.
        handfuls = context.spares(group.pool).backlog / (spares - spares % min(leaving, spares))
        takes = max(handfuls * (CHECKPOINT_SECONDS + times.p90), turns * stops * restart)
        kind = MoveKind.SWAP if stops == 1 else MoveKind.PARTIAL_SWAP
        options.append(Option(kind, stops * _stop_cost(group, 0), takes, []))

    # With nothing else to offer, one that doesn't fit is kept, so that its limit is named.
    if not (can_rotate or context.policy.training.allow_pause) or (options and not fits):
        return options
    outage = times.slowest(leaving, spares if context.state.tactics.stand_ins else 0)
    kind = MoveKind.ROTATE if can_rotate else MoveKind.PAUSE
    options.append(Option(kind, _stop_cost(group, outage), turns * (restart + outage), []))

    companions = (
        _companions(context, group, siblings) if context.policy.training.allow_pause else []
    )
    if len(companions) >= max(job.spare_replicas, 1):
        together = 1 + len(companions)
        down = restart + times.slowest(leaving * together)
        takes = math.ceil((1 + len(siblings)) / together) * down
        cost = _gpus(job, group) * down / together
        if context.pacing.ever_fits(down):
            options.append(Option(MoveKind.PAUSE, cost, takes, companions))
    return options


def _stop_cost(group: MoveGroup, outage: float) -> float:
    """Return the GPU-seconds lost by stopping a group once, for `outage` plus its restart."""
    cost = 0.0
    for placed in group.members:
        job, own = placed.job, placed.gpus(group.platform)
        whole = _gpus(job, group) if len(job.replicas) > 1 else own
        down = CHECKPOINT_SECONDS + outage + job.restart
        stalls = (whole - own) * (job.leave_stall + job.join_stall)
        cost += own * down + stalls if job.spare_replicas else whole * down
    return cost


def _gpus(job: Job, group: MoveGroup) -> int:
    return sum(r.gpus or len(r.pods) * group.platform.gpus_needed for r in job.replicas)


def _siblings(context: DecisionContext, group: MoveGroup) -> list[tuple[MoveGroup, GroupProgress]]:
    """Return the job's other replicas that are on old pods, in the plan's order."""
    job, index = group.members[0].job, context.index
    if len(job.replicas) == 1 or group.is_shared:
        return []
    placed = (index.placed.get((job.name, replica.name)) for replica in job.replicas)
    others = dict.fromkeys(index.group_on[each.pods[0].name] for each in placed if each)
    return [
        (other, index.with_work[other])
        for other in sorted(others, key=lambda other: other.position)
        if other is not group and other in index.with_work and not other.immovable
    ]


def _companions(
    context: DecisionContext, group: MoveGroup, siblings: list[tuple[MoveGroup, GroupProgress]]
) -> list[MoveGroup]:
    """Return the siblings that can pause with this group, within the pod and power limits."""
    if not context.state.tactics.together:
        return []
    slots = context.usable_slots - len(context.index.with_work[group].due)
    ramp = context.policy.limits.power_mw_per_minute or math.inf
    load = {group.pool[0]: len(group.pods) * group.platform.megawatts}
    down = context.down(group.members[0].job)
    companions = []
    for other, progress in siblings:
        before = load.get(other.pool[0], 0.0)
        after = before + len(other.pods) * other.platform.megawatts
        fits = len(progress.old) == len(progress.due) <= slots and (not before or after <= ramp)
        is_alone = not (other.is_shared or progress.linked)
        if fits and is_alone and other.members[0].replica.name not in down:
            slots -= len(progress.due)
            load[other.pool[0]] = after
            companions.append(other)
    return companions
