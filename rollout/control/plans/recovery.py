"""Work out what a recovery must take over, from the scheduler, Temporal's memos and the devices."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.control.plans.rollback_targets import Goals
from rollout.control.state import restores
from rollout.control.state.holds import unexplained_stops
from rollout.control.state.memos import Memo, Orders, StoppedReplica, restrictions_of
from rollout.db.tables import (
    BundleRow,
    ClaimRow,
    DeviceRow,
    HoldRow,
    MoveRow,
    PlanRow,
    PodRow,
    RolloutRow,
    SwitchRow,
)
from rollout.db.tokens import list_tokens
from rollout.inventory.bans import refuse_if_banned
from rollout.inventory.bundles import catalogue, find_bundle
from rollout.inventory.devices import devices_of, pods_of_nodes
from rollout.inventory.drift import differences
from rollout.inventory.platforms import stored_platforms
from rollout.model.device import Device
from rollout.model.errors import Conflict
from rollout.model.jobs import (
    MarkedStop,
    Moving,
    ReplicaState,
    Snapshot,
    holder_label,
    holder_of,
    is_our_label,
)
from rollout.model.observations import Observation
from rollout.model.platform import Kind
from rollout.model.states import BundleStatus, HoldPurpose
from rollout.model.text import some
from rollout.telemetry.placement import pods_by_replica


@dataclass(frozen=True)
class Outside:
    """Holds what the other stores say."""

    snapshot: Snapshot
    unknown_holds: Mapping[str, str]
    memos: Sequence[Memo]
    marked_stops: Sequence[MarkedStop] = ()


@dataclass(frozen=True)
class Unfinished:
    """Describes a pod, or one tray of a pod in service, that must be finished and verified."""

    pod: str
    tray: Device | None
    labels: dict[str, str]  # by node
    goal: list[str]


@dataclass
class RecoveryPlan:
    """Lists everything that a recovery will do."""

    evidence: str | None = None  # that the database is out of date
    orders: Orders = field(default_factory=Orders)  # that it has forgotten
    aborted: list[str] = field(default_factory=list)
    forgotten: dict[str, str] = field(default_factory=dict)  # rollouts' bundles, by id
    unfinished: list[Unfinished] = field(default_factory=list)
    kept: list[Unfinished] = field(default_factory=list)  # held as unhealthy, and not finished
    reserved: dict[str, str] = field(default_factory=dict)  # labels, by node
    stopped: list[StoppedReplica] = field(default_factory=list)
    assumed: list[str] = field(default_factory=list)  # replicas that no record shows we stopped
    powered_off: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)  # what a person must see to


def why_out_of_date(session: Session, outside: Outside) -> str | None:
    """Return the evidence that the database has been restored, or None if there is none."""
    if ahead := _memos_ahead(session, outside):
        return restores.behind_temporal(ahead[-1].bookmark)
    if outside.unknown_holds:
        return restores.behind_scheduler(outside.unknown_holds)
    return restores.evidence_of_restore(session)


def _memos_ahead(session: Session, outside: Outside) -> list[Memo]:
    ahead = [memo for memo in outside.memos if restores.is_behind(session, memo.bookmark)]
    return sorted(ahead, key=lambda memo: memo.bookmark.at)


def moves_to_assume(session: Session, outside: Outside) -> dict[tuple[str, str], Moving]:
    """Return the moves that the database may have forgotten, to read the scheduler with."""
    if not why_out_of_date(session, outside):
        return {}
    stops: list[StoppedReplica | MarkedStop] = [
        s for memo in _memos_ahead(session, outside) for s in memo.stopped
    ]
    return {(s.job, s.replica): Moving(s.stop_op or "") for s in [*stops, *outside.marked_stops]}


def devices_to_read(session: Session, outside: Outside) -> list[Device]:
    """Return the devices of the pods in which we hold a node for maintenance."""
    pod_of = pods_of_nodes(session)
    pods = {pod_of[node] for node in _maintenance_holds(session, outside.snapshot)}
    return devices_of(session, sorted(pods)) if pods else []


def _maintenance_holds(session: Session, snapshot: Snapshot) -> dict[str, str]:
    known = pods_of_nodes(session)
    return {
        node: label
        for node, label in snapshot.holds.items()
        if node in known and is_our_label(label) and label == holder_of(label)
    }


def plan_recovery(
    session: Session, outside: Outside, seen: Mapping[str, Observation], bundle: str | None
) -> RecoveryPlan:
    """Plan a recovery. `seen` has the devices that answered, and `bundle` overrides the target.

    If the database is up to date, the only work is to finish trays that are off under our holds.
    """
    plan = RecoveryPlan(why_out_of_date(session, outside))
    if plan.evidence:
        _add_forgotten_orders(session, plan, _memos_ahead(session, outside))
        known = pods_of_nodes(session)
        plan.reserved = {
            node: label
            for node, label in outside.snapshot.holds.items()
            if node in known and is_our_label(label) and label != holder_of(label)
        }
    if bundle:
        refuse_if_banned(session, [find_bundle(session, bundle).name])
    _add_unfinished(session, plan, outside, seen, bundle)
    if plan.evidence:
        _add_stopped_replicas(session, plan, outside)
        if session.scalar(select(SwitchRow.name).limit(1)):
            plan.left.append(
                "Run `rollout inventory scan`, and then `rollout status`. A switch that was "
                "drained after the backup is no longer known to be ours, so check it and undrain "
                "it by hand."
            )
        if names := [token.name for token in list_tokens(session)]:
            plan.left.append(f"Revoke any token that was revoked after the backup: {some(names)}.")
    return plan


def _add_forgotten_orders(session: Session, plan: RecoveryPlan, ahead: list[Memo]) -> None:
    statuses = dict(session.execute(select(BundleRow.name, BundleRow.status)).all())
    for memo in ahead:
        row = session.get(RolloutRow, memo.rollout)
        plan.forgotten[memo.rollout] = memo.bundle
        if row and memo.orders.aborting and not (row.aborting or row.state.ended):
            plan.aborted.append(row.id)
    orders = ahead[-1].orders if ahead else Orders()
    plan.orders.halt = orders.halt
    kept = restrictions_of(session)
    plan.orders.restrictions = [each for each in orders.restrictions if each not in kept]
    for name, why in orders.excluded.items():
        device = session.get(DeviceRow, name) or session.get(SwitchRow, name)
        if device and device.excluded is None:
            plan.orders.excluded[name] = why
    for name, why in orders.handed_off.items():
        if (pod := session.get(PodRow, name)) and pod.handed_off is None:
            plan.orders.handed_off[name] = why
    for name, why in orders.bans.items():
        if name not in statuses:
            plan.left.append(f"{name} was banned ({why}). If you add it again, ban it again.")
        elif statuses[name] is not BundleStatus.BANNED:
            plan.orders.bans[name] = why


def _add_unfinished(
    session: Session,
    plan: RecoveryPlan,
    outside: Outside,
    seen: Mapping[str, Observation],
    bundle: str | None,
) -> None:
    held = _maintenance_holds(session, outside.snapshot)
    left_behind = set(
        session.scalars(select(HoldRow.node).filter_by(purpose=HoldPurpose.UNHEALTHY))
    )
    at_work = set() if plan.evidence else set(session.scalars(select(ClaimRow.pod)))
    by_pod: dict[str, list[Device]] = {}
    for device in devices_to_read(session, outside):
        by_pod.setdefault(device.pod, []).append(device)
    for name, devices in sorted(by_pod.items()):
        pod, ours = session.get_one(PodRow, name), [d for d in devices if d.node in held]
        unrecorded = [d for d in ours if plan.evidence and d.node not in left_behind]
        free = [d for d in ours if d.excluded is None and d.name not in plan.orders.excluded]
        off = [
            d for d in free if (s := seen.get(d.name)) and s.discovery and not s.discovery.was_on
        ]
        to_do = [d for d in free if d in off or d in unrecorded]
        if name in at_work or not (to_do or unrecorded):
            continue
        labels = {d.node: held[d.node] for d in ours if d.node}
        # Others' holds hide ours, so a pod is out if none of its nodes is free or reserved.
        nodes = {device.node for device in devices if device.node}
        is_out = nodes <= outside.snapshot.holds.keys() - plan.reserved.keys()
        is_whole = bool(pod.quarantined_by or (plan.evidence and is_out))
        goal: list[str] | str = "it is excluded"
        if handed_off := pod.handed_off or plan.orders.handed_off.get(name):
            goal = f"it was {handed_off}"
        elif to_do:
            goal = _goal(session, plan, pod, labels[to_do[0].node or ""], bundle, devices, seen)
        if isinstance(goal, list):
            plan.powered_off += [device.name for device in off]
            plan.unfinished += _work(name, labels, None if is_whole else to_do, goal)
            unrecorded = [] if is_whole else [d for d in unrecorded if d not in to_do]
            goal, to_do = "it is excluded", []
        if stay := [*unrecorded, *(device for device in to_do if device not in unrecorded)]:
            plan.kept += (
                _work(name, labels, None if is_whole else unrecorded, []) if unrecorded else []
            )
            what = name if is_whole else some([device.name for device in stay])
            plan.left.append(f"{what} stays held as it is, since {goal}.")


def _work(
    pod: str, labels: dict[str, str], trays: list[Device] | None, goal: list[str]
) -> list[Unfinished]:
    """Return one piece of work for each of these trays, or with None, one for the whole pod."""
    if trays is None:
        return [Unfinished(pod, None, labels, goal)]
    return [
        Unfinished(pod, tray, {tray.node: labels[tray.node]}, goal) for tray in trays if tray.node
    ]


def _goal(
    session: Session,
    plan: RecoveryPlan,
    pod: PodRow,
    label: str,
    named: str | None,
    devices: list[Device],
    seen: Mapping[str, Observation],
) -> list[str] | str:
    """Return the layers to finish a pod with, or else why there are none.

    They are those that it was getting, or the earlier ones if those are banned.
    """
    known, platform = catalogue(session), stored_platforms(session)[pod.platform]
    banned = {
        *plan.orders.bans,
        *session.scalars(select(BundleRow.name).filter_by(status=BundleStatus.BANNED)),
    }
    below = [layer for layer in pod.layers if layer not in banned]
    if named and not any(known.release([named]).images_for(platform, kind) for kind in Kind):
        named = None
    wanted = named or _bundle_of_holder(session, plan, label)
    if wanted and wanted not in known.bundles:
        raise Conflict(
            f"{pod.name} was getting {wanted}, which this database doesn't have. Run `rollout "
            "bundle add` on its manifest, or name another bundle with --bundle."
        )
    if not (plan.evidence or named or pod.quarantined_by) and pod.layers and below == pod.layers:
        return below
    if wanted and wanted not in banned:
        return known.layers_after(wanted, below, platform)
    if wanted and not named and (earlier := Goals(session, wanted).find([pod.name], {}).of):
        return earlier[pod.name]
    versions = {name: observation.versions for name, observation in seen.items()}
    read = [device for device in devices if device.name in seen]
    for name, bundle in reversed(known.bundles.items()) if not named else ():
        if name not in banned and not bundle.is_fix and pod.platform in bundle.platforms:
            wrong = differences(known.release([name]), platform, read, versions)
            if not all(wrong.get(device.name) for device in read):
                return known.layers_after(name, below, platform)
    others = [name for name in known.bundles if name not in banned]
    if len(others) == 1 and not wanted:
        return known.layers_after(others[0], below, platform)
    why = f"{wanted}, which it was getting, is banned" if wanted else "its bundle is not known"
    return f"{why}. Name one with --bundle, or roll one out to it afterwards"


def _bundle_of_holder(session: Session, plan: RecoveryPlan, label: str) -> str | None:
    """Return the bundle of the last rollout to use a label, which a rollback inherits."""
    first = label.removeprefix(holder_label(""))
    forgotten = [b for i, b in plan.forgotten.items() if i.partition("-rollback")[0] == first]
    stored = (
        select(RolloutRow.bundle).filter_by(holder=label).order_by(RolloutRow.started_at.desc())
    )
    planned = select(PlanRow.bundle).filter_by(id=first)
    return forgotten[-1] if forgotten else session.scalar(stored) or session.scalar(planned)


def _add_stopped_replicas(session: Session, plan: RecoveryPlan, outside: Outside) -> None:
    """Find the replicas that we stopped. Only some schedulers say who stopped one."""
    snapshot, ahead = outside.snapshot, _memos_ahead(session, outside)
    states = {(job.name, r.name): r.state for job in snapshot.jobs for r in job.replicas}
    down = {k for k, s in states.items() if s in (ReplicaState.STOPPED, ReplicaState.STOPPING)}
    recorded = [
        StoppedReplica.model_validate(m, from_attributes=True)
        for m in session.scalars(select(MoveRow))
    ]
    recorded += [stopped for memo in ahead for stopped in memo.stopped]
    ours = {(each.job, each.replica): each for each in recorded if (each.job, each.replica) in down}
    marked = {(each.job, each.replica): each for each in outside.marked_stops}
    for key in ours.keys() & marked.keys():
        ours[key].stop_op = marked[key].stop_op
    plan.stopped = list(ours.values())
    unexplained = [key for key in unexplained_stops(session, snapshot) if key not in ours]
    pod_of = pods_of_nodes(session)
    out = [work.pod for work in plan.unfinished if work.tray is None]
    held = list(dict.fromkeys([*out, *(pod_of[node] for node in sorted(plan.reserved))]))
    held = [pod for pod in held if not any(pod in each.origin for each in plan.stopped)]
    placed = pods_by_replica(snapshot, pod_of)
    for job, replica in unexplained:
        sizes = [len(pods) for (its_job, _), pods in placed.items() if its_job == job]
        size = max(sizes, default=0) or (len(unexplained) == 1 and (len(out) or len(held)))
        mark = marked.get((job, replica))
        if mark and mark.nodes and held:
            platform = stored_platforms(session)[session.get_one(PodRow, held[0]).platform]
            size = math.ceil(mark.nodes / platform.trays_needed)
        if size and len(held) >= size:
            origin, held = held[:size], held[size:]
            plan.stopped.append(
                StoppedReplica(
                    job=job, replica=replica, origin=origin, stop_op=mark.stop_op if mark else None
                )
            )
            plan.assumed += [f"{job}/{replica}"] * (mark is None)
        else:
            why = "we hold no pods for it" if mark else "nothing shows that we stopped it"
            plan.left.append(f"{job}/{replica} is stopped, and {why}. Start it if it should run.")
