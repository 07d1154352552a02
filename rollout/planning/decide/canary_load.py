"""Moving work onto idle canary pods, which show nothing of a bundle until they train."""

from rollout.model.states import ON_BUNDLE
from rollout.planning.actions import NoteLoaded
from rollout.planning.decide.context import Board
from rollout.planning.decide.move_groups import Party, Standing
from rollout.planning.decide.moves import Choice, begin, obstacle
from rollout.planning.decide.soak import yet_to_rule_out
from rollout.planning.state import MoveKind, PodView


def needs_load(board: Board) -> bool:
    state = board.state
    return state.soak_until is not None and yet_to_rule_out(state, board.policy) is not None


def load_canary(board: Board) -> None:
    """A pod is loaded once, so that a replica that doesn't stay there isn't stopped for ever."""
    for pool, census in board.census.pools.items():
        if not any(map(_is_untried, census.settled.values())):
            continue
        idle = board.census.in_order(filter(_is_untried, board.spares(pool).reservable()))
        parties = dict.fromkeys(p for p in board.census.party_on.values() if p.pool == pool)
        choices = [choice for party in parties if (choice := _onto(board, party, idle))]
        if choices:
            choice = min(choices, key=_cost_for_each_pod)
            if begin(board, [choice]) is None:
                for pod in choice.destination:
                    board.do(NoteLoaded(pod.name))


def _is_untried(pod: PodView) -> bool:
    return pod.step in ON_BUNDLE and not pod.was_loaded and not pod.other_rollout


def _onto(board: Board, party: Party, idle: list[PodView]) -> Choice | None:
    standing = Standing(party.pods, board.state.wave)
    if party.immovable or party.is_shared or standing.unfit or standing.due:
        return None
    leaving = [pod for pod in party.pods if not pod.upgraded][: len(idle)]
    if not leaving or obstacle(board, party, standing):
        return None
    kind = MoveKind.SWAP if len(leaving) == len(party.pods) else MoveKind.PARTIAL_SWAP
    return Choice(party, kind, leaving, idle[: len(leaving)])


def _cost_for_each_pod(choice: Choice) -> tuple[float, str]:
    job = choice.party.members[0].job
    stalled = sum(len(replica.pods) for replica in job.replicas)
    return stalled * job.restart / len(choice.leaving), choice.party.name
