"""What a pod's devices add up to, and what that does to its step, its baseline and its holds."""

from collections import Counter
from dataclasses import dataclass
from enum import Enum, auto

from sqlalchemy import func, select, update
from sqlalchemy.orm import Session

from rollout.control.execution.journal import Entry, Shift, end_shift, fenced_run
from rollout.control.state.holds import NodesByLabel, by_label, holds_on, note_holds
from rollout.control.state.rollout import Run, live_runs
from rollout.db.tables import DeviceResultRow, DeviceRow, PodRow, RolloutPodRow
from rollout.inventory.bundles import adopt, catalogue, restore, set_layers
from rollout.model.jobs import is_our_label
from rollout.model.platform import Kind
from rollout.model.progress import DeviceStep, Tally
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


def note_drain(session: Session, shift: Shift) -> NodesByLabel:
    nodes = [device.node for device in shift.devices if device.node]
    return note_holds(fenced_run(session, shift), shift.pod, nodes, HoldPurpose.WORK)


def note_drained(session: Session, shift: Shift, entry: Entry, summary: str) -> None:
    end_shift(session, shift, entry, summary)
    nodes = {device.node for device in shift.devices if shift.mode is not Mode.LIVE}
    for hold in holds_on(session, shift.pod).values():
        hold.drained |= hold.node in nodes


def conclude(session: Session, shift: Shift, failure: str | None) -> Conclusion:
    """`failure` is why the work stopped short, where no device is to blame."""
    tally = shift.tally()
    reason = _why(shift, tally) if tally.doomed else failure or ""
    if shift.step is PodStep.PREPARING and not (reason or tally.passed):
        return Conclusion(Verdict.READY, "", [], [], {})
    # Neither of these can take the rest of the pod out of service, whatever becomes of its trays.
    stays_in_service = shift.step is PodStep.FINISHING or shift.mode is Mode.REPAIR
    if stays_in_service and reason:
        for progress in tally.devices:
            if progress.step < DeviceStep.VERIFIED or not tally.pod.cleared:
                progress.error = progress.error or reason
    holds = holds_on(session, shift.pod)
    nodes = {d.node: shift.progress[d.name] for d in shift.devices if d.node}
    for_work = [node for node in nodes if node in holds and holds[node].purpose is HoldPurpose.WORK]

    if stays_in_service or tally.passed:
        # A tray that only missed a controller's fix is as fit to train as it was.
        unsound = [n for n, p in nodes.items() if p.error and (p.touched or not shift.keeps_power)]
        mended = [
            node
            for node, p in nodes.items()
            if node in holds and holds[node].purpose is HoldPurpose.UNSOUND and not p.error
        ]
        sound = [
            node
            for node in for_work + mended
            if node not in unsound
            and (nodes[node].error or nodes[node].step is DeviceStep.VERIFIED)
        ]
        inherited = by_label(holds[node] for node in sound if holds[node].label != shift.holder)
        return Conclusion(Verdict.BACK, "", sound, unsound, inherited)
    if tally.pod.hooked or any(progress.touched for progress in tally.trays + tally.switches):
        return Conclusion(Verdict.QUARANTINED, reason, [], list(nodes), {})
    return Conclusion(Verdict.UNCHANGED, reason, for_work, [], {})


def note_unsound(session: Session, shift: Shift, conclusion: Conclusion) -> NodesByLabel:
    return note_holds(
        fenced_run(session, shift), shift.pod, conclusion.unsound, HoldPurpose.UNSOUND
    )


def _why(shift: Shift, tally: Tally) -> str:
    if tally.pod.error:
        return tally.pod.error
    failed = {name: p for name, p in shift.progress.items() if p.error and p.kind is not Kind.POWER}
    for name, progress in failed.items():
        if progress.kind is Kind.SWITCH:
            return f"switch {name}: {progress.error}"
    name, first = next(iter(failed.items()))
    spare = len(tally.trays) - tally.least_good_trays
    return f"{count(len(failed), 'tray')} failed, and it can spare {spare}. {name}: {first.error}"


