"""Apply an operator's commands to one pod, during a rollout or after it."""

from collections.abc import Callable
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.clock import Clock
from rollout.control.operations import lifecycle
from rollout.control.operations.repairs import intended_layers
from rollout.control.plans import plans
from rollout.control.plans.rollback_targets import Goals
from rollout.control.plans.switches import choose_switches
from rollout.control.state import transitions
from rollout.control.state.holds import holds_on
from rollout.control.state.rollout import RolloutRecord, in_charge, live_rollouts
from rollout.control.state.switches import leaves_of, try_leaves_again
from rollout.db.command_log import Operator
from rollout.db.tables import ComponentRow, DeviceRow, PodRow, RolloutPodRow, RolloutRow
from rollout.files.home import Home
from rollout.inventory.bans import ban_on
from rollout.inventory.bundles import bundle_row, catalogue, find_bundle
from rollout.inventory.devices import devices_of
from rollout.inventory.drift import differences
from rollout.inventory.in_use import refuse_if_claimed
from rollout.inventory.platforms import stored_platforms
from rollout.inventory.selectors import Selection
from rollout.inventory.switches import pods_of_leaves
from rollout.model.errors import Conflict, Invalid, NotFound, suggest
from rollout.model.jobs import Snapshot
from rollout.model.plan import Plan
from rollout.model.policy import Policy
from rollout.model.states import (
    BEING_CHECKED,
    NOT_OUT_YET,
    HoldPurpose,
    Mode,
    PodStep,
    Purpose,
    public_state,
)
from rollout.model.text import command, some
from rollout.planning.plan import make_plan

_GIVEN_UP = (PodStep.BLOCKED, PodStep.QUARANTINED, PodStep.DEGRADED, PodStep.SKIPPED)


@dataclass(frozen=True)
class SinglePodPlan:
    """This holds the plan for a rollout that retries or verifies one pod."""

    pod: str
    plan: Plan
    policy: Policy
    goal: list[str]
    retry_in: str | None = None


def find_pod(session: Session, name: str) -> PodRow:
    pod = session.get(PodRow, name)
    if pod is None:
        names = list(session.scalars(select(PodRow.name)))
        raise NotFound(f"No pod is named {name!r}. {suggest(name, names)}")
    if not devices_of(session, [name]):
        raise Conflict(f"{name} is retired. Import it again to bring it back.")
    return pod


def rollout_of(session: Session, pod: str, rollout_id: str | None) -> RolloutRecord:
    """Return the live rollout that includes the pod, or else the last one that did."""
    find_pod(session, pod)
    query = select(RolloutRow).join(RolloutPodRow).where(RolloutPodRow.pod == pod)
    query = query.where(RolloutRow.mode != Mode.VERIFY).order_by(RolloutRow.started_at)
    if rollout_id:
        query = query.where(RolloutRow.id == in_charge(session, rollout_id).id)
    rows = session.scalars(query).all()
    if not rows:
        raise NotFound(f"{pod} is not in {rollout_id or 'any rollout'}. See `rollout list`.")
    live = [row.id for row in rows if not row.state.ended]
    if len(live) > 1:
        raise Invalid(f"{pod} is in {' and '.join(live)}. Name one with --rollout.")
    return RolloutRecord(session, live[0] if live else rows[-1].id)


def _described(rollout: RolloutRecord, pod: RolloutPodRow) -> str:
    return f"{pod.pod} is {public_state(pod.step, pod.staged, rollout.row.purpose)} in {rollout.id}"


def check_retry(rollout: RolloutRecord, name: str) -> None:
    """Raise Conflict if the pod can't be tried again in this rollout."""
    pod, row = rollout.pod(name), rollout.row
    if pod.step not in _GIVEN_UP and not (row.state.ended and pod.step in NOT_OUT_YET):
        raise Conflict(f"{_described(rollout, pod)}, so there is nothing to try again.")
    if row.aborting and not row.state.ended:
        raise Conflict(f"{rollout.id} is being aborted. Try again once it has ended.")
    if row.state.ended and (row.undoes or row.repairs):
        again = f"rollback {row.undoes}" if row.undoes else f"repair {row.repairs}"
        raise Conflict(f"{rollout.id} has ended. Run `rollout {again}` again.")


