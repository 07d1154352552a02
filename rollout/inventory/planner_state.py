"""Loading one rollout's state for `decide`."""

from sqlalchemy import select

from rollout.inventory.fleet import Fleet
from rollout.inventory.run import Run
from rollout.inventory.tables import MoveRow, PlanRow, RolloutPodRow
from rollout.model.states import ON_BUNDLE, Mode, RolloutState
from rollout.planning.state import FleetState, Move, MoveKind, PodView


def planner_state(run: Run, fleet: Fleet, pods: list[RolloutPodRow]) -> FleetState:
    views = {row.pod: _with_result(run, fleet.pods[row.pod], row) for row in pods}
    views |= {name: view for name, view in fleet.pods.items() if name not in views}
    moves = run.session.scalars(select(MoveRow).order_by(MoveRow.id)).all()
    reserves = run.session.scalar(select(PlanRow.document["reserves"]).where(PlanRow.id == run.id))
    return FleetState(
        pods=views,
        platforms=fleet.platforms,
        jobs=fleet.jobs,
        reserves={(pool["fabric"], pool["platform"]): pool["reserve"] for pool in reserves or ()},
        waves=run.row.waves,
        in_place=run.row.mode is not Mode.OUTAGE,
        wave=run.row.wave,
        wave_opened_at=run.t(run.row.wave_opened_at),
        soak_until=run.maybe_t(run.row.soak_until),
        accepted_wave=run.row.accepted_wave,
        last_progress=run.t(run.row.last_progress),
        steered_at=run.t(run.row.steered_at),
        paused=run.row.state is RolloutState.PAUSED,
        aborting=run.row.aborting,
        moves=[_move(run, fleet, move) for move in moves if move.rollout == run.id],
        moved_elsewhere={(move.job, move.replica) for move in moves if move.rollout != run.id},
    )


def _with_result(run: Run, view: PodView, row: RolloutPodRow) -> PodView:
    view.step, view.wave = row.step, row.wave
    view.upgraded = row.step in ON_BUNDLE
    view.usable_after = row.usable_after
    view.closed_at, view.idle_gpus = run.maybe_t(row.closed_at), row.idle_gpus
    view.out_at, view.back_at = run.maybe_t(row.out_at), run.maybe_t(row.back_at)
    view.attempted_devices, view.failed_devices = row.attempted_devices, row.failed_devices
    view.alarm, view.accepted = row.alarm, row.accepted
    view.lateness_accepted = row.lateness_accepted
    return view


def _move(run: Run, fleet: Fleet, row: MoveRow) -> Move:
    return Move(
        id=row.id,
        job=row.job,
        replica=row.replica,
        kind=MoveKind(row.kind),
        pool=fleet.pods[row.origin[0]].pool,
        origin=row.origin,
        promised=row.promised,
        stopped_at=run.t(row.stopped_at),
        stop_acknowledged=row.stop_acknowledged,
        seen_stopped=row.seen_stopped,
        start_failure=row.start_failure,
        failing_since=run.maybe_t(row.failing_since),
        destination=row.destination or None,
        started_at=run.maybe_t(row.started_at),
    )
