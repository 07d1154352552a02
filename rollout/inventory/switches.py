"""Looks up Ethernet switches, and records what is read from them."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.db.tables import SWITCH_IN_USE, LeafPodRow, RolloutRow, SwitchChangeRow, SwitchRow
from rollout.inventory.bundles import catalogue
from rollout.inventory.layout import at_least
from rollout.model.bundle import Image
from rollout.model.errors import Conflict
from rollout.model.ethernet import (
    SWITCH_PLATFORMS,
    Switch,
    SwitchObservation,
    SwitchReading,
    is_version_of,
    switch_image,
)
from rollout.planning.planes import SpineHealth


def switch_rows(session: Session, names: Collection[str] | None = None) -> list[SwitchRow]:
    """Return the switches that are in use, or those of them that have these names."""
    query = select(SwitchRow).where(SWITCH_IN_USE).order_by(SwitchRow.name)
    if names is None:
        return list(session.scalars(query))
    wanted = set(names)
    rows = session.scalars(query.where(at_least(SwitchRow.name, wanted))) if wanted else ()
    return [row for row in rows if row.name in wanted]


def pods_of_leaves(
    session: Session, names: Collection[str] | None = None
) -> dict[str, tuple[str, ...]]:
    """Return the pods that each leaf serves. With `names`, other leaves may be left out."""
    query = select(LeafPodRow.switch, LeafPodRow.pod)
    if names is not None:
        query = query.where(at_least(LeafPodRow.switch, names))
    pods = defaultdict(list)
    for switch, pod in session.execute(query):
        pods[switch].append(pod)
    return {switch: tuple(sorted(its)) for switch, its in pods.items()}


def listed_switches(session: Session, names: Collection[str] | None = None) -> dict[str, Switch]:
    """Return the switches that are in use, as an operator lists them."""
    row = SwitchRow
    query = select(row.name, row.fabric, row.rack, row.platform, row.os, row.plane, row.serial)
    query = query.where(SWITCH_IN_USE).order_by(row.name)
    wanted = None if names is None else set(names)
    rows = session.execute(query if wanted is None else query.where(at_least(row.name, wanted)))
    found = [each for each in rows if wanted is None or each.name in wanted]
    pods = pods_of_leaves(session, wanted) if found else {}
    return {
        name: Switch(name, fabric, rack, platform, os, plane, pods.get(name, ()), serial)
        for name, fabric, rack, platform, os, plane, serial in found
    }


def find_switch(session: Session, name: str, even_if_retired: bool = False) -> SwitchRow | None:
    """Return the switch of this name, or None if it is not a switch's."""
    row = session.get(SwitchRow, name)
    if row and row.retired_at and not even_if_retired:
        raise Conflict(f"{name} is retired. Import it again to bring it back.")
    return row


def switch_fabrics(session: Session) -> list[str]:
    return list(session.scalars(select(SwitchRow.fabric).where(SWITCH_IN_USE).distinct()))


def spine_health(row: SwitchRow, problem: str | None = None) -> SpineHealth:
    """Describe a spine by its last reading. `problem` says what has been found wrong since."""
    if not problem and row.is_drained:
        problem = "is drained"
    elif not problem and row.version and not (row.links_up and row.sessions_up):
        problem = f"has no {'BGP session' if row.links_up else 'link'} up"
    up, most = (row.links_up, row.sessions_up), (row.most_links, row.most_sessions)
    return SpineHealth(row.name, row.plane or "", problem, up, most)


def record_reading(
    session: Session, seen: SwitchObservation, by: tuple[RolloutRow, Image] | None = None
) -> bool:
    """Store a reading, and return whether the version has changed.

    `by` is the rollout that has just activated an image on the switch.
    """
    row, reading, now = session.get_one(SwitchRow, seen.switch), seen.reading, utc_now()
    row.serial = reading.serial or row.serial
    if has_changed := reading.version != row.version:
        change = SwitchChangeRow(switch=row.name, serial=row.serial, seen_at=now)
        change.previous, change.version = row.version, reading.version
        if by:
            change.rollout, change.changed_by = by[0].id, by[0].started_by
            change.image_sha256 = by[1].sha256 if reading.runs(by[1]) else None
        session.add(change)
        row.staged = None
    row.version, row.scanned_at, row.pins = reading.version, now, dict(seen.pins)
    row.is_drained, row.links_up = reading.drained, reading.links_up
    row.sessions_up = reading.sessions_up
    if not (reading.drained or row.claimed_by):
        row.drained_by = None  # someone has lifted it, so the next drain will be theirs
    row.most_links = max(row.most_links, reading.links_up)
    row.most_sessions = max(row.most_sessions, reading.sessions_up)
    return has_changed


def record_scanned(session: Session, seen: SwitchObservation) -> bool:
    """Store a scan's reading, and notice a failure that someone has dealt with."""
    has_changed = record_reading(session, seen)
    row = session.get_one(SwitchRow, seen.switch)
    lacks_links = row.before and seen.reading.missing_since(SwitchReading(**row.before))
    if not (seen.reading.drained or lacks_links):
        row.failure = row.before = None
    return has_changed


def forget_switch_hardware(session: Session, row: SwitchRow, by: str) -> None:
    """Record that the switch's hardware has gone. Its history stays."""
    if row.version:
        gone = {"serial": row.serial, "previous": row.version, "changed_by": by}
        session.add(SwitchChangeRow(switch=row.name, seen_at=utc_now(), **gone))
    row.serial = row.version = row.scanned_at = row.staged = None
    row.drained_by = row.failure = row.before = None
    row.pins, row.is_drained = {}, False
    row.links_up = row.sessions_up = row.most_links = row.most_sessions = 0


def find_switch_baselines(session: Session, rows: Iterable[SwitchRow] | None = None) -> None:
    """Give each switch that has no baseline the newest bundle that it is seen to run."""
    if rows is None:
        rows = session.scalars(select(SwitchRow).filter_by(baseline=None).where(SWITCH_IN_USE))
    lacking = [row for row in rows if row.version and not row.baseline]
    known = catalogue(session) if lacking else None
    images = [
        (name, platform, image)
        for name in (reversed(known.bundles) if known else ())
        for platform in SWITCH_PLATFORMS
        if known and (image := switch_image(known.release([name]), platform))
    ]
    for row in lacking:
        fitting = (
            n for n, its, i in images if its == row.platform and is_version_of(i, row.version)
        )
        row.baseline = next(fitting, None)
