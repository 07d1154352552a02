"""Change a rollout's state, following the one table of allowed transitions.

The database stores the state as an enum and five flags. Only this module writes them.

Two of the flags, `aborting` and `rolling_back`, say where a live rollout is heading. Together with
the enum they make its `Stage`, and `TRANSITIONS` lists every change of stage. A rollout that is
aborted does not end at once: it keeps running until its pods are back and its replicas have
started again, and it can be paused or halted meanwhile like any other.

The other three flags are facts that can hold in any live stage:

- `settled`: nothing is in flight, so a paused rollout has fully stopped.
- `has_failed`: a gate has failed, and nobody has set that aside.
- `is_blind`: the last attempt to read the scheduler failed.
"""

from enum import Enum

from rollout.control.state.rollout import RolloutRecord
from rollout.db.tables import RolloutRow
from rollout.model.states import PauseCause, RolloutState


class Stage(Enum):
    """A stage combines the row's `state`, `aborting` and `rolling_back`, which are its value.

    A rollout that has ended keeps the flags that it had, so those are None here.
    """

    RUNNING = RolloutState.RUNNING, False, False
    PAUSED = RolloutState.PAUSED, False, False
    ABORTING = RolloutState.RUNNING, True, False
    ABORTING_PAUSED = RolloutState.PAUSED, True, False
    AWAITING_ROLLBACK = RolloutState.RUNNING, True, True
    AWAITING_ROLLBACK_PAUSED = RolloutState.PAUSED, True, True
    COMPLETE = RolloutState.COMPLETE, None, None
    PARTIAL = RolloutState.PARTIAL, None, None
    ABORTED = RolloutState.ABORTED, None, None
    ROLLED_BACK = RolloutState.ROLLED_BACK, None, None


_S = Stage
# A pause may replace another, with a new cause. An abort calls off a rollback that has not begun.
TRANSITIONS: dict[Stage, set[Stage]] = {
    _S.RUNNING: {
        *(_S.RUNNING, _S.PAUSED, _S.ABORTING, _S.AWAITING_ROLLBACK),
        *(_S.COMPLETE, _S.PARTIAL, _S.ROLLED_BACK),  # a rollback itself ends as rolled back
    },
    _S.PAUSED: {_S.RUNNING, _S.PAUSED, _S.ABORTING, _S.AWAITING_ROLLBACK},
    _S.ABORTING: {_S.ABORTING_PAUSED, _S.AWAITING_ROLLBACK, _S.ABORTED},
    _S.ABORTING_PAUSED: {_S.ABORTING_PAUSED, _S.ABORTING, _S.AWAITING_ROLLBACK, _S.ABORTED},
    _S.AWAITING_ROLLBACK: {
        *(_S.AWAITING_ROLLBACK, _S.AWAITING_ROLLBACK_PAUSED),
        *(_S.ABORTING, _S.ROLLED_BACK),
    },
    _S.AWAITING_ROLLBACK_PAUSED: {
        *(_S.AWAITING_ROLLBACK, _S.AWAITING_ROLLBACK_PAUSED),
        *(_S.ABORTING, _S.ROLLED_BACK),
    },
    # Only a rollback changes a rollout that has ended. One that left pods behind can be repeated.
    _S.COMPLETE: {_S.ROLLED_BACK},
    _S.PARTIAL: {_S.ROLLED_BACK},
    _S.ABORTED: {_S.ROLLED_BACK},
    _S.ROLLED_BACK: {_S.ROLLED_BACK},
}


def stage_of(row: RolloutRow) -> Stage:
    if row.state.ended:
        return Stage((row.state, None, None))
    return Stage((row.state, row.aborting, row.rolling_back))


def _move(rollout: RolloutRecord, stage: Stage) -> None:
    row = rollout.row
    if stage not in TRANSITIONS[stage_of(row)]:
        raise RuntimeError(f"{rollout.id} can't go from {stage_of(row).name} to {stage.name}")
    row.state, aborting, rolling_back = stage.value
    row.pause_cause = None
    if aborting is not None and rolling_back is not None:
        row.aborting, row.rolling_back, row.settled = aborting, rolling_back, False


def pause(rollout: RolloutRecord, cause: PauseCause, reason: str) -> None:
    """Stop admitting pods. Pods that are in flight continue."""
    row = rollout.row
    _move(rollout, Stage((RolloutState.PAUSED, row.aborting, row.rolling_back)))
    row.pause_cause, row.reason = cause, reason
    rollout.log("paused", cause=cause, reason=reason)


def resume(rollout: RolloutRecord, reason: str = "") -> None:
    """Continue what the rollout was doing, which may be an abort."""
    row = rollout.row
    _run(rollout, Stage((RolloutState.RUNNING, row.aborting, row.rolling_back)), reason)


def abort(rollout: RolloutRecord, reason: str, by: str | None, then_roll_back: bool) -> None:
    """Begin to end the rollout. The planner ends it once nothing is in flight."""
    _run(rollout, Stage.AWAITING_ROLLBACK if then_roll_back else Stage.ABORTING, reason)
    rollout.log("aborted", by=by, reason=reason, rolling_back=then_roll_back or None)


def _run(rollout: RolloutRecord, stage: Stage, reason: str) -> None:
    _move(rollout, stage)
    row = rollout.row
    row.reason, row.trouble, row.stalled_since = reason, None, None
    # The time spent paused must not count toward any time-out.
    row.last_progress = row.wave_opened_at = row.steered_at = rollout.now


def end(rollout: RolloutRecord, state: RolloutState) -> None:
    """Put the rollout in its final state, and log that it has ended."""
    _move(rollout, Stage((state, None, None)))
    rollout.row.ended_at, rollout.row.inconclusive = rollout.now, None
    rollout.row.site_fault = rollout.row.stalled = None
    rollout.log("ended", state=state, reason=rollout.row.reason or None)


def hand_over(rollout: RolloutRecord, rollback_id: str) -> None:
    """Mark the rollout as rolled back, because its rollback has taken over."""
    row = rollout.row
    if not row.state.ended:
        row.reason, row.trouble, row.ended_at = rollout.abort_reason(), None, rollout.now
    _move(rollout, Stage.ROLLED_BACK)
    rollout.log("handed_over", to=rollback_id)


def set_settled(rollout: RolloutRecord, is_settled: bool) -> None:
    """Record whether the rollout has nothing left in flight."""
    rollout.row.settled = is_settled


def set_gate_failed(rollout: RolloutRecord, has_failed: bool) -> None:
    rollout.row.has_failed = has_failed


def set_scheduler_readable(rollout: RolloutRecord, is_readable: bool) -> None:
    """Record whether the scheduler answered, with an event when that changes."""
    row = rollout.row
    if is_readable and (row.is_blind or row.looked_at is None):
        rollout.log("scheduler_read")
    elif not (is_readable or row.is_blind):
        rollout.log("scheduler_unreadable")
    row.is_blind = not is_readable
