"""Getting each replica off its old pods.

A move takes two decisions. The first reserves the replica's pods and its destination. The second
finds them reserved, and stops it: so no queued job can slip in between.
"""

from collections import defaultdict
from dataclasses import dataclass

from rollout.model.jobs import CHECKPOINT_SECONDS
from rollout.model.text import count
from rollout.planning.actions import StopReplica
from rollout.planning.decide.context import SHOWING_HOLDS, Board, Spares
from rollout.planning.decide.move_costs import Option, best_option
from rollout.planning.decide.move_groups import PREPARED, Party, Placed, Standing
from rollout.planning.state import MoveKind, PodView, Pool

_MORE_SPARES = "waits for upgraded spares (add some, or lower training.spare_reserve)"
_SWAPS = (MoveKind.SWAP, MoveKind.PARTIAL_SWAP)


@dataclass
class Choice:
    party: Party
    kind: MoveKind
    leaving: list[PodView]  # it won't start on these again before they are upgraded
    destination: list[PodView]  # in place of the first of those


class _Supply:
    """A pool's spares, as its replicas see them."""

    def __init__(self, board: Board, spares: Spares) -> None:
        self.owed = spares.owed
        self.ready = [] if self.owed else spares.reservable()
        old = spares.unsettled.values()
        upgraded = len(spares.settled) + sum(board.is_due(p) and p.usable_after for p in old)
        supply = min(upgraded, len(spares) - spares.reserve)
        # How many it will have above the reserve, with no further move.
        self.in_prospect = max(supply + spares.returning - self.owed, 0)


def move_replicas(board: Board) -> None:
    candidates = [(p, s) for p, s in board.census.with_work.items() if s.due and not p.immovable]
    # A move that has its reservations goes on; then the plan's order, which staging follows too.
    candidates.sort(key=lambda c: (not c[1].holding, c[0].position))
    supplies: dict[Pool, _Supply] = {}
    for party, standing in candidates:
        reason = obstacle(board, party, standing)
        if reason is None:
            if party.pool not in supplies:
                supplies[party.pool] = _Supply(board, board.spares(party.pool))
            choices = _choose(board, party, standing, supplies[party.pool])
            if isinstance(choices, str):
                reason = choices
            elif (reason := begin(board, choices)) in (None, SHOWING_HOLDS):
                supplies.clear()
        if reason:
            board.wait((pod for pod in standing.due if pod.step in PREPARED), reason)


def obstacle(board: Board, party: Party, standing: Standing) -> str | None:
    for placed in party.members:
        job = placed.job
        if not (down := board.down(job)):
            continue
        if placed.replica.name in down:
            return f"waits for {placed.name} to be running"
        if not board.may_stop(job, {p.replica.name for p in party.members if p.job is job}):
            return f"waits for another replica of {job.name} to run again (its min_replicas)"
    if not standing.prepared:
        return "waits for its replica's other pods to be checked or staged"
    if standing.other_rollout:
        return f"waits for rollout {standing.other_rollout}, which has a pod of its replica"
    if board.state.wave > 1 and len(standing.due) < len(standing.old):
        return "waits for the wave of its replica's other pods, so as to stop it only once (waves)"
    return None


def _leaving(standing: Standing) -> list[PodView]:
    unfit = standing.unfit
    return unfit + [pod for pod in standing.due if pod.usable] if unfit else standing.due


def _choose(board: Board, party: Party, standing: Standing, supply: _Supply) -> list[Choice] | str:
    """What to begin now, or what it waits for. Waiting costs nothing."""
    leaving, ready, in_prospect = _leaving(standing), supply.ready, supply.in_prospect
    if not board.pacing.ever_fits(upgrade := board.state.times[party.pool[1]].p90):
        return board.pacing.window(upgrade) or ""
    if party.is_shared:
        ready = [pod for pod in ready if _trays(board, pod) >= party.trays]
        in_prospect -= len(supply.ready) - len(ready)
    # Each partial swap must free at least one pod that is due.
    is_enough = in_prospect >= len(standing.unfit) and any(map(board.is_due, leaving[:in_prospect]))
    option = best_option(board, party, len(leaving), in_prospect if is_enough else 0)
    if option is None:
        return (
            "its job can't run with a pod out, and its fabric has no spare for it. "
            "Add one, lower training.spare_reserve or set training.allow_pause"
        )
    if option.kind not in _SWAPS:
        return _stay_down(board, party, option, ready, supply)
    pods = min(len(leaving), in_prospect)
    if len(ready) < pods:
        return _MORE_SPARES
    return [Choice(party, option.kind, leaving[:pods], ready[:pods])]


def _trays(board: Board, pod: PodView) -> int:
    return board.platform(pod).compute_trays - pod.trays_lost


