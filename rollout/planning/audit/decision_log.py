"""What each decision saw and chose, as events. `audit` checks a run from these."""

from collections.abc import Iterator
from typing import Any

from rollout.model.jobs import ReplicaState
from rollout.planning import actions
from rollout.planning.state import FleetState

Seen = dict[str, dict[str, Any]]  # by kind of event, then by subject; plain JSON
Told = tuple[str, dict[str, Any]]

BOOKKEEPING = frozenset(
    {"replica_seen", "replica_placed", "scheduler_read", "device_action", "devices_verified"}
    | {"fleet_seen", "pod_seen", "pod_preparing", "pod_reserved", "pod_released", "pod_drained"}
)


def look(state: FleetState) -> Seen:
    """A pod is left out while it is usable, and nobody has a hand on it."""
    replicas = {
        repr((job.name, replica.name)): {
            "job": job.name,
            "replica": replica.name,
            "state": replica.state.value,
            "pods": [] if replica.state is ReplicaState.STOPPED else list(replica.pods),
            "shares": replica.gpus is not None,
            "movable": job.movable,
            "spare_replicas": job.spare_replicas,
        }
        for job in state.jobs
        for replica in job.replicas
    }
    pods = {}
    for name, pod in state.pods.items():
        marks = {
            "unusable": not pod.usable,
            "held": pod.holding,
            "reserved": pod.reserved,
            "quarantined": pod.quarantined,
            "out_elsewhere": pod.out_elsewhere,
            "taken_elsewhere": pod.other_rollout,
        }
        if any(marks.values()):
            pods[name] = {"pod": name, "marks": [mark for mark, is_so in marks.items() if is_so]}
    return {"replica_seen": replicas, "pod_seen": pods, "fleet_seen": {"pods": len(state.pods)}}


def changes(before: Seen, now: Seen, last_look: float) -> Iterator[Told]:
    """`last_look` is when things were last known to be as `before`."""
    if before.get("fleet_seen") != now["fleet_seen"]:
        yield "fleet_seen", now["fleet_seen"]
    was, replicas = before.get("replica_seen", {}), now["replica_seen"]
    gone = {key: was[key] | {"state": "gone", "pods": []} for key in was if key not in replicas}
    for key, replica in (gone | replicas).items():
        if was.get(key) != replica:
            yield "replica_seen", replica | {"unchanged_at": round(last_look, 1)}
    was, pods = before.get("pod_seen", {}), now["pod_seen"]
    for name, pod in ({name: {"pod": name, "marks": []} for name in was} | pods).items():
        if was.get(name) != pod:
            yield "pod_seen", pod


def choice(state: FleetState, action: actions.Action) -> Told | None:
    """For the actions that have no event of their own."""
    match action:
        case actions.Prepare(pod):
            return "pod_preparing", {"pod": pod}
        case actions.Reserve(pod):
            return "pod_reserved", {"pod": pod}
        case actions.Unreserve(pod):
            return "pod_released", {"pod": pod}
        case actions.StartReplica(number, pods):
            move = next(move for move in state.moves if move.id == number)
            return "replica_placed", {"job": move.job, "replica": move.replica, "pods": pods}
    return None
