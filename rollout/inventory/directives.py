"""Finds the targets, pins and freezes that are in force, and the pods that they apply to.

Selectors are stored, and not their pods, so a pod that is imported later is covered too.
"""

from collections.abc import Collection, Sequence
from datetime import datetime
from functools import cache
from typing import Any, TypeVar

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.db.tables import DirectiveRow, FreezeRow, PinRow, TargetRow
from rollout.inventory.bundles import catalogue
from rollout.inventory.layout import layout_of
from rollout.inventory.selectors import matching, places, switch_places
from rollout.inventory.switches import listed_switches
from rollout.model.documents.directives import Freeze, Pin, Target
from rollout.model.ethernet import switch_image

Row = TypeVar("Row", bound=DirectiveRow)


def current(session: Session, table: type[Row]) -> list[Row]:
    """Return the rows that have not expired or been lifted, oldest first."""
    lasts = table.until.is_(None) | (table.until > utc_now())
    query = select(table).where(table.lifted_at.is_(None), lasts).order_by(table.id)
    return list(session.scalars(query))


def _with_pods(
    session: Session, rows: Sequence[Row], among: Collection[str] | None = None
) -> list[tuple[Row, list[str]]]:
    """Pair each row with its pods. Those that are not `among` these may be left out."""
    selectors = [each for row in rows for each in row.selectors]
    found = places(session, selectors, among) if rows else []
    return [(row, matching(found, row.selectors, strict=False).pods) for row in rows]


def pod_targets(
    session: Session, among: Collection[str] | None = None
) -> dict[str, list[TargetRow]]:
    """Return the targets of each pod that has any: its main one, and then its fixes.

    The target that was set last wins, among those with images for the pod's platform. A fix goes
    on top of whatever a pod runs, so it displaces no target, and stays one until a bundle has
    something newer.
    """
    rows = current(session, TargetRow)
    if not rows:
        return {}
    known, found = catalogue(session), dict[str, list[TargetRow]]()
    pools = layout_of(session).pools

    @cache
    def stays(earlier: str, later: str) -> bool:
        bundle = known.bundles[earlier]
        return bundle.is_fix and bundle in known.wanted(later, [earlier]).bundles

    for row, pods in _with_pods(session, rows, among):
        platforms = {
            name for each in known.release([row.bundle]).bundles for name in each.platforms
        }
        for pod in (pod for pod in pods if pools[pod][1] in platforms):
            others = [each for each in found.get(pod, ()) if each.bundle != row.bundle]
            if known.bundles[row.bundle].is_fix:
                found[pod] = [*others, row]
            else:
                found[pod] = [row, *(each for each in others if stays(each.bundle, row.bundle))]
    return found


def pinned_pods(session: Session, among: Collection[str] | None = None) -> dict[str, str]:
    """Return each pinned pod, with a sentence that says who pinned it, until when and why."""
    pins = _with_pods(session, current(session, PinRow), among)
    return {pod: _describe("it is pinned", row) for row, pods in pins for pod in pods}


def frozen_pods(session: Session, among: Collection[str] | None = None) -> dict[str, str]:
    """Return each pod that is in a freeze now, with a sentence that describes the freeze."""
    freezes = _with_pods(session, _begun_freezes(session), among)
    return {pod: _describe_freeze(row) for row, pods in freezes for pod in pods}


def _with_switches(session: Session, rows: Sequence[Row]) -> list[tuple[Row, Sequence[str]]]:
    found = switch_places(session) if rows else []
    return [(row, matching(found, row.selectors, strict=False).switches) for row in rows]


def switch_targets(session: Session) -> dict[str, TargetRow]:
    """Return each Ethernet switch's target: the last that has an image for its platform."""
    targets = _with_switches(session, current(session, TargetRow))
    if not any(names for _, names in targets):
        return {}
    known, switches = catalogue(session), listed_switches(session)
    has_image = cache(lambda bundle, platform: switch_image(known.release([bundle]), platform))
    return {
        name: row
        for row, names in targets
        for name in names
        if has_image(row.bundle, switches[name].platform)
    }


def pinned_switches(session: Session) -> dict[str, str]:
    pins = _with_switches(session, current(session, PinRow))
    return {name: _describe("it is pinned", row) for row, names in pins for name in names}


def frozen_switches(session: Session) -> dict[str, str]:
    freezes = _with_switches(session, _begun_freezes(session))
    return {name: _describe_freeze(row) for row, names in freezes for name in names}


def _begun_freezes(session: Session) -> list[FreezeRow]:
    return [row for row in current(session, FreezeRow) if row.starts_at <= utc_now()]


def _describe_freeze(row: FreezeRow) -> str:
    return _describe(f"it is in the freeze {row.name}, set", row)


def _describe(what: str, row: DirectiveRow) -> str:
    until = f" until {row.until:%Y-%m-%d %H:%M} UTC" if row.until else ""
    return f"{what} by {row.author}{until}" + (f": {row.reason}" if row.reason else "")


def list_targets(session: Session, with_past: bool = False) -> list[Target]:
    pods_of: dict[int, list[str]] = {}
    for pod, rows in sorted(pod_targets(session).items()):
        for row in rows:
            pods_of.setdefault(row.id, []).append(pod)
    switches_of: dict[int, list[str]] = {}
    for switch, row in sorted(switch_targets(session).items()):
        switches_of.setdefault(row.id, []).append(switch)
    return [
        Target(
            **_fields(row, pods_of.get(row.id, []), switches_of.get(row.id, [])), bundle=row.bundle
        )
        for row in _rows(session, TargetRow, with_past)
    ]


def list_pins(session: Session, with_past: bool = False) -> list[Pin]:
    return [Pin(**_fields(*each)) for each in _covering(session, PinRow, with_past)]


def list_freezes(session: Session, with_past: bool = False) -> list[Freeze]:
    return [
        Freeze(**_fields(row, pods, names, row.starts_at), name=row.name, starts_at=row.starts_at)
        for row, pods, names in _covering(session, FreezeRow, with_past)
    ]


def _covering(
    session: Session, table: type[Row], with_past: bool
) -> list[tuple[Row, list[str], Sequence[str]]]:
    """Return each row with its pods and its Ethernet switches."""
    rows = _rows(session, table, with_past)
    both = zip(_with_pods(session, rows), _with_switches(session, rows), strict=True)
    return [(row, pods, switches) for (row, pods), (_, switches) in both]


def _rows(session: Session, table: type[Row], with_past: bool) -> list[Row]:
    if with_past:
        return list(session.scalars(select(table).order_by(table.id)))
    return current(session, table)


def _fields(
    row: DirectiveRow, pods: list[str], switches: Sequence[str], starts_at: datetime | None = None
) -> dict[str, Any]:
    now = utc_now()
    if row.lifted_at or (row.until and row.until <= now):
        state, pods, switches = "lifted" if row.lifted_at else "expired", [], []
    else:
        state = "upcoming" if starts_at and starts_at > now else "in force"
    stored = ("id", "selectors", "reason", "created_at", "until", "lifted_at", "lifted_by")
    return {key: getattr(row, key) for key in stored} | {
        "state": state,
        "pods": pods,
        "switches": list(switches),
        "by": row.author,
    }
