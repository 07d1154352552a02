"""Tell the live rollouts about an edit of the inventory, in the edit's own transaction."""

from collections.abc import Mapping

from sqlalchemy import update
from sqlalchemy.orm import Session

from rollout.control.state.holds import ON_NODES_IN_USE
from rollout.control.state.rollout import RolloutRecord, live_rollouts
from rollout.db.command_log import Operator
from rollout.db.tables import HoldRow, PodRow, RolloutPodRow
from rollout.inventory.devices import pods_in_inventory
from rollout.model.states import BEING_CHECKED, NOT_OUT_YET, PodStep

# `resume` would try a blocked pod again.
_STILL_TO_DO = (NOT_OUT_YET - BEING_CHECKED) | {PodStep.BLOCKED}


def follow_edit(
    session: Session, reshaped: Mapping[str, str], operator: Operator
) -> dict[str, str]:
    """Skip these pods in each rollout that has yet to upgrade them, since it planned for others.

    `reshaped` says what changed in each pod. Return the skipped pods, each with its rollout.
    """
    skipped: dict[str, str] = {}
    rollouts = live_rollouts(session) if reshaped else []
    present = pods_in_inventory(session) if rollouts else set()
    for rollout in rollouts:
        for pod in rollout.pods():
            if pod.pod in reshaped and pod.step in _STILL_TO_DO:
                what = reshaped[pod.pod] if pod.pod in present else "it left the inventory"
                skip(rollout, pod, f"{what} after this was planned ({operator.describe('edited')})")
                skipped[pod.pod] = rollout.id
        for name in sorted(reshaped.keys() & present):
            row = session.get_one(PodRow, name)
            rollout.log("pod_relisted", pod=name, fabric=row.fabric, platform=row.platform)
    # A rollout renews its holds, which would fail for a node that has left the scheduler too.
    theirs = HoldRow.rollout.in_([rollout.id for rollout in rollouts])
    session.execute(update(HoldRow).where(theirs, ~ON_NODES_IN_USE).values(rollout=None))
    return skipped


def skip(rollout: RolloutRecord, pod: RolloutPodRow, reason: str) -> None:
    rollout.step(pod, PodStep.SKIPPED, reason)
    rollout.log("pod_skipped", pod=pod.pod, reason=reason)
