"""A pod's journal: its devices' progress and our intents, fenced by the pod's epoch."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import bindparam, insert, select, update
from sqlalchemy.orm import Session

from rollout.clock import Clock, utc_now
from rollout.control.plans.rollback_targets import goal_as_of_now
from rollout.control.state.halts import halt_in_force
from rollout.control.state.holds import holds_on
from rollout.control.state.rollout import RolloutRecord
from rollout.db.tables import (
    IN_USE,
    DeviceResultRow,
    DeviceRow,
    FabricRow,
    IntentRow,
    OutputRow,
    PhaseResultRow,
    PodRow,
    RolloutPodRow,
    RolloutRow,
)
from rollout.inventory.bans import ban_on, staged_from_banned
from rollout.inventory.bundles import catalogue
from rollout.inventory.devices import devices_of
from rollout.inventory.firmware import record_observations
from rollout.inventory.platforms import stored_platforms
from rollout.model.device import Device
from rollout.model.jobs import reserved_label
from rollout.model.observations import CommandResult, Observation
from rollout.model.platform import Kind, Platform
from rollout.model.policy import Policy
from rollout.model.progress import PodProgress, Progress, ProgressSummary
from rollout.model.release import Release
from rollout.model.states import HoldPurpose, Mode, Phase, PodStep, Purpose

# Real seconds from journalling an intent to sending it. A successor waits this out.
LEASE_SECONDS = 5.0

_WHILE_PREPARING = {PodStep.PREPARING: {Phase.CHECK, Phase.STAGE, Phase.VERIFY, Phase.RELEASE}}
_WHILE_UPGRADING = {
    PodStep.OUT: {Phase.DRAIN, Phase.FLASH, Phase.ACTIVATE, Phase.VERIFY, Phase.RELEASE},
    PodStep.PATCHING: {Phase.DRAIN, Phase.FLASH, Phase.ACTIVATE, Phase.VERIFY, Phase.RELEASE},
    PodStep.FINISHING: {Phase.LATE_TRAYS, Phase.RELEASE},
}

# Every upload and power action waits for these, so they are built once, and bypass the ORM.
_EPOCH = select(PodRow.epoch).where(PodRow.name == bindparam("pod"))
_LEASE = update(PodRow).where(PodRow.name == bindparam("of_pod"))
_SAVE_POD = update(RolloutPodRow).filter_by(
    rollout=bindparam("of_rollout"), pod=bindparam("of_pod")
)
_SAVE_DEVICE = update(DeviceResultRow).filter_by(
    rollout=bindparam("of_rollout"), pod=bindparam("of_pod"), device=bindparam("of_device")
)
_ADD_INTENT = insert(IntentRow)


class SupersededError(Exception):
    """Another attempt has taken the pod over. Do nothing more."""


class MovedOnError(Exception):
    """The pod is already past this phase."""

    def __init__(self, step: PodStep) -> None:
        super().__init__(f"it was already {step}")
        self.step = step


@dataclass
class PhaseAttempt:
    """One attempt at one phase of one pod."""

    rollout: str
    pod: str
    phase: Phase
    result_id: int
    epoch: int
    lease_until: datetime | None  # the previous attempt's
    clock: Clock
    step: PodStep
    mode: Mode
    repairs: str | None
    forced: bool
    is_repairing: bool
    goal: list[str]  # the layers that it is to end with, where the bundle doesn't say
    tainted: dict[str, set[str]]
    policy: Policy
    bundle: str
    wanted: Release
    whole: Release  # with all that lies under it, for a device that has missed some
    platform: Platform
    devices: list[Device]
    peers: list[Device]  # of a tray that is repaired alone: those that are sound
    progress: dict[str, Progress]
    pod_progress: PodProgress
    holder: str
    labels: dict[str, str]  # in our ledger, by node
    drained_nodes: set[str]
    shared_racks: set[str]

    @property
    def keeps_power(self) -> bool:
        return self.wanted.keeps_power and self.repairs is None

    def other_holder(self, node: str | None, holds: Mapping[str, str]) -> str | None:
        label = holds.get(node or "")
        ours = (self.holder, reserved_label(self.holder), self.labels.get(node or ""))
        return None if label in ours else label

    def summary(self) -> ProgressSummary:
        return ProgressSummary(self.platform, self.progress.values(), self.pod_progress)


@dataclass
class JournalBatch:
    """What has happened since the last write."""

    progress: dict[str, dict[str, Any]] = field(default_factory=dict)
    pod_progress: dict[str, Any] | None = None
    intents: list[tuple[str | None, str]] = field(default_factory=list)  # (device, action)
    observations: list[Observation] = field(default_factory=list)
    outputs: list[CommandResult] = field(default_factory=list)
    events: list[tuple[str, dict[str, object]]] = field(default_factory=list)
    alarm: str | None = None
    lockout: str | None = None

    @property
    def has_news(self) -> bool:
        """For a gate or an operator, where progress is only for a successor."""
        return bool(self.outputs or self.events or self.alarm or self.lockout)

    def add_progress(self, attempt: PhaseAttempt, devices: Iterable[str]) -> "JournalBatch":
        self.progress = _dump({name: attempt.progress[name] for name in devices})
        self.pod_progress = attempt.pod_progress.model_dump(mode="json", exclude_defaults=True)
        return self


def begin_attempt(
    session: Session, rollout_id: str, pod_name: str, phase: Phase, going_out: bool = True
) -> PhaseAttempt:
    """A late retry from the workflow that prepared a pod must not take it from its upgrade."""
    rollout = RolloutRecord(session, rollout_id)
    result = rollout.pod(pod_name)
    if phase not in (_WHILE_UPGRADING if going_out else _WHILE_PREPARING).get(result.step, ()):
        raise MovedOnError(result.step)
    pod = session.get_one(PodRow, pod_name)
    pod.epoch += 1
    result.phase = phase
    this_phase = {"rollout": rollout_id, "pod": pod_name, "phase": phase}
    begun = session.scalar(select(PhaseResultRow).filter_by(**this_phase, ended_at=None))
    if begun is None:
        session.add(begun := PhaseResultRow(**this_phase, started_at=rollout.now))
        session.flush()

    platform, known = stored_platforms(session)[pod.platform], catalogue(session)
    bundle, repairs = rollout.row.bundle, rollout.row.repairs
    if rollout.row.undoes and phase in (Phase.CHECK, Phase.DRAIN):
        undone = session.get_one(RolloutRow, rollout.row.undoes).bundle
        result.goal = goal_as_of_now(pod, result.goal, undone, known)
    if result.goal:
        wanted = whole = known.release(result.goal)
    else:
        wanted = known.wanted(bundle, pod.layers)
        whole = known.release(known.layers_after(bundle, pod.layers, platform))
    devices = members = devices_of(session, [pod_name])
    if rollout.row.mode is Mode.REPAIR:
        devices = [device for device in devices if device.name == repairs]
    elif not wanted.images_for(platform, Kind.POWER):
        devices = [device for device in devices if device.kind is not Kind.POWER]

    progress = load_progress(session, rollout_id, pod_name)
    holds = holds_on(session, pod_name)
    unsound = {node for node, hold in holds.items() if hold.purpose is HoldPurpose.UNHEALTHY}
    quarantined = pod.quarantined_by is not None
    fresh = {
        d.name: Progress(kind=d.kind, suspect=quarantined or d.node in unsound or d.name == repairs)
        for d in devices
        if d.name not in progress
    }
    if fresh:
        which = {"rollout": rollout_id, "pod": pod_name}
        rows = [which | {"device": name} | _columns(p) for name, p in _dump(fresh).items()]
        session.connection().execute(insert(DeviceResultRow), rows)
    progress |= fresh
    holder = rollout.row.holder
    return PhaseAttempt(
        rollout=rollout_id,
        pod=pod_name,
        phase=phase,
        result_id=begun.id,
        epoch=pod.epoch,
        lease_until=pod.lease_until,
        clock=rollout.clock,
        step=result.step,
        mode=rollout.row.mode,
        repairs=repairs,
        forced=rollout.row.purpose is Purpose.ROLLBACK,
        is_repairing=rollout.row.purpose is Purpose.FIX,
        goal=result.goal,
        tainted=staged_from_banned(session, pod_name),
        policy=rollout.policy,
        bundle=bundle,
        wanted=wanted,
        whole=whole,
        platform=platform.within(rollout.policy.budget.p90),
        devices=devices,
        peers=[
            d for d in members if d.os and d.node and d.node not in unsound and d not in devices
        ],
        progress={device.name: progress[device.name] for device in devices},
        pod_progress=PodProgress.model_validate(result.progress or {"suspect": quarantined}),
        holder=holder,
        labels={node: hold.label for node, hold in holds.items()},
        drained_nodes={node for node, hold in holds.items() if hold.drained},
        shared_racks=_shared_racks(session, pod, devices),
    )


def _shared_racks(session: Session, pod: PodRow, devices: list[Device]) -> set[str]:
    """Of those with our power shelves, the racks that also power another pod."""
    racks = {device.rack for device in devices if device.kind is Kind.POWER}
    others = select(DeviceRow.rack).where(
        IN_USE, DeviceRow.fabric == pod.fabric, DeviceRow.rack.in_(racks), DeviceRow.pod != pod.name
    )
    return set(session.scalars(others)) if racks else set()


def load_progress(session: Session, rollout_id: str, pod: str) -> dict[str, Progress]:
    query = select(DeviceResultRow.device, DeviceResultRow.progress).where(
        DeviceResultRow.rollout == rollout_id, DeviceResultRow.pod == pod
    )
    return {name: Progress.model_validate(saved) for name, saved in session.execute(query)}


def _dump(progress: dict[str, Progress]) -> dict[str, dict[str, Any]]:
    return {name: p.model_dump(mode="json", exclude_defaults=True) for name, p in progress.items()}


def _columns(progress: dict[str, Any]) -> dict[str, Any]:
    faults = "\n".join(progress.get("earlier_faults", ())) or None
    return {"error": progress.get("error"), "earlier_faults": faults, "progress": progress}


def fenced_rollout(session: Session, attempt: PhaseAttempt) -> RolloutRecord:
    _fence(session, attempt)
    return RolloutRecord(session, attempt.rollout)


def _fence(session: Session, attempt: PhaseAttempt) -> None:
    session.flush()
    if session.connection().scalar(_EPOCH, {"pod": attempt.pod}) != attempt.epoch:
        raise SupersededError(f"{attempt.pod} has been taken over since epoch {attempt.epoch}")


def goes_on_in_a_halt(action: str) -> bool:
    """A tray that is through its power cycle may boot."""
    return action.startswith("on:")


def write_intents(session: Session, attempt: PhaseAttempt, entry: JournalBatch) -> bool:
    """False during a halt, when only those that go on in one are journalled."""
    is_halted = bool(entry.intents and halt_in_force(session))
    if is_halted:
        entry.intents = [intent for intent in entry.intents if goes_on_in_a_halt(intent[1])]
    write_entry(session, attempt, entry)
    return not is_halted


def write_first_intents(session: Session, attempt: PhaseAttempt, entry: JournalBatch) -> bool:
    """Journal the first change to a pod. False during a halt, or if its bundle is banned."""
    if not ban_on(session, attempt.goal or [attempt.bundle]):
        return write_intents(session, attempt, entry)
    entry.intents = []
    write_entry(session, attempt, entry)
    return False


def write_entry(session: Session, attempt: PhaseAttempt, entry: JournalBatch) -> None:
    """Intents in the entry start a new lease."""
    _fence(session, attempt)
    connection, now = session.connection(), utc_now()
    which = {"of_rollout": attempt.rollout, "of_pod": attempt.pod}
    if entry.progress:
        rows = [which | {"of_device": name} | _columns(p) for name, p in entry.progress.items()]
        connection.execute(_SAVE_DEVICE, rows)
    if entry.pod_progress is not None:
        connection.execute(_SAVE_POD, which | {"progress": entry.pod_progress})
    if entry.intents:
        common = {"rollout": attempt.rollout, "pod": attempt.pod, "epoch": attempt.epoch, "at": now}
        rows = [common | {"device": device, "action": action} for device, action in entry.intents]
        connection.execute(_ADD_INTENT, rows)
        _lease(session, attempt, now + timedelta(seconds=LEASE_SECONDS))
    if entry.has_news or entry.observations:
        _write_news(RolloutRecord(session, attempt.rollout), attempt.pod, entry)


def _write_news(rollout: RolloutRecord, pod: str, entry: JournalBatch) -> None:
    rollout.session.add_all(
        OutputRow(rollout=rollout.id, pod=pod, at=rollout.now, **asdict(output))
        for output in entry.outputs
    )
    record_observations(rollout.session, entry.observations, rollout.row)
    for name, details in entry.events:
        rollout.log(name, pod=pod, **details)
    if entry.alarm or entry.lockout:
        result = rollout.pod(pod)
        result.alarm, result.lockout = result.alarm or entry.alarm, result.lockout or entry.lockout


def _lease(session: Session, attempt: PhaseAttempt, until: datetime | None) -> None:
    session.connection().execute(_LEASE, {"of_pod": attempt.pod, "lease_until": until})


def end_attempt(session: Session, attempt: PhaseAttempt, entry: JournalBatch, summary: str) -> None:
    """Nothing is being sent any more, so the next phase has no lease to wait for."""
    write_entry(session, attempt, entry)
    _lease(session, attempt, None)
    result = session.get_one(PhaseResultRow, attempt.result_id)
    result.ended_at, result.summary = utc_now(), summary


def book_link(session: Session, attempt: PhaseAttempt, seconds: float) -> datetime:
    """When an upload that takes up this much of its fabric's share may begin."""
    rollout = fenced_rollout(session, attempt)
    fabric = session.get_one(FabricRow, session.get_one(PodRow, attempt.pod).fabric)
    begins = max(rollout.now, fabric.link_busy_until or rollout.now)
    fabric.link_busy_until = attempt.clock.after(begins, seconds)
    return begins
