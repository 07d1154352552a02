"""Record a pod's progress and intents, so that another worker can safely take over its upgrade.

A phase's activity may die at any line and be retried, or keep running beside its retry. The journal
makes both safe:

- Attempts. Each run of a phase is an attempt. `begin_attempt` loads the stored progress of the
  pod's devices, so a retry continues from where the last attempt stopped.
- Epochs and fencing. Each new attempt raises the pod's epoch, a counter in SQL. Every write locks
  the pod and checks that the epoch is its own. An older attempt gets `SupersededError`, and stops.
- Intents. Before an upload or a power action is sent, it is stored as an intent. That write grants
  a lease of `LEASE_SECONDS`, and the action may be sent only within the lease. A new attempt waits
  for the lease to expire, and then reads each device to see what really happened.

A halt and an exclusion are enforced here too, by refusing to store intents. One gap remains: a BMC
knows nothing of epochs, so a worker that freezes between checking its lease and sending can't be
fenced.
"""

import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import bindparam, insert, select, update
from sqlalchemy.orm import Session

from rollout.clock import Clock, utc_now
from rollout.control.plans.rollback_targets import goal_as_of_now
from rollout.control.state.binding import profiles_of, scheduler_of
from rollout.control.state.halts import halt_in_force
from rollout.control.state.holds import holds_on
from rollout.control.state.restores import needs_recovery
from rollout.control.state.rollout import RolloutRecord
from rollout.db.database import database_time
from rollout.db.locks import Locks, pod_locks
from rollout.db.tables import (
    IN_USE,
    DeviceResultRow,
    DeviceRow,
    FabricRow,
    IntentRow,
    LeafPodRow,
    OutputRow,
    PhaseResultRow,
    PlanRow,
    PodRow,
    RolloutPodRow,
    RolloutRow,
)
from rollout.files.site import SchedulerSettings
from rollout.inventory.bans import ban_on, staged_from_banned
from rollout.inventory.bundles import catalogue
from rollout.inventory.devices import devices_of
from rollout.inventory.firmware import record_observations
from rollout.inventory.security_versions import security_versions
from rollout.model.device import Device
from rollout.model.jobs import reserved_label
from rollout.model.observations import CommandResult, Observation
from rollout.model.platform import Kind, Platform
from rollout.model.policy import Policy
from rollout.model.progress import DeviceStep, PodProgress, Progress, ProgressSummary
from rollout.model.release import Catalogue, Release
from rollout.model.states import IN_FLIGHT, HoldPurpose, Mode, Phase, PodStep, Purpose
from rollout.model.upgrade_path import SecurityVersions

# An intent must be sent within this many real seconds of being journalled. It is short because the
# next attempt has to wait it out.
LEASE_SECONDS = 5.0

# These two tables list the phases that may run at each step of a pod.
_WHILE_PREPARING = {
    PodStep.PREPARING: {Phase.CHECK, Phase.STAGE, Phase.VERIFY, Phase.RELEASE},
    PodStep.RECHECKING: {Phase.CHECK, Phase.VERIFY, Phase.RELEASE},
}
_WHILE_UPGRADING = {
    PodStep.OUT: {Phase.DRAIN, Phase.FLASH, Phase.ACTIVATE, Phase.VERIFY, Phase.RELEASE},
    PodStep.PATCHING: {Phase.DRAIN, Phase.FLASH, Phase.ACTIVATE, Phase.VERIFY, Phase.RELEASE},
    PodStep.FINISHING: {Phase.LATE_TRAYS, Phase.RELEASE},
}

