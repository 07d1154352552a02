"""What to do next. The forecast and a real rollout both call this, so they can't drift apart.

The rules that the steps cite by number are listed in docs/architecture.md.
"""

from rollout.model.policy import Policy
from rollout.model.states import IN_FLIGHT, PauseCause, PodStep
from rollout.planning.actions import Decision, Patch, Prepare
from rollout.planning.advance import advance
from rollout.planning.board import Board, is_old
from rollout.planning.closing import close_pods, keep_closed
from rollout.planning.gates import Evidence
from rollout.planning.moves import move_replicas
from rollout.planning.restarts import restart_replicas
from rollout.planning.spares import keep_spares, lift_unneeded_holds, take_idle_pods
from rollout.planning.state import FleetState

# Checks only read, so no policy limits them. This keeps the number of workflows in hand.
MOST_CHECKS_AT_ONCE = 100


def decide(state: FleetState, policy: Policy, now: float) -> Decision:
    """Steps in order of their claim on pods and slots. Each says why it leaves a pod waiting."""
    board = Board(state, policy, now)
    evidence = Evidence.of(board.ours, policy.budget.p90, now)
    _enforce_gates(board, evidence)
    restart_replicas(board)
    if not state.in_place:
        _free_pods(board)
    elif board.admitting:
        _patch_pods(board)
        _prepare_pods(board)
    lift_unneeded_holds(board)
    advance(board, evidence)
    _explain_the_rest(board)
    board.decision.in_flight |= any(board.steps[step] for step in IN_FLIGHT)
    return board.decision


def _free_pods(board: Board) -> None:
    if board.admitting:
        take_idle_pods(board)
        move_replicas(board)
    keep_closed(board)
    if board.admitting:
        close_pods(board)
        _prepare_pods(board)
        keep_spares(board)


def _patch_pods(board: Board) -> None:
    """This is writing under running jobs, as staging is, so it has the same limit."""
    limit = board.policy.limits.pods_staging.of(len(board.state.pods))
    room = limit - board.steps[PodStep.PATCHING]
    for pod in board.ours:
        if pod.step is not PodStep.READY or not board.is_due(pod):
            continue
        if pod.other_rollout:
            board.wait(pod, f"waits for rollout {pod.other_rollout}")
        elif room > 0:
            room -= 1
            board.do(Patch(pod.name))
        else:
            board.wait(pod, f"waits its turn (limits.pods_staging is {limit})")


def _enforce_gates(board: Board, evidence: Evidence) -> None:
    if board.state.aborting:
        return
    if reason := evidence.failure(board.policy) or evidence.early_breach(board.policy):
        board.pause(PauseCause.GATE, reason)
    for pod in board.ours:
        if pod.step in (PodStep.OUT, PodStep.PATCHING) and pod.out_at is not None:
            board.wake_at(pod.out_at + board.policy.budget.p90 + 1)


def _prepare_pods(board: Board) -> None:
    staging = board.policy.stage_while_running and not board.state.in_place
    if staging:
        limit = board.policy.limits.pods_staging.of(len(board.state.pods))
        queued = f"waits to be staged (limits.pods_staging is {limit})"
    else:
        limit, queued = MOST_CHECKS_AT_ONCE, "waits to be checked"
    room = limit - board.steps[PodStep.PREPARING]
    # Rule 6: later waves are staged only once the first gate has passed.
    looks_ahead = staging and board.state.wave > 1
    for pod in board.ours:
        if pod.step is not PodStep.PENDING or not (looks_ahead or board.is_due(pod)):
            continue
        if pod.other_rollout:
            board.wait(pod, f"waits for rollout {pod.other_rollout}")
        elif room > 0:
            room -= 1
            board.do(Prepare(pod.name))
        elif board.is_due(pod):
            board.wait(pod, queued)


def _explain_the_rest(board: Board) -> None:
    soaking = board.state.wave == 1 and board.state.soak_until is not None
    for pod in board.ours:
        if not is_old(pod) or pod.step is PodStep.PREPARING:
            continue
        if not board.admitting:
            board.wait(pod, "the rollout is " + ("aborted" if board.state.aborting else "paused"))
        elif soaking:
            board.wait(pod, "waits for the first wave to soak (canary.soak)")
        elif not board.is_due(pod):
            board.wait(pod, f"waits for wave {pod.wave}")
