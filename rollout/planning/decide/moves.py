"""Moves each replica off its old pods.

A move takes two decisions. The first reserves the replica's pods and its destination. The second
sees that they are reserved, and stops the replica. That way no queued job can take them in between.

Meanwhile the pods' devices are checked once more, because their first check may be days old. A
replica is stopped only for pods that have just answered and can come back usable (the "look before
stopping" rule).
"""

from collections import defaultdict
from dataclasses import dataclass

from rollout.model.jobs import CHECKPOINT_SECONDS
from rollout.model.states import PodStep
from rollout.model.text import count
from rollout.planning.actions import Block, Recheck, StopReplica
from rollout.planning.decide import free_stops
from rollout.planning.decide.context import RECHECKING, SHOWING_HOLDS, DecisionContext
from rollout.planning.decide.move_costs import Option, best_option
from rollout.planning.decide.move_groups import PREPARED, GroupProgress, MoveGroup, Placed
from rollout.planning.state import MoveKind, PodView, Pool

MORE_SPARES = "waits for upgraded spares (add some, or lower training.spare_reserve)"
_NEARLY_BACK = (0.8, 1.05)  # shares of a pod's P90 time
_SWAPS = (MoveKind.SWAP, MoveKind.PARTIAL_SWAP)


@dataclass
class Choice:
    """Describes a move that is about to begin."""

    group: MoveGroup
    kind: MoveKind
    leaving: list[PodView]  # it won't start on these again before they are upgraded
    destination: list[PodView]  # in place of the first of those


class Supply:
    """Counts the spares that a pool can offer to its replicas, now and later."""

    def __init__(self, context: DecisionContext, pool: Pool) -> None:
        spares = context.spares(pool)
        self.nearly_back = _nearly_back(context, pool)
        self.shortfall = spares.shortfall
        self.ready = [] if self.shortfall else spares.reservable()
        old = spares.unsettled.values()
        coming = (pod for pod in old if context.is_due(pod) and not context.has_busy_peer(pod))
        upgraded = len(spares.settled) + sum(pod.usable_after for pod in coming)
        supply = min(upgraded, len(spares) - spares.reserve)
        # How many it will have above the reserve, with no further move.
        self.expected = max(supply + spares.returning - self.shortfall, 0)


def _nearly_back(context: DecisionContext, pool: Pool) -> int:
    """Count the pool's pods that are in the last part of a usual upgrade. A late one is not."""
    usual, pods = CHECKPOINT_SECONDS + context.state.times[pool[1]].p90, 0
    for pod in context.index.pools[pool].returning.values():
        if _NEARLY_BACK[0] < (context.now - (pod.out_at or 0.0)) / usual < _NEARLY_BACK[1]:
            pods += 1
    return pods


def move_replicas(context: DecisionContext) -> None:
    """Begin every move that can begin now, and record why the others wait."""
    candidates = [(p, s) for p, s in context.index.with_work.items() if s.due and not p.immovable]
    # A move that has its reservations goes on. The largest come next, since small ones fill the
    # gaps that they leave. Then comes the plan's order, which staging follows too.
    candidates.sort(key=lambda c: (not c[1].holding, -len(c[1].due), c[0].position))
    if free_stops.is_patient(context):
        candidates.sort(key=lambda c: not (c[1].holding or free_stops.is_down(context, c[0])))
    supplies: dict[Pool, Supply] = {}
    for group, progress in candidates:
        reason = _block_unusable(context, group, progress)
        if reason is None and progress.linked:  # leaves.py moves it
            reason = "waits for the pods that share a leaf with its replica's"
        if (reason := reason or obstacle(context, group, progress)) is None:
            if group.pool not in supplies:
                supplies[group.pool] = Supply(context, group.pool)
            choices = _choose(context, group, progress, supplies[group.pool])
            if isinstance(choices, str):
                reason = choices
                if reason != free_stops.WAITS_FOR_AN_INTERRUPTION:
                    context.short_of_spares.add(group.pool)
            elif (reason := begin(context, choices)) in (None, SHOWING_HOLDS, RECHECKING):
                supplies.clear()
        if reason:
            context.wait((pod for pod in progress.due if pod.step in PREPARED), reason)


def _block_unusable(
    context: DecisionContext, group: MoveGroup, progress: GroupProgress
) -> str | None:
    """Block the pods that would come back with too few trays, and say why the others wait."""
    unusable = progress.unusable
    for pod in unusable:
        reason = f"it would come back with too few trays to run {group.name}, so it keeps training"
        context.do(Block(pod.name, ". ".join(filter(None, (reason, pod.failed_its_check)))))
    return "waits for its replica's other pods to be checked or staged" if unusable else None