def retry(session: Session, rollout_id: str, name: str, operator: Operator) -> None:
    """Queue a pod again in a live rollout that had given up on it."""
    rollout = lifecycle.find_live_rollout(session, rollout_id)
    check_retry(rollout, name)
    leaves = leaves_of(session, rollout.id, name)
    # A leaf that has failed can be restarted only with the other pods that it quarantined.
    failed = [leaf.switch for leaf in leaves if leaf.step is PodStep.QUARANTINED]
    peers = {peer for its in pods_of_leaves(session, failed).values() for peer in its}
    for pod in rollout.pods():
        if pod.pod == name or (pod.pod in peers and pod.step is PodStep.QUARANTINED):
            lifecycle.try_again(rollout, pod)
            pod.bound_at = rollout.now
            pod.alarm = pod.lockout = find_pod(session, pod.pod).handed_off = None
            rollout.log("pod_retried", pod=pod.pod, reason=operator.describe("retried"))
    try_leaves_again(rollout, leaves)
    transitions.set_settled(rollout, False)
    operator.record(session, "pod retry", name)


def plan_retry(
    session: Session, rollout_id: str, name: str, snapshot: Snapshot, home: Home
) -> SinglePodPlan:
    """Plan a new one-pod rollout that retries a pod from a rollout that has ended."""
    rollout = RolloutRecord(session, rollout_id)
    policy = rollout.policy.without_a_canary()
    leaves = {leaf.switch: leaf.bundle for leaf in leaves_of(session, rollout_id, name)}
    peers = {peer for its in pods_of_leaves(session, leaves).values() for peer in its} - {name}
    if out := [peer for peer in sorted(peers) if find_pod(session, peer).quarantined_by]:
        selectors = (word for pod in (name, *out) for word in ("--select", f"pod={pod}"))
        raise Conflict(
            f"{name} shares a leaf with {some(out)}, which is quarantined too. "
            f"Run `{command('plan', rollout.row.bundle, *selectors)}`."
        )
    own = Selection([name], switches=list(leaves))
    request = plans.gather(
        *(session, rollout.row.bundle, policy, [name], snapshot, home, Purpose.FIX),
        switches=choose_switches(session, rollout.row.bundle, own),
    )
    if reason := request.unfit.get(name):
        raise Conflict(f"{name} can't be tried again: {reason}.")
    request.fleet[name].upgraded = False
    plan, _ = make_plan(plans.new_plan_id(), request)
    plan.rollback = plans.find_plan(session, rollout_id).rollback
    return SinglePodPlan(name, plan, policy, [], rollout.row.retry_in or rollout.id)


def skip(session: Session, rollout_id: str, name: str, operator: Operator) -> None:
    """Leave a pod out of a live rollout. A pod that is being prepared finishes that first."""
    rollout = RolloutRecord(session, rollout_id)
    pod, reason = rollout.pod(name), operator.describe("skipped")
    if rollout.row.state.ended:
        raise Conflict(f"No rollout under way has {name}, so there is nothing to skip.")
    if pod.step in BEING_CHECKED:
        pod.skip_asked = reason  # a write in progress is never cut
    elif pod.step in NOT_OUT_YET or pod.step is PodStep.BLOCKED:
        rollout.step(pod, PodStep.SKIPPED, reason)
        rollout.log("pod_skipped", pod=name, reason=reason)
        transitions.set_settled(rollout, False)
    elif pod.step is not PodStep.SKIPPED:
        fix = " To go on without it, run `rollout pod handoff`." * (pod.step in _GIVEN_UP)
        raise Conflict(f"{_described(rollout, pod)}, so it is too late to skip it.{fix}")
    operator.record(session, "pod skip", name)


def _refuse_unless_held(session: Session, name: str) -> PodRow:
    pod = find_pod(session, name)
    refuse_if_claimed(session, name)
    if not any(hold.purpose is HoldPurpose.UNHEALTHY for hold in holds_on(session, name).values()):
        raise Conflict(f"No node of {name} is held as unhealthy. See `rollout holds`.")
    return pod


