"""Translates a scheduler's jobs for the planner: which pods they use, and if they can move."""

from collections import Counter
from collections.abc import Mapping

from rollout.inventory.layout import Layout
from rollout.model.jobs import Job, Replica, Snapshot
from rollout.model.platform import Platform
from rollout.planning.state import Pool


class Placing:
    """Maps jobs from nodes onto pods, which each replica either has to itself or shares."""

    def __init__(
        self, layout: Layout, platforms: Mapping[str, Platform], known: set[str] | None
    ) -> None:
        self._layout, self._pod_of, self._pools = layout, layout.pod_of, layout.pools
        self._platforms, self._known = platforms, known
        self._lacking: dict[tuple[int, Pool], str | None] = {}
        self._replicas_on: Counter[str] = Counter()
        self._trays_wanted: Counter[str] = Counter()  # by pod, for its replicas to start again

    def on_pods(self, jobs: list[Job]) -> list[Job]:
        """Return the jobs with their pods filled in, and marked as fixed if they can't be moved.

        A replica is on the pod of every node that it lists, as well as on the pods that it names.
        """
        trays = {id(r): self._layout.trays_by_pod(r.nodes) for job in jobs for r in job.replicas}
        self._replicas_on = Counter(pod for taken in trays.values() for pod in taken)
        self._trays_wanted = Counter()
        for taken in trays.values():
            self._trays_wanted.update(dict.fromkeys(taken, max(taken.values(), default=0)))
        placed = []
        for job in jobs:
            changes: dict[str, object] = {
                "replicas": [self._placed(r, trays[id(r)]) for r in job.replicas]
            }
            obstacles = (self._obstacle(r, trays[id(r)]) for r in job.replicas if job.movable)
            if because := next(filter(None, obstacles), None):
                changes |= {"movable": False, "fixed_because": because, "can_restart": False}
            placed.append(job.model_copy(update=changes))
        return placed

    def _placed(self, replica: Replica, taken: Mapping[str, int]) -> Replica:
        changes: dict[str, object] = {"pods": list(dict.fromkeys([*replica.pods, *taken]))}
        if taken and not replica.pods and replica.gpus is None:
            # The replica must restart on as many trays as it has now.
            platform = self._platforms[self._pools[next(iter(taken))][1]]
            is_usual = set(taken.values()) == {platform.trays_needed}
            if not is_usual or any(self._replicas_on[pod] > 1 for pod in taken):
                changes["gpus"] = max(taken.values()) * len(taken) * platform.gpus_per_tray
        return replica.model_copy(update=changes)

    def _obstacle(self, replica: Replica, taken: Mapping[str, int]) -> str | None:
        """Return why a replica can't be moved, or None if it can."""
        outside = (n for n in replica.nodes if n not in self._pod_of)
        if taken and not replica.pods and not replica.without_gpus.issuperset(outside):
            return "also runs on nodes that are not in the inventory"
        for node in sorted(n for n in replica.without_gpus if n in self._pod_of):
            pod = self._pod_of[node]
            if self._trays_wanted[pod] > self._platforms[self._pools[pod][1]].compute_trays:
                return f"has a launcher or leader on {node}, in a pod that other jobs use"
        if not taken or replica.may_use is None:
            return None
        key = id(replica.may_use), self._pools[next(iter(taken))]
        if key not in self._lacking:
            nodes = (n for pod in self._layout.members[key[1]] for n in self._layout.trays[pod])
            known = (n for n in nodes if self._known is None or n in self._known)
            self._lacking[key] = next((n for n in known if n not in replica.may_use), None)
        barred = self._lacking[key]
        return barred and f"may not run on every node of its fabric and platform, such as {barred}"


def pods_by_replica(
    snapshot: Snapshot, pod_of: Mapping[str, str]
) -> dict[tuple[str, str], set[str]]:
    """Return the pods that each replica is on, whether the scheduler names pods or nodes."""
    return {
        (job.name, replica.name): {
            *replica.pods,
            *(pod_of[n] for n in replica.nodes if n in pod_of),
        }
        for job in snapshot.jobs
        for replica in job.replicas
    }
