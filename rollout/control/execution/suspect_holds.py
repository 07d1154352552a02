"""Keep the most suspect trays out of service after their pod's upgrade, for `hold_suspects`."""

from sqlalchemy import select

from rollout.control.plans.fleet import Fleet
from rollout.control.state.holds import holds_on, record_holds
from rollout.control.state.rollout import RolloutRecord
from rollout.db.tables import MoveRow, RolloutPodRow
from rollout.model.states import ON_BUNDLE, HoldPurpose, Mode, Purpose
from rollout.telemetry.suspects import suspects


def hold_suspects(rollout: RolloutRecord, fleet: Fleet, pods: list[RolloutPodRow]) -> bool:
    """Record a hold on each idle tray that scores too high, and return whether there was any.

    A pod keeps the trays that it needs to run a replica. A tray is held only once in a rollout, so
    that an operator can give it back.
    """
    least, row = rollout.policy.hold_suspects, rollout.row
    if least is None or row.purpose is not Purpose.UPGRADE or row.mode is not Mode.OUTAGE:
        return False
    upgraded = {pod.pod for pod in pods if pod.step in ON_BUNDLE} & fleet.pods.keys()
    worst = [each for each in suspects(rollout.session, rollout.now) if each.score >= least]
    if not (worst := [each for each in worst if each.pod in upgraded]):
        return False
    spoken_for = _nodes_spoken_for(rollout, fleet)
    held_before = {event["device"] for event in rollout.events("suspect_held")}
    spare = {
        each.pod: len(fleet.nodes[each.pod].fit) - _trays_needed(fleet, each.pod) for each in worst
    }
    is_any_held = False
    for each in worst:
        node = each.node or ""
        is_idle = node in fleet.nodes[each.pod].fit and node not in spoken_for
        is_ours = not fleet.pods[each.pod].other_rollout
        if is_idle and is_ours and spare[each.pod] > 0 and each.device not in held_before:
            spare[each.pod] -= 1
            record_holds(rollout, each.pod, [node], HoldPurpose.UNHEALTHY)
            hold = holds_on(rollout.session, each.pod)[node]
            hold.label = row.holder
            hold.reason = f"a suspect, with a score of {each.score:.1f}: {each.reason}"
            rollout.log("suspect_held", pod=each.pod, device=each.device, reason=hold.reason)
            is_any_held = True
    return is_any_held


def _trays_needed(fleet: Fleet, pod: str) -> int:
    return fleet.platforms[fleet.pods[pod].pool[1]].trays_needed


def _nodes_spoken_for(rollout: RolloutRecord, fleet: Fleet) -> set[str]:
    """Return the nodes that run a job, or that a stopped replica counts on."""
    nodes: set[str] = set()
    whole_pods: set[str] = set()
    for replica in (replica for job in fleet.jobs for replica in job.replicas):
        nodes.update(replica.nodes)
        whole_pods.update(() if replica.nodes else replica.pods)  # it may be on any of their nodes
    for move in rollout.session.scalars(select(MoveRow)):
        nodes.update(move.nodes)
        whole_pods.update(move.promised if move.trays else ())
    return nodes.union(*(fleet.nodes[pod].fit for pod in whole_pods & fleet.nodes.keys()))
