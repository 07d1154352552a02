"""Record a pod's progress and intents, so that another worker can safely take over its upgrade.

A phase's activity may die at any line and be retried, or keep running beside its retry. The journal
makes both safe:

- Attempts. Each run of a phase is an attempt. `begin_attempt` loads the stored progress of the
  pod's devices, so a retry continues from where the last attempt stopped.
- Epochs and fencing. Each new attempt raises the pod's epoch, a counter in SQL. Every write first
  checks that the epoch is still its own. An older attempt gets `SupersededError`, and stops.
- Intents. Before an upload or a power action is sent, it is stored as an intent. That write grants
  a lease of `LEASE_SECONDS`, and the action may be sent only within the lease. A new attempt waits
  for the lease to expire, and then reads each device to see what really happened.

A halt is enforced here too, by refusing to store intents. One gap remains: a BMC knows nothing of
epochs, so a worker that freezes between checking its lease and sending can't be fenced.
"""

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

# An intent must be sent within this many real seconds of being journalled. It is short because the
# next attempt has to wait it out.
LEASE_SECONDS = 5.0

# These two tables list the phases that may run at each step of a pod.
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
    """Another attempt has taken the pod over, so this attempt must do nothing more."""


class MovedOnError(Exception):
    """The pod is already past this phase."""

    def __init__(self, step: PodStep) -> None:
        super().__init__(f"it was already {step}")
        self.step = step


@dataclass
class PhaseAttempt:
    """This holds everything that one attempt at one phase of one pod needs."""

    rollout: str
    pod: str
    phase: Phase
    result_id: int
    epoch: int
    lease_until: datetime | None  # when the previous attempt's lease expires
    clock: Clock
    step: PodStep
    mode: Mode
    repairs: str | None
    forced: bool
    is_repairing: bool
    goal: list[str]  # the layers that the pod must end with, if the bundle alone doesn't say
    tainted: dict[str, set[str]]
    policy: Policy
    bundle: str
    wanted: Release
    whole: Release  # includes the layers below, for a device that has missed some
    platform: Platform
    devices: list[Device]
    peers: list[Device]  # the pod's other healthy trays, when one tray is repaired alone
    progress: dict[str, Progress]
    pod_progress: PodProgress
    holder: str
    labels: dict[str, str]  # the labels of our recorded holds, by node
    drained_nodes: set[str]
    shared_racks: set[str]

    @property
    def keeps_power(self) -> bool:
        """Return whether this upgrade needs no power cycle. A repair always needs one."""
        return self.wanted.keeps_power and self.repairs is None

    def other_holder(self, node: str | None, holds: Mapping[str, str]) -> str | None:
        """Return the label of someone else's hold on the node, if there is one."""
        label = holds.get(node or "")
        ours = (self.holder, reserved_label(self.holder), self.labels.get(node or ""))
        return None if label in ours else label

    def summary(self) -> ProgressSummary:
        return ProgressSummary(self.platform, self.progress.values(), self.pod_progress)


@dataclass
class JournalBatch:
    """A batch collects what has happened since the last write to the journal."""

    progress: dict[str, dict[str, Any]] = field(default_factory=dict)
    pod_progress: dict[str, Any] | None = None
    intents: list[tuple[str | None, str]] = field(default_factory=list)  # (device, action)
    observations: list[Observation] = field(default_factory=list)
    outputs: list[CommandResult] = field(default_factory=list)
    events: list[tuple[str, dict[str, object]]] = field(default_factory=list)
    alarm: str | None = None
    lockout: str | None = None

    @property
    def is_urgent(self) -> bool:
        """Return whether the batch holds something that a gate or an operator should see now.

        Progress alone can wait, because only a later attempt needs it.
        """
        return bool(self.outputs or self.events or self.alarm or self.lockout)

    def add_progress(self, attempt: PhaseAttempt, devices: Iterable[str]) -> "JournalBatch":
        """Copy the progress of the pod and the named devices into the batch, and return it."""
        self.progress = _dump({name: attempt.progress[name] for name in devices})
        self.pod_progress = attempt.pod_progress.model_dump(mode="json", exclude_defaults=True)
        return self


def begin_attempt(
    session: Session, rollout_id: str, pod_name: str, phase: Phase, going_out: bool = True
) -> PhaseAttempt:
    """Take the pod over by raising its epoch, and load what the phase needs.

    Raises MovedOnError if the pod's step doesn't allow this phase. `going_out` says whether the
    caller is the pod's upgrade workflow, so that a late retry from the workflow that prepared the
    pod can't take it from its upgrade.
    """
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
    unhealthy = {node for node, hold in holds.items() if hold.purpose is HoldPurpose.UNHEALTHY}
    quarantined = pod.quarantined_by is not None
    fresh = {
        d.name: Progress(
            kind=d.kind, suspect=quarantined or d.node in unhealthy or d.name == repairs
        )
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
            d for d in members if d.os and d.node and d.node not in unhealthy and d not in devices
        ],
        progress={device.name: progress[device.name] for device in devices},
        pod_progress=PodProgress.model_validate(result.progress or {"suspect": quarantined}),
        holder=holder,
        labels={node: hold.label for node, hold in holds.items()},
        drained_nodes={node for node, hold in holds.items() if hold.drained},
        shared_racks=_shared_racks(session, pod, devices),
    )


