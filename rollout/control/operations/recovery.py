"""Carry out a recovery: put the database right, and start rollouts that finish what it forgot."""

from collections.abc import Collection, Sequence

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from rollout.control.operations import lifecycle
from rollout.control.plans import plans
from rollout.control.plans.recovery import RecoveryPlan, Unfinished
from rollout.control.state import halts, restores, transitions
from rollout.control.state.holds import record_holds
from rollout.control.state.memos import StoppedReplica
from rollout.control.state.rollout import RolloutRecord, live_rollouts
from rollout.control.state.switches import start_afresh, switches_of
from rollout.db.command_log import Operator
from rollout.db.tables import (
    DeviceRow,
    FreezeRow,
    HoldRow,
    MoveRow,
    PinRow,
    PodRow,
    RolloutPodRow,
    SwitchRow,
)
from rollout.files.home import Home
from rollout.inventory.bans import ban
from rollout.inventory.bundles import adopt, catalogue
from rollout.inventory.devices import devices_of, pods_of_nodes
from rollout.inventory.missing_images import Needs
from rollout.inventory.platforms import stored_platforms
from rollout.model.device import Device
from rollout.model.jobs import Snapshot, holder_of
from rollout.model.policy import Policy
from rollout.model.states import (
    IN_FLIGHT,
    HoldPurpose,
    Mode,
    PauseCause,
    PodStep,
    Purpose,
    RolloutState,
)
from rollout.planning.actions import StopReplica
from rollout.planning.audit.cost import stop_details
from rollout.planning.plan import make_plan
from rollout.planning.state import MoveKind

# Activities from before the restore may hold any epoch that the database has forgotten.
_PAST_EVERY_EPOCH = 1_000_000
# These pods are out already, so no limit should keep them waiting.
_POLICY = {
    "waves": ["100%"],
    "limits": {"pods_out": "100%"},
    "training": {"spare_reserve": 0},
    "budget": {"p90": "7d"},
    "power_on_if_found_off": True,
}


def recover(
    session: Session, plan: RecoveryPlan, snapshot: Snapshot, home: Home, operator: Operator
) -> list[str]:
    """Apply a recovery plan, and return the ids of the rollouts that it starts."""
    operator.record(session, "recover", "everything")
    if plan.evidence:
        _reset(session, plan, operator)
    started, pod_of = [], pods_of_nodes(session)
    pods = [work for work in plan.unfinished if work.tray is None]
    labels = [*(label for work in pods for label in work.labels.values()), *plan.reserved.values()]
    holders = list(dict.fromkeys(map(holder_of, labels)))
    # One rollout for each label, since no scheduler can give a hold to another holder in one step.
    for holder in holders or [""] * bool(plan.stopped):
        own = [work for work in pods if min(work.labels.values()) == holder]
        reserved = [node for node, label in plan.reserved.items() if holder_of(label) == holder]
        kept = {*(work.pod for work in own), *(pod_of[node] for node in reserved)}
        stopped = [
            s for s in plan.stopped if kept & set(s.origin) or holder == (holders or [""])[-1]
        ]
        stopped = [s for s in stopped if not _is_moving(session, s)]
        kept.update(pod for each in stopped for pod in each.origin)
        if not kept:
            continue
        rollout = _start(session, own, kept, snapshot, home, operator)
        rollout.row.holder = holder or rollout.row.holder
        for node in reserved:
            record_holds(rollout, pod_of[node], [node], HoldPurpose.RESERVED)
        for each in stopped:
            _take_over_replica(rollout, each, snapshot)
        started.append(rollout.id)
    for work in (work for work in plan.unfinished if work.tray):
        started.append(_start(session, [work], [work.pod], snapshot, home, operator).id)
    if plan.kept:
        if not started:  # a hold's record belongs to a rollout
            pods_kept = {work.pod for work in plan.kept}
            started.append(_start(session, [], pods_kept, snapshot, home, operator).id)
        _keep_held(RolloutRecord(session, started[0]), plan.kept)
    if started:
        marking = update(DeviceRow).where(DeviceRow.name.in_(plan.powered_off))
        session.execute(marking.values(powered_off_by=started[0]))
    return started


def _keep_held(rollout: RolloutRecord, kept: Sequence[Unfinished]) -> None:
    """Record the holds on what can't be finished, and quarantine each such pod."""
    for work in kept:
        if work.tray is None:
            row = RolloutPodRow(
                rollout=rollout.id, pod=work.pod, wave=1, position=len(rollout.pods())
            )
            row.step, row.excused, row.reason = (
                PodStep.QUARANTINED,
                True,
                "it could not be recovered",
            )
            rollout.session.add(row)
        _take_over_holds(rollout, work)


def _take_over_holds(rollout: RolloutRecord, work: Unfinished) -> None:
    record_holds(rollout, work.pod, work.labels, HoldPurpose.UNHEALTHY)
    for node, label in work.labels.items():
        rollout.session.get_one(HoldRow, node).label = label
    if work.tray is None:
        rollout.session.get_one(PodRow, work.pod).quarantined_by = rollout.id


def _is_moving(session: Session, stopped: StoppedReplica) -> bool:
    return bool(
        session.scalar(select(MoveRow.id).filter_by(job=stopped.job, replica=stopped.replica))
    )


