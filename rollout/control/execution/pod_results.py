"""What a pod's devices add up to, and what that does to its step, its baseline and its holds."""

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
from rollout.model.states import HoldPurpose, Mode, PodStep, Purpose
from rollout.model.text import count


class Verdict(Enum):
    READY = auto()  # checked, and waiting for its turn
    BACK = auto()  # enough of it is verified on the bundle
    UNCHANGED = auto()  # it can't be upgraded, and is as we found it
    QUARANTINED = auto()


@dataclass
class Conclusion:
    verdict: Verdict
    reason: str
    sound: list[str]  # nodes that we hold, and may now give back
    unsound: list[str]
    inherited: NodesByLabel  # those of the sound that are under an earlier rollout's label


def record_drain(session: Session, attempt: PhaseAttempt) -> NodesByLabel:
    nodes = [device.node for device in attempt.devices if device.node]
    return record_holds(fenced_rollout(session, attempt), attempt.pod, nodes, HoldPurpose.WORK)


def record_drained(
    session: Session, attempt: PhaseAttempt, entry: JournalBatch, summary: str
) -> None:
    end_attempt(session, attempt, entry, summary)
    nodes = {device.node for device in attempt.devices if attempt.mode is not Mode.LIVE}
    for hold in holds_on(session, attempt.pod).values():
        hold.drained |= hold.node in nodes


def conclude(session: Session, attempt: PhaseAttempt, failure: str | None) -> Conclusion:
    """`failure` is why the work stopped short, where no device is to blame."""
    overall = attempt.summary()
    reason = _why(attempt, overall) if overall.has_failed else failure or ""
    if attempt.step is PodStep.PREPARING and not (reason or overall.passed):
        return Conclusion(Verdict.READY, "", [], [], {})
    # Neither of these can take the rest of the pod out of service, whatever becomes of its trays.
    stays_in_service = attempt.step is PodStep.FINISHING or attempt.mode is Mode.REPAIR
    if stays_in_service and reason:
        for progress in overall.devices:
            if progress.step < DeviceStep.VERIFIED or not overall.pod.cleared:
                progress.error = progress.error or reason
    holds = holds_on(session, attempt.pod)
    nodes = {d.node: attempt.progress[d.name] for d in attempt.devices if d.node}
    for_work = [node for node in nodes if node in holds and holds[node].purpose is HoldPurpose.WORK]

    if stays_in_service or overall.passed:
        # A tray that only missed a controller's fix is as fit to train as it was.
        unsound = [
            n for n, p in nodes.items() if p.error and (p.touched or not attempt.keeps_power)
        ]
        mended = [
            node
            for node, p in nodes.items()
            if node in holds and holds[node].purpose is HoldPurpose.UNHEALTHY and not p.error
        ]
        sound = [
            node
            for node in for_work + mended
            if node not in unsound
            and (nodes[node].error or nodes[node].step is DeviceStep.VERIFIED)
        ]
        inherited = by_label(holds[node] for node in sound if holds[node].label != attempt.holder)
        return Conclusion(Verdict.BACK, "", sound, unsound, inherited)
    if overall.pod.hooked or any(progress.touched for progress in overall.trays + overall.switches):
        return Conclusion(Verdict.QUARANTINED, reason, [], list(nodes), {})
    return Conclusion(Verdict.UNCHANGED, reason, for_work, [], {})


def record_unhealthy(
    session: Session, attempt: PhaseAttempt, conclusion: Conclusion
) -> NodesByLabel:
    return record_holds(
        fenced_rollout(session, attempt), attempt.pod, conclusion.unsound, HoldPurpose.UNHEALTHY
    )


