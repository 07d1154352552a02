"""Judge a pod from its devices' results, and update its step, its baseline and its holds."""

from collections import Counter
from dataclasses import dataclass
from enum import Enum, auto

from sqlalchemy import func, select, update
from sqlalchemy.orm import Session

from rollout.control.execution.journal import (
    JournalBatch,
    PhaseAttempt,
    end_attempt,
    fenced_rollout,
)
from rollout.control.state.holds import NodesByLabel, by_label, holds_on, record_holds
from rollout.control.state.rollout import RolloutRecord, live_rollouts
from rollout.db.tables import DeviceResultRow, DeviceRow, PodRow, RolloutPodRow
from rollout.inventory.bundles import adopt, catalogue, restore, set_layers
from rollout.model.jobs import is_our_label
from rollout.model.platform import Kind
from rollout.model.progress import DeviceStep, ProgressSummary
from rollout.model.states import BEING_CHECKED, Cause, HoldPurpose, Mode, PodStep, Purpose
from rollout.model.text import count


class Verdict(Enum):
    """A verdict says what happens to a pod when it is released."""

    READY = auto()  # checked, and waiting for its turn
    BACK = auto()  # enough of it is verified on the bundle
    UNCHANGED = auto()  # it can't be upgraded, and is as we found it
    QUARANTINED = auto()


@dataclass
class Conclusion:
    """A conclusion holds a pod's verdict, and says which of its nodes stay held."""

    verdict: Verdict
    reason: str
    healthy: list[str]  # nodes that we hold, and may now give back
    unhealthy: list[str]
    inherited: NodesByLabel  # the healthy nodes that are held under an earlier rollout's label
    cause: Cause | None = None  # of a quarantine or a block


def record_drain(session: Session, attempt: PhaseAttempt) -> NodesByLabel:
    """Record holds on the pod's nodes, and return the holds to ask the scheduler for."""
    nodes = [device.node for device in attempt.devices if device.node]
    return record_holds(fenced_rollout(session, attempt), attempt.pod, nodes, HoldPurpose.WORK)


def record_drained(
    session: Session, attempt: PhaseAttempt, batch: JournalBatch, summary: str
) -> None:
    """End the drain phase, and mark the held nodes as drained unless jobs keep running on them."""
    end_attempt(session, attempt, batch, summary)
    nodes = {device.node for device in attempt.devices if attempt.mode is not Mode.LIVE}
    for hold in holds_on(session, attempt.pod).values():
        hold.drained |= hold.node in nodes


def conclude(session: Session, attempt: PhaseAttempt, failure: str | None) -> Conclusion:
    """Decide the pod's verdict, and which of its nodes are healthy. Nothing is written to SQL.

    `failure` says why the work stopped early, when no device is at fault.
    """
    overall = attempt.summary()
    reason = _failure_reason(attempt, overall) if overall.has_failed else failure or ""
    cause = overall.cause if overall.has_failed else Cause.SITE
    if attempt.step in BEING_CHECKED and not (reason or overall.passed):
        return Conclusion(Verdict.READY, "", [], [], {})
    # A late tray or a single-tray repair never takes the rest of the pod out of service.
    stays_in_service = attempt.step is PodStep.FINISHING or attempt.mode is Mode.REPAIR
    if stays_in_service and reason:
        for progress in overall.devices:
            if progress.step < DeviceStep.VERIFIED or not overall.pod.cleared:
                progress.fail(reason, cause)
    holds = holds_on(session, attempt.pod)
    nodes = {d.node: attempt.progress[d.name] for d in attempt.devices if d.node}
    for_work = [node for node in nodes if node in holds and holds[node].purpose is HoldPurpose.WORK]

    if stays_in_service or overall.passed:
        # A tray that only missed a controller's fix can still run jobs, as it did before.
        unhealthy = [
            n for n, p in nodes.items() if p.error and (p.touched or not attempt.keeps_power)
        ]
        fixed = [
            node
            for node, p in nodes.items()
            if node in holds and holds[node].purpose is HoldPurpose.UNHEALTHY and not p.error
            if not attempt.keeps_power  # a fix doesn't verify the rest of a tray
        ]
        healthy = [
            node
            for node in for_work + fixed
            if node not in unhealthy
            and (nodes[node].error or nodes[node].step is DeviceStep.VERIFIED)
        ]
        inherited = by_label(holds[node] for node in healthy if holds[node].label != attempt.holder)
        return Conclusion(Verdict.BACK, "", healthy, unhealthy, inherited)
    if overall.pod.hooked or any(progress.touched for progress in overall.trays + overall.switches):
        return Conclusion(Verdict.QUARANTINED, reason, [], list(nodes), {}, cause)
    return Conclusion(Verdict.UNCHANGED, reason, for_work, [], {}, cause)


