"""Tell a pod how far its leaf switches have come, and a leaf how far its pods have."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.control.execution.journal import load_progress
from rollout.control.state.switches import WAITING, leaves_of
from rollout.db.tables import (
    LeafPodRow,
    RolloutPodRow,
    RolloutSwitchRow,
    SwitchRow,
)
from rollout.model.ethernet import PodsOfLeaves
from rollout.model.platform import Kind
from rollout.model.progress import DeviceStep
from rollout.model.states import Cause, Phase, PodStep

_BOOTED = (Phase.VERIFY, Phase.RELEASE)


@dataclass(frozen=True)
class LeavesOfPod:
    """Says how far a pod's leaves have come."""

    step: DeviceStep  # of the slowest; VERIFIED if none is being worked on
    have_work: bool  # that needs the pod to go out
    failure: tuple[str, Cause] | None  # why the pod can't be in service
    were_restarted: bool
    given_up: str | None  # why none of them could be upgraded


def leaves_of_pod(session: Session, rollout_id: str, pod: str) -> LeavesOfPod:
    results = leaves_of(session, rollout_id, pod)
    ours = {r.switch: r for r in results if r.step not in (PodStep.BLOCKED, PodStep.SKIPPED)}
    failed = select(SwitchRow.name, SwitchRow.failure).join(LeafPodRow).filter_by(pod=pod)
    failure = None
    for name, why in session.execute(failed.where(SwitchRow.failure.is_not(None))):
        if name not in ours:
            fix = "Repair it and scan it, or roll a bundle out to it"
            failure = failure or (f"its leaf {name} is not healthy: {why}. {fix}", Cause.DEVICE)
        elif (result := ours[name]).step is PodStep.QUARANTINED:
            failure = f"its leaf {name} failed: {result.reason}", result.cause or Cause.SITE
    first = results[0] if results and not ours else None
    return LeavesOfPod(
        step=min(map(_step_of, results), default=DeviceStep.VERIFIED),
        have_work=any(result.step in WAITING for result in results),
        failure=failure,
        were_restarted=any(result.progress.get("activations") for result in ours.values()),
        given_up=f"its leaf {first.switch} is {first.step}: {first.reason}" if first else None,
    )


def _step_of(leaf: RolloutSwitchRow) -> DeviceStep:
    if leaf.step is PodStep.PREPARING or (leaf.step is PodStep.OUT and not leaf.progress):
        return DeviceStep.NEW
    if leaf.step is PodStep.OUT:
        return DeviceStep.ACTIVATED if leaf.phase == "verify" else DeviceStep.CHECKED
    return DeviceStep.VERIFIED


def pods_of_leaf(session: Session, rollout_id: str, pods: Sequence[str]) -> PodsOfLeaves:
    query = select(RolloutPodRow).filter_by(rollout=rollout_id).where(RolloutPodRow.pod.in_(pods))
    rows = session.scalars(query).all()
    out = [row for row in rows if row.step is PodStep.OUT]
    stays = [row.pod for row in rows if row not in out or row.phase is Phase.RELEASE]
    trays = [
        (row, device)
        for row in rows
        for device in load_progress(session, rollout_id, row.pod).values()
        if device.kind is Kind.COMPUTE
    ]
    off = sum(bool(t.power and (t.error or t.step < DeviceStep.ACTIVATED)) for _, t in trays)
    # A pod that has failed leaves its sound trays as they were, and they will never go further.
    at_work = [tray for row, tray in trays if row.step in (PodStep.OUT, PodStep.FINISHING)]
    return PodsOfLeaves(
        obstacle=f"{stays[0]} would have to be out, and could not be upgraded" if stays else None,
        are_drained=all(row.progress.get("drained") and row.progress.get("opened") for row in rows),
        have_booted=all(row.phase in _BOOTED for row in out),
        have_late_trays=any(
            t.drained and not t.error and t.step < DeviceStep.ACTIVATED for t in at_work
        ),
        trays_off=off / (len(trays) or 1),
    )