# Every upload and power action waits for these, so they are built once, and bypass the ORM.
# The pod's row is locked before any other, so that no two writers wait for each other.
_EPOCH = select(PodRow.epoch).filter_by(name=bindparam("pod")).with_for_update(key_share=True)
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
    lease_left: float  # real seconds until the previous attempt's lease expires
    scheduler: SchedulerSettings | None  # that the rollout is bound to
    had_site_fault: bool  # an earlier attempt reported one
    clock: Clock
    step: PodStep
    mode: Mode
    repairs: list[str]  # the devices
    is_partial: bool  # a fix goes to only some of the devices
    forced: bool
    allows_downgrade: bool
    converges: bool
    purpose: Purpose
    blames_suspects: bool  # this same rollout quarantined the pod
    powered_off: set[str]  # the devices that we have left off
    goal: list[str]  # the layers that the pod must end with, if the bundle alone doesn't say
    tainted: dict[str, set[str]]
    policy: Policy
    bundle: str
    known: Catalogue
    security_versions: SecurityVersions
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
    only_for_leaves: bool  # its trays get nothing
    has_leaves: bool  # that this rollout may restart, or that may have quarantined it

    @property
    def keeps_power(self) -> bool:
        """Return whether this upgrade needs no power cycle. A repair always needs one."""
        return self.wanted.keeps_power and not (self.repairs or self.only_for_leaves)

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
    site_fault: str | None = None  # "" clears it, and None leaves it as it is
    powered_on: list[str] = field(default_factory=list)

    @property
    def is_urgent(self) -> bool:
        """Return whether the batch holds something that a gate or an operator should see now.

        Progress alone can wait, because only a later attempt needs it.
        """
        has_news = self.outputs or self.events or self.alarm or self.lockout
        return bool(has_news) or self.site_fault is not None

    def locks(self, pod: str) -> Locks:
        """Return the locks that writing this batch needs."""
        return pod_locks(pod, with_site=bool(self.events))

    def add_progress(self, attempt: PhaseAttempt, devices: Iterable[str]) -> "JournalBatch":
        """Copy the progress of the pod and the named devices into the batch, and return it."""
        self.progress = _dump({name: attempt.progress[name] for name in devices})
        self.pod_progress = attempt.pod_progress.model_dump(mode="json", exclude_defaults=True)
        return self


@dataclass(frozen=True)
class Grant:
    """A grant says whether a batch's intents may be sent, and until when."""

    lease_until: float  # in monotonic time
    may_send: bool  # False during a halt, which still lets trays be powered on
    refused: dict[str, str] = field(default_factory=dict)  # why they are excluded, by device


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
    is_retry = begun is not None
    checks_again = not is_retry and result.step is PodStep.RECHECKING and phase is Phase.CHECK
    if begun is None:
        session.add(begun := PhaseResultRow(**this_phase, started_at=rollout.now))
        session.flush()

    platform, known = profiles_of(session, rollout_id)[pod.platform], catalogue(session)
    bundle, named = rollout.row.bundle, result.devices or []
    repairs = named if rollout.row.repairs else []
    only_for_leaves = bool(result.only_for_leaves)
    if rollout.row.undoes and not only_for_leaves and phase in (Phase.CHECK, Phase.DRAIN):
        undone = session.get_one(RolloutRow, rollout.row.undoes).bundle
        result.goal = goal_as_of_now(pod, result.goal, undone, known)
    if only_for_leaves:
        wanted, whole = Release([]), known.release(pod.layers)
    elif result.goal:
        wanted = whole = known.release(result.goal)
    else:
        wanted = known.wanted(bundle, pod.layers)
        whole = known.release(known.layers_after(bundle, pod.layers, platform))
    devices = members = devices_of(session, [pod_name])
    if named and rollout.row.mode is not Mode.OUTAGE:
        devices = [device for device in devices if device.name in named]
    elif not wanted.images_for(platform, Kind.POWER):
        devices = [device for device in devices if device.kind is not Kind.POWER]

    progress = load_progress(session, rollout_id, pod_name)
    for each in progress.values() if is_retry else ():
        each.heard_again_at = rollout.clock.now()  # no deadline runs while no worker is there
    if checks_again:
        progress = {name: p.for_another_check(drained=False) for name, p in progress.items()}
        _save_devices(session, rollout_id, pod_name, _dump(progress))
    holds = holds_on(session, pod_name)
    unhealthy = {node for node, hold in holds.items() if hold.purpose is HoldPurpose.UNHEALTHY}
    if wanted.keeps_power and not (repairs or only_for_leaves):
        # A tray that a scan holds only for its switch still runs jobs, and needs the fix too.
        replaced = select(DeviceRow.node).where(DeviceRow.replaced_at.is_not(None))
        of_scans = {node for node, hold in holds.items() if hold.rollout is None}
        unhealthy -= of_scans - set(session.scalars(replaced.filter_by(pod=pod_name)))
    quarantined = pod.quarantined_by is not None
    fresh = {
        d.name: Progress(
            kind=d.kind, suspect=quarantined or d.node in unhealthy or d.name in repairs
        )
        for d in devices
        if d.name not in progress
    }
    if fresh:
        which = {"rollout": rollout_id, "pod": pod_name}
        rows = [which | {"device": name} | _columns(p) for name, p in _dump(fresh).items()]
        session.connection().execute(insert(DeviceResultRow), rows)
    progress |= fresh
    holder, lease_until = rollout.row.holder, pod.lease_until
    may_check = any(each.step is DeviceStep.NEW and not each.error for each in progress.values())
    is_off = DeviceRow.powered_off_by.is_not(None)
    return PhaseAttempt(
        rollout=rollout_id,
        pod=pod_name,
        phase=phase,
        result_id=begun.id,
        epoch=pod.epoch,
        lease_left=(lease_until - database_time(session)).total_seconds() if lease_until else 0.0,
        scheduler=scheduler_of(rollout.row),
        had_site_fault=result.site_fault is not None,
        clock=rollout.clock,
        step=result.step,
        mode=rollout.row.mode,
        repairs=repairs,
        is_partial=bool(named and not repairs),
        forced=rollout.row.purpose in (Purpose.ROLLBACK, Purpose.RECOVERY),
        converges=bool(rollout.row.converges),
        allows_downgrade=may_check and _allows_downgrade(session, rollout.row, pod),
        purpose=rollout.row.purpose,
        blames_suspects=pod.quarantined_by == rollout_id,
        powered_off=set(
            session.scalars(select(DeviceRow.name).filter_by(pod=pod_name).where(is_off))
        ),
        goal=result.goal,
        tainted=staged_from_banned(session, pod_name),
        policy=rollout.policy,
        bundle=bundle,
        known=known,
        security_versions=security_versions(session) if may_check else {},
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
        only_for_leaves=only_for_leaves,
        has_leaves=(rollout.row.spine_waves is not None or quarantined)
        and bool(session.scalar(select(LeafPodRow.switch).filter_by(pod=pod_name).limit(1))),
    )


