"""Choose the spines to read before a plane goes out, and judge what they say."""

from collections.abc import Mapping

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from rollout.control.state.rollout import RolloutRecord
from rollout.db.tables import SWITCH_IN_USE, RolloutSwitchRow, SwitchRow
from rollout.inventory.switches import listed_switches, record_reading, spine_health
from rollout.model.ethernet import Switch, SwitchObservation, SwitchProgress
from rollout.model.states import PodStep, RolloutState
from rollout.planning.planes import impaired_planes, why_not_plane

WithPins = list[tuple[Switch, dict[str, str]]]


def spines_to_survey(session: Session, rollout_id: str, spine: Switch) -> WithPins:
    """Return the spines of a fabric's other planes, and the rollout's canaries."""
    canaries = [result.switch for result in _canaries(RolloutRecord(session, rollout_id))]
    return _with_pins(session, _in_other_planes(spine) | SwitchRow.name.in_(canaries))


def controls_for(session: Session, switch: Switch) -> WithPins:
    """Return the spines that should answer while a switch restarts, unless the network is down."""
    are_sound = SwitchRow.excluded.is_(None) & SwitchRow.failure.is_(None)
    return _with_pins(
        session, _in_other_planes(switch) & are_sound & SwitchRow.version.is_not(None)
    )


def _in_other_planes(switch: Switch) -> ColumnElement[bool]:
    return (SwitchRow.fabric == switch.fabric) & (SwitchRow.plane != (switch.plane or ""))


def _with_pins(session: Session, condition: ColumnElement[bool]) -> WithPins:
    query = select(SwitchRow.name, SwitchRow.pins).where(SWITCH_IN_USE, condition)
    pins = dict(session.execute(query).all())
    return [(each, pins[name]) for name, each in listed_switches(session, pins).items()]


def _canaries(rollout: RolloutRecord) -> list[RolloutSwitchRow]:
    """Return each platform's first upgraded spine, unless it is excluded."""
    if not rollout.row.purpose.judges_its_bundle:
        return []
    result = RolloutSwitchRow
    query = select(SwitchRow.platform, SwitchRow.name).join(result).where(SWITCH_IN_USE)
    query = query.where(result.rollout == rollout.id, result.step == PodStep.UPGRADED)
    query = query.where(result.plane.is_not(None), result.out_at.is_not(None))
    first = dict(rollout.session.execute(query.order_by(result.out_at.desc())).all()).values()
    kept = [name for name in first if rollout.session.get_one(SwitchRow, name).excluded is None]
    return [rollout.session.get_one(result, (rollout.id, name)) for name in kept]


def _canary_trouble(
    rollout: RolloutRecord, found: Mapping[str, SwitchObservation | str]
) -> str | None:
    """Return what has gone wrong with a canary since it was verified, or None."""
    restarting = select(SwitchRow.fabric).where(
        SwitchRow.failure.is_not(None), SwitchRow.claimed_by.is_not(None)
    )
    unsettled = set(rollout.session.scalars(restarting))  # where links are down on our account
    for canary in _canaries(rollout):
        seen, before = found.get(canary.switch), SwitchProgress(**canary.progress).before
        problem = None
        if isinstance(seen, str):
            problem = f"it can't be read: {seen}"
        elif seen and seen.reading.version == canary.previous:
            problem = f"it runs {canary.previous} again"
        elif seen and before and canary.fabric not in unsettled:
            allowed = rollout.policy.ethernet.links_down.of(before.links_up)
            problem = seen.reading.missing_since(before, allowed / (before.links_up or 1))
        if problem:
            return (
                f"the canary {canary.switch} has failed since its upgrade ({problem}). "
                "Exclude it if the new image is not to blame"
            )
    return None


def admit_plane(
    session: Session, rollout_id: str, spine: Switch, found: Mapping[str, SwitchObservation | str]
) -> tuple[str, bool] | None:
    """Judge a reading of a spine's other planes. Return why its own may not go, or None.

    `found` has each spine's reading, or why there is none. The second result says whether the
    reason is an impaired plane.
    """
    rollout = RolloutRecord(session, rollout_id)
    if rollout.row.state is not RolloutState.RUNNING or rollout.row.aborting:
        return f"the rollout is {'aborted' if rollout.row.aborting else 'paused'}", False
    query = select(SwitchRow).filter_by(fabric=spine.fabric)
    rows = session.scalars(query.where(SWITCH_IN_USE, SwitchRow.plane.is_not(None))).all()
    health = []
    for row in rows:
        seen = None if row.plane == spine.plane else found.get(row.name, "it is new")
        if isinstance(seen, SwitchObservation):
            record_reading(session, seen)
        health.append(
            spine_health(row, f"can't be read: {seen}" if isinstance(seen, str) else None)
        )
    impaired = impaired_planes(health, rollout.policy.ethernet.links_down)
    others = sorted(impaired.keys() - {spine.plane})
    rollout.log("plane_surveyed", fabric=spine.fabric, plane=spine.plane, impaired=others)
    why = _canary_trouble(rollout, found)
    why = why or why_not_plane(spine.plane or "", {each.plane for each in health}, impaired)
    return (why, True) if why else None
