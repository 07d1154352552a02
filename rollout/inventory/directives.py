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
from rollout.inventory.selectors import matching, places
from rollout.model.documents.directives import Freeze, Pin, Target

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
    begun = [row for row in current(session, FreezeRow) if row.starts_at <= utc_now()]
    return {
        pod: _describe(f"it is in the freeze {row.name}, set", row)
        for row, pods in _with_pods(session, begun, among)
        for pod in pods
    }


def _describe(what: str, row: DirectiveRow) -> str:
    until = f" until {row.until:%Y-%m-%d %H:%M} UTC" if row.until else ""
    return f"{what} by {row.author}{until}" + (f": {row.reason}" if row.reason else "")


def list_targets(session: Session, with_past: bool = False) -> list[Target]:
    pods_of: dict[int, list[str]] = {}
    for pod, rows in sorted(pod_targets(session).items()):
        for row in rows:
            pods_of.setdefault(row.id, []).append(pod)
    return [
        Target(**_fields(row, pods_of.get(row.id, [])), bundle=row.bundle)
        for row in _rows(session, TargetRow, with_past)
    ]


def list_pins(session: Session, with_past: bool = False) -> list[Pin]:
    rows = _with_pods(session, _rows(session, PinRow, with_past))
    return [Pin(**_fields(row, pods)) for row, pods in rows]


def list_freezes(session: Session, with_past: bool = False) -> list[Freeze]:
    return [
        Freeze(**_fields(row, pods, row.starts_at), name=row.name, starts_at=row.starts_at)
        for row, pods in _with_pods(session, _rows(session, FreezeRow, with_past))
    ]


def _rows(session: Session, table: type[Row], with_past: bool) -> list[Row]:
    if with_past:
        return list(session.scalars(select(table).order_by(table.id)))
    return current(session, table)


def _fields(
    row: DirectiveRow, pods: list[str], starts_at: datetime | None = None
) -> dict[str, Any]:
    now = utc_now()
    if row.lifted_at or (row.until and row.until <= now):
        state, pods = "lifted" if row.lifted_at else "expired", []
    else:
        state = "upcoming" if starts_at and starts_at > now else "in force"
    stored = ("id", "selectors", "reason", "created_at", "until", "lifted_at", "lifted_by")
    return {key: getattr(row, key) for key in stored} | {
        "state": state,
        "pods": pods,
        "by": row.author,
    }
