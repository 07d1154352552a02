"""Refuses pods or selectors that are outside the fabrics which a caller is limited to.

These are apart from `scopes.py`, so that a use case can call them without loading the planner.
"""

from collections.abc import Collection, Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.db.tables import PodRow, SwitchRow
from rollout.inventory.selectors import matching, places, stays_fixed, switch_places
from rollout.model.errors import Forbidden
from rollout.model.text import some
from rollout.service.roles import Principal


def pods_and_switches(session: Session) -> list[tuple[str, str]]:
    """Return the name and the fabric of every pod and Ethernet switch."""
    tables = (select(row.name, row.fabric) for row in (PodRow, SwitchRow))
    return [(name, fabric) for query in tables for name, fabric in session.execute(query)]


def check_pods(
    session: Session, principal: Principal, pods: Collection[str], selects: bool = False
) -> None:
    """Raise Forbidden if any of these pods or Ethernet switches is outside the caller's fabrics.

    `selects` says that the call takes selectors, which the message can then suggest.
    """
    if not principal.fabrics:
        return
    named = set(pods)
    found = ((name, fabric) for name, fabric in pods_and_switches(session) if name in named)
    if outside := {fabric for _, fabric in found} - {*principal.fabrics}:
        or_select = f", or keep to --select fabric={principal.fabrics[0]}" * selects
        raise Forbidden(
            f"{principal.limit}, and this concerns pods in {some(sorted(outside))}. Ask someone "
            f"whose token covers them{or_select}."
        )


def check_stored_selectors(
    session: Session, principal: Principal, selectors: Sequence[str]
) -> None:
    """Raise Forbidden if these selectors cover pods outside the caller's fabrics, or later may."""
    if not principal.fabrics:
        return
    if not stays_fixed(selectors):
        raise Forbidden(
            f"{principal.limit}, and this would also apply to fabrics that are added later. "
            "They can make or change only one whose selector has no glob, such as "
            f"--select fabric={principal.fabrics[0]}."
        )
    covered = matching([*places(session, selectors), *switch_places(session)], selectors, False)
    check_pods(session, principal, covered.names)
