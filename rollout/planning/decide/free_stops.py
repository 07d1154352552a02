"""Decides how long a replica waits for an interruption, for `training.patience`.

A replica that is restarting is down already. Stopping it then is a free stop: it costs the time of
the upgrade, but no second restart and no stalls.
"""

from rollout.model.jobs import ReplicaState
from rollout.model.states import Purpose
from rollout.planning.decide.context import DecisionContext
from rollout.planning.decide.move_groups import MoveGroup, Placed

WAITS_FOR_AN_INTERRUPTION = "waits for its replica to be interrupted (training.patience)"
# A move's estimate of the work that is left leaves out gates, windows and slow pods.
_DEADLINE_MARGIN = 1.25


def is_patient(context: DecisionContext) -> bool:
    """Return whether this wave takes free stops.

    A canary with later waves doesn't, so that its own failures never decide which pods it has.
    """
    state = context.state
    is_canary = state.wave <= state.canary_wave < state.waves
    has_patience = context.policy.training.patience > 0
    return has_patience and state.purpose is Purpose.UPGRADE and not is_canary


def is_free_to_stop(context: DecisionContext, placed: Placed) -> bool:
    """Return whether a replica is restarting, and not because a rollout has moved it.

    Until it has all its nodes again, we don't know how many pods it needs.
    """
    return (
        placed.replica.state is ReplicaState.STARTING
        and placed.replica.starting_for is not None
        and (placed.job.name, placed.replica.name) not in context.moving
        and is_patient(context)
    )


def is_down(context: DecisionContext, group: MoveGroup) -> bool:
    return all(is_free_to_stop(context, placed) for placed in group.members)


def finish_by(context: DecisionContext) -> float | None:
    """Return the time by which patience must let the rollout finish, if there is one."""
    aim = context.state.tactics.aim
    return context.policy.deadline if aim is None else aim


def keeps_waiting(context: DecisionContext, work_left: float) -> bool:
    """Return whether running replicas are left alone for now, and if so ask to look again.

    The waves after the canary share the patience in proportion to their pods. It ends sooner if the
    deadline leaves only enough time for the `work_left`, in seconds.
    """
    state, sizes = context.state, context.index.wave_sizes
    later = sum(size for wave, size in sizes.items() if wave > state.canary_wave)
    share = sizes[state.wave] / later if later else 1.0
    until = state.wave_opened_at + context.policy.training.patience * share
    if (deadline := finish_by(context)) is not None:
        until = min(until, deadline - work_left * _DEADLINE_MARGIN)
    if context.now >= until:
        return False
    context.pacing.look_again_in(until - context.now + 0.001)
    context.decision.awaits_interruptions = True
    return True
