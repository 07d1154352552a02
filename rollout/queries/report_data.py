"""Reads the data that the HTML report is made from."""

from collections import defaultdict
from collections.abc import Iterator

from sqlalchemy import distinct, func, select
from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.control.plans.plans import find_plan
from rollout.control.state.rollout import RolloutRecord, rollbacks_of
from rollout.db.tables import (
    DeviceResultRow,
    DeviceRow,
    EventRow,
    FirmwareChangeRow,
    HoldRow,
    PlanRow,
    PodRow,
    RolloutRow,
    SwitchChangeRow,
)
from rollout.inventory.devices import pods_in_inventory
from rollout.model.ethernet import OS
from rollout.model.plan import Draw
from rollout.model.report_data import Repair, ReportData, RolloutHistory, VersionChange
from rollout.model.states import HoldPurpose
from rollout.model.status import Status
from rollout.planning.audit.decision_log import BOOKKEEPING
from rollout.queries.failed_devices import resolution, serial_then
from rollout.queries.status import as_it_is_now, own_status


def read_report_data(session: Session, plan_id: str, has_no_server: bool = False) -> ReportData:
    plan, row = find_plan(session, plan_id), session.get_one(PlanRow, plan_id)
    plan.draw = Draw.model_validate(row.draw) if row.draw else None
    in_use = set(pods_in_inventory(session))
    in_use.update(name for wave in plan.waves for name in wave.pods)
    fabrics = defaultdict(list)
    for name, fabric in sorted(session.execute(select(PodRow.name, PodRow.fabric))):
        if name in in_use:
            fabrics[fabric].append(name)
    is_started = session.get(RolloutRow, plan_id) is not None
    return ReportData(
        plan=plan,
        planned_at=row.created_at,
        planned_by=row.created_by,
        made_at=utc_now(),
        fabrics=dict(sorted(fabrics.items())),
        history=_history(session, plan_id, has_no_server) if is_started else None,
    )


def _history(session: Session, rollout_id: str, has_no_server: bool) -> RolloutHistory:
    """Return the history of a rollout and its rollbacks, timed from the rollout's start."""
    first = RolloutRecord(session, rollout_id)
    rollouts = [
        first,
        *(RolloutRecord(session, row.id) for row in rollbacks_of(session, rollout_id)),
    ]
    events = [
        event | {"t": event["t"] + first.t(rollout.row.started_at), "undoing": rollout is not first}
        for rollout in rollouts
        for event in rollout.events_where(EventRow.name.not_in(BOOKKEEPING))
    ]
    # The report shows the phases of the first attempt only, and they are slow to read.
    statuses = [own_status(session, r.id, with_phases=r is first) for r in rollouts]
    repairs = {
        (repair.pod, repair.device or ""): repair
        for rollout, status in zip(rollouts, statuses, strict=True)
        for repair in _repairs(rollout, status)
    }
    return RolloutHistory(
        status=as_it_is_now(session, statuses[0], with_phases=False, has_no_server=has_no_server),
        attempt=statuses[0],
        events=events,
        end=first.t(rollouts[-1].row.ended_at or rollouts[-1].now),
        repairs=[repairs[key] for key in sorted(repairs)],
        changes=[each for r in rollouts for each in _changes(r, undoing=r is not first)],
    )


def _changes(rollout: RolloutRecord, undoing: bool) -> list[VersionChange]:
    """Return the changes that were read back from devices after this rollout's writes."""
    history = FirmwareChangeRow
    change = (history.component, history.previous, history.version)
    query = select(*change, func.count(distinct(history.device))).filter_by(rollout=rollout.id)
    found = [
        VersionChange(component=name, previous=old, version=new, devices=count, undoing=undoing)
        for name, old, new, count in rollout.session.execute(query.group_by(*change))
    ]
    versions = (SwitchChangeRow.previous, SwitchChangeRow.version)
    switches = select(*versions, func.count()).filter_by(rollout=rollout.id).group_by(*versions)
    found += [
        VersionChange(component=OS, previous=old, version=new, devices=count, undoing=undoing)
        for old, new, count in rollout.session.execute(switches)
    ]
    return sorted(found, key=lambda c: (c.component, c.previous or "", c.version or ""))


def _repairs(rollout: RolloutRecord, status: Status) -> Iterator[Repair]:
    """Yield each pod that a rollout quarantined, and each device that it left behind."""
    session = rollout.session
    unhealthy = select(HoldRow.node).where(HoldRow.purpose == HoldPurpose.UNHEALTHY)
    held = set(session.scalars(unhealthy))
    for name, pod in status.pods.items():
        if pod.state == "blocked" or not (pod.failed_devices or pod.state == "quarantined"):
            continue
        row = session.get_one(PodRow, name)
        is_out = row.quarantined_by is not None
        if pod.state == "quarantined":
            yield Repair(
                pod=name,
                reason=pod.reason or "",
                is_held=is_out,
                sequel=None if is_out else "out of quarantine",
                handed_off=row.handed_off,
            )
        for device_name, error in pod.failed_devices.items():
            device = session.get_one(DeviceRow, device_name)
            result = session.get_one(DeviceResultRow, (rollout.id, name, device_name))
            yield Repair(
                pod=name,
                reason=error,
                device=device_name,
                rack=device.rack,
                serial=serial_then(rollout, result, device),
                bmc=device.bmc,
                is_off=device.powered_off_by is not None,
                is_held=is_out or device.node in held,
                sequel=resolution(rollout, device),
                handed_off=row.handed_off,
            )