def obstacle(context: DecisionContext, group: MoveGroup, progress: GroupProgress) -> str | None:
    """Return why a group can't be stopped yet by any kind of move, or None."""
    if progress.frozen:
        return progress.frozen
    for placed in group.members:
        job = placed.job
        if not (down := context.down(job)):
            continue
        if placed.replica.name in down and not free_stops.is_free_to_stop(context, placed):
            return f"waits for {placed.name} to be running"
        if not context.may_stop(job, {p.replica.name for p in group.members if p.job is job}):
            also = " and training.headroom" if context.policy.training.headroom else ""
            return f"waits for another replica of {job.name} to run again (its min_replicas{also})"
    if not progress.prepared:
        return "waits for its replica's other pods to be checked or staged"
    if progress.other_rollout:
        return f"waits for rollout {progress.other_rollout}, which has a pod of its replica"
    if context.state.wave > 1 and len(progress.due) < len(progress.old):
        return "waits for the wave of its replica's other pods, so as to stop it only once (waves)"
    return None


def _leaving(progress: GroupProgress) -> list[PodView]:
    unfit = progress.unfit
    return unfit + [pod for pod in progress.due if pod.usable] if unfit else progress.due


def _choose(
    context: DecisionContext, group: MoveGroup, progress: GroupProgress, supply: Supply
) -> list[Choice] | str:
    """Return the moves to begin now for a group, or why it waits. Waiting loses no GPU-hours."""
    leaving, ready, expected = _leaving(progress), supply.ready, supply.expected
    if not context.pacing.ever_fits(upgrade := context.state.times[group.pool[1]].p90):
        return context.pacing.window(upgrade) or ""
    if group.is_shared:
        ready = [pod for pod in ready if fits_on(context, group, pod)]
        expected -= len(supply.ready) - len(ready)
    # Each partial swap must free at least one pod that is due.
    is_enough = expected >= len(progress.unfit) and any(map(context.is_due, leaving[:expected]))
    option = best_option(context, group, len(leaving), expected if is_enough else 0)
    if option is None:
        return (
            "its job can't run with a pod out, and its fabric has no spare for it. "
            "Add one, lower training.spare_reserve or set training.allow_pause"
        )
    if free_stops.is_patient(context):
        is_free = all(free_stops.is_down(context, each) for each in (group, *option.companions))
        if not is_free and free_stops.keeps_waiting(context, option.takes):
            return free_stops.WAITS_FOR_AN_INTERRUPTION
    if option.kind not in _SWAPS:
        return _stay_down(context, group, option, ready, supply)
    pods = min(len(leaving), expected)
    spares = context.spares(group.pool)
    if pods > len(ready) + supply.nearly_back - spares.awaited:
        return MORE_SPARES
    if pods > len(ready):
        spares.awaited += pods  # or smaller jobs would take them one by one as they come back
        return MORE_SPARES
    return [Choice(group, option.kind, leaving[:pods], ready[:pods])]


def fits_on(context: DecisionContext, group: MoveGroup, spare: PodView) -> bool:
    trays = context.platform(spare).compute_trays - spare.trays_lost
    return not group.is_shared or trays >= group.trays


def _stay_down(
    context: DecisionContext,
    group: MoveGroup,
    option: Option,
    ready: list[PodView],
    supply: Supply,
) -> list[Choice] | str:
    """Choose the pods for a rotation or a pause, or return why it must wait.

    The replica waits for its own pods to come back, but spares must replace any that won't be
    usable.
    """
    choices = []
    taken: set[str] = set()
    for each in [group, *option.companions]:
        progress = context.index.with_work[each]
        if each is not group and (reason := obstacle(context, each, progress)):
            return reason
        leaving = _leaving(progress)
        fit = [pod for pod in progress.due if pod.usable and pod.usable_after]
        lost = len(leaving) - len(fit)
        if each is not group:
            supply = Supply(context, each.pool)
            ready = supply.ready
        stand_ins = [pod for pod in ready if pod.name not in taken][:lost]
        if len(stand_ins) < lost <= supply.expected:
            return MORE_SPARES
        if len(stand_ins) < lost:
            return (
                f"{each.name} could not start again: {count(lost, 'pod')} of it would be short of "
                "trays, with no spare to stand in. Repair the trays or add spares"
            )
        patient = context.state.tactics.stand_ins and not (option.hurried or supply.shortfall)
        if patient and len(supply.ready) < supply.expected:
            return "waits for upgraded spares to stand in for its replica's slowest pods"
        taken.update(pod.name for pod in stand_ins)
        leaving = sorted(leaving, key=lambda pod: pod.usable and pod.usable_after)
        choices.append(Choice(each, option.kind, leaving, stand_ins))
    return choices


