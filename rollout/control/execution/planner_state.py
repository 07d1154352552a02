"""Load one rollout's state for `decide`."""

from collections.abc import Container

from sqlalchemy import select

from rollout.control.execution.gate_inputs import gate_inputs_of
from rollout.control.execution.notices import wanted_jobs
from rollout.control.plans.fleet import Fleet
from rollout.control.state.rollout import RolloutRecord
from rollout.db.tables import (
    DeviceResultRow,
    FabricRow,
    MoveRow,
    PlanRow,
    PodRow,
    PowerChangeRow,
    RolloutPodRow,
)
from rollout.model.jobs import Job
from rollout.model.plan import PodTimes
from rollout.model.states import ON_BUNDLE, Cause, Mode, PauseCause, PodStep, RolloutState
from rollout.model.text import some
from rollout.planning.state import FleetState, Move, MoveKind, PodView, PowerChange, Tactics

# A pause of these kinds gives way to a failed gate.
_STILL_JUDGED = (PauseCause.APPROVAL, PauseCause.BUDGET, PauseCause.UNTESTED)
# A stop follows its recheck within seconds, unless something else holds it up. The second figure is
# in real seconds, and allows for a slow decision on a fast emulated clock.
_RECHECK_LASTS, _RECHECK_LASTS_AT_LEAST = 120.0, 10.0


def planner_state(rollout: RolloutRecord, fleet: Fleet, pods: list[RolloutPodRow]) -> FleetState:
    """Return the planner's input: the fleet, combined with this rollout's stored progress."""
    gone = {row.pod: _gone(rollout, row.pod) for row in pods if row.pod not in fleet.pods}
    views = {r.pod: _with_result(rollout, gone.get(r.pod) or fleet.pods[r.pod], r) for r in pods}
    views |= {name: view for name, view in fleet.pods.items() if name not in views}
    moves = rollout.session.scalars(select(MoveRow).order_by(MoveRow.id)).all()
    frozen = (PlanRow.document[key] for key in ("reserves", "step_times", "aim_hours"))
    reserves, times, aim = rollout.session.execute(
        select(*frozen).where(PlanRow.id == rollout.id)
    ).one()
    booked = rollout.session.execute(select(FabricRow.name, FabricRow.uploads_booked_until))
    return FleetState(
        pods=views,
        pods_not_listed=fleet.size - len(fleet.pods),
        platforms=fleet.platforms,
        jobs=[_outside(job, gone) for job in fleet.jobs] if gone else fleet.jobs,
        reserves={(pool["fabric"], pool["platform"]): pool["reserve"] for pool in reserves},
        waves=rollout.row.waves,
        times={platform: PodTimes.model_validate(each) for platform, each in times.items()},
        began=rollout.row.started_at.timestamp(),
        tactics=Tactics(aim=None if aim is None else aim * 3600),
        in_place=rollout.row.mode is not Mode.OUTAGE,
        wave=rollout.row.wave,
        wave_opened_at=rollout.t(rollout.row.wave_opened_at),
        purpose=rollout.row.purpose,
        gate_inputs=gate_inputs_of(rollout),
        canary_wave=rollout.row.canary_wave,
        approved_wave=rollout.row.approved_wave,
        may_still_fail=rollout.row.pause_cause in _STILL_JUDGED and not rollout.row.has_failed,
        site_fault=rollout.row.site_fault,
        recheck_lasts=max(_RECHECK_LASTS, rollout.clock.to_simulated(_RECHECK_LASTS_AT_LEAST)),
        soak_until=rollout.maybe_t(rollout.row.soak_until),
        accepted_wave=rollout.row.accepted_wave,
        stalled_since=rollout.maybe_t(rollout.row.stalled_since),
        last_progress=rollout.t(rollout.row.last_progress),
        steered_at=rollout.t(rollout.row.steered_at),
        paused=rollout.row.state is RolloutState.PAUSED,
        aborting=rollout.row.aborting,
        moves=[_move(rollout, fleet, move) for move in moves if move.rollout == rollout.id],
        wanted=wanted_jobs(rollout),
        moved_elsewhere={(move.job, move.replica) for move in moves if move.rollout != rollout.id},
        power_changes=[
            PowerChange(row.fabric, rollout.t(row.at), row.megawatts)
            for row in rollout.session.scalars(select(PowerChangeRow))
        ],
        uploads_until={fabric: rollout.t(until) for fabric, until in booked if until},
    )


def _gone(rollout: RolloutRecord, pod: str) -> PodView:
    """Return a view of a pod that has left the inventory. Its result still counts at the gates."""
    row = rollout.session.get_one(PodRow, pod)
    return PodView(pod, (row.fabric, row.platform), usable=False)


def _outside(job: Job, gone: Container[str]) -> Job:
    """Rename a job's pods that have left, so that the planner treats them as outside the fleet."""
    replicas = [
        r.model_copy(update={"pods": [f"{p} (retired)" if p in gone else p for p in r.pods]})
        for r in job.replicas
    ]
    return job.model_copy(update={"replicas": replicas})


def _with_result(rollout: RolloutRecord, view: PodView, row: RolloutPodRow) -> PodView:
    """Copy the pod's stored progress into its view, and return the view."""
    view.step, view.wave = row.step, row.wave
    view.upgraded = row.step in ON_BUNDLE
    view.usable_after = row.usable_after
    if not row.usable_after and row.step is PodStep.READY:
        failed = select(DeviceResultRow.device, DeviceResultRow.error).where(
            DeviceResultRow.error.is_not(None)
        )
        found = rollout.session.execute(failed.filter_by(rollout=rollout.id, pod=row.pod))
        view.failed_its_check = some([f"{device}: {error}" for device, error in sorted(found)], 2)
    if row.recheck_began_at and row.recheck_began_at >= rollout.row.steered_at:
        view.recheck_began_at = rollout.t(row.recheck_began_at)
        view.rechecked_at = rollout.maybe_t(row.rechecked_at)
    view.cause, view.firmware_seconds = row.cause or Cause.FIRMWARE, row.firmware_seconds
    view.wanted_at = rollout.maybe_t(row.wanted_at)
    view.closed_at, view.idle_gpus = rollout.maybe_t(row.closed_at), row.idle_gpus
    view.out_at, view.back_at = rollout.maybe_t(row.out_at), rollout.maybe_t(row.back_at)
    view.attempted_devices, view.failed_devices = row.attempted_devices, row.failed_devices
    view.site_failures = row.site_failures or 0
    view.alarm, view.lockout = row.alarm, row.lockout
    view.accepted, view.was_loaded = row.accepted or row.excused, row.was_loaded
    view.lateness_accepted = row.lateness_accepted
    return view


def _move(rollout: RolloutRecord, fleet: Fleet, row: MoveRow) -> Move:
    return Move(
        id=row.id,
        job=row.job,
        replica=row.replica,
        kind=MoveKind(row.kind),
        pool=fleet.pods[row.origin[0]].pool,
        origin=row.origin,
        promised=row.promised,
        stopped_at=rollout.t(row.stopped_at),
        stop_acknowledged=row.stop_acknowledged,
        seen_stopped=row.seen_stopped,
        start_failure=row.start_failure,
        failing_since=rollout.maybe_t(row.failing_since),
        destination=row.destination or None,
        started_at=rollout.maybe_t(row.started_at),
        trays=row.trays,
    )
