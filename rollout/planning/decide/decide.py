"""What to do next. The forecast and a real rollout both call this, so they can't drift apart.

The rules that the steps cite by number are listed in docs/planner.md.
"""

from rollout.model.policy import Policy
from rollout.model.states import IN_FLIGHT, PauseCause, PodStep
from rollout.planning.actions import Decision
from rollout.planning.decide.advance import advance
from rollout.planning.decide.canary_load import load_canary, needs_load
from rollout.planning.decide.closing import close_pods, keep_closed
from rollout.planning.decide.context import Board
from rollout.planning.decide.in_service import patch_pods, prepare_pods
from rollout.planning.decide.index import Census
from rollout.planning.decide.moves import move_replicas
from rollout.planning.decide.restarts import restart_replicas
from rollout.planning.decide.soak import regression
from rollout.planning.decide.spares import keep_spares, lift_unneeded_holds, take_idle_pods
from rollout.planning.state import FleetState


def decide(
    state: FleetState,
    policy: Policy,
    now: float,
    census: Census | None = None,
    explain: bool = True,
) -> Decision:
    """Steps in order of their claim on pods and slots. Each says why it leaves a pod waiting."""
    census = census or Census(state, policy.budget.p90)
    census.refresh()
    board = Board(state, census, policy, now)
    _enforce_gates(board)
    restart_replicas(board)
    if not state.in_place:
        _free_pods(board)
    elif board.admitting:
        patch_pods(board)
        prepare_pods(board)
    lift_unneeded_holds(board)
    advance(board)
    board.wake_at(board.pacing.frees_at)
    board.decision.in_flight |= board.count(*IN_FLIGHT) > 0
    if explain:
        _explain_the_rest(board)
    return board.decision


def _free_pods(board: Board) -> None:
    if board.admitting:
        take_idle_pods(board)
        move_replicas(board)
    keep_closed(board)
    if board.admitting:
        close_pods(board)
        prepare_pods(board)
        if needs_load(board):
            load_canary(board)  # what is left idle goes to the queue, which may load it too
        else:
            keep_spares(board)


def _enforce_gates(board: Board) -> None:
    state, evidence = board.state, board.census.evidence
    failure = evidence.failure(board.policy, state.canary_wave) or regression(state.findings)
    board.decision.failure = None if evidence.lockout() else failure
    if state.aborting:
        return
    if reason := evidence.lockout():
        board.pause(PauseCause.UNTESTED, reason)
    elif failure:
        board.pause(PauseCause.GATE, failure)
    elif reason := evidence.early_breach(board.now):
        board.pause(PauseCause.BUDGET, reason)
    if (late_at := evidence.next_late_at(board.now)) is not None:
        board.wake_at(late_at + 1)


def _explain_the_rest(board: Board) -> None:
    state = board.state
    for number, wave in board.census.waves.items():
        pods = [pod for pod in wave.old.values() if pod.step is not PodStep.PREPARING]
        if not board.admitting:
            board.wait(pods, "the rollout is " + ("aborted" if state.aborting else "paused"))
        elif state.soak_until is not None and number > state.wave:
            if board.now < state.soak_until:
                board.wait(pods, "waits for the first wave to soak (canary.soak)")
            else:
                board.wait(pods, f"waits for an answer from the gate of wave {state.wave} (canary)")
        elif number > state.wave:
            board.wait(pods, f"waits for wave {number} (waves)")
    board.explain()
