"""Compare the Ethernet switches with their targets, and leave alone whatever is in doubt."""

from collections.abc import Mapping
from datetime import datetime
from functools import cache

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from rollout.control.plans.gaps import Gaps, bundles_once_wanted
from rollout.control.plans.switches import choose_switches
from rollout.control.state.halts import halt_in_force
from rollout.control.state.switches import WAITING
from rollout.db.tables import ITS_ROLLOUT, RolloutRow, RolloutSwitchRow, SwitchRow, TargetRow
from rollout.inventory.bans import ban_on
from rollout.inventory.bundles import catalogue
from rollout.inventory.directives import frozen_switches, pinned_switches, switch_targets
from rollout.inventory.selectors import Selection
from rollout.inventory.switches import switch_rows
from rollout.model.ethernet import is_version_of, switch_image
from rollout.model.states import IN_FLIGHT, PodStep, RolloutState


def switches_being_upgraded(session: Session) -> dict[str, str]:
    """Return the switches that a live rollout may still change, each with that rollout."""
    result = RolloutSwitchRow
    to_do = result.step.in_([*WAITING, *IN_FLIGHT, PodStep.BLOCKED, PodStep.QUARANTINED])
    query = (
        select(result.switch, result.rollout).join(RolloutRow, ITS_ROLLOUT).filter_by(ended_at=None)
    )
    return dict(session.execute(query.where(to_do | RolloutRow.rolling_back)).all())


def add_switch_gaps(
    session: Session, gaps: Gaps, selection: Selection, unread: Mapping[str, str]
) -> None:
    """Add the selected switches that are off target. `unread` has those that the scan failed on."""
    targets = switch_targets(session)
    rows = switch_rows(session, [name for name in selection.switches if name in targets])
    if not rows:
        return
    known, busy, found = catalogue(session), switches_being_upgraded(session), gaps.found
    image = cache(lambda bundle, platform: switch_image(known.release([bundle]), platform))
    baselines = session.scalars(select(SwitchRow.baseline).distinct())
    earlier = bundles_once_wanted(session) | set(filter(None, baselines))
    waits, halt = frozen_switches(session) | pinned_switches(session), halt_in_force(session)
    ban, given_up = cache(lambda bundle: ban_on(session, [bundle])), _given_up(session)
    partly_selected = cache(lambda bundle: choose_switches(session, bundle, selection).blocked)

    def doubt(row: SwitchRow, target: TargetRow) -> str | None:
        if row.name in unread or not row.version:
            return unread.get(row.name, "no scan has read it")
        if (tried := given_up.get((row.name, target.bundle))) and tried > target.created_at:
            return "a rollout was aborted, or could not upgrade it. Set the target again to retry"
        images = filter(None, (image(bundle, row.platform) for bundle in earlier))
        if not any(is_version_of(each, row.version) for each in images):
            return f"{row.version} is in no earlier target or baseline, so it may be the newer one"
        return row.failure or ban(target.bundle) or partly_selected(target.bundle).get(row.name)

    for row in (row for row in rows if row.excluded is None):
        target = targets[row.name]
        if is_version_of(image(target.bundle, row.platform), row.version) and not row.failure:
            continue
        if row.name in busy:
            found.under_way = sorted({*found.under_way, busy[row.name]})
        elif why := f"everything is {halt}" if halt else waits.get(row.name):
            found.waiting[row.name] = why
        elif why := doubt(row, target):
            found.needs_a_person[row.name] = why
        else:
            gaps.switches.setdefault(target.bundle, []).append(row.name)


def _given_up(session: Session) -> dict[tuple[str, str], datetime]:
    """Return when a rollout last ended without a switch, by switch and bundle."""
    result = RolloutSwitchRow
    query = select(result.switch, result.bundle, func.max(RolloutRow.ended_at)).join(
        RolloutRow, ITS_ROLLOUT
    )
    is_final = RolloutRow.converges.is_(True) | (RolloutRow.state == RolloutState.ABORTED)
    query = query.where(is_final, result.step.not_in([PodStep.UPGRADED, PodStep.SKIPPED]))
    rows = session.execute(query.group_by(result.switch, result.bundle))
    return {(name, bundle): at for name, bundle, at in rows if at}
