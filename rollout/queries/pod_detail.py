"""All that is on record of one pod in one rollout."""

from collections import defaultdict

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.control.state.rollout import Run, rollbacks_of
from rollout.db.tables import (
    DeviceResultRow,
    DeviceRow,
    EventRow,
    IntentRow,
    PhaseResultRow,
    PodRow,
    RolloutPodRow,
)
from rollout.model.events import Event, event
from rollout.model.progress import DeviceStep
from rollout.model.status import DeviceStatus, PodStory
from rollout.planning.audit.decision_log import BOOKKEEPING
from rollout.queries.failed_devices import sequel, serial_then
from rollout.queries.status import command_outputs, pod_statuses, refuse_unless_in


def pod_stories(session: Session, rollout_id: str, pod: str) -> list[PodStory]:
    """In the rollout, and then in each of its rollbacks that has the pod."""
    run = Run(session, rollout_id)
    refuse_unless_in(run, pod)
    undoing = [
        Run(session, row.id)
        for row in rollbacks_of(session, rollout_id)
        if session.get(RolloutPodRow, (row.id, pod))
    ]
    return [_story(each, session.get_one(PodRow, pod)) for each in (run, *undoing)]


def _story(run: Run, pod: PodRow) -> PodStory:
    status = pod_statuses(run, [run.pod(pod.name)])[pod.name]
    outputs = command_outputs(run.session, run.id, pod.name)
    return PodStory(
        id=run.id,
        pod=pod.name,
        fabric=pod.fabric,
        platform=pod.platform,
        budget_minutes=run.policy.budget.p90 / 60,
        rollout_has_ended=run.row.state.ended,
        is_quarantined_now=pod.quarantined_by is not None,
        status=status,
        events=sorted(_events(run, pod.name) + _phases(run, pod.name), key=lambda e: e["at"]),
        devices=_devices(run, pod.name),
        failed_commands=[output for output in outputs if output["failure"]],
        has_gone_out=run.pod(pod.name).out_at is not None,
    )


def _events(run: Run, pod: str) -> list[Event]:
    """Not picked out in SQL, where PostgreSQL refuses any JSON that holds a NUL."""
    return [
        each
        for each in run.events_where(EventRow.name.not_in(BOOKKEEPING))
        if pod in (each.get("pod"), *each.get("origin", ()), *each.get("pods", ()))
    ]


def _phases(run: Run, pod: str) -> list[Event]:
    rows = run.session.scalars(select(PhaseResultRow).filter_by(rollout=run.id, pod=pod))
    return [
        event(
            run.t(row.started_at),
            "phase",
            phase=row.phase,
            minutes=round(run.clock.between(row.started_at, row.ended_at or run.now) / 60, 1),
            summary=row.summary if row.ended_at else "under way",
            at=row.started_at.isoformat(),
        )
        for row in rows
    ]


def _devices(run: Run, pod: str) -> list[DeviceStatus]:
    actions: dict[str | None, list[Event]] = defaultdict(list)
    intents = select(IntentRow).filter_by(rollout=run.id, pod=pod).order_by(IntentRow.id)
    for intent in run.session.scalars(intents):
        actions[intent.device].append(event(run.t(intent.at), intent.action))
    results = (
        select(DeviceResultRow, DeviceRow)
        .join(DeviceRow, DeviceRow.name == DeviceResultRow.device)
        .where(DeviceResultRow.rollout == run.id, DeviceResultRow.pod == pod)
    )
    return [
        DeviceStatus(
            name=device.name,
            kind=device.kind,
            serial=serial_then(run, result, device),
            bmc=device.bmc,
            step=DeviceStep(result.progress.get("step", 0)).name.lower(),
            error=result.error,
            sequel=sequel(run, device) if result.error else None,
            earlier_faults=result.progress.get("earlier_faults", []),
            actions=actions[device.name],
        )
        for result, device in run.session.execute(results.order_by(DeviceRow.name))
    ]