def _shared_racks(session: Session, pod: PodRow, devices: list[Device]) -> set[str]:
    """Return the racks whose power shelves are among `devices` and also power another pod."""
    racks = {device.rack for device in devices if device.kind is Kind.POWER}
    others = select(DeviceRow.rack).where(
        IN_USE, DeviceRow.fabric == pod.fabric, DeviceRow.rack.in_(racks), DeviceRow.pod != pod.name
    )
    return set(session.scalars(others)) if racks else set()


def load_progress(session: Session, rollout_id: str, pod: str) -> dict[str, Progress]:
    """Return the stored progress of a pod's devices, by device name."""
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
    """Return the attempt's rollout, or raise SupersededError if the pod has been taken over."""
    _fence(session, attempt)
    return RolloutRecord(session, attempt.rollout)


def _fence(session: Session, attempt: PhaseAttempt) -> None:
    session.flush()
    if session.connection().scalar(_EPOCH, {"pod": attempt.pod}) != attempt.epoch:
        raise SupersededError(f"{attempt.pod} has been taken over since epoch {attempt.epoch}")


def is_allowed_during_halt(action: str) -> bool:
    """Return whether the action is a power-on. A tray may boot after its power cycle in a halt."""
    return action.startswith("on:")


def write_intents(session: Session, attempt: PhaseAttempt, batch: JournalBatch) -> bool:
    """Write the batch, and return False if a halt refuses its intents.

    During a halt, only the intents that `is_allowed_during_halt` accepts are stored.
    """
    is_halted = bool(batch.intents and halt_in_force(session))
    if is_halted:
        batch.intents = [intent for intent in batch.intents if is_allowed_during_halt(intent[1])]
    write_batch(session, attempt, batch)
    return not is_halted


def write_first_intents(session: Session, attempt: PhaseAttempt, batch: JournalBatch) -> bool:
    """Journal the first change to a pod. Return False during a halt, or if its bundle is banned."""
    if not ban_on(session, attempt.goal or [attempt.bundle]):
        return write_intents(session, attempt, batch)
    batch.intents = []
    write_batch(session, attempt, batch)
    return False


def write_batch(session: Session, attempt: PhaseAttempt, batch: JournalBatch) -> None:
    """Write the batch, unless the pod has been taken over. Any intents in it start a new lease."""
    _fence(session, attempt)
    connection, now = session.connection(), utc_now()
    which = {"of_rollout": attempt.rollout, "of_pod": attempt.pod}
    if batch.progress:
        rows = [which | {"of_device": name} | _columns(p) for name, p in batch.progress.items()]
        connection.execute(_SAVE_DEVICE, rows)
    if batch.pod_progress is not None:
        connection.execute(_SAVE_POD, which | {"progress": batch.pod_progress})
    if batch.intents:
        common = {"rollout": attempt.rollout, "pod": attempt.pod, "epoch": attempt.epoch, "at": now}
        rows = [common | {"device": device, "action": action} for device, action in batch.intents]
        connection.execute(_ADD_INTENT, rows)
        _set_lease(session, attempt, now + timedelta(seconds=LEASE_SECONDS))
    if batch.is_urgent or batch.observations:
        _write_findings(RolloutRecord(session, attempt.rollout), attempt.pod, batch)


def _write_findings(rollout: RolloutRecord, pod: str, batch: JournalBatch) -> None:
    rollout.session.add_all(
        OutputRow(rollout=rollout.id, pod=pod, at=rollout.now, **asdict(output))
        for output in batch.outputs
    )
    record_observations(rollout.session, batch.observations, rollout.row)
    for name, details in batch.events:
        rollout.log(name, pod=pod, **details)
    if batch.alarm or batch.lockout:
        result = rollout.pod(pod)
        result.alarm, result.lockout = result.alarm or batch.alarm, result.lockout or batch.lockout


def _set_lease(session: Session, attempt: PhaseAttempt, until: datetime | None) -> None:
    session.connection().execute(_LEASE, {"of_pod": attempt.pod, "lease_until": until})


def end_attempt(session: Session, attempt: PhaseAttempt, batch: JournalBatch, summary: str) -> None:
    """Write the last batch, and mark the phase as ended.

    The lease is cleared: nothing is being sent any more, so the next phase need not wait.
    """
    write_batch(session, attempt, batch)
    _set_lease(session, attempt, None)
    result = session.get_one(PhaseResultRow, attempt.result_id)
    result.ended_at, result.summary = utc_now(), summary


def book_link(session: Session, attempt: PhaseAttempt, seconds: float) -> datetime:
    """Reserve `seconds` of the fabric's upload bandwidth, and return when the upload may begin."""
    rollout = fenced_rollout(session, attempt)
    fabric = session.get_one(FabricRow, session.get_one(PodRow, attempt.pod).fabric)
    begins = max(rollout.now, fabric.link_busy_until or rollout.now)
    fabric.link_busy_until = attempt.clock.after(begins, seconds)
    return begins
