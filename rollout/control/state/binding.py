"""Bind a rollout to what it was planned with (the "bound to its plan" rule).

A rollout keeps its own copy of the scheduler's settings and of its profiles. Work in flight always
uses those copies. If the site's own have changed, the rollout admits nothing more and says so.
"""

import json
import zlib
from collections.abc import Collection, Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any

from pydantic import TypeAdapter
from sqlalchemy import Text, cast, select
from sqlalchemy.orm import Session

from rollout.control.state.rollout import RolloutRecord
from rollout.db.tables import DeviceRow, FirmwareChangeRow, PlanRow, RolloutPodRow, RolloutRow
from rollout.files.site import SchedulerSettings
from rollout.inventory.bundles import catalogue
from rollout.inventory.platforms import stored_platforms
from rollout.model.errors import Conflict
from rollout.model.plan import Plan, PlanBasis
from rollout.model.platform import Platform
from rollout.model.states import Purpose
from rollout.model.text import some

_PROFILES = TypeAdapter(dict[str, Platform])


def basis_of(session: Session, plan_id: str) -> PlanBasis | None:
    """Return what a plan was made with, or None if an earlier version made it."""
    basis = session.scalar(select(PlanRow.basis).filter_by(id=plan_id))
    return PlanBasis.model_validate(basis) if basis else None


def scheduler_of(row: RolloutRow) -> SchedulerSettings | None:
    return SchedulerSettings.model_validate(row.scheduler) if row.scheduler else None


def profiles_of(session: Session, rollout_id: str) -> dict[str, Platform]:
    """Return every platform, with the rollout's own copies in place of the site's."""
    return stored_platforms(session) | _own_profiles(session, rollout_id)


def _own_profiles(session: Session, rollout_id: str) -> dict[str, Platform]:
    return _parse(session.scalar(select(cast(RolloutRow.profiles, Text)).filter_by(id=rollout_id)))


@lru_cache(maxsize=16)
def _parse(profiles: str | None) -> dict[str, Platform]:
    return _PROFILES.validate_python(json.loads(profiles or "null") or {})


def bind_profiles(rollout: RolloutRecord, profiles: Mapping[str, Platform]) -> None:
    rollout.row.profiles = _PROFILES.dump_python(dict(profiles), mode="json")
    rollout.session.flush()
    accept_site_profiles(rollout)


def accept_site_profiles(rollout: RolloutRecord) -> None:
    """Let the rollout go on with its own profiles, until the site's change again."""
    rollout.row.accepted_profiles = _digest(_differing_profiles(rollout))


def _differing_profiles(rollout: RolloutRecord) -> dict[str, Platform]:
    site, own = stored_platforms(rollout.session), _own_profiles(rollout.session, rollout.id)
    return {name: site[name] for name in sorted(own) if site.get(name, own[name]) != own[name]}


def _digest(profiles: dict[str, Platform]) -> str:
    return f"{zlib.crc32(_PROFILES.dump_json(profiles)):08x}"


def bind_scheduler(rollout: RolloutRecord, settings: SchedulerSettings) -> None:
    rollout.row.scheduler = settings.model_dump(mode="json")
    rollout.log("bound", scheduler=settings.identity)


def bind_on_first_decision(rollout: RolloutRecord, current: SchedulerSettings | None) -> None:
    """Bind what is not bound yet, which includes a rollout that an earlier version began.

    A worker may reach Slurm or Kubernetes by another command or file than the planner did, so its
    own settings count if they are of the planned kind.
    """
    if rollout.row.scheduler is None:
        basis = basis_of(rollout.session, rollout.id)
        planned = _settings(basis.scheduler) if basis else None
        is_alike = planned and current and planned.kind == current.kind != "http"
        if settings := current if is_alike else planned or current:
            bind_scheduler(rollout, settings)
    if rollout.row.accepted_profiles is None:
        bind_profiles(rollout, stored_platforms(rollout.session))


