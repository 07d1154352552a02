"""Build the memo that a rollout's workflow keeps, from which a restored database is recovered."""

from datetime import datetime

from pydantic import BaseModel
from sqlalchemy import Select, select
from sqlalchemy.orm import Session

from rollout.control.state.halts import halt_in_force
from rollout.control.state.restores import Bookmark, bookmark_of
from rollout.db.tables import (
    IN_USE,
    BundleRow,
    DeviceRow,
    FreezeRow,
    MoveRow,
    PinRow,
    PodRow,
    RolloutRow,
    SwitchRow,
)
from rollout.inventory.directives import current
from rollout.model.states import BundleStatus

# Temporal stores a memo with every change, and limits its size.
_LONGEST_REASON, _MOST_REASONS, _MOST_PODS, _MOST_RESTRICTIONS = 200, 500, 2_000, 100


class StoppedReplica(BaseModel):
    job: str
    replica: str
    origin: list[str]
    trays: int | None = None
    stop_op: str | None = None


class Restriction(BaseModel):
    """Holds a pin, or a freeze if it has a name."""

    selectors: list[str]
    author: str
    reason: str | None
    created_at: datetime
    until: datetime | None
    name: str | None = None
    starts_at: datetime | None = None


class Orders(BaseModel):
    """Holds what operators and gates have forbidden, which a restore must not undo."""

    halt: str | None = None
    bans: dict[str, str] = {}  # reasons, by bundle
    excluded: dict[str, str] = {}  # likewise, by device
    handed_off: dict[str, str] = {}  # by pod
    restrictions: list[Restriction] = []
    aborting: bool = False


class Memo(BaseModel):
    """Each field is a key of the workflow's memo, which is written only when it changes."""

    rollout: str
    bundle: str
    bookmark: Bookmark
    orders: Orders = Orders()
    stopped: list[StoppedReplica] = []


def memo_of(session: Session, row: RolloutRow) -> Memo:
    bans = select(BundleRow.name, BundleRow.status_reason).filter_by(status=BundleStatus.BANNED)
    excluded = select(DeviceRow.name, DeviceRow.excluded)
    switches = select(SwitchRow.name, SwitchRow.excluded)
    handed_off = select(PodRow.name, PodRow.handed_off)
    halt, stopped, pods = halt_in_force(session), [], 0
    for move in session.scalars(select(MoveRow).filter_by(rollout=row.id).order_by(MoveRow.id)):
        if (pods := pods + len(move.origin)) <= _MOST_PODS:
            stopped.append(StoppedReplica.model_validate(move, from_attributes=True))
    return Memo(
        rollout=row.id,
        bundle=row.bundle,
        bookmark=bookmark_of(session),
        orders=Orders(
            halt=halt and halt[:_LONGEST_REASON],
            bans=_reasons(session, bans),
            excluded=_reasons(session, excluded.where(IN_USE, DeviceRow.excluded.is_not(None)))
            | _reasons(session, switches.where(SwitchRow.excluded.is_not(None))),
            handed_off=_reasons(session, handed_off.where(PodRow.handed_off.is_not(None))),
            restrictions=restrictions_of(session)[-_MOST_RESTRICTIONS:],
            aborting=row.aborting,
        ),
        stopped=stopped,
    )


def restrictions_of(session: Session) -> list[Restriction]:
    rows = (*current(session, PinRow), *current(session, FreezeRow))
    found = [Restriction.model_validate(row, from_attributes=True) for row in rows]
    for each in found:
        each.reason = each.reason and each.reason[:_LONGEST_REASON]
    return found


def _reasons(session: Session, query: Select[str, str | None]) -> dict[str, str]:
    rows = session.execute(query.limit(_MOST_REASONS))
    return {name: (why or "")[:_LONGEST_REASON] for name, why in rows}
