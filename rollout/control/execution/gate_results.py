"""Apply a gate's answer, or a rollout's end, to the rollout and its bundle."""

from rollout.control.execution.delay_causes import explain_delay, explain_site_delay
from rollout.control.operations.canary_runs import conclude_canary_run, record_conclusion
from rollout.control.operations.rollbacks import goals_for, still_on
from rollout.control.state import transitions
from rollout.control.state.rollout import RolloutRecord
from rollout.control.state.switches import switches_of
from rollout.inventory.bans import ban
from rollout.inventory.baselines import find_baselines
from rollout.inventory.bundles import catalogue
from rollout.model.errors import InputError
from rollout.model.states import Answer, PauseCause, PodStep, Purpose, RolloutState
from rollout.model.text import count, some
from rollout.planning.actions import Decision, PassGate, Pause


def pass_gate(rollout: RolloutRecord, gate: PassGate) -> None:
    """Record that the rollout is past a gate, and open the next wave if there is one."""
    row = rollout.row
    if gate.has_results or not row.purpose.judges_its_bundle:
        rollout.log("gate", wave=gate.wave, verdict=Answer.PASS, reason=gate.evidence)
    else:
        what = "pod" if gate.wave <= row.waves - (row.spine_waves or 0) else "spine"
        why = f"no {what} was upgraded; {gate.evidence}"
        rollout.log("gate", wave=gate.wave, verdict=Answer.INCONCLUSIVE, reason=why, goes_on=True)
        row.canary_wave = gate.wave + 1
    row.soak_until = row.inconclusive = None
    transitions.set_gate_failed(rollout, False)
    if gate.wave < row.waves:
        row.wave, row.wave_opened_at, row.probes, row.probed_at = (
            gate.wave + 1,
            rollout.now,
            {},
            None,
        )


def record_inconclusive(rollout: RolloutRecord, decision: Decision) -> None:
    """Store why the gate is inconclusive, or forget it once only an approval is missing.

    Only the first reason is logged as an event.
    """
    why = decision.inconclusive
    if why and rollout.row.inconclusive is None:
        rollout.log("gate", wave=rollout.row.wave, verdict=Answer.INCONCLUSIVE, reason=why)
    causes = {action.cause for action in decision.actions if isinstance(action, Pause)}
    if why or PauseCause.APPROVAL in causes:
        rollout.row.inconclusive = why


def fail(rollout: RolloutRecord, reason: str) -> None:
    """Record a failed gate, and ban the bundle if this rollout judges it.

    The failure is recorded only once. It applies even if the rollout is paused or being aborted.
    """
    row = rollout.row
    if not row.has_failed:
        transitions.set_gate_failed(rollout, True)
        row.inconclusive = None
        rollout.log("gate", wave=row.wave, verdict=Answer.FAIL, reason=reason)
        if row.purpose.judges_its_bundle:
            ban(
                rollout.session,
                row.bundle,
                f"it failed a gate of {rollout.id}: {reason}",
                rollout.id,
            )
            rollout.log("bundle_banned", bundle=row.bundle)
        if row.purpose is Purpose.TRIAL:
            record_conclusion(rollout, f"{row.bundle} was banned, since it failed: {reason}")


def stop(rollout: RolloutRecord, pause: Pause) -> None:
    """Pause the rollout, or begin its rollback if a gate failed and the policy asks for that."""
    cause, reason = pause.cause, pause.reason
    if cause is PauseCause.BUDGET:
        reason += explain_delay(rollout) if pause.blames_bundle else explain_site_delay(rollout)
    if cause.has_evidence and not pause.blames_bundle:
        rollout.log("gate", wave=rollout.row.wave, verdict=Answer.INCONCLUSIVE, reason=reason)
    elif pause.blames_bundle:
        fail(rollout, reason)
        if rollout.policy.on_failure == "rollback":
            try:
                goals_for(rollout, None)
                return transitions.abort(
                    rollout, f"rollback, since {reason}", None, then_roll_back=True
                )
            except InputError as error:
                reason += f". {error}"
    return transitions.pause(rollout, cause, reason)


def finish(rollout: RolloutRecord, state: RolloutState) -> None:
    """End the rollout with its final state and reason. A passing canary run promotes its bundle."""
    row, pods = rollout.row, rollout.pods()
    not_upgraded = [pod.pod for pod in pods if pod.step is not PodStep.UPGRADED]
    switches = [each.switch for each in switches_of(rollout) if each.step is not PodStep.UPGRADED]
    left_over = {"pod": not_upgraded, "switch": switches}
    not_upgraded = not_upgraded + switches
    if state is RolloutState.ABORTED:
        row.reason = rollout.abort_reason()
        state = RolloutState.ROLLED_BACK if row.rolling_back else state
    elif row.purpose is Purpose.ROLLBACK:
        state = RolloutState.ROLLED_BACK
        row.reason = f"not fully rolled back: {some(not_upgraded)}" if not_upgraded else ""
    elif state is RolloutState.PARTIAL or switches:
        state, plurals = RolloutState.PARTIAL, {"switch": "switches"}
        counts = (count(len(each), n, plurals.get(n)) for n, each in left_over.items() if each)
        row.reason = f"{' and '.join(counts)} not fully upgraded"
    if state is RolloutState.ROLLED_BACK:
        undone = RolloutRecord(rollout.session, row.undoes or rollout.id).row.bundle
        if left := still_on(rollout.session, undone):
            row.reason = "; ".join(filter(None, (row.reason, f"{undone} is still on {some(left)}")))
    if catalogue(rollout.session).bundles[row.bundle].is_fix:
        find_baselines(rollout.session, [pod.pod for pod in pods])  # it has just read them
    if row.purpose is Purpose.TRIAL:
        conclude_canary_run(rollout, state)
    transitions.end(rollout, state)