def _settings(stored: dict[str, Any] | None) -> SchedulerSettings | None:
    return SchedulerSettings.model_validate(stored) if stored else None


def scheduler_change(bound: SchedulerSettings | None, now: SchedulerSettings | None) -> str | None:
    if bound is None or (now and now.identity == bound.identity):
        return None
    return (
        f"site.yaml now names the scheduler `{now.identity if now else 'nothing'}`, and this was "
        f"planned for `{bound.identity}`"
    )


def profile_change(rollout: RolloutRecord) -> str | None:
    differing = _differing_profiles(rollout)
    if not differing or _digest(differing) == rollout.row.accepted_profiles:
        return None
    return f"the profile of {some(list(differing))} has changed since this was planned"


def refuse_if_settings_changed(
    session: Session, plan_id: str, scheduler: SchedulerSettings, profiles: Mapping[str, Platform]
) -> None:
    """Raise Conflict unless a plan was made with this scheduler and these profiles."""
    if basis := basis_of(session, plan_id):
        changed = [name for name, own in basis.profiles.items() if profiles.get(name, own) != own]
        why = scheduler_change(_settings(basis.scheduler), scheduler)
        if why := why or (f"the profile of {some(changed)} has changed" if changed else None):
            raise Conflict(f"Plan {plan_id} is out of date: {why}. Plan again.")


def refuse_if_firmware_changed(session: Session, plan: Plan, pods: Collection[str]) -> None:
    """Raise Conflict if any of these pods has had other firmware since the plan was made."""
    since = session.get_one(PlanRow, plan.id).created_at
    changed = {
        pod: f"rollout {other} has changed"
        for pod, (other, _) in upgraded_by_others(session, plan.id, plan.bundle, since).items()
    }
    history, images = FirmwareChangeRow, catalogue(session).release([plan.bundle]).images
    by_hand = select(DeviceRow.pod, history.component, history.version).join(DeviceRow)
    by_hand = by_hand.where(history.seen_at > since, history.rollout.is_(None))
    by_hand = by_hand.where(history.previous.is_not(None), history.version.is_not(None))
    for pod, name, version in session.execute(by_hand.distinct()):
        covering = [image for image in images if image.covers(name)]
        if covering and all(name in image.off_target({name: version}) for image in covering):
            changed.setdefault(pod, "a scan has found a change in")
    if names := sorted(changed.keys() & set(pods)):
        raise Conflict(
            f"Plan {plan.id} is out of date: {changed[names[0]]} the firmware of {some(names)} "
            "since it was made. Plan again."
        )


def upgraded_by_others(
    session: Session, rollout_id: str, bundle: str, since: datetime
) -> dict[str, tuple[str, datetime]]:
    """Return the pods that other rollouts have given firmware which this bundle would replace.

    Each comes with that rollout and the time. A fix doesn't count, since it outlasts older bundles.
    """
    others = session.execute(
        select(RolloutRow.id, RolloutRow.bundle)
        .where(RolloutRow.id != rollout_id, RolloutRow.bundle != bundle)
        .where(RolloutRow.purpose != Purpose.FIX)
        .where(RolloutRow.ended_at.is_(None) | (RolloutRow.ended_at > since))
    ).all()
    if not others:
        return {}
    known = catalogue(session)

    def parts(name: str) -> set[str]:
        return {pattern for image in known.release([name]).images for pattern in image.expect}

    rivals = [i for i, b in others if not known.bundles[b].is_fix and parts(b) & parts(bundle)]
    row = RolloutPodRow
    query = select(row.pod, row.rollout, row.back_at).order_by(row.back_at)
    query = query.where(row.rollout.in_(rivals), row.back_at > since, row.attempted_devices > 0)
    is_fix = known.bundles[bundle].is_fix
    return {} if is_fix else {pod: (by, at) for pod, by, at in session.execute(query) if at}
