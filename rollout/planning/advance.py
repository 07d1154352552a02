"""When a wave is over, and when the rollout is."""

from rollout.model.states import IN_FLIGHT, ON_BUNDLE, PauseCause, PodStep, RolloutState
from rollout.model.values import format_duration
from rollout.planning.actions import Block, Finish, PassGate, Soak
from rollout.planning.board import Board, is_old
from rollout.planning.gates import Evidence
from rollout.planning.restarts import SETTLE_SECONDS
from rollout.planning.state import PodView


def advance(board: Board, evidence: Evidence) -> None:
    state = board.state
    if board.decision.actions:
        return
    if state.aborting:
        if not state.moves and not any(board.steps[step] for step in IN_FLIGHT):
            board.do(Finish(RolloutState.ABORTED))
        return
    admitted = [pod for pod in board.ours if pod.wave <= state.wave]
    if board.paused or any(pod.step in IN_FLIGHT for pod in admitted):
        return
    waiting = [pod for pod in admitted if is_old(pod)]
    is_last = state.wave == state.waves
    if (waiting or is_last) and state.moves:
        return
    if waiting and not _may_pass_on(board, admitted, waiting):
        return

    if breach := evidence.p90_breach(board.policy):
        board.pause(PauseCause.GATE, breach)
    elif is_last:
        whole = all(pod.step is PodStep.UPGRADED for pod in board.ours)
        board.do(PassGate(state.wave, evidence.summary()))
        board.do(Finish(RolloutState.COMPLETE if whole else RolloutState.PARTIAL))
    elif not _has_result(admitted) and state.accepted_wave < state.wave:
        board.pause(
            PauseCause.GATE,
            f"no pod of wave {state.wave} was upgraded, so the bundle is untested. Mend its "
            "blocked pods; or if they had the bundle already, abort, scan and plan again",
        )
    elif _has_soaked(board):
        board.do(PassGate(state.wave, evidence.summary()))


def _has_result(pods: list[PodView]) -> bool:
    return any(pod.step in ON_BUNDLE and pod.out_at is not None for pod in pods)


def _may_pass_on(board: Board, admitted: list[PodView], waiting: list[PodView]) -> bool:
    """Nothing can start and nothing is in flight: may the next wave have the pods that wait?"""
    state = board.state
    settled_at = state.last_progress + SETTLE_SECONDS
    if board.now < settled_at:
        board.wake_at(settled_at)
        return False
    if board.too_few_slots:
        board.pause(PauseCause.STUCK, board.too_few_slots)
        return False
    closing = board.steps[PodStep.CLOSING]
    gives_up_at = state.wave_opened_at + board.policy.max_wait
    if state.wave < state.waves:
        if _has_result([pod for pod in admitted if pod.wave == state.wave]):
            return True
        # With no result of its own, a wave waits for what is sure to come free.
        if not closing and not any(pod.other_rollout for pod in waiting):
            return True
    if closing:
        return False  # each closed pod has a max_wait of its own
    if board.now < gives_up_at:
        board.wake_at(gives_up_at)
        return False
    waited = format_duration(board.policy.max_wait)
    for pod in waiting:
        reason = board.decision.waiting.get(pod.name, "could not be started")
        board.do(Block(pod.name, f"{reason}; max_wait ({waited}) has passed"))
    return False


def _has_soaked(board: Board) -> bool:
    state = board.state
    if state.wave > 1 or not board.policy.canary.soak:
        return True
    if state.soak_until is None:
        board.do(Soak(board.now + board.policy.canary.soak))
        return False
    board.wake_at(state.soak_until)
    return board.now >= state.soak_until
