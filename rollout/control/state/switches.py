"""Read and change the steps of a rollout's Ethernet switches."""

import secrets
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy import select, update
from sqlalchemy.orm import Session, defer

from rollout.control.state.rollout import RolloutRecord, live_rollouts
from rollout.db.tables import LeafPodRow, RolloutSwitchRow, SwitchRow
from rollout.inventory.switches import pods_of_leaves, switch_rows
from rollout.model.ethernet import EthernetPlan
from rollout.model.states import IN_FLIGHT, NOT_OUT_YET, Cause, PodStep

WAITING = (PodStep.PENDING, PodStep.READY)
_GIVEN_UP = (PodStep.BLOCKED, PodStep.QUARANTINED)
# Each check costs a call to Temporal, but a terminated workflow isn't replaced until the next.
_RECHECK_AFTER = timedelta(seconds=10)


@dataclass(frozen=True)
class Batch:
    """A batch is the switches that one workflow has: spines of a plane, or leaves of some pods."""

    name: str
    fabric: str
    wave: int
    going_out: bool  # False: they are being staged
    launched: bool


def switches_of(rollout: RolloutRecord) -> list[RolloutSwitchRow]:
    if rollout.row.spine_waves is None:
        return []
    query = select(RolloutSwitchRow).filter_by(rollout=rollout.id)
    query = query.options(defer(RolloutSwitchRow.progress))
    return list(rollout.session.scalars(query.order_by(RolloutSwitchRow.switch)))


def leaves_of(session: Session, rollout_id: str, pod: str) -> list[RolloutSwitchRow]:
    """Return the leaves of a pod that are part of a rollout."""
    its = RolloutSwitchRow.switch.in_(select(LeafPodRow.switch).filter_by(pod=pod))
    return list(session.scalars(select(RolloutSwitchRow).filter_by(rollout=rollout_id).where(its)))


def add_switches(rollout: RolloutRecord, ethernet: EthernetPlan, bundle: str) -> None:
    """Create the rows for a plan's switches, when it is started."""
    session = rollout.session
    rollout.row.spine_waves = ethernet.spine_waves
    rows = {
        name: RolloutSwitchRow(fabric=g.fabric, plane=g.plane, bundle=g.bundle, wave=g.wave)
        for g in (*ethernet.leaves, *ethernet.spines)
        for name in g.switches
    }
    reasons = {each.switch: each.reason for each in ethernet.blocked if each.switch not in rows}
    for switch in switch_rows(session, reasons):
        # Wave 0 marks one that was never planned, which `resume` can't try again.
        place = {"fabric": switch.fabric, "plane": switch.plane, "bundle": bundle, "wave": 0}
        rows[switch.name] = RolloutSwitchRow(
            **place, step=PodStep.BLOCKED, reason=reasons[switch.name]
        )
    for name, row in rows.items():
        row.rollout, row.switch = rollout.id, name
    session.add_all(rows.values())
    for switch in switch_rows(session, ethernet.up_to_date):
        switch.baseline = bundle


def claim(rollout: RolloutRecord, results: Iterable[RolloutSwitchRow], step: PodStep) -> None:
    """Give these switches to one new workflow, to be staged or to be upgraded."""
    results = list(results)
    first = results[0]
    what = f"plane-{first.plane}" if first.plane else "leaves"
    batch = f"{first.fabric}-{what}-{secrets.token_hex(3)}"
    for result in results:
        set_step(rollout, result, step)
        result.batch, result.workflow_seen_at = batch, None


def set_step(
    rollout: RolloutRecord,
    result: RolloutSwitchRow,
    step: PodStep,
    reason: str | None = None,
    cause: Cause | None = None,
) -> None:
    """Move a switch to a new step, take or release its claim, and log any final result."""
    if (step in IN_FLIGHT) != (result.step in IN_FLIGHT):
        switch = rollout.session.get_one(SwitchRow, result.switch)
        switch.claimed_by = rollout.id if step in IN_FLIGHT else None
    if step not in IN_FLIGHT:
        result.batch = result.phase = None
    if step not in IN_FLIGHT and step not in WAITING:
        details = {"reason": reason, "cause": cause}
        rollout.log(
            f"switch_{step}", switch=result.switch, **{k: v for k, v in details.items() if v}
        )
    result.step, result.reason, result.cause = step, reason, cause
    rollout.row.last_progress = rollout.now


def start_afresh(rollout: RolloutRecord, result: RolloutSwitchRow) -> None:
    set_step(rollout, result, PodStep.PENDING)
    result.progress, result.accepted = {}, False
    result.refused_at = result.refused_since = None


def try_switches_again(rollout: RolloutRecord, sets_aside: bool) -> None:
    """Queue again the switches that were given up on, for `resume`.

    A spine that has failed is tried too, since no other plane can go until it is back.
    """
    results = switches_of(rollout)
    for result in results:
        result.refused_at = result.refused_since = None
        result.accepted |= sets_aside and result.step is PodStep.QUARANTINED
        if result.plane and result.wave and result.step in _GIVEN_UP:
            start_afresh(rollout, result)
    try_leaves_again(rollout, results)


def try_leaves_again(rollout: RolloutRecord, results: Iterable[RolloutSwitchRow]) -> None:
    """Queue again each of these leaves that was given up on, if its pods have yet to go out."""
    leaves = [r for r in results if not r.plane and r.wave and r.step in _GIVEN_UP]
    if leaves:
        pods = pods_of_leaves(rollout.session, [leaf.switch for leaf in leaves])
        to_go = {pod.pod for pod in rollout.pods(with_progress=False) if pod.step in NOT_OUT_YET}
        for leaf in leaves:
            if leaf.switch in pods and to_go.issuperset(pods[leaf.switch]):
                start_afresh(rollout, leaf)


def skip_switches(session: Session, names: Collection[str], why: str) -> dict[str, str]:
    """Skip these switches in every live rollout that has yet to upgrade them, and say in which."""
    skipped = {}
    for rollout in live_rollouts(session) if names else ():
        for result in switches_of(rollout):
            if result.switch in names and result.step in (*WAITING, *_GIVEN_UP):
                set_step(rollout, result, PodStep.SKIPPED, why)
                skipped[result.switch] = rollout.id
    return skipped


def batches_to_check(session: Session, rollout_id: str, most: int) -> list[Batch]:
    """Return batches whose workflows were never started, or have not been seen for a while."""
    rollout, row = RolloutRecord(session, rollout_id), RolloutSwitchRow
    if rollout.row.spine_waves is None:
        return []
    seen = row.workflow_seen_at
    query = select(row.batch, row.fabric, row.wave, row.step, seen.is_not(None)).distinct()
    query = query.filter_by(rollout=rollout_id).where(row.batch.is_not(None))
    rows = session.execute(query.where(seen.is_(None) | (seen < rollout.now - _RECHECK_AFTER)))
    found = {
        name: Batch(name or "", fabric, wave, step is not PodStep.PREPARING, launched)
        for name, fabric, wave, step, launched in rows
    }
    batches = sorted(found.values(), key=lambda batch: batch.launched)[:most]
    if batches:
        theirs = row.batch.in_([batch.name for batch in batches])
        session.execute(update(row).where(theirs).values(workflow_seen_at=rollout.now))
    return batches
