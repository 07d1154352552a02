"""Explain where the time of late pods went."""

from collections import Counter
from statistics import fmean

from sqlalchemy import select

from rollout.control.execution.journal import load_progress
from rollout.control.state.binding import profiles_of
from rollout.control.state.rollout import RolloutRecord
from rollout.db.tables import PhaseResultRow, PodRow, RolloutPodRow
from rollout.model.jobs import CHECKPOINT_SECONDS
from rollout.model.platform import Platform
from rollout.model.progress import DeviceStep
from rollout.model.states import Phase, PodStep
from rollout.model.text import some

_ENDS_AT = {
    Phase.FLASH: DeviceStep.ARMED,
    Phase.ACTIVATE: DeviceStep.ACTIVATED,
    Phase.VERIFY: DeviceStep.VERIFIED,
}
# Each pod searched costs a query, and only the three slowest devices are named.
_MOST_PODS_SEARCHED = 20


def explain_delay(rollout: RolloutRecord) -> str:
    """Return a sentence to add to the reason for a budget pause, or "" if there is none.

    It names the platform and phase that ran furthest over the profile's times, and the devices that
    the pods waited for.
    """
    late = [pod for pod in rollout.pods() if _is_late(rollout, pod)]
    platforms = profiles_of(rollout.session, rollout.id)
    excess: Counter[tuple[str, Phase]] = Counter()
    spans: dict[tuple[str, Phase], list[tuple[float, float, PhaseResultRow]]] = {}
    for pod in late:
        platform = platforms[rollout.session.get_one(PodRow, pod.pod).platform]
        phases = select(PhaseResultRow).filter_by(rollout=rollout.id, pod=pod.pod)
        for phase in rollout.session.scalars(phases.where(PhaseResultRow.started_at >= pod.out_at)):
            if (usual := _usual_seconds(platform, phase.phase, pod.staged)) is not None:
                took = rollout.clock.between(phase.started_at, phase.ended_at or rollout.now)
                excess[platform.name, phase.phase] += round(took - usual)
                spans.setdefault((platform.name, phase.phase), []).append((took, usual, phase))
    if not excess:
        return ""
    (name, worst), _ = excess.most_common(1)[0]
    slowest = sorted(spans[name, worst], key=lambda span: -span[0])
    took, usual = fmean(s[0] for s in slowest) / 60, fmean(s[1] for s in slowest) / 60
    devices = _waited_for(rollout, [span[2] for span in slowest[:_MOST_PODS_SEARCHED]])
    return (
        f". The time went to the {worst} phase on {name}: {took:.0f} min a pod, where "
        f"{usual:.0f} is usual" + (f", waiting for {some(devices, 3)}" if devices else "")
    )


def explain_site_delay(rollout: RolloutRecord) -> str:
    """Return a sentence to add to the reason for a budget pause that the firmware didn't cause."""
    began = min(
        (pod.out_at for pod in rollout.pods() if pod.out_at and _is_late(rollout, pod)),
        default=rollout.now,
    )
    faults = [
        e["reason"] for e in rollout.events("site_fault", "stalled") if e["t"] >= rollout.t(began)
    ]
    not_banned = ". The firmware's own time does not explain that, so the bundle is not banned"
    return f"{not_banned}. Meanwhile {faults[-1]}" if faults else not_banned


def _is_late(rollout: RolloutRecord, pod: RolloutPodRow) -> bool:
    if pod.out_at is None or pod.accepted or pod.lateness_accepted or pod.excused:
        return False
    took = rollout.clock.between(pod.out_at, pod.back_at or rollout.now)
    return pod.step is PodStep.QUARANTINED or took > rollout.policy.budget.p90


def _usual_seconds(platform: Platform, phase: Phase, staged: bool) -> float | None:
    times = platform.times
    return {
        Phase.DRAIN: CHECKPOINT_SECONDS,
        Phase.FLASH: times.arm if staged else times.tray_write,
        Phase.ACTIVATE: times.power_off + times.aux_cycle + times.host_boot,
        Phase.VERIFY: times.verify,
    }.get(phase)


def _waited_for(rollout: RolloutRecord, phases: list[PhaseResultRow]) -> list[str]:
    """Return the three devices that these phases waited longest for, slowest first.

    A late tray is left out if its pod went on without it, because it cost the pod no time.
    """
    waits = []
    for phase in phases:
        step, ended = _ENDS_AT.get(phase.phase), (phase.ended_at or rollout.now).timestamp()
        is_quarantined = rollout.pod(phase.pod).step is PodStep.QUARANTINED
        for name, progress in (
            load_progress(rollout.session, rollout.id, phase.pod).items() if step else ()
        ):
            reached = progress.reached_at.get(step or DeviceStep.NEW)
            is_awaited = is_quarantined if progress.error else phase.ended_at is None
            if (reached is None and is_awaited and progress.attempted) or (
                reached and reached <= ended
            ):
                # Trays wait for their switches, so among unfinished devices a switch sorts first.
                waited = rollout.clock.to_simulated(
                    (reached or ended) - phase.started_at.timestamp()
                )
                waits.append((waited, progress.kind, name))
    return [
        f"{name} ({waited / 60:.0f} min)" for waited, _, name in sorted(waits, reverse=True)[:3]
    ]
