"""Reads everything on record about one pod in one rollout."""

from collections import defaultdict

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.control.state.rollout import RolloutRecord, rollbacks_of
from rollout.db.tables import (
    DeviceResultRow,
    DeviceRow,
    EventRow,
    IntentRow,
    PhaseResultRow,
    PodRow,
    RolloutPodRow,
)
from rollout.inventory.bans import ban_on
from rollout.model.events import Event, event
from rollout.model.progress import DeviceStep
from rollout.model.status import DeviceStatus, PodDetail
from rollout.planning.audit.decision_log import BOOKKEEPING
from rollout.queries.failed_devices import resolution, serial_then
from rollout.queries.status import command_outputs, pod_statuses, refuse_unless_in


def pod_details(session: Session, rollout_id: str, pod: str) -> list[PodDetail]:
    """Return a pod's details in a rollout, and then in each rollback that includes the pod."""
    rollout = RolloutRecord(session, rollout_id)
    refuse_unless_in(rollout, pod)
    rollbacks = [
        RolloutRecord(session, row.id)
        for row in rollbacks_of(session, rollout_id)
        if session.get(RolloutPodRow, (row.id, pod))
    ]
    return [_detail(each, session.get_one(PodRow, pod)) for each in (rollout, *rollbacks)]


def _detail(rollout: RolloutRecord, pod: PodRow) -> PodDetail:
    status = pod_statuses(rollout, [rollout.pod(pod.name)])[pod.name]
    outputs = command_outputs(rollout.session, rollout.id, pod.name)
    return PodDetail(
        id=rollout.id,
        pod=pod.name,
        fabric=pod.fabric,
        platform=pod.platform,
        budget_minutes=rollout.policy.budget.p90 / 60,
        rollout_has_ended=rollout.row.state.ended,
        is_quarantined_now=pod.quarantined_by is not None,
        ban=ban_on(rollout.session, [rollout.row.bundle]),
        status=status,
        events=sorted(
            _events(rollout, pod.name) + _phases(rollout, pod.name), key=lambda e: e["at"]
        ),
        devices=_devices(rollout, pod.name),
        failed_commands=[output.model_dump(mode="json") for output in outputs if output.failure],
        has_gone_out=rollout.pod(pod.name).out_at is not None,
    )


def _events(rollout: RolloutRecord, pod: str) -> list[Event]:
    """Return the events that involve a pod.

    They are filtered in Python, because PostgreSQL refuses to query JSON that holds a NUL.
    """
    return [
        each
        for each in rollout.events_where(EventRow.name.not_in(BOOKKEEPING))
        if pod in (each.get("pod"), *each.get("origin", ()), *each.get("pods", ()))
    ]


def _phases(rollout: RolloutRecord, pod: str) -> list[Event]:
    rows = rollout.session.scalars(select(PhaseResultRow).filter_by(rollout=rollout.id, pod=pod))
    return [
        event(
            rollout.t(row.started_at),
            "phase",
            phase=row.phase,
            minutes=round(
                rollout.clock.between(row.started_at, row.ended_at or rollout.now) / 60, 1
            ),
            summary=row.summary if row.ended_at else "under way",
            at=row.started_at.isoformat(),
        )
        for row in rows
    ]


def _devices(rollout: RolloutRecord, pod: str) -> list[DeviceStatus]:
    actions: dict[str | None, list[Event]] = defaultdict(list)
    intents = select(IntentRow).filter_by(rollout=rollout.id, pod=pod).order_by(IntentRow.id)
    for intent in rollout.session.scalars(intents):
        actions[intent.device].append(event(rollout.t(intent.at), intent.action))
    results = (
        select(DeviceResultRow, DeviceRow)
        .join(DeviceRow, DeviceRow.name == DeviceResultRow.device)
        .where(DeviceResultRow.rollout == rollout.id, DeviceResultRow.pod == pod)
    )
    return [
        DeviceStatus(
            name=device.name,
            kind=device.kind,
            serial=serial_then(rollout, result, device),
            bmc=device.bmc,
            step=DeviceStep(result.progress.get("step", 0)).name.lower(),
            error=result.error,
            cause=result.cause,
            powered_off=device.powered_off_by is not None,
            sequel=resolution(rollout, device) if result.error else None,
            earlier_faults=result.progress.get("earlier_faults", []),
            actions=actions[device.name],
        )
        for result, device in rollout.session.execute(results.order_by(DeviceRow.name))
    ]
