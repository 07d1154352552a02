"""Apply pins, freezes and targets to a live rollout's pods that have not gone out yet.

Any of them may be set after the plan was made, so each decision reads them again.
"""

from sqlalchemy import select

from rollout.control.operations.repairs import intended_layers
from rollout.control.plans.fleet import Fleet
from rollout.control.state import transitions
from rollout.control.state.holds import holds_on
from rollout.control.state.rollout import RolloutRecord
from rollout.db.tables import DeviceRow, PodRow, RolloutPodRow, RolloutRow
from rollout.inventory.directives import frozen_pods, pinned_pods, pod_targets
from rollout.inventory.layout import at_least
from rollout.model.jobs import Snapshot, jobs_that_may_be_on
from rollout.model.platform import Kind
from rollout.model.states import BEING_CHECKED, NOT_OUT_YET, HoldPurpose, Mode, PodStep, Purpose

_WAITING = NOT_OUT_YET - BEING_CHECKED


def follow_directives(rollout: RolloutRecord, pods: list[RolloutPodRow]) -> None:
    """Take out of the rollout the pods that it should no longer change."""
    row, waiting = rollout.row, [pod for pod in pods if pod.step in _WAITING]
    if not waiting or _only_finishes_work(row):
        return
    if row.repairs:
        _update_repairs(rollout, waiting)
        return
    pinned = pinned_pods(rollout.session, [pod.pod for pod in waiting])
    for pod in (pod for pod in waiting if pod.pod in pinned):
        _leave_out(rollout, pod, PodStep.BLOCKED, pinned[pod.pod])
    if row.converges:
        _follow_targets(rollout, pods)


def _only_finishes_work(row: RolloutRow) -> bool:
    return row.mode is Mode.VERIFY or row.purpose is Purpose.RECOVERY


def _leave_out(rollout: RolloutRecord, pod: RolloutPodRow, step: PodStep, reason: str) -> None:
    rollout.step(pod, step, reason)
    rollout.log(f"pod_{step}", pod=pod.pod, reason=reason)


def _follow_targets(rollout: RolloutRecord, pods: list[RolloutPodRow]) -> None:
    """Skip the pods whose target has changed, and end the rollout if that is all that are left."""
    left, bundle = [pod for pod in pods if pod.step in NOT_OUT_YET], rollout.row.bundle
    targets = pod_targets(rollout.session, [pod.pod for pod in left])
    moved = [pod for pod in left if all(t.bundle != bundle for t in targets.get(pod.pod, ()))]
    moved = [pod for pod in moved if not pod.only_for_leaves]  # those follow their leaves' targets
    reason = f"{bundle} is no longer the target"
    if moved and len(moved) == len(left) and not rollout.row.spine_waves:
        if not (rollout.row.aborting or rollout.row.has_failed):
            transitions.abort(rollout, reason, None, then_roll_back=False)
        return
    for pod in (pod for pod in moved if pod.step in _WAITING):
        _leave_out(rollout, pod, PodStep.SKIPPED, reason)


def _update_repairs(rollout: RolloutRecord, waiting: list[RolloutPodRow]) -> None:
    """Keep a waiting repair from undoing what another rollout does to its pod meanwhile."""
    session = rollout.session
    is_new = DeviceRow.replaced_at.is_not(None) | DeviceRow.other_hardware.is_not(None)
    switches = select(DeviceRow.pod).filter_by(kind=Kind.SWITCH, excluded=None).where(is_new)
    its_pods = at_least(DeviceRow.pod, [pod.pod for pod in waiting])
    new_switches = set(session.scalars(switches.where(its_pods)))
    for pod in waiting:
        row, holds = session.get_one(PodRow, pod.pod), holds_on(session, pod.pod)
        if row.quarantined_by or row.layers:
            pod.goal = intended_layers(session, row)
        nodes = _nodes_of(rollout, pod)
        held = [n for n in nodes if n in holds and holds[n].purpose is not HoldPurpose.RESERVED]
        if len(nodes) == len(pod.devices or ()) and not held:
            _leave_out(rollout, pod, PodStep.SKIPPED, "another rollout has verified its trays")
        elif rollout.row.mode is Mode.REPAIR and (row.quarantined_by or pod.pod in new_switches):
            reason = "it has been quarantined or had a switch replaced since. Repair it again"
            _leave_out(rollout, pod, PodStep.BLOCKED, reason)


def _nodes_of(rollout: RolloutRecord, pod: RolloutPodRow) -> set[str]:
    nodes = select(DeviceRow.node).where(DeviceRow.name.in_(pod.devices or ()))
    return set(filter(None, rollout.session.scalars(nodes)))


def mark_waits(
    rollout: RolloutRecord, fleet: Fleet, pods: list[RolloutPodRow], snapshot: Snapshot
) -> None:
    """Tell the planner which pods are frozen, and which trays to repair still have a job."""
    row = rollout.row
    if _only_finishes_work(row):
        return
    frozen = {} if overrides_freezes(rollout) else frozen_pods(rollout.session, fleet.pods)
    if row.purpose is Purpose.ROLLBACK:
        # A quarantined pod is out already, and a stopped replica may be waiting for it.
        out = {name for name, pod in fleet.pods.items() if pod.quarantined}
        frozen = {name: why for name, why in frozen.items() if name not in out}
    for name in frozen.keys() & fleet.pods.keys():
        fleet.pods[name].frozen = frozen[name]
    for pod in (pod for pod in pods if pod.step in NOT_OUT_YET and pod.pod in fleet.pods):
        if pod.pod in frozen:  # max_wait counts from the end of the freeze
            pod.wanted_at = None
        if row.mode is Mode.REPAIR:
            drained = {n for n, hold in holds_on(rollout.session, pod.pod).items() if hold.drained}
            jobs = jobs_that_may_be_on(snapshot, pod.pod, _nodes_of(rollout, pod), drained)
            fleet.pods[pod.pod].job_on_tray = jobs[0] if jobs else None


def overrides_freezes(rollout: RolloutRecord) -> bool:
    """Return whether the rollout may work in a freeze. Its rollback may if it could."""
    undone = rollout.row.undoes and rollout.session.get_one(RolloutRow, rollout.row.undoes)
    return bool(rollout.row.overrides_freezes or (undone and undone.overrides_freezes))
