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

    A canary doesn't if later waves or `canary.rule_out` depend on it, so that its own failures
    never decide which pods it has.
    """
    state = context.state
    is_relied_on = state.canary_wave < state.waves or context.policy.canary.rule_out
    is_canary = state.wave <= state.canary_wave and is_relied_on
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

    Patience ends sooner if the deadline leaves only enough time for the `work_left`, in seconds.
    """
    until = _share_ends_at(context)
    if (deadline := finish_by(context)) is not None:
        until = min(until, deadline - work_left * _DEADLINE_MARGIN)
    if context.now >= until:
        return False
    context.pacing.look_again_in(until - context.now + 0.001)
    context.decision.awaits_interruptions = True
    return True


def awaits_a_restart(context: DecisionContext) -> bool:
    """Return whether a patient wave stays open while a job that it must move has a replica down.

    Nothing can start then, but that is no reason to leave the wave's pods to the next one. With a
    deadline, it doesn't wait for a stopped replica, which may never be back.
    """
    if not is_patient(context):
        return False
    deadline = finish_by(context)
    awaited = {ReplicaState.STARTING, ReplicaState.STOPPING}
    awaited |= {ReplicaState.STOPPED} if deadline is None else set()
    restart = longest_restart(context, awaited)
    until = _share_ends_at(context) + (restart or 0.0)
    until = until if deadline is None else min(until, deadline)
    if restart is None or context.now >= until:
        return False
    context.wake_at(until)
    return True


def longest_restart(context: DecisionContext, states: set[ReplicaState]) -> float | None:
    """Return the longest `restart` of the jobs due to move that have a replica in these states."""
    groups = (group for group, its in context.index.with_work.items() if its.due)
    jobs = {p.job.name: p.job for group in groups if not group.immovable for p in group.members}
    down = (job for job in jobs.values() if any(r.state in states for r in job.replicas))
    return max((job.restart for job in down), default=None)


def _share_ends_at(context: DecisionContext) -> float:
    """Return when this wave's patience ends. The waves after the canary share it by their pods."""
    state, sizes = context.state, context.index.wave_sizes
    later = sum(size for wave, size in sizes.items() if wave > state.canary_wave)
    share = sizes[state.wave] / later if later else 1.0
    return state.wave_opened_at + context.policy.training.patience * share
