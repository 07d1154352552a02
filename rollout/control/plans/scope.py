"""Find the part of the fleet that a rollout's decision depends on."""

import math

from sqlalchemy import select
from sqlalchemy.orm import Session

from rollout.db.tables import (
    HoldRow,
    MoveRow,
    NoticeRow,
    RolloutPodRow,
    RolloutRow,
    RolloutSwitchRow,
)
from rollout.inventory.layout import Layout
from rollout.model.jobs import Job, Replica, Snapshot, reserved_label
from rollout.model.policy import Policy


def scope_of(
    session: Session, rollout: RolloutRow, layout: Layout, snapshot: Snapshot
) -> tuple[set[str], list[Job]]:
    """Return the pods and the jobs that concern a rollout.

    A replica never leaves its fabric and platform, so the pods are those of the pools that the
    rollout works in. The jobs are those with a replica there, those that it is moving, and those
    whose replicas are large enough to raise `limits.pods_out`.
    """
    moves = session.execute(select(MoveRow.job, MoveRow.origin).filter_by(rollout=rollout.id)).all()
    own = select(RolloutPodRow.pod).filter_by(rollout=rollout.id)
    own_pods = {*session.scalars(own.union(select(HoldRow.pod).filter_by(rollout=rollout.id)))}
    own_pods.update(pod for _, origin in moves for pod in origin)
    label = reserved_label(rollout.holder)  # a late request may leave one that has no record
    own_pods.update(layout.pod_of.get(n, "") for n, its in snapshot.holds.items() if its == label)
    pools = {layout.pools[pod] for pod in own_pods if pod in layout.trays}
    if rollout.spine_waves:  # a drained plane slows every job in its fabric
        spines = select(RolloutSwitchRow.fabric).filter_by(rollout=rollout.id).distinct()
        fabrics = set(session.scalars(spines))
        pools.update(pool for pool in layout.members if pool[0] in fabrics)
    pods = {pod for pool in pools for pod in layout.members[pool]}
    if len(pods) == len(layout.trays):
        return pods, snapshot.jobs

    ours = {job for job, _ in moves}
    # Ending a job changes the load on every fabric that it runs in.
    notices = select(NoticeRow.job).filter_by(rollout=rollout.id)
    wanted = set(session.scalars(notices.where(NoticeRow.wanted_at.is_not(None))))
    limit = Policy.model_validate(rollout.policy).limits.pods_out
    slots = limit.of(len(layout.trays))
    concerned: list[Job] = []
    replicas: list[Replica] = []
    for job in snapshot.jobs:
        # A share is raised to fit a large replica, wherever it runs.
        large = slots if limit.is_share and job.movable else math.inf
        placed = ((r, {*r.pods, *layout.trays_by_pod(r.nodes)}) for r in job.replicas)
        here = [r for r, on in placed if len(on) >= large or not on.isdisjoint(pods)]
        if here or job.name in ours:
            concerned.append(job)
            replicas += job.replicas if job.name in wanted else here
    for replica in replicas:  # which may reach into other pools
        pods.update(pod for pod in replica.pods if pod in layout.trays)
        pods.update(layout.trays_by_pod(replica.nodes))
    return pods, concerned
