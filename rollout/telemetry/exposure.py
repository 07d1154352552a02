"""Works out what each pod ran over time, and when a rollout was disturbing it."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from rollout.clock import Clock
from rollout.db.tables import BaselineChangeRow, EventRow, InterruptionRow, LoadChangeRow, PodRow
from rollout.inventory.platforms import stored_platforms
from rollout.planning.audit.cost import MOVE_ENDS
from rollout.planning.gates.exposure import (
    Change,
    Exposure,
    FreeStop,
    PodExposure,
    before_their_stops,
    incidents_of,
    sweep,
)

_BEGINS = ("pod_out", "pod_patching")
# A quarantined pod stays out until some rollout verifies it.
_ENDS = ("pod_back", "devices_verified", "pod_blocked")
# How far back to look for outages that were still open when the period began. It bounds the query.
_LONGEST_OUTAGE = timedelta(days=30)


def exposure_between(
    session: Session, since: datetime, until: datetime, clock: Clock, gate_of: str | None = None
) -> Exposure:
    """Total the simulated GPU-seconds and the interruptions of each bundle in a period.

    `gate_of` names a rollout whose gate asks. The pods that a free stop upgraded in that rollout or
    in this period are then left out, since their own failure chose them.
    """
    platforms = stored_platforms(session)
    pods = {
        name: PodExposure(platform, platforms[platform].gpus_needed)
        for name, platform in session.execute(select(PodRow.name, PodRow.platform))
    }
    free_stops = _free_stops(session, since, until, clock, gate_of)
    changes = list(_changes(session, since, until))
    for stop in free_stops if gate_of else ():
        changes += [Change(stop.at, pod, begins="a free stop") for pod in stop.pods]
    changes.sort(key=lambda change: change.at)
    rows = session.execute(
        select(InterruptionRow.at, InterruptionRow.incident, InterruptionRow.pod).where(
            InterruptionRow.at.between(since, until)
        )
    )
    incidents = incidents_of((at.timestamp(), name, pod) for at, name, pod in rows)
    incidents = before_their_stops(incidents, free_stops)
    exposure = sweep(pods, changes, incidents, since.timestamp(), until.timestamp())
    for group, seconds in exposure.gpu_seconds.items():
        exposure.gpu_seconds[group] = clock.to_simulated(seconds)
    return exposure


def _free_stops(
    session: Session, since: datetime, until: datetime, clock: Clock, rollout: str | None
) -> list[FreeStop]:
    query = select(EventRow.at, EventRow.details).filter_by(name="replica_stop")
    is_wanted = (EventRow.at >= since) | (EventRow.rollout == rollout)
    return [
        FreeStop(at.timestamp(), clock.to_real(details["late_by"]), details["origin"])
        for at, details in session.execute(query.where(is_wanted, EventRow.at <= until))
        if details.get("free")
    ]


def _changes(session: Session, since: datetime, until: datetime) -> Iterator[Change]:
    for table, value in (
        (BaselineChangeRow, BaselineChangeRow.layers),
        (LoadChangeRow, LoadChangeRow.gpus),
    ):
        in_force = select(func.max(table.id)).where(table.at < since).group_by(table.pod)
        query = select(table.at, table.pod, value).order_by(table.id)
        for at, pod, new in session.execute(
            query.where(table.id.in_(in_force) | table.at.between(since, until))
        ):
            if isinstance(new, list):
                yield Change(at.timestamp(), pod, layers=tuple(new))
            elif isinstance(new, int):
                yield Change(at.timestamp(), pod, gpus=new)
    yield from _disturbances(session, since, until)


def _disturbances(session: Session, since: datetime, until: datetime) -> Iterator[Change]:
    """Yield each start and end of a pod being out, or of a replica being moved off it."""
    query = select(EventRow.at, EventRow.name, EventRow.details).where(
        EventRow.name.in_((*_BEGINS, *_ENDS, "replica_stop", *MOVE_ENDS)),
        EventRow.at.between(since - _LONGEST_OUTAGE, until),
    )
    origins: dict[tuple[str, str], list[str]] = {}
    for instant, name, details in session.execute(query.order_by(EventRow.id)):
        at = instant.timestamp()
        if name in _BEGINS:
            yield Change(at, details["pod"], begins="out")
        elif name in _ENDS:
            yield Change(at, details["pod"], ends="out")
        elif name == "replica_stop":
            replica = details["job"], details["replica"]
            origins[replica] = details["origin"]
            yield from (Change(at, pod, begins=replica) for pod in origins[replica])
        elif name != "replica_handed_over":
            replica = details["job"], details["replica"]
            yield from (Change(at, pod, ends=replica) for pod in origins.pop(replica, ()))
