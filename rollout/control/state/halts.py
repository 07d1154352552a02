"""Set and lift the halt, which is the emergency stop for all rollouts.

The journal enforces a halt, so it needs neither Temporal nor a scheduler.
"""

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.control.state import transitions
from rollout.control.state.rollout import RolloutRecord, live_rollouts
from rollout.db import inbox
from rollout.db.command_log import Operator
from rollout.db.database import database_time
from rollout.db.locks import stop_journals
from rollout.db.tables import HaltRow, PodRow, SwitchRow
from rollout.model.states import IN_FLIGHT, PauseCause, RolloutState


def _current(session: Session) -> HaltRow | None:
    return session.scalar(select(HaltRow).where(HaltRow.lifted_at.is_(None)))


def halt_in_force(session: Session) -> str | None:
    """Return who ordered the current halt and why, or None if there is no halt."""
    if row := _current(session):
        return row.reason
    asked = (r.operator.describe("halted") for r in inbox.pending(session) if r.command == "halt")
    return next(asked, None)


def halt(session: Session, operator: Operator) -> None:
    """Halt every rollout."""
    if _current(session) is None:
        stop_journals(session)
        session.add(HaltRow(at=utc_now(), reason=operator.describe("halted")))
        operator.record(session, "halt", "everything")
        for rollout in live_rollouts(session):
            rollout.log("halted", reason=operator.describe("halted"))
            pause_if_halted(rollout)


def longest_lease(session: Session) -> float:
    """Return for how many more real seconds an action that was journalled may still be sent."""
    leases = (session.scalar(select(func.max(row.lease_until))) for row in (PodRow, SwitchRow))
    until = max(filter(None, leases), default=None)
    return max((until - database_time(session)).total_seconds(), 0.0) if until else 0.0


def pause_if_halted(rollout: RolloutRecord) -> str | None:
    """Pause a running rollout if a halt is in force, and return the halt's reason."""
    reason = halt_in_force(rollout.session)
    if reason and rollout.row.state is RolloutState.RUNNING:
        transitions.pause(rollout, PauseCause.HALT, reason)
        transitions.set_settled(rollout, True)  # what is in flight won't finish
    return reason


def lift(session: Session, operator: Operator) -> bool:
    """Lift the halt, and resume the rollouts that it paused. Return False if there was no halt."""
    row = _current(session)
    if row is None:
        return False
    row.lifted_at = utc_now()
    operator.record(session, "halt --lift", "everything")
    for rollout in live_rollouts(session):
        rollout.log("halt_lifted", by=operator.name)
        transitions.set_settled(rollout, False)
        rollout.row.trouble = None
        for pod in rollout.pods():  # time lost to a halt is not evidence against the bundle
            was_out = pod.step in IN_FLIGHT or (pod.back_at and pod.back_at > row.at)
            pod.lateness_accepted |= bool(pod.out_at and was_out)
        if rollout.row.pause_cause is PauseCause.HALT:
            transitions.resume(rollout, rollout.abort_reason())
            rollout.log(
                "resumed", by=operator.name, reason=operator.describe("the halt was lifted")
            )
    return True
