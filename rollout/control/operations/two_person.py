"""Refuse a safeguard's override to the people behind a rollout, for `approvals.two_person`."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.control.state.rollout import in_charge
from rollout.db.tables import (
    CommandRow,
    PlanRow,
    RolloutPodRow,
    RolloutRow,
    RolloutSwitchRow,
    TargetRow,
)
from rollout.inventory.selectors import matching, places, switch_places
from rollout.model.errors import Forbidden

_SCHEDULE = "schedule "  # begins the name that a schedule acts under
# A run scans and plans between its trigger and its rollout's start, and nothing links the two.
_TRIGGERED_WITHIN = timedelta(hours=1)


def require_another_person(session: Session, plan_id: str, name: str, to_do: str) -> None:
    """Raise Forbidden if the person with this name planned or started the plan or its rollback."""
    latest = in_charge(session, plan_id).id if session.get(RolloutRow, plan_id) else plan_id
    for person, part in _people_behind(session, latest):
        if person.casefold() == name.casefold():
            raise Forbidden(
                f"{name} {part}, so someone else must {to_do}. The site has "
                "approvals.two_person. Ask another approver."
            )


def _people_behind(session: Session, plan_id: str) -> Iterator[tuple[str, str]]:
    """Yield each person who had a part in starting a rollout, with that part."""
    plan, row = session.get_one(PlanRow, plan_id), session.get(RolloutRow, plan_id)
    yield from _person(session, plan.created_by, plan.created_at, f"planned {plan_id}")
    if row is None:
        return
    yield from _person(session, row.started_by, row.started_at, f"started {plan_id}")
    for target in _targets_behind(session, row) if row.converges else ():
        part = f"set the target that started {plan_id}"
        yield from _person(session, target.author, target.created_at, part)
    if earlier := row.undoes or row.retry_in:
        yield from _people_behind(session, earlier)


def _person(session: Session, actor: str, at: datetime, part: str) -> Iterator[tuple[str, str]]:
    """Yield an actor, and for a schedule also whoever had created it or had just triggered it."""
    yield actor, part
    if actor.startswith(_SCHEDULE):
        actors = select(CommandRow.actor).filter_by(subject=actor.removeprefix(_SCHEDULE))
        made = actors.filter_by(command="schedule create").where(CommandRow.at <= at)
        if creator := session.scalars(made.order_by(CommandRow.id.desc())).first():
            yield creator, f"created the {actor}, which {part}"
        lately = CommandRow.at.between(at - _TRIGGERED_WITHIN, at + _TRIGGERED_WITHIN)
        for person in session.scalars(actors.filter_by(command="schedule trigger").where(lately)):
            yield person, f"triggered the {actor}, which {part}"


def _targets_behind(session: Session, row: RolloutRow) -> list[TargetRow]:
    """Return the targets that named the rollout's bundle for any of its pods when it began.

    One that has been lifted since still counts. Otherwise its author could clear it, and approve.
    """
    query = select(TargetRow).filter_by(bundle=row.bundle)
    query = query.where(TargetRow.created_at <= row.started_at)
    for end in (TargetRow.lifted_at, TargetRow.until):
        query = query.where(end.is_(None) | (end >= row.started_at))
    targets = session.scalars(query).all()
    pods = set(session.scalars(select(RolloutPodRow.pod).filter_by(rollout=row.id)))
    switches = set(session.scalars(select(RolloutSwitchRow.switch).filter_by(rollout=row.id)))
    found = places(session, [each for target in targets for each in target.selectors])
    found += switch_places(session) if switches else []
    covered = ((target, matching(found, target.selectors, False)) for target in targets)
    return [t for t, its in covered if pods & {*its.pods} or switches & {*its.switches}]
