"""Chooses the commands that an operator can run next. It offers only those that can work."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.control.operations.repairs import intended_layers
from rollout.control.operations.rollbacks import goals_for
from rollout.control.state import binding
from rollout.control.state.halts import halt_in_force
from rollout.control.state.holds import holds_on
from rollout.control.state.restores import needs_recovery
from rollout.control.state.rollout import RolloutRecord, in_charge
from rollout.control.state.workers import NO_WORKER
from rollout.db.tables import BundleRow, ClaimRow, DeviceRow, HoldRow, MoveRow, PodRow
from rollout.inventory.bans import ban_on
from rollout.inventory.bundles import catalogue
from rollout.model.errors import InputError
from rollout.model.states import BundleStatus, HoldPurpose, PauseCause, PodStep, RolloutState
from rollout.model.status import Status
from rollout.model.text import command

NO_SERVER = "no server is running in this home"
_MOST_REPAIRS = 3  # offered at once; the rest are offered as these are done


def next_steps(session: Session, status: Status) -> list[str]:
    """Return the choices, best first. With none, the rollout needs nobody."""
    if status.stalled:
        starts = {NO_SERVER: "serve", NO_WORKER: "worker"}
        return [command(starts.get(status.stalled, "doctor"))]
    if needs_recovery(session):
        return [command("recover")]
    if status.state.ended:
        report = command("report", status.id, "--html", "report.html")
        return [*_repairs(session, status), *_switches(session, status), *_look(status), report]
    if status.state is RolloutState.PAUSED:
        return _when_paused(in_charge(session, status.id), status)
    return [command("doctor")] if status.site_fault else _look(status)


def _switches(session: Session, status: Status) -> list[str]:
    """Offer to plan again for a spine that an ended rollout has left drained."""
    drained = [name for name, switch in status.switches.items() if switch.drained]
    if not drained or ban_on(session, [status.bundle]):
        return [command("rollback", status.id)] * bool(drained)
    return [command("plan", status.bundle, "--select", f"device={drained[0]}")]


def _look(status: Status) -> list[str]:
    troubled = [name for name, pod in status.pods.items() if pod.state == "quarantined"] or [
        name for name, pod in status.pods.items() if pod.failed_devices or pod.state == "blocked"
    ]
    return [command("status", status.id, "--pod", name) for name in troubled[:1]]


def _when_paused(rollout: RolloutRecord, status: Status) -> list[str]:
    session, row = rollout.session, rollout.row
    if halt_in_force(session):
        return [command("halt", "--lift")]
    is_stuck = row.pause_cause is PauseCause.STUCK
    waiting = select(MoveRow).filter_by(rollout=rollout.id, seen_stopped=True, started_at=None)
    is_stranded = status.settled and any(not m.destination for m in session.scalars(waiting))
    repairs = (
        _repairs(session, status)
        if is_stranded or (is_stuck and "limits.pods_out" in row.reason)
        else []
    )
    if row.aborting:  # it can't be resumed, and ends once its replicas have started
        return repairs or _lift_bans(rollout)
    ends = [*_rollback(rollout), command("abort", status.id)]
    if row.pause_cause is PauseCause.SITE:
        return [*_for_settings(rollout, status.id), command("abort", status.id)]
    if row.pause_cause is PauseCause.APPROVAL:
        return [command("approve", status.id), *ends]
    has_evidence = row.pause_cause is not None and row.pause_cause.has_evidence
    if lifts := _lift_bans(rollout, but_its_own=True):
        return [*ends, *lifts]
    is_retried = any(
        pod.step is PodStep.PENDING and session.get_one(PodRow, pod.pod).quarantined_by
        for pod in (rollout.pods() if is_stranded else ())
    )
    if is_stuck and "limits.pods_out" in row.reason:
        return [*repairs, command("resume", status.id, "--pods-out", "100%"), *ends]
    if is_stranded and not (has_evidence or is_retried or row.has_failed):
        return [*repairs, *ends] if repairs else [command("holds"), *ends]
    why = ("--reason", "WHY") if row.pause_cause is PauseCause.BUDGET else ()
    return [*repairs, command("resume", status.id, *why), *ends]


def _for_settings(rollout: RolloutRecord, rollout_id: str) -> list[str]:
    """Offer the ways on besides putting the setting right, after which it resumes by itself."""
    if rollout.row.reason == binding.profile_change(rollout):
        return [command("resume", rollout_id), command("resume", rollout_id, "--rebind")]
    bound = binding.scheduler_of(rollout.row)
    has_moved = bound and f"names the scheduler `{bound.kind}" in rollout.row.reason
    return [command("resume", rollout_id, "--rebind")] if has_moved else [command("doctor")]


def _rollback(rollout: RolloutRecord) -> list[str]:
    try:
        goals_for(rollout, None)
    except InputError:
        return []
    return [command("rollback", rollout.id)] * rollout.row.purpose.judges_its_bundle


def _lift_bans(rollout: RolloutRecord, but_its_own: bool = False) -> list[str]:
    """Offer to lift each ban that keeps the rollout from going on. `resume` lifts its own."""
    names = [b.name for b in catalogue(rollout.session).release([rollout.row.bundle]).bundles]
    bans = select(BundleRow).filter_by(status=BundleStatus.BANNED).where(BundleRow.name.in_(names))
    return [
        command("bundle", "ban", "--lift", bundle.name)
        for bundle in rollout.session.scalars(bans)
        if not (but_its_own and bundle.banned_by_rollout == rollout.id)
    ]


def _repairs(session: Session, status: Status) -> list[str]:
    """Offer a repair for the rollout's devices that are still held, unless it would be refused."""
    repairs: list[str] = []
    held = set(session.scalars(select(HoldRow.pod).filter_by(purpose=HoldPurpose.UNHEALTHY)))
    for name in (name for name in status.pods if name in held and len(repairs) < _MOST_REPAIRS):
        pod, failed = session.get_one(PodRow, name), status.pods[name].failed_devices
        if session.get(ClaimRow, name) or pod.handed_off or not (pod.layers or pod.quarantined_by):
            continue
        if ban_on(session, intended_layers(session, pod)):
            continue
        holds = holds_on(session, name)
        devices = select(DeviceRow).filter_by(pod=name, excluded=None, retired_at=None)
        devices = devices.order_by(DeviceRow.name)
        if pod.quarantined_by:  # the repair of any one device takes up the whole pod
            names = [device.name for device in session.scalars(devices)]
            repairs += [
                command("repair", n) for n in sorted(names, key=lambda n: n not in failed)[:1]
            ]
        else:
            unhealthy = {n for n, hold in holds.items() if hold.purpose is HoldPurpose.UNHEALTHY}
            repairs += [
                command("repair", d.name) for d in session.scalars(devices) if d.node in unhealthy
            ]
    return repairs[:_MOST_REPAIRS]
