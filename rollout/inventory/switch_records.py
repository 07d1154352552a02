"""Describes Ethernet switches in the documents that trays have: listings, history and drift."""

from collections.abc import Collection
from datetime import datetime
from functools import cache
from typing import Any

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from rollout.db.tables import SwitchChangeRow, SwitchRow
from rollout.inventory.bundles import catalogue
from rollout.inventory.directives import pinned_switches, switch_targets
from rollout.inventory.switches import listed_switches, switch_rows
from rollout.model.documents.inventory import (
    Drift,
    ExportedDevice,
    FirmwareChange,
    InventoryDevice,
    OffBaseline,
    OffTarget,
    UnexplainedChange,
)
from rollout.model.ethernet import OS, Switch, is_version_of, switch_image
from rollout.model.platform import Kind


def as_listed(switch: Switch) -> dict[str, Any]:
    """Return a switch's row of an inventory file."""
    own = ("name", "fabric", "pod", "rack", "os", "serial", "platform", "plane")
    return {k: getattr(switch, k) for k in own} | {"kind": Kind.ETHERNET, "bmc": "", "node": None}


def _with_versions(session: Session, names: Collection[str]) -> list[tuple[SwitchRow, Any]]:
    listed = listed_switches(session, names) if names else {}
    return [
        (
            row,
            as_listed(listed[row.name])
            | {"scanned_at": row.scanned_at, "firmware": {OS: row.version} if row.version else {}},
        )
        for row in switch_rows(session, names)
    ]


def list_switches(session: Session, names: Collection[str]) -> list[InventoryDevice]:
    return [
        InventoryDevice(
            **fields,
            manufacturer=None,
            part_number=None,
            baseline=row.baseline,
            layers=[row.baseline] if row.baseline else [],
            excluded=row.excluded,
        )
        for row, fields in _with_versions(session, names)
    ]


def export_switches(session: Session, names: Collection[str]) -> list[ExportedDevice]:
    return [ExportedDevice(**fields) for _, fields in _with_versions(session, names)]


def switch_history(session: Session, name: str) -> list[FirmwareChange]:
    query = select(SwitchChangeRow).filter_by(switch=name).order_by(SwitchChangeRow.id)
    stored = FirmwareChange.model_fields.keys() - {"component"}
    return [
        FirmwareChange(component=OS, **{key: getattr(change, key) for key in stored})
        for change in session.scalars(query)
    ]


def _last_changes(session: Session, moment: datetime | None = None) -> dict[str, SwitchChangeRow]:
    history = SwitchChangeRow
    latest = select(func.max(history.id)).group_by(history.switch)
    latest = latest.where(history.seen_at <= moment) if moment else latest
    return {
        row.switch: row for row in session.scalars(select(history).where(history.id.in_(latest)))
    }


def switches_as_of(session: Session, moment: datetime) -> list[dict[str, Any]]:
    """Return the switches at `moment` with their versions then, and their places now."""
    was_listed = SwitchRow.retired_at.is_(None) | (SwitchRow.retired_at > moment)
    query = select(SwitchRow).where(SwitchRow.added_at <= moment, was_listed)
    rows = session.scalars(query.order_by(SwitchRow.name)).all()
    listed, last = (listed_switches(session), _last_changes(session, moment)) if rows else ({}, {})
    found = []
    for row in rows:
        retired = Switch(row.name, row.fabric, row.rack, row.platform, row.os, row.plane, ())
        record = as_listed(listed.get(row.name, retired))
        record.update(firmware={}, changes={})
        if (change := last.get(row.name)) and change.version:
            origin = {"rollout": change.rollout, "changed_by": change.changed_by}
            record["changes"] = {OS: origin | {"since": change.seen_at.isoformat()}}
            record |= {"serial": change.serial, "firmware": {OS: change.version}}
        found.append(record)
    return found


def add_switch_drift(
    session: Session, drift: Drift, names: Collection[str] | None, bundle: str | None = None
) -> Drift:
    """Add how these switches differ from a bundle, or else from their baselines and targets."""
    rows = switch_rows(session, names)
    if not rows:
        return drift
    known, listed, last = catalogue(session), listed_switches(session), _last_changes(session)
    image_of = cache(lambda name, platform: switch_image(known.release([name]), platform))
    targets = {} if bundle else switch_targets(session)
    pinned = pinned_switches(session)
    for row in rows:
        target = (
            targets[row.name].bundle if row.name in targets and row.name not in pinned else None
        )
        own, wanted = (
            image_of(name, row.platform) if name else None
            for name in (bundle or row.baseline, target)
        )
        if bundle and not own:
            continue
        if not row.version:
            drift.not_scanned.append(row.name)
            drift.unknown[row.name] = (
                "excluded, and never scanned" if row.excluded else "never scanned"
            )
            continue
        found = {"pod": listed[row.name].pod, "device": row.name, "component": OS}
        if own and not is_version_of(own, row.version):
            drift.off_baseline.append(
                OffBaseline(**found, version=row.version, expected=own.expect[OS])
            )
        if target and wanted and not is_version_of(wanted, row.version):
            drift.off_target.append(
                OffTarget(
                    **found,
                    version=row.version,
                    expected=wanted.expect[OS],
                    target=target,
                    direction="unknown",
                )
            )
        drift.no_baseline += [] if own else [row.name]
        drift.not_compared += [] if own or target else [row.name]
        change = last[row.name]
        if change.previous and not change.rollout:
            drift.unexplained_changes.append(
                UnexplainedChange(
                    device=row.name,
                    component=OS,
                    previous=change.previous,
                    version=row.version,
                    seen_at=change.seen_at,
                )
            )
    return drift
