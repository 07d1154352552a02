"""Records what each decision saw and chose, as the events that `audit` checks."""

from collections.abc import Iterator
from typing import Any

from rollout.model.jobs import ReplicaState
from rollout.planning import actions
from rollout.planning.state import FleetState

Observed = dict[str, dict[str, Any]]  # by kind of event, then by subject; plain JSON
LogEntry = tuple[str, dict[str, Any]]  # an event's name and its details

# These events are for the audit. Views for people leave them out by default.
BOOKKEEPING = frozenset(
    {"replica_seen", "replica_placed", "scheduler_read", "device_action", "devices_verified"}
    | {"fleet_seen", "pod_seen", "pod_preparing", "pod_reserved", "pod_released", "pod_drained"}
    | {"pod_rechecking", "pod_rechecked", "bound", "scheduler_seen"}
    | {"switch_action", "switch_empty", "switch_verified", "switch_inherited", "plane_surveyed"}
    | {"switch_out_already"}
)


def observe(state: FleetState) -> Observed:
    """Return what the planner sees of the replicas and pods, as plain JSON.

    A pod is left out if it is usable and no rollout has held, claimed or quarantined it.
    """
    replicas = {
        repr((job.name, replica.name)): {
            "job": job.name,
            "replica": replica.name,
            "state": replica.state.value,
            "pods": [] if replica.state is ReplicaState.STOPPED else list(replica.pods),
            "shares": replica.gpus is not None,
            "movable": job.movable,
            "spare_replicas": job.spare_replicas,
            **({} if job.end_after is None else {"end_after": job.end_after}),
            **({"ready_to_end": True} if job.ready_to_end else {}),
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
    return {"replica_seen": replicas, "pod_seen": pods, "fleet_seen": {"pods": state.fleet_size}}


def changes(before: Observed, now: Observed, last_look: float) -> Iterator[LogEntry]:
    """Yield an event for each difference between two results of `observe`.

    `last_look` is the last time at which things were known to be as in `before`.
    """
    for name in ("fleet_seen", "scheduler_seen"):
        if before.get(name) != now.get(name):
            yield name, now[name]
    was, replicas = before.get("replica_seen", {}), now["replica_seen"]
    gone = {key: was[key] | {"state": "gone", "pods": []} for key in was if key not in replicas}
    for key, replica in (gone | replicas).items():
        if was.get(key) != replica:
            yield "replica_seen", replica | {"unchanged_at": round(last_look, 1)}
    was, pods = before.get("pod_seen", {}), now["pod_seen"]
    for name, pod in ({name: {"pod": name, "marks": []} for name in was} | pods).items():
        if was.get(name) != pod:
            yield "pod_seen", pod


def choice(state: FleetState, action: actions.Action) -> LogEntry | None:
    """Return the event that records an action, unless the action logs an event of its own."""
    match action:
        case actions.Prepare(pod):
            return "pod_preparing", {"pod": pod}
        case actions.Recheck(pod):
            return "pod_rechecking", {"pod": pod}
        case actions.Reserve(pod):
            return "pod_reserved", {"pod": pod}
        case actions.Unreserve(pod):
            return "pod_released", {"pod": pod}
        case actions.StartReplica(number, pods):
            move = next(move for move in state.moves if move.id == number)
            return "replica_placed", {"job": move.job, "replica": move.replica, "pods": pods}
    return None
