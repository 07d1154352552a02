"""Decides when a wave is over, and when the rollout is."""

from rollout.model.jobs import ReplicaState
from rollout.model.states import IN_FLIGHT, PauseCause, PodStep, Purpose, RolloutState
from rollout.model.text import count, some
from rollout.model.values import format_duration
from rollout.planning.actions import Block, Decision, Finish, PassGate
from rollout.planning.decide.context import DecisionContext
from rollout.planning.decide.free_stops import awaits_a_restart, longest_restart
from rollout.planning.decide.index import WaveIndex
from rollout.planning.decide.leaves import give_up_a_leaf
from rollout.planning.decide.restarts import SETTLE_SECONDS
from rollout.planning.decide.soak import clear_gate
from rollout.planning.decide.spines import clear_spine_gate

_RESTARTS_IN_A_ROW = 3  # after more than these, a job is taken to be failing for good


def advance(context: DecisionContext) -> None:
    """Pass the wave's gate, pause or finish, if this decision has nothing else to do."""
    state, index = context.state, context.index
    if context.decision.actions:
        return
    if state.aborting:
        if not (state.moves or state.switches_in_flight or context.count(*IN_FLIGHT)):
            context.do(Finish(RolloutState.ABORTED))
        return
    admitted = [index.waves[number] for number in range(1, state.wave + 1)]
    waiting = any(wave.old for wave in admitted)
    is_last = state.wave >= state.waves  # of the pods
    in_flight = any(wave.in_flight for wave in admitted)
    if not context.admitting or (
        in_flight and (waiting or is_last or _awaits_results(context, admitted))
    ):
        return
    if (waiting or is_last) and (state.moves or state.switches_in_flight):
        return
    if waiting and not _may_pass_on(context, admitted):
        return
    if state.wave > state.waves:
        if passed := clear_spine_gate(context):
            _pass_gate(context, *passed)
        return

    has_results = any(wave.results for wave in admitted)
    is_undoing = state.purpose is Purpose.ROLLBACK
    missed = [pod.name for pod in index.at[PodStep.BLOCKED].values() if not pod.quarantined]
    if breach := index.evidence.p90_breach(context.now):
        context.pause(PauseCause.BUDGET, *breach)
    elif is_last and is_undoing and missed:
        context.pause(
            PauseCause.STUCK,
            f"{some(sorted(missed))} could not be rolled back. Fix the cause and resume, or "
            "run `rollout pod skip` for each pod",
        )
    elif not (is_last or has_results or is_undoing) and state.accepted_wave < state.wave:
        context.pause(
            PauseCause.UNTESTED,
            f"no pod of wave {state.wave} was upgraded, so the bundle is untested. Fix its "
            "blocked pods. If they had the bundle already, abort, scan and plan again",
        )
    elif evidence := clear_gate(context, has_results):
        _pass_gate(context, evidence, has_results)


def _pass_gate(context: DecisionContext, evidence: str, has_results: bool) -> None:
    state = context.state
    context.do(PassGate(state.wave, evidence, has_results))
    if state.wave == state.last_wave:
        whole = context.count(PodStep.UPGRADED, None) == len(state.pods)
        context.do(Finish(RolloutState.COMPLETE if whole else RolloutState.PARTIAL))


def _awaits_results(context: DecisionContext, admitted: list[WaveIndex]) -> bool:
    """Return whether the pods in flight could still change the gate's answer.

    A tray that never returns is given up only at its deadline. After the canary, a gate doesn't
    wait for that if it would pass even with every late tray failed.
    """
    if context.state.wave <= context.state.canary_wave or context.policy.canary.probes:
        return True
    late_trays = 0
    for pod in (pod for wave in admitted for pod in wave.in_flight.values()):
        if pod.step is not PodStep.FINISHING:
            return True
        platform = context.platform(pod)
        late_trays += platform.compute_trays - platform.trays_to_release
    return not context.index.evidence.can_spare(late_trays, context.policy)


def stalled_since(decision: Decision, before: float | None, now: float) -> float | None:
    """Return when the rollout stalled, or None if it isn't stalled.

    A decision with actions can't tell, so it keeps the earlier answer.
    """
    if decision.actions:
        return before
    return (now if before is None else before) if decision.stalled else None


def _may_pass_on(context: DecisionContext, admitted: list[WaveIndex]) -> bool:
    """Return whether the pods that can't start may be left to the next wave.

    It is called only when nothing is in flight. Pods that can't be left are blocked after
    `max_wait`.
    """
    state = context.state
    if context.pacing.frees_at is not None or awaits_a_restart(context):
        return False
    settled_at = state.last_progress + SETTLE_SECONDS
    if context.now < settled_at:
        context.wake_at(settled_at)
        return False
    if context.too_few_slots:
        context.pause(PauseCause.STUCK, context.too_few_slots)
        return False
    index = context.index
    # An emptied pod's peers may have a replica that waits for the next wave.
    closed = index.at[PodStep.CLOSING].values()
    closing = context.waits_for_jobs or any(
        p.name in index.occupants or not p.peers for p in closed
    )
    waiting = [pod for wave in admitted for pod in wave.old.values()]
    groups = (its for its in index.with_work.values() if its.due)
    is_frozen = any(pod.frozen for pod in waiting) or any(its.frozen for its in groups)
    if state.wave < state.waves:
        # A replica that is restarting keeps its job's others from stopping, but not for long.
        restart = longest_restart(context, {ReplicaState.STARTING}) or 0.0
        if context.now < (back_at := settled_at + _RESTARTS_IN_A_ROW * restart):
            context.wake_at(back_at)
            return False
        if admitted[-1].results:
            return True
        # With no result of its own, a wave waits for what is sure to come free.
        if not (closing or is_frozen or any(pod.other_rollout for pod in waiting)):
            is_tested = any(wave.results for wave in admitted)
            return is_tested or not give_up_a_leaf(context)
    if is_frozen:
        return False  # every freeze has an end, so max_wait doesn't run
    if give_up_a_leaf(context):
        return False
    if context.waits_for_jobs or index.at[PodStep.CLOSING].keys() & index.occupants.keys():
        return False  # each has a max_wait of its own
    waited = format_duration(context.policy.max_wait)
    began = context.now if state.stalled_since is None else state.stalled_since
    gives_up_at = began + context.policy.max_wait
    if context.now < gives_up_at:
        context.wake_at(gives_up_at)
        context.decision.stalled = (
            f"nothing can start: {count(len(waiting), 'pod')} can't be freed as things stand, "
            f"and will be blocked when max_wait ({waited}) has passed"
        )
        return False
    reasons = context.explain()
    for pod in context.index.in_order(waiting):
        reason = reasons.get(pod.name, "could not be started")
        context.do(Block(pod.name, f"{reason}; max_wait ({waited}) has passed"))
    return False
