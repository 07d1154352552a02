"""Record each step of a replica's move, from its stop to its restart."""

import secrets

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.clock import utc_now
from rollout.control.plans.fleet import Fleet
from rollout.control.state.rollout import RolloutRecord
from rollout.db.tables import MoveRow
from rollout.model.states import (
    PauseCause,
)
from rollout.planning import actions
from rollout.planning.audit.cost import stop_details
from rollout.telemetry.suspects import suspects


def record_stop(rollout: RolloutRecord, fleet: Fleet, stop: actions.StopReplica) -> MoveRow:
    move = MoveRow(
        rollout=rollout.id,
        job=stop.job,
        replica=stop.replica,
        kind=stop.kind,
        origin=stop.origin,
        promised=stop.promised,
        trays=stop.trays,
        stop_op=_new_operation_id(rollout),
        stopped_at=rollout.now,
    )
    rollout.session.add(move)
    job = fleet.job(stop.job)
    rollout.log("replica_stop", **stop_details(stop, job, fleet.platforms[stop.pool[1]]))
    return move


def record_start(rollout: RolloutRecord, fleet: Fleet, move: MoveRow, pods: list[str]) -> None:
    """Choose the nodes that a stopped replica will start on, and store them in its move.

    Each pod's most suspect trays are left as its spare ones.
    """
    trays = move.trays or fleet.platforms[fleet.pods[pods[0]].pool[1]].trays_needed
    taken: set[str] = set()
    if move.trays:
        taken.update(node for job in fleet.jobs for r in job.replicas for node in r.nodes)
        others = rollout.session.scalars(select(MoveRow.nodes).where(MoveRow.id != move.id))
        taken.update(node for nodes in others for node in nodes)
    free = ([node for node in fleet.nodes[pod].fit if node not in taken] for pod in pods)
    scores = {each.node: each.score for each in suspects(rollout.session, rollout.now, pods)}
    best = (sorted(nodes, key=lambda node: scores.get(node, 0.0))[:trays] for nodes in free)
    move.destination, move.nodes = pods, [node for nodes in best for node in nodes]
    move.start_op, move.started_at = _new_operation_id(rollout), None


def _new_operation_id(rollout: RolloutRecord) -> str:
    return f"{rollout.id}-{secrets.token_hex(6)}"


def stop_acknowledged(session: Session, move_id: int) -> None:
    """Record that the scheduler accepted the request to stop a replica."""
    session.get_one(MoveRow, move_id).stop_acknowledged = True


def start_acknowledged(session: Session, move_id: int) -> None:
    """Record that the scheduler accepted the request to start a replica."""
    move = session.get_one(MoveRow, move_id)
    rollout = RolloutRecord(session, move.rollout)
    move.started_at = rollout.row.last_progress = rollout.now
    move.start_failure = move.failing_since = None
    forget_complaint(rollout, move, "has been started again")
    rollout.log("replica_start", job=move.job, replica=move.replica, pods=move.destination)


def start_failed(session: Session, move_id: int, failure: str, refused: bool) -> None:
    """Record that a replica could not be started.

    If the scheduler refused, the next decision picks pods again. Otherwise this start is repeated.
    """
    move = session.get_one(MoveRow, move_id)
    move.start_failure, move.failing_since = failure, move.failing_since or utc_now()
    if refused:
        move.destination, move.nodes = [], []


def forget_complaint(rollout: RolloutRecord, move: MoveRow, now: str) -> None:
    """Correct the reason for a pause that was about this replica, which is no longer stuck."""
    row, name = rollout.row, f"{move.job}/{move.replica}"
    if row.pause_cause is PauseCause.STUCK and row.reason.startswith(f"{name} "):
        row.reason = f"{name} was stuck, and {now}"