def record_unhealthy(
    session: Session, attempt: PhaseAttempt, conclusion: Conclusion
) -> NodesByLabel:
    """Record holds on the unhealthy nodes, and return the holds to ask the scheduler for."""
    return record_holds(
        fenced_rollout(session, attempt), attempt.pod, conclusion.unhealthy, HoldPurpose.UNHEALTHY
    )


def _failure_reason(attempt: PhaseAttempt, overall: ProgressSummary) -> str:
    if overall.pod.error:
        return overall.pod.error
    failed = {
        name: p for name, p in attempt.progress.items() if p.error and p.kind is not Kind.POWER
    }
    for name, progress in failed.items():
        if progress.kind is Kind.SWITCH:
            return f"switch {name}: {progress.error}"
    name, first = next(iter(failed.items()))
    spare = len(overall.trays) - overall.least_good_trays
    return f"{count(len(failed), 'tray')} failed, and it can spare {spare}. {name}: {first.error}"


def record_conclusion(
    session: Session, attempt: PhaseAttempt, conclusion: Conclusion
) -> tuple[str, PodStep]:
    """Store the pod's verdict, and return a summary and the pod's new step.

    Call this only after the scheduler has accepted the matching holds.
    """
    rollout = fenced_rollout(session, attempt)
    result, pod = rollout.pod(attempt.pod), session.get_one(PodRow, attempt.pod)
    overall = attempt.summary()
    record_holds(rollout, attempt.pod, conclusion.healthy, HoldPurpose.RESERVED)
    for hold in holds_on(session, attempt.pod).values() if attempt.repairs else ():
        if hold.node in conclusion.unhealthy and not is_our_label(hold.label):
            # The take-over failed, so the other holder's label no longer counts as ours.
            hold.label = attempt.holder
    result.usable_after = overall.good_trays >= attempt.platform.trays_needed
    # Only the firmware's failures are evidence against the bundle.
    judged = [p for p in overall.devices if p.attempted and p.blame in (None, Cause.FIRMWARE)]
    result.attempted_devices = len(judged)
    result.failed_devices = sum(p.error is not None for p in judged)
    result.site_failures = sum(p.attempted and p.blame is Cause.SITE for p in overall.devices)
    result.cause = conclusion.cause
    was_out = result.step is PodStep.OUT
    if was_out or result.step is PodStep.PATCHING:
        result.back_at = rollout.now

    match conclusion.verdict:
        case Verdict.READY if result.step is PodStep.RECHECKING:
            result.rechecked_at = rollout.now
            rollout.step(result, PodStep.READY)
            rollout.log("pod_rechecked", pod=attempt.pod, usable=result.usable_after)
            summary = "checked once more"
        case Verdict.READY:
            result.staged = any(p.staged for p in overall.devices)
            rollout.step(result, PodStep.READY)
            rollout.log("pod_staged" if result.staged else "pod_checked", pod=attempt.pod)
            summary = "ready for its turn"
        case Verdict.BACK:
            _record_in_service(session, attempt, pod)
            _log_return(rollout, attempt, was_out)
            summary = _step_after_return(rollout, result, attempt, overall)
            if rollout.row.purpose in (Purpose.FIX, Purpose.RECOVERY):
                _update_other_rollouts(rollout, attempt, pod)
        case Verdict.UNCHANGED:
            if was_out:
                rollout.log("pod_back", pod=attempt.pod, unchanged=True)
            rollout.step(result, PodStep.BLOCKED, conclusion.reason)
            rollout.log("pod_blocked", pod=attempt.pod, reason=conclusion.reason)
            summary = f"blocked, with nothing changed: {conclusion.reason}"
        case Verdict.QUARANTINED:
            pod.quarantined_by = rollout.id
            _keep_a_partial_fix(session, attempt, pod)
            rollout.step(result, PodStep.QUARANTINED, conclusion.reason)
            rollout.log(
                "pod_quarantined", pod=attempt.pod, reason=conclusion.reason, cause=result.cause
            )
            summary = f"quarantined: {conclusion.reason}"
    if result.skip_asked and result.step in (PodStep.READY, PodStep.BLOCKED):
        rollout.step(result, PodStep.SKIPPED, result.skip_asked)
        rollout.log("pod_skipped", pod=attempt.pod, reason=result.skip_asked)
    end_attempt(session, attempt, JournalBatch().add_progress(attempt, attempt.progress), summary)
    return summary, result.step


