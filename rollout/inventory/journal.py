"""A pod's journal: its devices' progress and our intents, fenced by the pod's epoch."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import insert, select, update
from sqlalchemy.orm import Session

from rollout.inventory.bundles import find_bundle
from rollout.inventory.devices import devices_of
from rollout.inventory.firmware import Sighting, record_sightings
from rollout.inventory.holds import holds_on
from rollout.inventory.platforms import stored_platforms
from rollout.inventory.run import Run
from rollout.inventory.tables import DeviceResultRow, IntentRow, PhaseResultRow, PodRow
from rollout.model.bundle import Bundle
from rollout.model.device import Device
from rollout.model.jobs import reserved_label
from rollout.model.platform import Kind, Platform
from rollout.model.policy import Policy
from rollout.model.progress import Progress
from rollout.model.states import HoldPurpose, Phase, PodStep

# Real seconds from journalling an intent to sending it. A successor waits this out.
LEASE_SECONDS = 5.0

_WHILE_PREPARING = {PodStep.PREPARING: {Phase.CHECK, Phase.STAGE, Phase.VERIFY, Phase.RELEASE}}
_WHILE_UPGRADING = {
    PodStep.OUT: {Phase.DRAIN, Phase.FLASH, Phase.ACTIVATE, Phase.VERIFY, Phase.RELEASE},
    PodStep.FINISHING: {Phase.LATE_TRAYS, Phase.RELEASE},
}


class SupersededError(Exception):
    """Another attempt has taken the pod over. Do nothing more."""


class MovedOnError(Exception):
    """The pod is already past this phase."""

    def __init__(self, step: PodStep) -> None:
        super().__init__(f"it was already {step}")
        self.step = step


@dataclass
class Shift:
    """One attempt at one phase of one pod."""

    rollout: str
    pod: str
    phase: Phase
    result_id: int
    epoch: int
    lease_until: datetime | None  # the previous attempt's
    speed: float
    in_service: bool
    policy: Policy
    bundle: Bundle
    platform: Platform
    devices: list[Device]
    progress: dict[str, Progress]
    holder: str
    our_labels: set[str]


@dataclass
class Entry:
    """What has happened since the last write."""

    progress: dict[str, dict[str, Any]] = field(default_factory=dict)
    intents: list[tuple[str, str]] = field(default_factory=list)  # (device, action)
    sightings: list[Sighting] = field(default_factory=list)
    alarm: str | None = None


def take_over(
    session: Session, rollout_id: str, pod_name: str, phase: Phase, going_out: bool = True
) -> Shift:
    """A late retry from the workflow that prepared a pod must not take it from its upgrade."""
    run = Run(session, rollout_id)
    result = run.pod(pod_name)
    if phase not in (_WHILE_UPGRADING if going_out else _WHILE_PREPARING).get(result.step, ()):
        raise MovedOnError(result.step)
    pod = session.get_one(PodRow, pod_name)
    pod.epoch += 1
    result.phase = phase
    this_phase = {"rollout": rollout_id, "pod": pod_name, "phase": phase}
    begun = session.scalar(select(PhaseResultRow).filter_by(**this_phase, ended_at=None))
    if begun is None:
        session.add(begun := PhaseResultRow(**this_phase, started_at=run.now))
        session.flush()

    devices = [d for d in devices_of(session, [pod_name]) if d.kind is not Kind.POWER]
    progress = load_progress(session, rollout_id, pod_name)
    holds = holds_on(session, pod_name)
    unsound = {node for node, hold in holds.items() if hold.purpose is HoldPurpose.UNSOUND}
    fresh = {
        d.name: Progress(kind=d.kind, suspect=d.node in unsound or pod.quarantined_by is not None)
        for d in devices
        if d.name not in progress
    }
    if fresh:
        session.execute(insert(DeviceResultRow), _rows(rollout_id, pod_name, dump(fresh)))
    holder = run.row.holder
    inherited = {hold.label for hold in holds.values()}
    return Shift(
        rollout=rollout_id,
        pod=pod_name,
        phase=phase,
        result_id=begun.id,
        epoch=pod.epoch,
        lease_until=pod.lease_until,
        speed=run.row.speed,
        in_service=result.step is not PodStep.OUT,
        policy=run.policy,
        bundle=find_bundle(session, run.row.bundle),
        platform=stored_platforms(session)[pod.platform],
        devices=devices,
        progress={d.name: (progress | fresh)[d.name] for d in devices},
        holder=holder,
        our_labels={holder, reserved_label(holder), *inherited},
    )


def load_progress(session: Session, rollout_id: str, pod: str) -> dict[str, Progress]:
    query = select(DeviceResultRow.device, DeviceResultRow.progress).where(
        DeviceResultRow.rollout == rollout_id, DeviceResultRow.pod == pod
    )
    return {name: Progress.model_validate(saved) for name, saved in session.execute(query)}


def dump(progress: dict[str, Progress]) -> dict[str, dict[str, Any]]:
    return {name: p.model_dump(mode="json", exclude_defaults=True) for name, p in progress.items()}


def _rows(rollout: str, pod: str, progress: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        {"rollout": rollout, "pod": pod, "device": name, "error": p.get("error"), "progress": p}
        for name, p in progress.items()
    ]


def fenced_run(session: Session, shift: Shift) -> Run:
    if session.get_one(PodRow, shift.pod).epoch != shift.epoch:
        raise SupersededError(f"{shift.pod} has been taken over since epoch {shift.epoch}")
    return Run(session, shift.rollout)


def write_entry(session: Session, shift: Shift, entry: Entry) -> Run:
    """Intents in the entry start a new lease."""
    run = fenced_run(session, shift)
    if entry.progress:
        session.execute(update(DeviceResultRow), _rows(run.id, shift.pod, entry.progress))
    record_sightings(session, entry.sightings, run.row)
    if entry.alarm:
        result = run.pod(shift.pod)
        result.alarm = result.alarm or entry.alarm
    if entry.intents:
        common = {"rollout": run.id, "epoch": shift.epoch, "at": run.now}
        rows = [common | {"device": device, "action": action} for device, action in entry.intents]
        session.connection().execute(insert(IntentRow), rows)
        session.get_one(PodRow, shift.pod).lease_until = run.now + timedelta(seconds=LEASE_SECONDS)
    return run


def end_shift(session: Session, shift: Shift, entry: Entry, summary: str) -> Run:
    """Nothing is being sent any more, so the next phase has no lease to wait for."""
    run = write_entry(session, shift, entry)
    session.get_one(PodRow, shift.pod).lease_until = None
    result = session.get_one(PhaseResultRow, shift.result_id)
    result.ended_at, result.summary = run.now, summary
    return run