def hand_off(
    session: Session, name: str, operator: Operator, may_set_aside: Callable[[str], bool]
) -> str:
    """Give a held pod to repair, and return the note that says who did so and why.

    Its failure still counts at the gates of a rollout for whose id `may_set_aside` is false.
    """
    pod = _refuse_unless_held(session, name)
    pod.handed_off = operator.describe("handed to repair")
    for rollout in live_rollouts(session):
        row = session.get(RolloutPodRow, (rollout.id, name))
        if row is None:
            continue
        if row.step in (PodStep.QUARANTINED, PodStep.DEGRADED) and may_set_aside(rollout.id):
            row.accepted = True
        if row.step in NOT_OUT_YET and pod.quarantined_by:
            rollout.step(row, PodStep.SKIPPED, pod.handed_off)
        elif row.step in _GIVEN_UP and pod.handed_off not in (row.reason or ""):
            row.reason = f"{row.reason}; {pod.handed_off}"
        rollout.log("pod_handed_off", pod=name, reason=pod.handed_off)
    operator.record(session, "pod handoff", name)
    return pod.handed_off


def is_quarantined(session: Session, name: str) -> bool:
    """Return whether the pod is quarantined. Raise Conflict unless it has unhealthy nodes held."""
    return _refuse_unless_held(session, name).quarantined_by is not None


def plan_verify(
    session: Session, name: str, bundle: str | None, snapshot: Snapshot, home: Home
) -> SinglePodPlan:
    """Plan a rollout that verifies a held pod and changes none of its firmware."""
    pod = _refuse_unless_held(session, name)
    goal = _goal_to_verify(session, pod, bundle)
    # A ban by a live rollout's gate may be temporary, because resuming the rollout lifts it.
    is_in_doubt = any(
        bundle_row(session, r.row.bundle).banned_by_rollout == r.id
        and r.row.bundle in goal
        and not r.row.aborting
        for r in live_rollouts(session)
    )
    banned = ban_on(session, goal)
    if banned and not (bundle or is_in_doubt):
        raise Conflict(
            f"{name} runs a banned bundle: {banned}. Roll it back, or name it with --bundle."
        )
    policy = Policy().without_a_canary()
    main = catalogue(session).main_bundle(goal)
    request = plans.gather(session, main, policy, [name], snapshot, home, Purpose.FIX, goal)
    request.mode, request.unfit = Mode.VERIFY, {}
    plan, _ = make_plan(plans.new_plan_id(), request)
    plan.checks = [check for check in plan.checks if not check.startswith("the hook")]
    plan.warnings = [banned] if banned else []
    return SinglePodPlan(name, plan, policy, goal)


def _goal_to_verify(session: Session, pod: PodRow, bundle: str | None) -> list[str]:
    """Return the layers to verify the pod against: `bundle`, or the best match for its firmware.

    A quarantined pod may have been upgraded by hand, or put back as it was, so both are considered.
    """
    known, platform = catalogue(session), stored_platforms(session)[pod.platform]
    if bundle:
        return known.layers_after(find_bundle(session, bundle).name, pod.layers, platform)
    choices = [intended_layers(session, pod)]
    if pod.quarantined_by:
        rollout = RolloutRecord(session, pod.quarantined_by)
        by_scan = plans.find_plan(session, rollout.id).matched_by_scan
        earlier = Goals(session, rollout.row.bundle).find([pod.name], by_scan)
        choices += earlier.of.values()
    firmware: dict[str, dict[str, str | None]] = {}
    for row in session.scalars(
        select(ComponentRow).join(DeviceRow).where(DeviceRow.pod == pod.name)
    ):
        firmware.setdefault(row.device, {})[row.name] = row.version
    devices = devices_of(session, [pod.name])

    def count_mismatched(layers: list[str]) -> int:
        wrong = differences(known.release(layers), platform, devices, firmware)
        return sum(map(bool, wrong.values()))

    return min(choices, key=count_mismatched)


def start_single_pod(
    session: Session, planned: SinglePodPlan, clock: Clock, operator: Operator
) -> None:
    """Store and start the rollout that `plan_retry` or `plan_verify` planned."""
    refuse_if_claimed(session, planned.pod)
    lifecycle.store_and_start(session, planned.plan, planned.policy, clock, operator)
    rollout = RolloutRecord(session, planned.plan.id)
    rollout.pod(planned.pod).goal, rollout.row.retry_in = planned.goal, planned.retry_in
    is_verify = planned.plan.mode is Mode.VERIFY
    if not is_verify:
        find_pod(session, planned.pod).handed_off = None
    operator.record(session, "pod verify" if is_verify else "pod retry", planned.pod)