def _why(attempt: PhaseAttempt, overall: ProgressSummary) -> str:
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
    """Called once the scheduler agrees. Returns a summary and the pod's new step."""
    rollout = fenced_rollout(session, attempt)
    result, pod = rollout.pod(attempt.pod), session.get_one(PodRow, attempt.pod)
    overall = attempt.summary()
    record_holds(rollout, attempt.pod, conclusion.sound, HoldPurpose.RESERVED)
    for hold in holds_on(session, attempt.pod).values() if attempt.repairs else ():
        if hold.node in conclusion.unsound and not is_our_label(hold.label):
            hold.label = (
                attempt.holder
            )  # a take-over that failed lapses: their hold is theirs again
    result.usable_after = overall.good_trays >= attempt.platform.trays_needed
    result.attempted_devices = sum(p.attempted for p in overall.devices)
    result.failed_devices = sum(p.attempted and p.error is not None for p in overall.devices)
    was_out = result.step is PodStep.OUT
    if was_out or result.step is PodStep.PATCHING:
        result.back_at = rollout.now

    match conclusion.verdict:
        case Verdict.READY:
            result.staged = any(p.staged for p in overall.devices)
            rollout.step(result, PodStep.READY)
            rollout.log("pod_staged" if result.staged else "pod_checked", pod=attempt.pod)
            summary = "ready for its turn"
        case Verdict.BACK:
            _record_in_service(session, attempt, pod)
            _log_return(rollout, attempt, was_out)
            summary = _come_back(rollout, result, attempt, overall)
            if rollout.row.purpose is Purpose.FIX:
                _tell_other_rollouts(rollout, attempt, pod)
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
            rollout.log("pod_quarantined", pod=attempt.pod, reason=conclusion.reason)
            summary = f"quarantined: {conclusion.reason}"
    if result.skip_asked and result.step in (PodStep.READY, PodStep.BLOCKED):
        rollout.step(result, PodStep.SKIPPED, result.skip_asked)
        rollout.log("pod_skipped", pod=attempt.pod, reason=result.skip_asked)
    end_attempt(session, attempt, JournalBatch().add_progress(attempt, attempt.progress), summary)
    return summary, result.step


def _keep_a_partial_fix(session: Session, attempt: PhaseAttempt, pod: PodRow) -> None:
    """Some of its devices have the fix, which an earlier bundle must not undo."""
    known = catalogue(session)
    has_landed = any(p.writes and p.step is DeviceStep.VERIFIED for p in attempt.progress.values())
    if has_landed and known.bundles[attempt.bundle].is_fix:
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
    if not attempt.goal:
        adopt(session, pod, attempt.bundle, catalogue(session), attempt.platform)
    elif attempt.goal != pod.layers:
        restore(session, pod, attempt.goal, catalogue(session))
    pod.quarantined_by = pod.handed_off = None
    checked = [
        {"name": name, "has_faults": bool(progress.earlier_faults)}
        for name, progress in attempt.progress.items()
        if progress.drained and progress.step is DeviceStep.VERIFIED
    ]
    if checked:
        session.execute(update(DeviceRow), checked)


def _tell_other_rollouts(rollout: RolloutRecord, attempt: PhaseAttempt, pod: PodRow) -> None:
    """One that is still under way has given this pod up, and may now count it as done."""
    mended = [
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
        its = (DeviceResultRow.rollout == other.id) & (DeviceResultRow.pod == pod.name)
        cleared = update(DeviceResultRow).where(its, DeviceResultRow.device.in_(mended))
        rollout.session.execute(cleared.values(error=None))
        other.log("devices_verified", pod=pod.name, devices=mended)
        failing = select(func.count()).where(its, DeviceResultRow.error.is_not(None))
        step = PodStep.DEGRADED if rollout.session.scalar(failing) else PodStep.UPGRADED
        if row.step is PodStep.QUARANTINED and other.row.bundle not in pod.layers:
            step = PodStep.SKIPPED
        if step is not row.step:
            row.accepted = True
            other.step(row, step, f"mended by {rollout.id}")
            other.log("pod_mended", pod=pod.name, by=rollout.id, state=step)


def _come_back(
    rollout: RolloutRecord, result: RolloutPodRow, attempt: PhaseAttempt, overall: ProgressSummary
) -> str:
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
