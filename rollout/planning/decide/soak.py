"""Judges a wave at its gate, by the soak, interruptions, probes and approval."""

from rollout.model.policy import Policy
from rollout.model.states import Answer, PauseCause, Purpose
from rollout.model.values import format_duration
from rollout.planning.actions import Soak
from rollout.planning.decide.context import DecisionContext
from rollout.planning.state import FleetState, GateInputs


def soak_of(policy: Policy, purpose: Purpose, waves: int) -> float:
    """Return how long the canary wave soaks.

    If no wave follows it, it soaks only for a scheduled canary, `canary.rule_out` or probes.
    """
    canary = policy.canary
    is_asked = purpose is Purpose.TRIAL or canary.rule_out or canary.probes
    return canary.soak if purpose.judges_its_bundle and (waves > 1 or is_asked) else 0.0


def regression(gate_inputs: GateInputs) -> str | None:
    """Return why interruptions or a probe fail the bundle, or None. Every decision checks it."""
    if gate_inputs.comparison and gate_inputs.comparison.alarm:
        return gate_inputs.comparison.summary
    failed = (p for p in gate_inputs.probes if p.verdict is Answer.FAIL and not p.waived)
    return next((f"the probe {probe.name} failed: {probe.reason}" for probe in failed), None)


def yet_to_rule_out(state: FleetState, policy: Policy) -> int | None:
    """Return the rise in interruptions that the canary must still rule out, or None."""
    wanted, found = policy.canary.rule_out, state.gate_inputs.comparison
    is_canary = state.wave <= min(state.canary_wave, state.waves)
    if not (wanted and is_canary) or state.approved_wave >= state.wave:
        return None
    return None if found and found.ruled_out and found.ruled_out <= wanted else wanted


def clear_gate(context: DecisionContext, has_results: bool, summary: str = "") -> str | None:
    """Return the evidence if the wave passes its gate, or None if it must wait.

    It is called once the wave's pods are within the failure limits and the budget. A wave of
    spines gives its own `summary`.
    """
    state, policy = context.state, context.policy
    evidence = _evidence(context, summary)
    if state.approved_wave >= state.wave:
        return f"{evidence}; approved"
    if has_results and not _is_answered(context):
        return None
    if state.wave in policy.approve_after:
        context.pause(PauseCause.APPROVAL, f"wave {state.wave} waits for approval: {evidence}")
        return None
    return evidence


def _evidence(context: DecisionContext, summary: str) -> str:
    gate_inputs = context.state.gate_inputs
    parts = [summary or context.index.evidence.summary(context.now)]
    parts += [gate_inputs.comparison.summary] if gate_inputs.comparison and not summary else []
    parts += [f"{p.name}: {'waived' if p.waived else p.verdict}" for p in gate_inputs.probes]
    return "; ".join(parts)


def _is_answered(context: DecisionContext) -> bool:
    """Return whether the soak and probes are done. If not, start them or wait for them."""
    state, canary, now = context.state, context.policy.canary, context.now
    waves_left, is_canary = state.waves - state.wave + 1, state.wave == state.canary_wave
    if state.wave > state.waves:
        waves_left = state.last_wave - state.wave + 1
        is_canary = any(plane.is_canary for plane in state.planes if plane.wave == state.wave)
    soak = soak_of(context.policy, state.purpose, waves_left) if is_canary else 0.0
    questions = _open_questions(context)
    if state.soak_until is None:
        if not (soak or questions or canary.probes):
            return True
        context.do(Soak(now + soak))
        return False

    probed_at = state.gate_inputs.probed_at
    is_probed = not canary.probes or (probed_at is not None and probed_at >= state.soak_until)
    if now >= state.soak_until and is_probed and not questions:
        return True
    if canary.probes:
        due = now if probed_at is None else probed_at + canary.probe_every
        due = due if is_probed else min(due, state.soak_until)
        context.decision.wants_probes = now >= due
        context.wake_at(due)
    context.wake_at(state.soak_until)
    if now >= state.soak_until and is_probed:
        context.decision.inconclusive = why = "; ".join(questions)
        gives_up_at = state.soak_until - soak + canary.max_soak
        context.wake_at(gives_up_at)
        if now >= gives_up_at:
            context.pause(
                PauseCause.APPROVAL,
                f"wave {state.wave} waits for approval, since its gate is inconclusive after "
                f"max_soak ({format_duration(canary.max_soak)}): {why}",
            )
    return False


def _open_questions(context: DecisionContext) -> list[str]:
    gate_inputs = context.state.gate_inputs
    questions = [
        f"the probe {probe.name} has no answer: {probe.reason}"
        for probe in gate_inputs.probes
        if probe.verdict is Answer.INCONCLUSIVE
    ]
    if gate_inputs.unreadable:
        questions.append(f"interruptions can't be read: {gate_inputs.unreadable}")
    if ratio := yet_to_rule_out(context.state, context.policy):
        so_far = f" ({gate_inputs.comparison.figures})" if gate_inputs.comparison else ""
        questions.append(f"a {ratio}-fold rise in interruptions is not ruled out yet{so_far}")
    return questions