def _reset(session: Session, plan: RecoveryPlan, operator: Operator) -> None:
    """Drop the work that the database has in flight, and repeat the orders that it forgot."""
    restores.record_restore(session, plan.evidence or "")
    restores.mark_recovered(session)
    session.execute(update(PodRow).values(epoch=PodRow.epoch + _PAST_EVERY_EPOCH))
    session.execute(update(SwitchRow).values(epoch=SwitchRow.epoch + _PAST_EVERY_EPOCH))
    session.execute(delete(MoveRow))
    session.execute(delete(HoldRow).where(HoldRow.purpose != HoldPurpose.UNHEALTHY))
    for name, why in plan.orders.bans.items():
        ban(session, name, why)
        operator.record(session, "bundle ban", name)
    for name, why in plan.orders.excluded.items():
        (session.get(SwitchRow, name) or session.get_one(DeviceRow, name)).excluded = why
    for name, why in plan.orders.handed_off.items():
        session.get_one(PodRow, name).handed_off = why
    for each in plan.orders.restrictions:
        session.add((FreezeRow if each.name else PinRow)(**each.model_dump(exclude_none=True)))
    for rollout in live_rollouts(session):
        row = rollout.row
        row.epoch = (row.epoch or 0) + _PAST_EVERY_EPOCH
        for pod in rollout.pods():
            if pod.step in IN_FLIGHT or pod.step is PodStep.CLOSING:
                rollout.force_step(pod, PodStep.PENDING)
                lifecycle.clear_results(rollout, pod)
        for switch in (each for each in switches_of(rollout) if each.step in IN_FLIGHT):
            start_afresh(rollout, switch)
        rollout.log("recovered", by=operator.name)
        if row.aborting and row.state is RolloutState.PAUSED:
            transitions.resume(rollout, rollout.abort_reason())
        elif rollout.id in plan.aborted or row.purpose in (Purpose.FIX, Purpose.RECOVERY):
            why = "aborted before the restore" if rollout.id in plan.aborted else "taken over"
            transitions.abort(rollout, f"{why}; {operator.describe('recovered')}", None, False)
        elif row.pause_cause in (PauseCause.RESTORED, PauseCause.SITE, PauseCause.HALT):
            reason = f"{operator.describe('recovered')}. Resume it if it should still go on"
            transitions.pause(rollout, PauseCause.OPERATOR, reason)
    if plan.orders.halt:
        halts.halt(
            session, Operator(operator.name, f"before the restore it was {plan.orders.halt}")
        )


def _start(
    session: Session,
    unfinished: Sequence[Unfinished],
    pods: Collection[str],
    snapshot: Snapshot,
    home: Home,
    operator: Operator,
) -> RolloutRecord:
    """Start a rollout that finishes this work, and that may hold the other `pods` meanwhile."""
    known, policy = catalogue(session), Policy.model_validate(_POLICY).without_a_canary()
    layers = list(dict.fromkeys(name for work in unfinished for name in work.goal))
    if not layers:  # it will flash nothing, but every rollout has a bundle
        platforms = {session.get_one(PodRow, pod).platform for pod in pods}
        layers = [name for name, b in known.bundles.items() if platforms & set(b.platforms)][-1:]
    request = plans.gather(
        session,
        known.main_bundle(layers),
        policy,
        sorted(pods),
        snapshot,
        home,
        Purpose.RECOVERY,
        layers,
    )
    tray = unfinished[0].tray if unfinished else None
    request.mode = Mode.REPAIR if tray else Mode.OUTAGE
    request.selected, request.unfit = [work.pod for work in unfinished], {}
    plan, _ = make_plan(plans.new_plan_id(), request)
    if tray:
        plan.repairs, plan.devices = tray.name, {tray.pod: [tray.name]}
    lifecycle.store_and_start(session, plan, policy, home.clock, operator)
    rollout = RolloutRecord(session, plan.id)
    for work in unfinished:
        rollout.pod(work.pod).goal, rollout.pod(work.pod).excused = work.goal, True
        _take_over_holds(rollout, work)
    return rollout


def _take_over_replica(rollout: RolloutRecord, stopped: StoppedReplica, snapshot: Snapshot) -> None:
    session = rollout.session
    session.add(
        MoveRow(
            rollout=rollout.id,
            **stopped.model_dump(exclude={"stop_op"}),
            kind=MoveKind.ROTATE,
            promised=[],
            stop_op=stopped.stop_op or f"{rollout.id}-{stopped.job}-{stopped.replica}",
            stopped_at=rollout.now,
            stop_acknowledged=True,
        )
    )
    pod = session.get_one(PodRow, stopped.origin[0])
    pool = (pod.fabric, pod.platform)
    stop = StopReplica(
        stopped.job, stopped.replica, MoveKind.ROTATE, pool, stopped.origin, [], stopped.trays
    )
    job = next(job for job in snapshot.jobs if job.name == stopped.job)
    details = stop_details(stop, job, stored_platforms(session)[pod.platform])
    rollout.log("replica_stop", **details, inherited=True)


def adopt_scanned_baselines(session: Session, bundles: Collection[str]) -> None:
    """Give each pod the baseline from a forgotten rollout, if a scan shows that it runs it."""
    known, platforms, needs = catalogue(session), stored_platforms(session), Needs(session)
    pods = session.scalars(select(PodRow).filter_by(quarantined_by=None)).all()
    members: dict[str, list[Device]] = {}
    for device in devices_of(session, [pod.name for pod in pods]):
        members.setdefault(device.pod, []).extend([device] * needs.is_scanned(device))
    for name in (name for name in known.bundles if name in bundles):
        release = known.release([name])
        for pod in pods:
            platform, devices = platforms[pod.platform], members.get(pod.name)
            is_for_it = any(pod.platform in bundle.platforms for bundle in release.bundles)
            if is_for_it and devices and not needs.of_pod(release, platform, devices):
                adopt(session, pod, name, known, platform)
