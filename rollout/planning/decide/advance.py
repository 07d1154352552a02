"""When a wave is over, and when the rollout is."""

from rollout.model.states import IN_FLIGHT, PauseCause, PodStep, Purpose, RolloutState
from rollout.model.text import count, some
from rollout.model.values import format_duration
from rollout.planning.actions import Block, Decision, Finish, PassGate
from rollout.planning.decide.context import Board
from rollout.planning.decide.index import WaveCensus
from rollout.planning.decide.restarts import SETTLE_SECONDS
from rollout.planning.decide.soak import clear_gate


def advance(board: Board) -> None:
    state, census = board.state, board.census
    if board.decision.actions:
        return
    if state.aborting:
        if not state.moves and not board.count(*IN_FLIGHT):
            board.do(Finish(RolloutState.ABORTED))
        return
    admitted = [census.waves[number] for number in range(1, state.wave + 1)]
    if board.paused or any(wave.in_flight for wave in admitted):
        return
    waiting = any(wave.old for wave in admitted)
    is_last = state.wave == state.waves
    if (waiting or is_last) and state.moves:
        return
    if waiting and not _may_pass_on(board, admitted):
        return

    has_results = any(wave.results for wave in admitted)
    is_undoing = state.purpose is Purpose.ROLLBACK
    missed = [pod.name for pod in census.at[PodStep.BLOCKED].values() if not pod.quarantined]
    if breach := census.evidence.p90_breach(board.now):
        board.pause(PauseCause.BUDGET, breach)
    elif is_last and is_undoing and missed:
        board.pause(
            PauseCause.STUCK,
            f"{some(sorted(missed))} could not be rolled back. Mend that and resume, or "
            "`rollout pod skip` each",
        )
    elif not (is_last or has_results or is_undoing) and state.accepted_wave < state.wave:
        board.pause(
            PauseCause.UNTESTED,
            f"no pod of wave {state.wave} was upgraded, so the bundle is untested. Mend its "
            "blocked pods; or if they had the bundle already, abort, scan and plan again",
        )
    elif evidence := clear_gate(board, has_results):
        board.do(PassGate(state.wave, evidence, has_results))
        if is_last:
            whole = board.count(PodStep.UPGRADED, None) == len(state.pods)
            board.do(Finish(RolloutState.COMPLETE if whole else RolloutState.PARTIAL))


def stalled_since(decision: Decision, before: float | None, now: float) -> float | None:
    """Only a decision with no action can tell."""
    if decision.actions:
        return before
    return (now if before is None else before) if decision.stalled else None


def _may_pass_on(board: Board, admitted: list[WaveCensus]) -> bool:
    """Nothing can start and nothing is in flight: may the next wave have the pods that wait?"""
    state = board.state
    if board.pacing.frees_at is not None:
        return False
    settled_at = state.last_progress + SETTLE_SECONDS
    if board.now < settled_at:
        board.wake_at(settled_at)
        return False
    if board.too_few_slots:
        board.pause(PauseCause.STUCK, board.too_few_slots)
        return False
    closing = board.count(PodStep.CLOSING)
    waiting = [pod for wave in admitted for pod in wave.old.values()]
    if state.wave < state.waves:
        if admitted[-1].results:
            return True
        # With no result of its own, a wave waits for what is sure to come free.
        if not closing and not any(pod.other_rollout for pod in waiting):
            return True
    if board.census.at[PodStep.CLOSING].keys() & board.census.occupants.keys():
        return False  # each has a max_wait of its own
    waited = format_duration(board.policy.max_wait)
    began = board.now if state.stalled_since is None else state.stalled_since
    gives_up_at = began + board.policy.max_wait
    if board.now < gives_up_at:
        board.wake_at(gives_up_at)
        board.decision.stalled = (
            f"nothing can start: {count(len(waiting), 'pod')} can't be freed as things stand, "
            f"and will be blocked when max_wait ({waited}) has passed"
        )
        return False
    reasons = board.explain()
    for pod in board.census.in_order(waiting):
        reason = reasons.get(pod.name, "could not be started")
        board.do(Block(pod.name, f"{reason}; max_wait ({waited}) has passed"))
    return False