def _allows_downgrade(session: Session, row: RolloutRow, pod: PodRow) -> bool:
    """Return whether this rollout, or the one whose pod it mends, was started as a downgrade.

    `start` refuses a plan that has a `downgrade` unless it is given --allow-downgrade.
    """
    mended = (row.retry_in, pod.quarantined_by) if row.purpose is Purpose.FIX else ()
    plans = PlanRow.id.in_([row.id, *filter(None, mended)])
    return any(session.scalars(select(PlanRow.document["downgrade"].as_string()).where(plans)))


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
    failure = {"error": progress.get("error"), "cause": progress.get("cause")}
    return failure | {"earlier_faults": faults, "progress": progress}


def _save_devices(
    session: Session, rollout_id: str, pod: str, progress: dict[str, dict[str, Any]]
) -> None:
    which = {"of_rollout": rollout_id, "of_pod": pod}
    if rows := [which | {"of_device": name} | _columns(p) for name, p in progress.items()]:
        session.connection().execute(_SAVE_DEVICE, rows)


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


def write_intents(
    session: Session, attempt: PhaseAttempt, batch: JournalBatch, is_first_change: bool = False
) -> Grant:
    """Write the batch, with those of its intents that may be sent.

    A halt refuses all but a power-on, and an exclusion refuses all of that device's. If nothing in
    the pod has been changed yet, a ban on its bundle refuses them too.
    """
    # The lease starts now that the lock is held, however long that took.
    lease_until, may_send, refused = time.monotonic() + LEASE_SECONDS, True, {}
    if batch.intents:
        if reason := needs_recovery(session):
            raise SupersededError(reason)
        excluded = select(DeviceRow.name, DeviceRow.excluded).filter_by(pod=attempt.pod)
        rows = session.execute(excluded.where(DeviceRow.excluded.is_not(None)))
        refused = {name: why or "" for name, why in rows}
        is_banned = is_first_change and ban_on(session, attempt.goal or [attempt.bundle])
        may_send = not (is_banned or halt_in_force(session))
        batch.intents = [
            (device, action)
            for device, action in batch.intents
            if device not in refused and (may_send or is_allowed_during_halt(action))
        ]
    write_batch(session, attempt, batch)
    return Grant(lease_until, may_send, refused)


