"""Moves work onto idle canary pods, which reveal nothing about a bundle until they train."""

from rollout.model.states import ON_BUNDLE
from rollout.planning.actions import RecordLoaded
from rollout.planning.decide.context import DecisionContext
from rollout.planning.decide.move_groups import GroupProgress, MoveGroup
from rollout.planning.decide.moves import Choice, begin, obstacle
from rollout.planning.decide.soak import yet_to_rule_out
from rollout.planning.state import MoveKind, PodView


def needs_load(context: DecisionContext) -> bool:
    """Return whether the gate needs more training on the canary to meet `canary.rule_out`."""
    state = context.state
    return state.soak_until is not None and yet_to_rule_out(state, context.policy) is not None


def load_canary(context: DecisionContext) -> None:
    """Move the cheapest replica in each pool onto that pool's idle upgraded pods.

    Each pod is loaded only once, so a replica that doesn't stay there isn't stopped over and over.
    """
    for pool, index in context.index.pools.items():
        if not any(map(_is_untried, index.settled.values())):
            continue
        idle = context.index.in_order(filter(_is_untried, context.spares(pool).reservable()))
        move_groups = dict.fromkeys(p for p in context.index.group_on.values() if p.pool == pool)
        choices = [choice for group in move_groups if (choice := _onto(context, group, idle))]
        if choices:
            choice = min(choices, key=_cost_for_each_pod)
            if begin(context, [choice]) is None:
                for pod in choice.destination:
                    context.do(RecordLoaded(pod.name))


def _is_untried(pod: PodView) -> bool:
    return pod.step in ON_BUNDLE and not pod.was_loaded and not pod.other_rollout


def _onto(context: DecisionContext, group: MoveGroup, idle: list[PodView]) -> Choice | None:
    progress = GroupProgress(group.pods, context.state.wave)
    if group.immovable or group.is_shared or progress.unfit or progress.due:
        return None
    leaving = [pod for pod in group.pods if not pod.upgraded][: len(idle)]
    if not leaving or obstacle(context, group, progress):
        return None
    kind = MoveKind.SWAP if len(leaving) == len(group.pods) else MoveKind.PARTIAL_SWAP
    return Choice(group, kind, leaving, idle[: len(leaving)])


def _cost_for_each_pod(choice: Choice) -> tuple[float, str]:
    job = choice.group.members[0].job
    stalled = sum(len(replica.pods) for replica in job.replicas)
    return stalled * job.restart / len(choice.leaving), choice.group.name
