"""Reads what a rollout has done to its Ethernet switches, and which switches need a person."""

from collections import Counter
from collections.abc import Iterator

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from rollout.control.state.rollout import RolloutRecord
from rollout.control.state.switches import switches_of
from rollout.db.tables import ITS_ROLLOUT, SWITCH_IN_USE, RolloutRow, RolloutSwitchRow, SwitchRow
from rollout.inventory.switches import pods_of_leaves
from rollout.model.documents.fleet import Attention
from rollout.model.states import PodStep, public_state
from rollout.model.status import SwitchStatus
from rollout.model.text import command


def switch_statuses(rollout: RolloutRecord) -> dict[str, SwitchStatus]:
    results, session = switches_of(rollout), rollout.session
    if not results:
        return {}
    query = select(SwitchRow.name, SwitchRow.version, SwitchRow.drained_by).join(RolloutSwitchRow)
    now = {name: rest for name, *rest in session.execute(query.filter_by(rollout=rollout.id))}
    pods = pods_of_leaves(session, [result.switch for result in results if not result.plane])
    return {
        result.switch: SwitchStatus(
            state=public_state(result.step, result.step is PodStep.READY, rollout.row.purpose),
            wave=result.wave or None,
            fabric=result.fabric,
            plane=result.plane,
            pods=list(pods.get(result.switch, ())),
            phase=result.phase,
            reason=result.reason,
            cause=result.cause,
            version=now[result.switch][0],
            drained=now[result.switch][1] is not None,
        )
        for result in results
    }


def switches_by_state(session: Session, row: RolloutRow) -> Counter[str]:
    states: Counter[str] = Counter()
    query = select(RolloutSwitchRow.step, func.count()).filter_by(rollout=row.id)
    found = (
        () if row.spine_waves is None else session.execute(query.group_by(RolloutSwitchRow.step))
    )
    for step, switches in found:
        states[public_state(step, step is PodStep.READY, row.purpose)] += switches
    return states


def switches_needing_a_person(session: Session) -> Iterator[Attention]:
    """Yield the switches that have failed or are drained, and that no rollout is working on."""
    is_out = (
        SwitchRow.failure.is_not(None) | SwitchRow.is_drained | SwitchRow.drained_by.is_not(None)
    )
    query = select(SwitchRow).filter_by(claimed_by=None).where(SWITCH_IN_USE, is_out)
    rows = session.scalars(query.order_by(SwitchRow.name)).all()
    ours = [row for row in rows if row.failure or row.drained_by]
    for row in ours[:1]:
        tried = (
            select(RolloutSwitchRow.rollout)
            .filter_by(switch=row.name)
            .join(RolloutRow, ITS_ROLLOUT)
        )
        last = session.scalars(tried.order_by(RolloutRow.started_at.desc())).first()
        yield Attention(
            kind="switch_failed",
            subjects=[row.name for row in ours],
            what="failed, and out of service",
            command=command("status", last or ""),
        )
    if theirs := [row.name for row in rows if row not in ours]:
        yield Attention(
            kind="switch_drained",
            subjects=theirs,
            what="drained by someone else, which keeps other planes from being upgraded",
            command=command("inventory", "scan", "--select", f"device={theirs[0]}"),
        )
