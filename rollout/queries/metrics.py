"""Reads the figures for Prometheus. They come from SQL, so every worker reports the same."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import timedelta

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.control.state.halts import halt_in_force
from rollout.control.state.holds import ON_NODES_IN_USE
from rollout.db.tables import HoldRow, RolloutRow
from rollout.inventory.switches import switch_fabrics
from rollout.model.documents.fleet import DeviceCounts
from rollout.model.status import Status
from rollout.queries.standing import Standing
from rollout.queries.status import own_status

# An ended rollout is still reported for a while, so that an alert can see how it ended.
_SHOWN_AFTER_ITS_END = timedelta(hours=1)


@dataclass
class Figures:
    is_halted: bool
    holds: Counter[str]
    rollouts: list[Status] = field(default_factory=list)


def figures(session: Session) -> Figures:
    holds = session.execute(
        select(HoldRow.purpose, func.count()).where(ON_NODES_IN_USE).group_by(HoldRow.purpose)
    )
    recent = RolloutRow.ended_at.is_(None) | (
        RolloutRow.ended_at > utc_now() - _SHOWN_AFTER_ITS_END
    )
    return Figures(
        halt_in_force(session) is not None,
        Counter({purpose.value: nodes for purpose, nodes in holds}),
        [
            own_status(session, each)
            for each in session.scalars(select(RolloutRow.id).where(recent)).all()
        ],
    )


def devices_by_fabric(session: Session) -> dict[str, DeviceCounts]:
    standing = Standing(session)
    fabrics = sorted({pod.row.fabric for pod in standing.survey.pods} | {*switch_fabrics(session)})
    return {fabric: standing.counts(fabric) for fabric in fabrics}
