"""Measure whether firmware helped: interruptions by bundle, and goodput by rollout."""

from collections import Counter, defaultdict
from datetime import datetime, timedelta

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from rollout.clock import Clock, utc_now
from rollout.control.state.rollout import RolloutRecord
from rollout.db.tables import BaselineChangeRow, InterruptionRow, PodRow, RolloutRow
from rollout.model.interruptions import Goodput, Reliability
from rollout.model.states import Mode
from rollout.planning.audit.cost import COST_EVENTS, lost_gpu_hours, stopped_gpu_hours
from rollout.planning.gates.exposure import Group
from rollout.planning.gates.rates import compare_rates, rate_of
from rollout.telemetry.exposure import exposure_between
from rollout.telemetry.interruptions import periods_covered

Period = tuple[datetime, datetime]

# This is long enough to collect interruptions, and short enough to describe today's fleet.
_RECENT = timedelta(days=90)
# With fewer than this, the rate's standard error is over a third of the rate.
_MIN_INTERRUPTIONS = 10


def _periods(session: Session, since: datetime | None, until: datetime | None) -> list[Period]:
    clipped = (
        (max(start, since or start), min(end, until or end))
        for start, end in periods_covered(session)
    )
    return [(start, end) for start, end in clipped if start <= end]


def _totals(
    session: Session, periods: list[Period], clock: Clock
) -> tuple[dict[Group, float], Counter[Group], int]:
    """Return GPU-hours and interruptions by group, and how many interruptions were left out."""
    hours: dict[Group, float] = defaultdict(float)
    hits: Counter[Group] = Counter()
    left_out = 0
    for start, end in periods:
        exposure = exposure_between(session, start, end, clock)
        for group, seconds in exposure.gpu_seconds.items():
            hours[group] += seconds / 3600
        unambiguous = [min(hit.groups) for hit in exposure.hits if len(hit.groups) == 1]
        hits.update(unambiguous)
        left_out += exposure.caused_by_us + len(exposure.hits) - len(unambiguous)
    return hours, hits, left_out


def recent_gpu_hours_between(session: Session, clock: Clock) -> float | None:
    """Return the fleet's recent GPU-hours between interruptions, or None with too few to tell."""
    since = utc_now() - _RECENT
    if (
        session.scalar(select(func.count()).where(InterruptionRow.at >= since)) or 0
    ) < _MIN_INTERRUPTIONS:
        return None
    hours, hits, _ = _totals(session, _periods(session, since, None), clock)
    return sum(hours.values()) / hits.total() if hits.total() >= _MIN_INTERRUPTIONS else None


def reliability(
    session: Session, since: datetime | None, until: datetime | None, clock: Clock
) -> Reliability:
    """Return each bundle's interruption rate and each rollout's goodput over a period."""
    periods = _periods(session, since, until)
    hours, hits, left_out = _totals(session, periods, clock)
    rates = {
        group: rate_of(" + ".join(group[1]) or None, group[0], hours[group], hits[group])
        for group in sorted({group for group in hours if hours[group]} | set(hits))
    }
    for group, before in _predecessors(session).items():
        if group in rates and before in rates:
            compare_rates(rates[group], rates[before])
    rollouts = select(RolloutRow).where(RolloutRow.mode != Mode.VERIFY)
    return Reliability(
        periods=periods,
        bundles=list(rates.values()),
        left_out=left_out,
        rollouts=[
            _goodput(RolloutRecord(session, row.id))
            for row in session.scalars(rollouts.order_by(RolloutRow.started_at)).all()
            if not (since and row.ended_at and row.ended_at < since)
            and not (until and row.started_at > until)
        ],
    )


def _predecessors(session: Session) -> dict[Group, Group]:
    """Map each group to the one that most of its pods ran before it.

    Rolling back to a bundle doesn't make the undone bundle its predecessor.
    """
    history = select(BaselineChangeRow.pod, PodRow.platform, BaselineChangeRow.layers).join(PodRow)
    had: dict[str, list[Group]] = {}
    before: dict[Group, Counter[Group]] = defaultdict(Counter)
    for pod, platform, layers in session.execute(history.order_by(BaselineChangeRow.id)):
        group, earlier = (platform, tuple(layers)), had.setdefault(pod, [(platform, ())])
        if group not in earlier:
            before[group][earlier[-1]] += 1
        earlier.append(group)
    return {group: votes.most_common(1)[0][0] for group, votes in before.items()}


def _goodput(rollout: RolloutRecord) -> Goodput:
    """Return the share of GPU-hours that jobs kept, out of what they'd have had with no rollout."""
    ended = rollout.row.ended_at or rollout.now
    exposure = exposure_between(rollout.session, rollout.row.started_at, ended, rollout.clock)
    events, elapsed = rollout.events(*COST_EVENTS), rollout.t(ended)
    running = sum(exposure.gpu_seconds.values()) / 3600
    lost = lost_gpu_hours(events, elapsed)
    whole = max(running + stopped_gpu_hours(events, elapsed), lost)
    return Goodput(
        id=rollout.id,
        bundle=rollout.row.bundle,
        hours=round(elapsed / 3600, 2),
        training_gpu_hours=round(whole - lost, 1),
        lost_gpu_hours=round(lost, 1),
        goodput=round(1 - lost / whole, 4) if whole else None,
    )