def write_batch(session: Session, attempt: PhaseAttempt, batch: JournalBatch) -> None:
    """Write the batch, unless the pod has been taken over. Any intents in it start a new lease."""
    _fence(session, attempt)
    connection, now = session.connection(), utc_now()
    _save_devices(session, attempt.rollout, attempt.pod, batch.progress)
    if batch.pod_progress is not None:
        which = {
            "of_rollout": attempt.rollout,
            "of_pod": attempt.pod,
            "progress": batch.pod_progress,
        }
        took = batch.pod_progress.get("firmware_seconds")
        connection.execute(_SAVE_POD, which | ({"firmware_seconds": took} if took else {}))
    _mark_power(session, batch.powered_on, None)
    off = [device for device, action in batch.intents if device and action.startswith("off")]
    _mark_power(session, off, attempt.rollout)
    if batch.intents:
        common = {"rollout": attempt.rollout, "pod": attempt.pod, "epoch": attempt.epoch, "at": now}
        rows = [common | {"device": device, "action": action} for device, action in batch.intents]
        connection.execute(_ADD_INTENT, rows)
        _set_lease(session, attempt, database_time(session) + timedelta(seconds=LEASE_SECONDS))
    if batch.is_urgent or batch.observations:
        _write_findings(RolloutRecord(session, attempt.rollout), attempt.pod, batch)


def _mark_power(session: Session, devices: list[str], off_by: str | None) -> None:
    if devices:
        marking = update(DeviceRow).where(DeviceRow.name.in_(devices))
        session.connection().execute(marking.values(powered_off_by=off_by))


def _write_findings(rollout: RolloutRecord, pod: str, batch: JournalBatch) -> None:
    rollout.session.add_all(
        OutputRow(rollout=rollout.id, pod=pod, at=rollout.now, **asdict(output))
        for output in batch.outputs
    )
    record_observations(rollout.session, batch.observations, rollout.row)
    for name, details in batch.events:
        rollout.log(name, pod=pod, **details)
    if batch.site_fault is not None:
        rollout.pod(pod).site_fault = batch.site_fault or None
    if batch.alarm or batch.lockout:
        result = rollout.pod(pod)
        result.alarm, result.lockout = result.alarm or batch.alarm, result.lockout or batch.lockout


def _set_lease(session: Session, attempt: PhaseAttempt, until: datetime | None) -> None:
    session.connection().execute(_LEASE, {"of_pod": attempt.pod, "lease_until": until})


def end_attempt(session: Session, attempt: PhaseAttempt, batch: JournalBatch, summary: str) -> None:
    """Write the last batch, and mark the phase as ended.

    The lease is cleared: nothing is being sent any more, so the next phase need not wait.
    """
    batch.site_fault = ""
    write_batch(session, attempt, batch)
    _set_lease(session, attempt, None)
    result = session.get_one(PhaseResultRow, attempt.result_id)
    result.ended_at, result.summary = utc_now(), summary


def book_link(session: Session, attempt: PhaseAttempt, seconds: float) -> datetime:
    """Reserve `seconds` of the fabric's upload bandwidth, and return when the upload may begin."""
    rollout = fenced_rollout(session, attempt)
    name = session.get_one(PodRow, attempt.pod).fabric
    fabric = session.get_one(FabricRow, name, with_for_update={"key_share": True})
    begins = max(rollout.now, fabric.link_busy_until or rollout.now)
    fabric.link_busy_until = attempt.clock.after(begins, seconds)
    return begins


def record_site_fault(session: Session, rollout_id: str, pod: str, reason: str) -> None:
    """Record why a pod's phase can't run for now. The attempt that gets further clears it."""
    result = session.get(RolloutPodRow, (rollout_id, pod))
    if result and result.step in IN_FLIGHT:
        result.site_fault = reason


def is_called_off(session: Session, attempt: PhaseAttempt) -> bool:
    """Return whether an operator has aborted the rollout or skipped the pod."""
    rollout = RolloutRecord(session, attempt.rollout)
    return rollout.row.aborting or rollout.pod(attempt.pod).skip_asked is not None