def record_conclusion(
    session: Session, shift: Shift, conclusion: Conclusion
) -> tuple[str, PodStep]:
    """Called once the scheduler agrees. Returns a summary and the pod's new step."""
    run = fenced_run(session, shift)
    result, pod = run.pod(shift.pod), session.get_one(PodRow, shift.pod)
    tally = shift.tally()
    note_holds(run, shift.pod, conclusion.sound, HoldPurpose.RESERVED)
    for hold in holds_on(session, shift.pod).values() if shift.repairs else ():
        if hold.node in conclusion.unsound and not is_our_label(hold.label):
            hold.label = shift.holder  # a take-over that failed lapses: their hold is theirs again
    result.usable_after = tally.good_trays >= shift.platform.trays_needed
    result.attempted_devices = sum(p.attempted for p in tally.devices)
    result.failed_devices = sum(p.attempted and p.error is not None for p in tally.devices)
    was_out = result.step is PodStep.OUT
    if was_out or result.step is PodStep.PATCHING:
        result.back_at = run.now

    match conclusion.verdict:
        case Verdict.READY:
            result.staged = any(p.staged for p in tally.devices)
            run.step(result, PodStep.READY)
            run.log("pod_staged" if result.staged else "pod_checked", pod=shift.pod)
            summary = "ready for its turn"
        case Verdict.BACK:
            _note_in_service(session, shift, pod)
            _log_return(run, shift, was_out)
            summary = _come_back(run, result, shift, tally)
            if run.row.purpose is Purpose.MEND:
                _tell_other_rollouts(run, shift, pod)
        case Verdict.UNCHANGED:
            if was_out:
                run.log("pod_back", pod=shift.pod, unchanged=True)
            run.step(result, PodStep.BLOCKED, conclusion.reason)
            run.log("pod_blocked", pod=shift.pod, reason=conclusion.reason)
            summary = f"blocked, with nothing changed: {conclusion.reason}"
        case Verdict.QUARANTINED:
            pod.quarantined_by = run.id
            _keep_a_partial_fix(session, shift, pod)
            run.step(result, PodStep.QUARANTINED, conclusion.reason)
            run.log("pod_quarantined", pod=shift.pod, reason=conclusion.reason)
            summary = f"quarantined: {conclusion.reason}"
    if result.skip_asked and result.step in (PodStep.READY, PodStep.BLOCKED):
        run.step(result, PodStep.SKIPPED, result.skip_asked)
        run.log("pod_skipped", pod=shift.pod, reason=result.skip_asked)
    end_shift(session, shift, Entry().add_progress(shift, shift.progress), summary)
    return summary, result.step


def _keep_a_partial_fix(session: Session, shift: Shift, pod: PodRow) -> None:
    """Some of its devices have the fix, which an earlier bundle must not undo."""
    known = catalogue(session)
    has_landed = any(p.writes and p.step is DeviceStep.VERIFIED for p in shift.progress.values())
    if has_landed and known.bundles[shift.bundle].is_fix:
        set_layers(session, pod, known.layers_after(shift.bundle, pod.layers, shift.platform))


def _log_return(run: Run, shift: Shift, was_out: bool) -> None:
    verified = {
        name: progress.kind
        for name, progress in shift.progress.items()
        if progress.step is DeviceStep.VERIFIED and not progress.error
    }
    run.log("devices_verified", pod=shift.pod, devices=list(verified))
    if was_out:
        kinds = Counter(verified.values())
        run.log("pod_back", pod=shift.pod, trays=kinds[Kind.COMPUTE], switches=kinds[Kind.SWITCH])


def _note_in_service(session: Session, shift: Shift, pod: PodRow) -> None:
    if not shift.goal:
        adopt(session, pod, shift.bundle, catalogue(session), shift.platform)
    elif shift.goal != pod.layers:
        restore(session, pod, shift.goal, catalogue(session))
    pod.quarantined_by = pod.handed_off = None
    checked = [
        {"name": name, "has_faults": bool(progress.earlier_faults)}
        for name, progress in shift.progress.items()
        if progress.drained and progress.step is DeviceStep.VERIFIED
    ]
    if checked:
        session.execute(update(DeviceRow), checked)


def _tell_other_rollouts(run: Run, shift: Shift, pod: PodRow) -> None:
    """One that is still under way has given this pod up, and may now count it as done."""
    mended = [n for n, p in shift.progress.items() if p.step is DeviceStep.VERIFIED and not p.error]
    for other in live_runs(run.session):
        row = run.session.get(RolloutPodRow, (other.id, pod.name))
        if other.id == run.id or not row or row.step not in (PodStep.QUARANTINED, PodStep.DEGRADED):
            continue
        its = (DeviceResultRow.rollout == other.id) & (DeviceResultRow.pod == pod.name)
        cleared = update(DeviceResultRow).where(its, DeviceResultRow.device.in_(mended))
        run.session.execute(cleared.values(error=None))
        other.log("devices_verified", pod=pod.name, devices=mended)
        failing = select(func.count()).where(its, DeviceResultRow.error.is_not(None))
        step = PodStep.DEGRADED if run.session.scalar(failing) else PodStep.UPGRADED
        if row.step is PodStep.QUARANTINED and other.row.bundle not in pod.layers:
            step = PodStep.SKIPPED
        if step is not row.step:
            row.accepted = True
            other.step(row, step, f"mended by {run.id}")
            other.log("pod_mended", pod=pod.name, by=run.id, state=step)


def _come_back(run: Run, result: RolloutPodRow, shift: Shift, tally: Tally) -> str:
    if tally.unfinished:
        if result.step is not PodStep.FINISHING:
            run.step(result, PodStep.FINISHING)
        return f"back in service, with {count(tally.unfinished, 'late tray')} still held"
    for name, progress in shift.progress.items():
        if progress.error:
            run.log("device_left_behind", pod=shift.pod, device=name, reason=progress.error)
    left = f"{count(tally.failed, 'device')} left behind" if tally.failed else None
    run.step(result, PodStep.DEGRADED if left else PodStep.UPGRADED, left)
    run.log(f"pod_{result.step}", pod=shift.pod)
    return f"degraded: {left}" if left else "upgraded"
