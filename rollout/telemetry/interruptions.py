"""Records what the scheduler is running, and the interruptions that it or a file reports."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import insert, select, update
from sqlalchemy.orm import Session

from rollout.db.tables import (
    IN_USE,
    CoverageRow,
    DeviceRow,
    InterruptionRow,
    LoadChangeRow,
    PodRow,
    TrayFaultRow,
    WatchRow,
)
from rollout.inventory.devices import pods_of_nodes
from rollout.inventory.layout import at_least
from rollout.inventory.platforms import stored_platforms
from rollout.model.documents.site import RecordedInterruption
from rollout.model.interruptions import Interruption, NodeFailure
from rollout.model.jobs import ReplicaState, Snapshot
from rollout.telemetry.job_overrides import forget_ended

SCHEDULER = "scheduler"
# A scheduler may report an interruption late, so each query overlaps the last by this much.
_REPORTED_WITHIN = timedelta(hours=1)


@dataclass
class SchedulerReading:
    """Holds the result of one attempt to read the scheduler."""

    read_at: datetime
    snapshot: Snapshot | None = None
    interruptions: Sequence[Interruption | NodeFailure] | None = None
    unreadable: str | None = None


def places_by_any_name(session: Session) -> dict[str, dict[str, tuple[str, str | None]]]:
    """Return tables for finding a pod and a node by a pod's, a node's or a device's name."""
    devices = session.execute(select(DeviceRow.name, DeviceRow.pod, DeviceRow.node))
    return {
        "pod": {name: (name, None) for name in session.scalars(select(PodRow.name))},
        "node": {node: (pod, node) for node, pod in pods_of_nodes(session).items()},
        "device": {name: (pod, node) for name, pod, node in devices},
    }


def add_interruptions(session: Session, found: Sequence[Interruption], source: str) -> int:
    """Store interruptions, and return how many were new.

    A scheduler may know pods that are not in the inventory. Their interruptions are ignored.
    """
    if not found:
        return 0
    named = at_least(PodRow.name, {each.pod for each in found})
    pods = set(session.scalars(select(PodRow.name).where(named)))
    times = [each.time for each in found]
    known = select(InterruptionRow.at, InterruptionRow.pod, InterruptionRow.incident)
    known = known.where(InterruptionRow.at.between(min(times), max(times)))
    had = {(at, pod, name) for at, pod, name in session.execute(known)}
    new = sorted({(e.time, e.pod, e.id) for e in found if e.pod in pods} - had)
    rows = [{"at": at, "pod": pod, "incident": name, "source": source} for at, pod, name in new]
    if rows:
        session.connection().execute(insert(InterruptionRow), rows)
    _add_tray_faults(session, [each for each in found if each.node])
    return len(rows)


def _add_tray_faults(session: Session, found: Sequence[Interruption]) -> None:
    if not found:
        return
    in_their_pods = at_least(DeviceRow.pod, {each.pod for each in found})
    nodes = select(DeviceRow.node, DeviceRow.name).where(IN_USE, in_their_pods)
    trays = dict(session.execute(nodes).all())
    times = [each.time for each in found]
    known = select(TrayFaultRow.at, TrayFaultRow.device, TrayFaultRow.incident)
    had = set(
        map(tuple, session.execute(known.where(TrayFaultRow.at.between(min(times), max(times)))))
    )
    new = sorted({(e.time, trays[e.node], e.id) for e in found if e.node in trays} - had)
    if rows := [{"at": at, "device": tray, "incident": name} for at, tray, name in new]:
        session.connection().execute(insert(TrayFaultRow), rows)


def add_coverage(session: Session, source: str, since: datetime, until: datetime) -> None:
    session.add(CoverageRow(source=source, since=since, until=until))


def periods_covered(session: Session) -> list[tuple[datetime, datetime]]:
    """Return the periods in which every interruption was recorded, merging any that overlap."""
    periods: list[tuple[datetime, datetime]] = []
    for row in session.scalars(select(CoverageRow).order_by(CoverageRow.since)):
        if periods and row.since <= periods[-1][1]:
            periods[-1] = (periods[-1][0], max(periods[-1][1], row.until))
        else:
            periods.append((row.since, row.until))
    return periods


def next_to_ask_since(session: Session, now: datetime) -> datetime:
    """Return the time from which to ask the scheduler for interruptions."""
    until = session.scalar(select(CoverageRow.until).filter_by(source=SCHEDULER))
    return (until or now) - _REPORTED_WITHIN


def _on_pods(session: Session, found: Sequence[Interruption | NodeFailure]) -> list[Interruption]:
    pod_of = pods_of_nodes(session) if any(isinstance(f, NodeFailure) for f in found) else {}
    return [
        Interruption(id=each.id, time=each.time, pod=pod_of.get(each.node, ""), node=each.node)
        if isinstance(each, NodeFailure)
        else each
        for each in found
    ]


def record_reading(session: Session, reading: SchedulerReading) -> None:
    """Store a reading's interruptions and, unless a newer reading is stored, each pod's load."""
    add_interruptions(session, _on_pods(session, reading.interruptions or ()), SCHEDULER)
    watch = session.get(WatchRow, 1) or WatchRow(id=1, read_at=reading.read_at)
    if reading.read_at < watch.read_at:
        return  # another worker has stored a newer reading
    watch.read_at, watch.unreadable = reading.read_at, reading.unreadable
    session.add(watch)
    if reading.interruptions is not None:
        if covered := session.scalar(select(CoverageRow).filter_by(source=SCHEDULER)):
            covered.until = reading.read_at
        else:
            add_coverage(session, SCHEDULER, reading.read_at, reading.read_at)
    if reading.snapshot:
        _record_loads(session, reading.snapshot, reading.read_at)
        forget_ended(session, reading.snapshot)


def _record_loads(session: Session, snapshot: Snapshot, at: datetime) -> None:
    platforms = stored_platforms(session)
    pods = session.execute(select(PodRow.name, PodRow.platform, PodRow.running_gpus)).all()
    gpus_needed = {name: platforms[platform].gpus_needed for name, platform, _ in pods}
    running = [r for job in snapshot.jobs for r in job.replicas if r.state is ReplicaState.RUNNING]
    pod_of = {} if all(replica.pods for replica in running) else pods_of_nodes(session)
    gpus: Counter[str] = Counter()
    for replica in running:
        for pod in gpus_needed.keys() & replica.pods:
            gpus[pod] += replica.gpus // len(replica.pods) if replica.gpus else gpus_needed[pod]
    gpus_per_tray = {name: platforms[platform].gpus_per_tray for name, platform, _ in pods}
    for node in {node for r in running if not r.pods for node in r.nodes} & pod_of.keys():
        gpus[pod_of[node]] += gpus_per_tray[pod_of[node]]
    changed = [name for name, _, before in pods if before != gpus[name]]
    if changed:
        session.execute(update(PodRow), [{"name": n, "running_gpus": gpus[n]} for n in changed])
        rows = [{"pod": name, "at": at, "gpus": gpus[name]} for name in changed]
        session.connection().execute(insert(LoadChangeRow), rows)


def list_interruptions(session: Session, since: datetime | None) -> list[RecordedInterruption]:
    query = select(InterruptionRow).order_by(InterruptionRow.at)
    return [
        RecordedInterruption(id=row.incident, time=row.at, pod=row.pod, source=row.source)
        for row in session.scalars(query.where(InterruptionRow.at >= since) if since else query)
    ]