def begin(
    context: DecisionContext, choices: list[Choice], going_out: list[PodView] | None = None
) -> str | None:
    """Reserve the pods for these moves, and stop the replicas once the holds show.

    The due pods that they leave go out, unless `going_out` names others, which may be idle.
    Return None if the replicas are stopped, and otherwise why they wait.
    """
    to_upgrade = [pod for choice in choices for pod in choice.leaving if context.is_due(pod)]
    if going_out is None:
        # A swap doesn't wait for its old pods, so those beyond the limit can follow as spares.
        going_out = to_upgrade[
            : max(context.usable_slots, 1) if choices[0].kind in _SWAPS else None
        ]
    idle = [pod for pod in going_out if pod.name not in context.index.occupants]
    if lacking := context.slots_lacking(len(going_out) - sum(pod.quarantined for pod in idle)):
        return lacking
    stops = [(choice, placed) for choice in choices for placed in _stopping(choice)]
    load: dict[str, float] = defaultdict(float)
    for choice, placed in stops:
        load[choice.group.pool[0]] += placed.megawatts(choice.group.platform)
    for pod in idle:
        load[pod.pool[0]] += context.platform(pod).megawatts
    if too_soon := _too_soon(context, choices, idle, load):
        return too_soon

    shown = [context.keep(choice.group.pods + choice.destination) for choice in choices]
    shown += [context.keep([pod]) for pod in idle]
    waits_for = recheck(context, to_upgrade) or (None if all(shown) else SHOWING_HOLDS)
    for fabric, megawatts in load.items():
        context.pacing.record_power_change(fabric, megawatts, for_real=not waits_for)
    for pod in going_out:
        context.spend_slot(pod)
    for choice in choices:
        spares = context.spares(choice.group.pool)
        spares.backlog -= sum(map(context.is_due, choice.leaving))
        context.wait(choice.leaving if waits_for else (), waits_for or "")
    for choice, placed in stops:
        stop = _stop(choice, placed, free_stops.is_free_to_stop(context, placed))
        context.down(placed.job).add(placed.replica.name)
        context.spares(stop.pool).shortfalls[stop.origin[0]] = len(stop.origin) - len(stop.promised)
        if not waits_for:
            context.do(stop)
    if waits_for:
        return waits_for
    for pod in going_out:
        context.take_out(pod)
    return None


def recheck(context: DecisionContext, pods: list[PodView]) -> str | None:
    """Have these pods checked again, unless they all just were. Return why they wait, or None."""
    lasts = context.state.recheck_lasts
    if lasts is None or not pods:
        return None
    if any(pod.step is PodStep.RECHECKING for pod in pods):
        return RECHECKING
    ends = [pod.rechecked_at for pod in pods if pod.rechecked_at is not None]
    # They count from when the last one ended, or a large replica's would never all be fresh at
    # once.
    were_together = len(ends) == len(pods) and len({pod.recheck_began_at for pod in pods}) == 1
    if were_together and context.now <= max(ends) + lasts:
        return None
    for pod in pods:
        context.do(Recheck(pod.name))
    return RECHECKING


def _stopping(choice: Choice) -> list[Placed]:
    leaving = {pod.name for pod in choice.leaving}
    return [p for p in choice.group.members if any(pod.name in leaving for pod in p.pods)]


def _too_soon(
    context: DecisionContext, choices: list[Choice], idle: list[PodView], load: dict[str, float]
) -> str | None:
    """Return why a window, the upload limit or the power ramp delays these moves, or None.

    The whole move must fit in its window: the pods' upgrades and the restart.
    """
    pacing = context.pacing
    longest = max((context.state.times[pod.pool[1]].p90 for pod in idle), default=0.0)
    for choice in choices:
        times, pods = context.state.times[choice.group.pool[1]], len(choice.leaving)
        restart = max(placed.job.restart for placed in choice.group.members)
        out = max(times.p90, times.slowest(pods)) + pacing.upload_time(choice.leaving[0], pods)
        longest = max(longest, max(out, restart) if choice.kind in _SWAPS else out + restart)
    if reason := pacing.window(CHECKPOINT_SECONDS + longest):
        return reason
    for fabric, megawatts in load.items():
        if reason := pacing.uploads(fabric) or pacing.ramp(fabric, megawatts):
            return reason
    return None


def _stop(choice: Choice, placed: Placed, is_free: bool) -> StopReplica:
    """Build the stop for one replica. Replicas that share a pod are promised the same new pod."""
    places: dict[str, PodView | None] = dict.fromkeys(pod.name for pod in choice.leaving)
    places.update(zip(list(places), choice.destination, strict=False))
    promised = (places.get(pod.name, pod) for pod in placed.pods)
    return StopReplica(
        placed.job.name,
        placed.replica.name,
        choice.kind,
        choice.group.pool,
        origin=[pod.name for pod in placed.pods],
        promised=[pod.name for pod in promised if pod],
        trays=placed.trays,
        late_by=min(placed.replica.starting_for or 0.0, placed.job.restart) if is_free else None,
    )
