"""Groups the replicas that must move together because they share pods."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from rollout.model.jobs import Job, Replica, ReplicaState, UnknownNode
from rollout.model.platform import Platform
from rollout.model.states import NOT_OUT_YET, PodStep
from rollout.planning.state import PodView

PREPARED = (PodStep.READY, PodStep.CLOSING)


@dataclass(slots=True, eq=False)
class Placed:
    """Pairs a replica with the inventory's pods that it runs on."""

    job: Job
    replica: Replica
    pods: list[PodView]
    trays: int | None  # in each pod, where it shares them
    immovable: str | None  # why it must be waited for

    @property
    def name(self) -> str:
        return f"{self.job.name}/{self.replica.name}"

    @property
    def has_owner_to_tell(self) -> bool:
        return bool(self.immovable) and not isinstance(self.job, UnknownNode)

    def megawatts(self, platform: Platform) -> float:
        return megawatts(platform, len(self.pods), self.trays)

    def gpus(self, platform: Platform) -> int:
        return self.replica.gpus or len(self.pods) * platform.gpus_needed


def place(
    job: Job, replica: Replica, pods: Mapping[str, PodView], platforms: Mapping[str, Platform]
) -> Placed | None:
    """Find a replica's pods and whether it can move. Return None if it is on none of ours."""
    on = [pods[name] for name in replica.pods if name in pods]
    if not on or replica.state is ReplicaState.STOPPED:
        return None
    immovable = trays = None
    if replica.gpus is not None:
        per_tray = platforms[on[0].pool[1]].gpus_per_tray
        trays = math.ceil(replica.gpus / len(replica.pods) / per_tray)
    if not job.movable:
        immovable = job.fixed_because or "is not `movable`"
    elif len(on) < len(replica.pods):
        immovable = "also runs on pods that are not in the inventory"
    elif any(pod.pool != on[0].pool for pod in on):
        immovable = "spans fabrics or platforms"
    return Placed(job, replica, on, trays, immovable)


class GroupProgress:
    """Summarizes how far a move group's pods have come in the rollout."""

    __slots__ = (
        "due",
        "frozen",
        "holding",
        "linked",
        "old",
        "other_rollout",
        "prepared",
        "unfit",
        "unusable",
    )

    def __init__(self, pods: list[PodView], wave: int) -> None:
        self.old = [pod for pod in pods if pod.step in NOT_OUT_YET]
        self.due = [pod for pod in self.old if pod.wave <= wave]
        self.linked = [pod for pod in self.due if pod.peers]
        self.prepared = all(pod.step in (*PREPARED, PodStep.RECHECKING) for pod in self.due)
        self.unusable = [pod for pod in self.due if not pod.usable_after and pod.step in PREPARED]
        self.holding = bool(self.due) and self.due[0].holding
        self.unfit = [pod for pod in pods if not pod.usable]
        self.frozen = next((pod.frozen for pod in pods if pod.frozen), None)
        self.other_rollout = next((pod.other_rollout for pod in pods if pod.other_rollout), None)


class MoveGroup:
    """Holds the replicas that move as one: a single replica, or all those linked by shared pods."""

    def __init__(
        self,
        pod: PodView,
        occupants: Mapping[str, list[Placed]],
        platforms: Mapping[str, Platform],
    ) -> None:
        members: dict[Placed, None] = {}
        pods, unvisited = {pod.name: pod}, [pod]
        while unvisited:
            for placed in occupants[unvisited.pop().name]:
                if placed not in members:
                    members[placed] = None
                    unvisited += [each for each in placed.pods if each.name not in pods]
                    pods |= {each.name: each for each in placed.pods}
        self.members = sorted(members, key=lambda placed: placed.name)
        self.pods = list({p.name: p for placed in self.members for p in placed.pods}.values())
        self.pool = self.pods[0].pool
        self.platform = platforms[self.pool[1]]
        self.is_shared = len(members) > 1 or self.members[0].trays is not None
        # The most that its replicas take in one pod.
        self.trays = self.platform.trays_needed
        if self.is_shared:
            self.trays = max(trays_taken(occupants[name], self.platform) for name in pods)
        self.immovable = self._immovable()
        self.position = 0  # in the plan's order

    @property
    def name(self) -> str:
        more = f" and {len(self.members) - 1} more" if len(self.members) > 1 else ""
        return self.members[0].name + more

    def _immovable(self) -> str | None:
        if reason := next((placed.immovable for placed in self.members if placed.immovable), None):
            return reason
        if len(self.members) > 1 and any(placed.trays is None for placed in self.members):
            return "shares a pod with a job that gives no `gpus`"
        if self.trays > self.platform.compute_trays:
            return "shares a tray"
        for job in {placed.job.name: placed.job for placed in self.members}.values():
            if sum(placed.job is job for placed in self.members) > max(1, job.spare_replicas):
                return "shares its pods among more replicas than `min_replicas` lets stop at once"
        return None


def trays_taken(occupants: Iterable[Placed], platform: Platform) -> int:
    return sum(placed.trays or platform.compute_trays for placed in occupants)


def ends_in(job: Job) -> float:
    return math.inf if job.ends_in is None else job.ends_in


def megawatts(platform: Platform, pods: int, trays: int | None) -> float:
    """Return the power that a replica draws on this many pods, or on `trays` trays of each."""
    return pods * platform.megawatts * (trays / platform.compute_trays if trays else 1.0)