def _stay_down(
    board: Board, party: Party, option: Option, ready: list[PodView], supply: _Supply
) -> list[Choice] | str:
    """Rotate or pause: it waits for its own pods, but spares must replace any that are unfit."""
    choices = []
    taken: set[str] = set()
    for each in [party, *option.company]:
        standing = board.census.with_work[each]
        if each is not party and (reason := obstacle(board, each, standing)):
            return reason
        leaving = _leaving(standing)
        fit = [pod for pod in standing.due if pod.usable and pod.usable_after]
        lost = len(leaving) - len(fit)
        if each is not party:
            supply = _Supply(board, board.spares(each.pool))
            ready = supply.ready
        stand_ins = [pod for pod in ready if pod.name not in taken][:lost]
        if len(stand_ins) < lost <= supply.in_prospect:
            return _MORE_SPARES
        if len(stand_ins) < lost:
            return (
                f"{each.name} could not start again: {count(lost, 'pod')} of it would be short of "
                "trays, with no spare to stand in. Repair the trays or add spares"
            )
        patient = board.state.tactics.stand_ins and not (option.hurried or supply.owed)
        if patient and len(supply.ready) < supply.in_prospect:
            return "waits for upgraded spares to stand in for its replica's slowest pods"
        taken.update(pod.name for pod in stand_ins)
        leaving = sorted(leaving, key=lambda pod: pod.usable and pod.usable_after)
        choices.append(Choice(each, option.kind, leaving, stand_ins))
    return choices


def begin(board: Board, choices: list[Choice]) -> str | None:
    going_out = [pod for choice in choices for pod in choice.leaving if board.is_due(pod)]
    if choices[0].kind in _SWAPS:
        # It doesn't wait for its old pods, so those beyond the limit can follow as spares.
        going_out = going_out[: max(board.usable_slots, 1)]
    if lacking := board.slots_lacking(len(going_out)):
        return lacking
    stops = [(choice, placed) for choice in choices for placed in _stopping(choice)]
    load: dict[str, float] = defaultdict(float)
    for choice, placed in stops:
        load[choice.party.pool[0]] += placed.megawatts(choice.party.platform)
    if too_soon := _too_soon(board, choices, load):
        return too_soon

    shown = [board.keep(choice.party.pods + choice.destination) for choice in choices]
    all_shown = all(shown)
    for fabric, megawatts in load.items():
        board.pacing.swing(fabric, megawatts, for_real=all_shown)
    for pod in going_out:
        board.spend_slot(pod)
    for choice in choices:
        spares = board.spares(choice.party.pool)
        spares.backlog -= sum(map(board.is_due, choice.leaving))
        board.wait(choice.leaving if not all_shown else (), SHOWING_HOLDS)
    for choice, placed in stops:
        stop = _stop(choice, placed)
        board.down(placed.job).add(placed.replica.name)
        board.spares(stop.pool).debts[stop.origin[0]] = len(stop.origin) - len(stop.promised)
        if all_shown:
            board.do(stop)
    if not all_shown:
        return SHOWING_HOLDS
    for pod in going_out:
        board.take_out(pod)
    return None


def _stopping(choice: Choice) -> list[Placed]:
    leaving = {pod.name for pod in choice.leaving}
    return [p for p in choice.party.members if any(pod.name in leaving for pod in p.pods)]


def _too_soon(board: Board, choices: list[Choice], load: dict[str, float]) -> str | None:
    """All of a move must fit in its window: its pods' upgrades, and the restart."""
    pacing, longest = board.pacing, 0.0
    for choice in choices:
        times, pods = board.state.times[choice.party.pool[1]], len(choice.leaving)
        restart = max(placed.job.restart for placed in choice.party.members)
        out = max(times.p90, times.slowest(pods)) + pacing.upload_time(choice.leaving[0], pods)
        longest = max(longest, max(out, restart) if choice.kind in _SWAPS else out + restart)
    if reason := pacing.window(CHECKPOINT_SECONDS + longest):
        return reason
    for fabric, megawatts in load.items():
        if reason := pacing.uploads(fabric) or pacing.ramp(fabric, megawatts):
            return reason
    return None


def _stop(choice: Choice, placed: Placed) -> StopReplica:
    """Replicas that share a pod are promised the same one in its place."""
    places: dict[str, PodView | None] = dict.fromkeys(pod.name for pod in choice.leaving)
    places.update(zip(list(places), choice.destination, strict=False))
    promised = (places.get(pod.name, pod) for pod in placed.pods)
    return StopReplica(
        placed.job.name,
        placed.replica.name,
        choice.kind,
        choice.party.pool,
        origin=[pod.name for pod in placed.pods],
        promised=[pod.name for pod in promised if pod],
        trays=placed.trays,
    )