def _keep_a_partial_fix(session: Session, attempt: PhaseAttempt, pod: PodRow) -> None:
    """Add a fix to the pod's layers if some devices have it, so no earlier bundle undoes it."""
    known = catalogue(session)
    is_applied = any(p.writes and p.step is DeviceStep.VERIFIED for p in attempt.progress.values())
    if is_applied and known.bundles[attempt.bundle].is_fix:
        set_layers(session, pod, known.layers_after(attempt.bundle, pod.layers, attempt.platform))


def _log_return(rollout: RolloutRecord, attempt: PhaseAttempt, was_out: bool) -> None:
    verified = {
        name: progress.kind
        for name, progress in attempt.progress.items()
        if progress.step is DeviceStep.VERIFIED and not progress.error
    }
    rollout.log("devices_verified", pod=attempt.pod, devices=list(verified))
    if was_out:
        kinds = Counter(verified.values())
        rollout.log(
            "pod_back", pod=attempt.pod, trays=kinds[Kind.COMPUTE], switches=kinds[Kind.SWITCH]
        )


def _record_in_service(session: Session, attempt: PhaseAttempt, pod: PodRow) -> None:
    """Update the pod's baseline, clear its quarantine, and record which devices have had faults."""
    if not (attempt.goal or attempt.is_partial or attempt.only_for_leaves):
        adopt(session, pod, attempt.bundle, catalogue(session), attempt.platform)
    elif attempt.goal and attempt.goal != pod.layers:
        restore(session, pod, attempt.goal, catalogue(session))
    pod.quarantined_by = pod.handed_off = None
    checked = [
        {"name": name, "has_faults": bool(progress.earlier_faults)}
        for name, progress in attempt.progress.items()
        if progress.drained and progress.step is DeviceStep.VERIFIED
    ]
    if checked:
        session.execute(update(DeviceRow), checked)
    verified = [n for n, p in attempt.progress.items() if p.step is DeviceStep.VERIFIED]
    if not attempt.keeps_power:
        replacements = DeviceRow.name.in_(verified) & DeviceRow.replaced_at.is_not(None)
        session.execute(update(DeviceRow).where(replacements).values(replaced_at=None))


def _update_other_rollouts(rollout: RolloutRecord, attempt: PhaseAttempt, pod: PodRow) -> None:
    """Let any live rollout that gave up on this pod count it as done, now that it is fixed."""
    fixed = [
        n for n, p in attempt.progress.items() if p.step is DeviceStep.VERIFIED and not p.error
    ]
    for other in live_rollouts(rollout.session):
        row = rollout.session.get(RolloutPodRow, (other.id, pod.name))
        if (
            other.id == rollout.id
            or not row
            or row.step not in (PodStep.QUARANTINED, PodStep.DEGRADED)
        ):
            continue
        its_devices = (DeviceResultRow.rollout == other.id) & (DeviceResultRow.pod == pod.name)
        cleared = update(DeviceResultRow).where(its_devices, DeviceResultRow.device.in_(fixed))
        rollout.session.execute(cleared.values(error=None, cause=None))
        other.log("devices_verified", pod=pod.name, devices=fixed)
        failing = select(func.count()).where(its_devices, DeviceResultRow.error.is_not(None))
        step = PodStep.DEGRADED if rollout.session.scalar(failing) else PodStep.UPGRADED
        if row.step is PodStep.QUARANTINED and other.row.bundle not in pod.layers:
            step = PodStep.SKIPPED
        if step is not row.step:
            row.accepted = True
            other.step(row, step, f"fixed by {rollout.id}")
            other.log("pod_mended", pod=pod.name, by=rollout.id, state=step)


def _step_after_return(
    rollout: RolloutRecord, result: RolloutPodRow, attempt: PhaseAttempt, overall: ProgressSummary
) -> str:
    """Set the step of a pod that is back in service, and return a summary."""
    if overall.unfinished:
        if result.step is not PodStep.FINISHING:
            rollout.step(result, PodStep.FINISHING)
        return f"back in service, with {count(overall.unfinished, 'late tray')} still held"
    for name, progress in attempt.progress.items():
        if progress.error:
            rollout.log("device_left_behind", pod=attempt.pod, device=name, reason=progress.error)
    left = f"{count(overall.failed, 'device')} left behind" if overall.failed else None
    rollout.step(result, PodStep.DEGRADED if left else PodStep.UPGRADED, left)
    rollout.log(f"pod_{result.step}", pod=attempt.pod)
    return f"degraded: {left}" if left else "upgraded"
