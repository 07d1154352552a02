"""What a pod's devices add up to, and what that does to its step, its baseline and its holds."""

from dataclasses import dataclass
from enum import Enum, auto

from sqlalchemy.orm import Session

from rollout.inventory.holds import NodesByLabel, by_label, holds_on, note_holds
from rollout.inventory.journal import Entry, Shift, dump, end_shift, fenced_run
from rollout.inventory.run import Run
from rollout.inventory.tables import PodRow, RolloutPodRow
from rollout.model.progress import DeviceStep, Tally
from rollout.model.states import HoldPurpose, PodStep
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


def conclude(session: Session, shift: Shift, failure: str | None) -> Conclusion:
    """`failure` is why the work stopped short, where no device is to blame."""
    step = Run(session, shift.rollout).pod(shift.pod).step
    if failure and step is PodStep.FINISHING:
        for progress in shift.progress.values():
            if progress.step < DeviceStep.VERIFIED:
                progress.error = progress.error or failure
    tally = Tally(shift.platform, shift.progress.values())
    holds = holds_on(session, shift.pod)
    nodes = {d.node: shift.progress[d.name] for d in shift.devices if d.node}
    reason = _why(shift, tally) if tally.doomed else failure or ""

    if step is PodStep.FINISHING or tally.reached(DeviceStep.VERIFIED):
        ours = (HoldPurpose.WORK, HoldPurpose.UNSOUND)
        held = [hold for hold in holds.values() if hold.purpose in ours]
        sound = [
            h for h in held if (p := nodes[h.node]).step is DeviceStep.VERIFIED and not p.error
        ]
        inherited = by_label(hold for hold in sound if hold.label != shift.holder)
        unsound = [node for node, progress in nodes.items() if progress.error]
        return Conclusion(Verdict.BACK, "", [hold.node for hold in sound], unsound, inherited)
    if step is PodStep.PREPARING and not reason:
        return Conclusion(Verdict.READY, "", [], [], {})
    if any(progress.touched for progress in tally.devices):
        return Conclusion(Verdict.QUARANTINED, reason, [], list(nodes), {})
    ours_for_work = [node for node, hold in holds.items() if hold.purpose is HoldPurpose.WORK]
    return Conclusion(Verdict.UNCHANGED, reason, ours_for_work, [], {})


def note_unsound(session: Session, shift: Shift, conclusion: Conclusion) -> NodesByLabel:
    return note_holds(
        fenced_run(session, shift), shift.pod, conclusion.unsound, HoldPurpose.UNSOUND
    )


def _why(shift: Shift, tally: Tally) -> str:
    failed = {name: p for name, p in shift.progress.items() if p.error}
    for name, progress in failed.items():
        if any(progress is switch for switch in tally.switches):
            return f"switch {name}: {progress.error}"
    name, first = next(iter(failed.items()))
    spare = len(tally.trays) - shift.platform.least_good_trays
    return f"{count(len(failed), 'tray')} failed, and it can spare {spare}. {name}: {first.error}"


def record_conclusion(
    session: Session, shift: Shift, conclusion: Conclusion
) -> tuple[str, PodStep]:
    """Called once the scheduler agrees. Returns a summary and the pod's new step."""
    run = fenced_run(session, shift)
    result, pod = run.pod(shift.pod), session.get_one(PodRow, shift.pod)
    tally = Tally(shift.platform, shift.progress.values())
    note_holds(run, shift.pod, conclusion.sound, HoldPurpose.RESERVED)
    result.usable_after = tally.good_trays >= shift.platform.trays_needed
    result.attempted_devices = sum(p.attempted for p in tally.devices)
    result.failed_devices = sum(p.attempted and p.error is not None for p in tally.devices)
    was_out = result.step is PodStep.OUT
    if was_out:
        result.back_at = run.now

    match conclusion.verdict:
        case Verdict.READY:
            result.staged = any(p.staged for p in tally.devices)
            run.step(result, PodStep.READY)
            run.log("pod_staged" if result.staged else "pod_checked", pod=shift.pod)
            summary = "ready for its turn"
        case Verdict.BACK:
            pod.baseline, pod.quarantined_by = run.row.bundle, None
            if was_out:
                run.log("pod_back", pod=shift.pod)
            summary = _come_back(run, result, shift, tally)
        case Verdict.UNCHANGED:
            if was_out:
                run.log("pod_back", pod=shift.pod, unchanged=True)
            run.step(result, PodStep.BLOCKED, conclusion.reason)
            run.log("pod_blocked", pod=shift.pod, reason=conclusion.reason)
            summary = f"blocked, with nothing changed: {conclusion.reason}"
        case Verdict.QUARANTINED:
            pod.quarantined_by = run.id
            run.step(result, PodStep.QUARANTINED, conclusion.reason)
            run.log("pod_quarantined", pod=shift.pod, reason=conclusion.reason)
            summary = f"quarantined: {conclusion.reason}"
    end_shift(session, shift, Entry(progress=dump(shift.progress)), summary)
    return summary, result.step


def _come_back(run: Run, result: RolloutPodRow, shift: Shift, tally: Tally) -> str:
    if tally.unfinished:
        if result.step is not PodStep.FINISHING:
            run.step(result, PodStep.FINISHING)
        return f"back in service, with {count(tally.unfinished, 'late tray')} still held"
    for name, progress in shift.progress.items():
        if progress.error:
            run.log("device_left_behind", pod=shift.pod, device=name, reason=progress.error)
    left = f"{count(tally.failed, 'tray')} left behind" if tally.failed else None
    run.step(result, PodStep.DEGRADED if left else PodStep.UPGRADED, left)
    run.log(f"pod_{result.step}", pod=shift.pod)
    return f"degraded: {left}" if left else "upgraded"
