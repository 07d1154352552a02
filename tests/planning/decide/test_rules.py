"""Random fleets, jobs, faults and policies: the audit is clean, and every run ends or says why."""

import pytest

from rollout.model.jobs import ReplicaState
from rollout.model.states import ON_BUNDLE, PodStep, RolloutState

from fleets import job
from playing import random_run


def is_free(run, pod):
    return pod.usable and not pod.holding and pod.name not in run.index.occupants


def a_job_starts(run, rng):
    if pod := next((pod for pod in run.state.pods.values() if is_free(run, pod)), None):
        settings = {"movable": rng.random() < 0.5, "ends_in": f"{rng.randint(5, 300)}m"}
        run.submit(job(f"queued at {run.now}", pod.name, **settings))


def a_job_ends(run, rng):
    if run.state.jobs:
        run.end(rng.choice(run.state.jobs))


def a_job_moves(run, rng):
    for placed in list(run.index.placed.values()):
        free = [
            p for p in run.state.pods.values() if is_free(run, p) and p.pool == placed.pods[0].pool
        ]
        moving = any(move.job == placed.job.name for move in run.state.moves)
        if len(free) >= len(placed.pods) and not moving:
            placed.replica.pods = [pod.name for pod in rng.sample(free, len(placed.pods))]
            return run.index.update_placement(placed.job, placed.replica)
    return None


def a_pod_fails_or_is_held_by_someone_else(run, rng):
    pod = run.pod(rng.choice(list(run.state.pods)))
    pod.usable = False


CHANGES = (
    a_job_starts,
    a_job_starts,
    a_job_ends,
    a_job_moves,
    a_pod_fails_or_is_held_by_someone_else,
)


def finished(seed, dead_tray=0.0, interfere=lambda run, rng: None, pods_per_leaf=1):
    run, rng = random_run(seed, dead_tray, pods_per_leaf)
    interfere(run, rng)
    run.run()
    assert run.violations() == [], seed
    return run


def assert_nothing_left_behind(run, seed):
    held = [p for p in run.state.pods.values() if p.holding and p.step is not PodStep.CLOSING]
    assert held == [], seed
    for each in run.state.jobs:
        assert all(replica.state is ReplicaState.RUNNING for replica in each.replicas), seed


def assert_upgraded_or_has_a_reason(run, seed):
    for pod in run.state.pods.values():
        assert pod.step in ON_BUNDLE or pod.quarantined or run.blocked[pod.name], seed


def changing_world(run, rng):
    for _ in range(8):
        run.after(rng.uniform(0, 15_000), lambda: rng.choice(CHANGES)(run, rng))


@pytest.mark.parametrize("first_seed", range(0, 120, 60))
def test_without_faults_every_run_ends_by_itself(first_seed):
    for seed in range(first_seed, first_seed + 60):
        run = finished(seed)
        assert run.outcome in (RolloutState.COMPLETE, RolloutState.PARTIAL), seed
        assert_nothing_left_behind(run, seed)
        assert_upgraded_or_has_a_reason(run, seed)


@pytest.mark.parametrize("first_seed", range(1000, 1120, 60))
def test_with_dying_trays_in_a_changing_world_it_ends_or_says_why(first_seed):
    for seed in range(first_seed, first_seed + 60):
        run = finished(seed, 0.04, changing_world)
        if run.outcome is RolloutState.PAUSED:
            reason = run.happened("paused")[-1]["reason"]
            assert "short of" in reason or "limits.pods_out" in reason, seed
        else:
            assert_nothing_left_behind(run, seed)
            assert_upgraded_or_has_a_reason(run, seed)


@pytest.mark.parametrize(("flag", "outcome"), [("aborting", "aborted"), ("paused", "paused")])
def test_stopping_at_any_moment_restarts_every_replica_and_lifts_every_hold(flag, outcome):
    def interfere(run, rng):
        run.after(rng.uniform(0, 8000), lambda: (setattr(run.state, flag, True), run.log(outcome)))

    runs = {seed: finished(seed, 0, interfere) for seed in range(2000, 2100)}
    for seed, run in runs.items():
        assert_nothing_left_behind(run, seed)
    assert sum(run.outcome == outcome for run in runs.values()) > 80


@pytest.mark.parametrize("pods_per_leaf", [2, 3])
def test_with_shared_leaves_every_run_ends_by_itself(pods_per_leaf):
    for seed in [*range(30), 94, 196, 273]:  # the last three have outages that compete for spares
        run = finished(seed, pods_per_leaf=pods_per_leaf)
        assert run.outcome in (RolloutState.COMPLETE, RolloutState.PARTIAL), seed
        assert_nothing_left_behind(run, seed)
        assert_upgraded_or_has_a_reason(run, seed)


def test_with_shared_leaves_no_rule_is_broken_in_a_changing_world():
    for seed in range(40):
        assert finished(seed, 0.01, changing_world, pods_per_leaf=2).outcome, seed
