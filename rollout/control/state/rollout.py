"""Read and change one rollout inside one transaction: its row, clock, events and pods' steps."""

from datetime import datetime
from functools import cached_property

from sqlalchemy import ColumnElement, delete, func, select, true
from sqlalchemy.orm import Session, defer

from rollout.clock import Clock, utc_now
from rollout.db.locks import require_site_lock
from rollout.db.tables import ClaimRow, EventRow, PlanRow, RolloutPodRow, RolloutRow
from rollout.model.errors import NotFound, suggest
from rollout.model.events import RAISE_THE_REVISION, Event, event
from rollout.model.policy import Policy
from rollout.model.states import IN_FLIGHT, NOT_OUT_YET, POD_TRANSITIONS, PodStep, RolloutState


class RolloutRecord:
    """A record gives access to one rollout for the length of one transaction."""

    def __init__(self, session: Session, rollout_id: str) -> None:
        row = session.get(RolloutRow, rollout_id)
        if row is None:
            if session.get(PlanRow, rollout_id):
                raise NotFound(f"{rollout_id} is only a plan. Run `rollout start {rollout_id}`.")
            ids = session.scalars(select(RolloutRow.id))
            raise NotFound(f"No rollout has the id {rollout_id!r}. {suggest(rollout_id, ids)}")
        self.session = session
        self.row = row
        self.id = rollout_id
        self.clock = Clock(row.speed)
        self.now = utc_now()

    @cached_property
    def policy(self) -> Policy:
        return Policy.model_validate(self.row.policy)

    def t(self, instant: datetime) -> float:
        """Convert a real instant to simulated seconds since the rollout started."""
        return self.clock.between(self.row.started_at, instant)

    def maybe_t(self, instant: datetime | None) -> float | None:
        return None if instant is None else self.t(instant)

    def instant(self, t: float) -> datetime:
        """Convert simulated seconds since the rollout started to a real instant."""
        return self.clock.after(self.row.started_at, t)

    def pod(self, name: str) -> RolloutPodRow:
        return self.session.get_one(RolloutPodRow, (self.id, name))

    def pods(self, with_progress: bool = True) -> list[RolloutPodRow]:
        query = select(RolloutPodRow).where(RolloutPodRow.rollout == self.id)
        if not with_progress:  # which is then loaded only for a pod that needs it
            query = query.options(defer(RolloutPodRow.progress), defer(RolloutPodRow.goal))
        return list(self.session.scalars(query.order_by(RolloutPodRow.position)))

    def log(self, name: str, **details: object) -> None:
        """Append an event to the rollout's event log."""
        require_site_lock(self.session)
        self.session.add(EventRow(rollout=self.id, at=self.now, name=name, details=details))

    def events(self, *names: str) -> list[Event]:
        """Return the events with these names, oldest first. With no names, return them all."""
        return self.events_where(EventRow.name.in_(names) if names else true())

    def events_where(self, condition: ColumnElement[bool]) -> list[Event]:
        query = select(EventRow).where(EventRow.rollout == self.id, condition)
        rows = self.session.scalars(query.order_by(EventRow.id))
        return [event(self.t(r.at), r.name, **r.details, at=r.at.isoformat()) for r in rows]

    def step(self, pod: RolloutPodRow, step: PodStep, reason: str | None = None) -> None:
        """Move a pod to a new step, and take or release its claim. Every step change comes here."""
        if step not in POD_TRANSITIONS[pod.step]:
            raise RuntimeError(f"{pod.pod} can't go from {pod.step} to {step}")
        self.force_step(pod, step, reason)

    def force_step(self, pod: RolloutPodRow, step: PodStep, reason: str | None = None) -> None:
        """Set any step. Only a recovery may, because it can't trust the stored one."""
        if pod.step is PodStep.CLOSING:
            pod.closed_at = None
            self.record_idle(pod, 0)
        if step in IN_FLIGHT and pod.step not in IN_FLIGHT:
            self.session.add(ClaimRow(pod=pod.pod, rollout=self.id))
        elif pod.step in IN_FLIGHT and step not in IN_FLIGHT:
            self.session.execute(delete(ClaimRow).where(ClaimRow.pod == pod.pod))
        pod.step, pod.reason = step, reason
        if step not in IN_FLIGHT:
            pod.phase = pod.site_fault = None
        self.row.last_progress = self.now

    def record_idle(self, pod: RolloutPodRow, gpus: int) -> None:
        """Record how many of a closing pod's GPUs are idle, if that has changed."""
        if gpus != pod.idle_gpus:
            pod.idle_gpus = gpus
            self.log("pod_idle", pod=pod.pod, gpus=gpus)

    def abort_reason(self) -> str:
        """Return why the rollout was aborted. Its `reason` may by now be that of a later pause."""
        return str(self.events("aborted")[-1]["reason"]) if self.row.aborting else ""


def live_rollouts(session: Session) -> list[RolloutRecord]:
    """Return the rollouts that are running or paused, oldest first."""
    live = RolloutRow.state.in_((RolloutState.RUNNING, RolloutState.PAUSED))
    query = select(RolloutRow.id).where(live).order_by(RolloutRow.started_at)
    return [RolloutRecord(session, rollout) for rollout in session.scalars(query).all()]


def being_repaired(session: Session) -> dict[str, str]:
    """Return the devices that a live repair has yet to finish, each with that repair's id."""
    return {
        device: rollout.id
        for rollout in live_rollouts(session)
        if rollout.row.repairs
        for pod in rollout.pods()
        if pod.step in NOT_OUT_YET | IN_FLIGHT
        for device in pod.devices or ()
    }


def rollbacks_of(session: Session, rollout_id: str) -> list[RolloutRow]:
    query = select(RolloutRow).where(RolloutRow.undoes == rollout_id)
    return list(session.scalars(query.order_by(RolloutRow.started_at)))


def in_charge(session: Session, rollout_id: str) -> RolloutRecord:
    """Return the record that commands apply to: the live rollback if any, or else the rollout."""
    live = [row.id for row in rollbacks_of(session, rollout_id) if not row.state.ended]
    return RolloutRecord(session, live[-1] if live else rollout_id)


def revision_of(session: Session, rollout_id: str) -> int:
    """Count the changes to a rollout and its rollbacks that affect an operator's decision.

    Pods going out and coming back don't count. If they did, the revision that a command carries
    would never match a running rollout's.
    """
    return count_changes(session, [rollout_id, *(r.id for r in rollbacks_of(session, rollout_id))])


def count_changes(session: Session, family: list[str]) -> int:
    changes = select(func.count()).where(
        EventRow.rollout.in_(family), EventRow.name.in_(RAISE_THE_REVISION)
    )
    return session.scalar(changes) or 0
