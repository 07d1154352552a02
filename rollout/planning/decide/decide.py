"""Decides what a rollout does next.

`decide` takes the state of the fleet, the policy and the time, and returns a list of actions. It
does no I/O. The caller carries out the actions, and calls it again whenever anything changes. The
forecast and a real rollout both call it, so they can't drift apart.

One decision runs these steps in order. They share a `DecisionContext`, so an earlier step gets the
first choice of spares and of the slots under `limits.pods_out`.

1. Pause if a gate has failed or the P90 budget is breached. During a pause or a fault at the site,
   steps 3 to 6 admit nothing.
2. Restart the replicas that we stopped, even while paused (restarts.py).
3. Take idle pods out to be upgraded (spares.py), and pods that share a leaf switch (leaves.py).
4. Move replicas off old pods, in the cheapest way (moves.py, move_costs.py).
5. Wait for the jobs that can't be moved: end those that may be ended (ending.py), tell their owners
   (owners.py), and close their pods when it is time (closing.py).
6. Check and stage the next pods while they train (in_service.py).
7. Keep the spares that replicas will need, and lift our other reservations (spares.py).
8. Once the pods' waves are over, take out the spine switches, a plane at a time (spines.py).
9. If there is nothing else to do, pass the wave's gate or finish (advance.py, soak.py).

A rollout that drains no pod skips steps 3 to 5, and upgrades its pods in service. The safety rules
that the steps cite by name, such as "spare reserve", are listed in docs/planner.md.
"""

from rollout.model.policy import Policy
from rollout.model.states import BEING_CHECKED, IN_FLIGHT, Cause, PauseCause
from rollout.planning.actions import Decision
from rollout.planning.decide.advance import advance
from rollout.planning.decide.canary_load import load_canary, needs_load
from rollout.planning.decide.closing import close_pods, keep_closed
from rollout.planning.decide.context import DecisionContext
from rollout.planning.decide.ending import end_jobs
from rollout.planning.decide.in_service import patch_pods, prepare_pods
from rollout.planning.decide.index import FleetIndex
from rollout.planning.decide.job_ends import JobEnds
from rollout.planning.decide.leaves import take_out_peers
from rollout.planning.decide.moves import move_replicas
from rollout.planning.decide.owners import tell_owners
from rollout.planning.decide.restarts import restart_replicas
from rollout.planning.decide.soak import regression
from rollout.planning.decide.spares import keep_spares, lift_unneeded_holds, take_idle_pods
from rollout.planning.decide.spines import work_on_spines
from rollout.planning.state import FleetState


def decide(
    state: FleetState,
    policy: Policy,
    now: float,
    index: FleetIndex | None = None,
    explain: bool = True,
) -> Decision:
    """Return the actions to take now, and the reason that each other pod waits.

    A simulation passes the `index` that it keeps up to date, and saves time with `explain=False`.
    """
    index = index or FleetIndex(state, policy.budget.p90)
    index.refresh()
    context = DecisionContext(state, index, policy, now, explain)
    _enforce_gates(context)
    restart_replicas(context)
    if not state.in_place:
        _free_pods(context)
    elif context.admitting:
        patch_pods(context)
        prepare_pods(context)
    lift_unneeded_holds(context)
    if state.planes:
        work_on_spines(context)
    advance(context)
    context.wake_at(context.pacing.frees_at)
    context.decision.in_flight |= state.switches_in_flight or context.count(*IN_FLIGHT) > 0
    if explain:
        _explain_the_rest(context)
    return context.decision


def _free_pods(context: DecisionContext) -> None:
    ends = JobEnds(context)
    if context.admitting:
        take_idle_pods(context)
        take_out_peers(context)
        move_replicas(context)
        end_jobs(context, ends)
    tell_owners(context)
    keep_closed(context, ends)
    if context.admitting:
        close_pods(context, ends)
        prepare_pods(context)
        if needs_load(context):
            load_canary(context)  # what is left idle goes to the queue, which may load it too
        else:
            keep_spares(context)


def _enforce_gates(context: DecisionContext) -> None:
    state, evidence = context.state, context.index.evidence
    failure = evidence.failure(context.policy, state.canary_wave) or regression(state.gate_inputs)
    switch, cause = state.switch_failure or (None, None)
    failure = failure or (switch if cause is Cause.FIRMWARE else None)
    context.decision.failure = None if evidence.lockout() else failure
    if state.aborting:
        return
    if reason := evidence.lockout():
        context.pause(PauseCause.UNTESTED, reason)
    elif failure:
        context.pause(PauseCause.GATE, failure, blames_bundle=True)
    elif reason := evidence.lost_to_the_site(context.policy) or switch:
        context.pause(PauseCause.UNTESTED, reason)
    elif breach := evidence.early_breach(context.now):
        context.pause(PauseCause.BUDGET, *breach)
    if (late_at := evidence.next_late_at(context.now)) is not None:
        context.wake_at(late_at + 1)


def _explain_the_rest(context: DecisionContext) -> None:
    """Give a reason to each waiting pod that no step has explained."""
    state = context.state
    for number, wave in context.index.waves.items():
        pods = [pod for pod in wave.old.values() if pod.step not in BEING_CHECKED]
        if state.site_fault and not (context.paused or state.aborting):
            context.wait(pods, "waits for a fault at the site to clear")
        elif not context.admitting:
            context.wait(pods, "the rollout is " + ("aborted" if state.aborting else "paused"))
        elif state.soak_until is not None and number > state.wave:
            if context.now < state.soak_until:
                context.wait(pods, "waits for the first wave to soak (canary.soak)")
            else:
                context.wait(
                    pods, f"waits for an answer from the gate of wave {state.wave} (canary)"
                )
        elif number > state.wave:
            context.wait(pods, f"waits for wave {number} (waves)")
    context.explain()
