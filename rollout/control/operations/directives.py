"""Set and lift targets, pins and freezes."""

from collections.abc import Sequence
from datetime import datetime

from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.db.command_log import Operator
from rollout.db.tables import DirectiveRow, FreezeRow, PinRow, TargetRow
from rollout.inventory.bans import refuse_if_banned
from rollout.inventory.bundles import find_bundle
from rollout.inventory.directives import Row, current, pod_targets, switch_targets
from rollout.inventory.selectors import select_devices, select_whole_pods
from rollout.model.errors import Conflict, Invalid, NotFound, suggest
from rollout.model.text import some


def set_target(
    session: Session,
    bundle: str,
    selectors: Sequence[str],
    until: datetime | None,
    operator: Operator,
) -> TargetRow:
    """Set a target. It replaces one with the same selectors, unless it will expire.

    A fix replaces no other bundle, and no other bundle replaces it.
    """
    is_fix = find_bundle(session, bundle).is_fix
    refuse_if_banned(session, [bundle])
    chosen = select_whole_pods(session, selectors)
    for row in _with_selectors(current(session, TargetRow), selectors):
        if not until and (
            row.bundle == bundle or not (is_fix or find_bundle(session, row.bundle).is_fix)
        ):
            row.lifted_at, row.lifted_by = utc_now(), operator.name
    target = _add(session, TargetRow(bundle=bundle), selectors, until, operator)
    is_used = any(target in rows for rows in pod_targets(session).values())
    names = chosen.names
    if names and not (is_used or target in switch_targets(session).values()):
        raise Invalid(f"{bundle} has no images for {some(names)}. Change --select or the bundle.")
    operator.record(session, "target set", " ".join([bundle, *selectors]))
    return target


def add_pin(
    session: Session, selectors: Sequence[str], until: datetime | None, operator: Operator
) -> PinRow:
    if not selectors:
        raise Invalid("Name the pods to pin with --select, such as --select rack=r12.")
    select_devices(session, selectors)
    for row in _with_selectors(current(session, PinRow), selectors):
        if (row.author, row.reason, row.until) == (operator.name, operator.reason, until):
            return row  # the request was repeated
    operator.record(session, "pin add", " ".join(selectors))
    return _add(session, PinRow(), selectors, until, operator)


def add_freeze(
    session: Session,
    name: str,
    selectors: Sequence[str],
    starts_at: datetime | None,
    until: datetime,
    operator: Operator,
) -> FreezeRow:
    select_devices(session, selectors)
    if any(row.name == name for row in current(session, FreezeRow)):
        raise Conflict(f"There is a freeze named {name!r}. Lift it, or use another name.")
    if starts_at and starts_at >= until:
        raise Invalid("--from is not before --until. Check both times.")
    operator.record(session, "freeze add", name)
    row = FreezeRow(name=name, starts_at=starts_at or utc_now())
    return _add(session, row, selectors, until, operator)


def _add(
    session: Session, row: Row, selectors: Sequence[str], until: datetime | None, operator: Operator
) -> Row:
    if until and until <= utc_now():
        raise Invalid(f"--until {until:%Y-%m-%d %H:%M} UTC has passed. Give a later time.")
    row.selectors, row.until, row.created_at = list(selectors), until, utc_now()
    row.author, row.reason = operator.name, operator.reason
    session.add(row)
    session.flush()
    return row


def _with_selectors(rows: list[Row], selectors: Sequence[str]) -> list[Row]:
    return [row for row in rows if set(row.selectors) == set(selectors)]


def lift(
    session: Session,
    table: type[Row],
    command: str,
    which: str | None,
    selectors: Sequence[str],
    operator: Operator,
) -> set[int]:
    """Lift what `which` names, or else what was set with these selectors. Return the ids.

    `which` is an id, a freeze's name or a target's bundle.
    """
    rows, kind = current(session, table), command.partition(" ")[0]
    named = [row for row in rows if which == _name(row)]
    chosen = (named or [row for row in rows if which == str(row.id)]) if which else rows
    if selectors or not (which or len(rows) == 1):
        chosen = _with_selectors(chosen, selectors)
    if not chosen:
        asked = " ".join(filter(None, (which, *selectors)))
        hint = suggest(which or "", [_name(row) or str(row.id) for row in rows])
        what = f"No {kind} in force matches {asked!r}" if asked else f"Name the {kind}"
        raise NotFound(f"{what}. {hint} `rollout {kind} list` shows them.")
    for row in chosen:
        row.lifted_at, row.lifted_by = utc_now(), operator.name
        operator.record(session, command, " ".join(filter(None, (_name(row), *row.selectors))))
    return {row.id for row in chosen}


def _name(row: DirectiveRow) -> str | None:
    if isinstance(row, TargetRow):
        return row.bundle
    return row.name if isinstance(row, FreezeRow) else None
