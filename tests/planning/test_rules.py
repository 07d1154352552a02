"""Random fleets, jobs, faults and policies: no rule is ever broken, and every run ends."""

import random
from collections import Counter

import pytest

from rollout.model.jobs import ReplicaState
from rollout.model.states import ON_BUNDLE, PodStep, RolloutState
from rollout.planning import actions
from rollout.planning.draws import Dice
from rollout.planning.forecast import pod_draws
from rollout.planning.simulation import Simulation

from fleets import PLATFORMS, job, opening, pods, policy, request


class Watched(Simulation):
    """Checks each action against the rules as it is carried out, in its own words."""

    def on(self, pod):
        return [
            (each, replica)
            for each in self.state.jobs
            for replica in each.replicas
            if pod in replica.pods
        ]

    def spares(self):
        return Counter(
            pod.pool
            for pod in self.state.pods.values()
            if pod.usable and not pod.holding and not self.on(pod.name)
        )

    def decide(self):
        decision = super().decide()
        if not decision.actions:
            for pod in self.state.pods.values():
                if pod.step in (PodStep.PENDING, PodStep.READY, PodStep.CLOSING):
                    assert decision.waiting.get(pod.name), f"{pod.name} waits with no reason"
        self.decisions += 1
        assert self.decisions < 5000, "it goes round in circles"
        return decision

    def _apply(self, action):
        state, before = self.state, self.spares()
        match action:
            case actions.TakeOut(name):
                assert not state.paused
                assert not state.aborting
                assert state.pods[name].reserved, "rule 1: not held"
                assert all(r.state is ReplicaState.STOPPING for _, r in self.on(name)), "rule 1"
                assert state.pods[name].wave <= state.wave, "rule 6"
            case actions.Prepare(name):
                assert state.pods[name].wave == 1 or state.wave > 1, "rule 6"
            case actions.StopReplica():
                self.check_stop(action)
            case actions.StartReplica(_, names):
                assert len(set(names)) == len(self._move(action.move).origin)
                assert all(state.pods[n].usable and not self.on(n) for n in names)
                assert {state.pods[n].pool for n in names} == {self._move(action.move).pool}
        super()._apply(action)
        if isinstance(action, actions.Reserve):
            pool = state.pods[action.pod].pool
            after = self.spares()[pool]
            assert after == before[pool] or after >= state.reserves.get(pool, 0), "rule 4"
        out = sum(p.step in (PodStep.OUT, PodStep.QUARANTINED) for p in state.pods.values())
        assert out <= self.most_out, "rule 5"

    def check_stop(self, stop):
        stopped = next(each for each in self.state.jobs if each.name == stop.job)
        assert stopped.movable
        down = 1 + sum(r.state is not ReplicaState.RUNNING for r in stopped.replicas)
        assert down <= max(1, stopped.spare_replicas), "rule 2"
        assert all(self.state.pods[name].reserved for name in stop.origin + stop.promised)
        if not stopped.spare_replicas and not self.policy.training.allow_pause:
            assert len(set(stop.promised)) == len(stop.origin), "rule 3"
            assert all(self.state.pods[name].usable for name in stop.promised), "rule 3"

    def queue_takes_a_spare(self, number, dice):
        for pod in self.state.pods.values():
            if pod.usable and not pod.holding and not self.on(pod.name):
                ends_in = f"{dice.randint(5, 300)}m"
                queued = job(f"queued{number}", pod.name, movable=False, ends_in=ends_in)
                self.state.jobs.append(queued)
                return self._play_job(queued)
        return None


def random_site(dice):
    fleet, jobs = {}, []
    for pool in range(dice.randint(1, 3)):
        platform = dice.choice(["clemente", "gb200-nvl72", "hgx-h100"])
        here = pods(dice.randint(1, 14), f"p{pool}-", f"f{pool}", platform)
        fleet |= here
        free = list(here)[dice.choice([0, 0, 1, 2, 3, 5]) :]
        while free:
            size, replicas = dice.randint(1, 3), dice.choice([1, 1, 2, 3])
            taken, free = free[: size * replicas], free[size * replicas :]
            on = [" ".join(taken[i : i + size]) for i in range(0, len(taken), size)]
            movable = dice.random() < 0.8
            ends_in = (
                f"{dice.randint(1, 600)}m" if dice.random() < (0.2 if movable else 0.9) else None
            )
            settings = {"min_replicas": dice.randint(1, len(on)), "ends_in": ends_in}
            jobs.append(job(f"j{len(jobs)}", *on, movable=movable, **settings))
    rules = policy(
        waves=dice.choice([["100%"], [1, "50%", "100%"], [1, "2%", "10%", "100%"]]),
        stage_while_running=dice.random() < 0.5,
        canary={"soak": dice.choice(["0s", "1h"])},
        training={"allow_pause": dice.random() < 0.3, "spare_reserve": dice.choice(["25%", 0, 2])},
        limits={"pods_out": dice.choice(["10%", "50%", 1, 3])},
    )
    return fleet, jobs, rules


def watched_run(seed, dead_tray, interfere):
    dice = random.Random(seed)
    fleet, jobs, rules = random_site(dice)
    state = opening(fleet, jobs, rules)
    state.platforms = {
        name: platform.model_copy(
            update={"faults": platform.faults.model_copy(update={"dead_tray": dead_tray})}
        )
        for name, platform in PLATFORMS.items()
    }
    asked = request(fleet, jobs, rules)
    asked.platforms = state.platforms
    run = Watched(state, rules, pod_draws(asked.work, Dice(seed)))
    run.decisions = 0
    run.most_out = rules.limits.pods_out.of(len(fleet))
    if rules.limits.pods_out.is_share:
        may_rotate = [
            j for j in jobs if j.movable and (j.spare_replicas or rules.training.allow_pause)
        ]
        largest = max((len(r.pods) for j in may_rotate for r in j.replicas), default=0)
        run.most_out = max(run.most_out, largest + 1)
    interfere(run, dice)
    run.run()
    return run


def assert_nothing_left_behind(run):
    assert not any(pod.holding for pod in run.state.pods.values()), "a sound pod is still held"
    for each in run.state.jobs:
        assert all(replica.state is ReplicaState.RUNNING for replica in each.replicas), "rule 8"


@pytest.mark.parametrize("first_seed", range(0, 300, 100))
def test_without_faults_every_run_ends_by_itself(first_seed):
    for seed in range(first_seed, first_seed + 100):
        run = watched_run(seed, 0, lambda run, dice: None)
        assert run.outcome in (RolloutState.COMPLETE, RolloutState.PARTIAL), seed
        assert_nothing_left_behind(run)
        for pod in run.state.pods.values():
            assert pod.step in ON_BUNDLE or run.blocked[pod.name], seed


@pytest.mark.parametrize("first_seed", range(1000, 1200, 100))
def test_with_dying_trays_and_a_hungry_queue_it_ends_or_says_why(first_seed):
    def interfere(run, dice):
        for number in range(6):
            run.after(dice.uniform(0, 20_000), lambda n=number: run.queue_takes_a_spare(n, dice))

    for seed in range(first_seed, first_seed + 100):
        run = watched_run(seed, 0.04, interfere)
        if run.outcome is RolloutState.PAUSED:
            reason = [e for e in run.events if e["event"] == "paused"][-1]["reason"]
            assert "short of" in reason or "limits.pods_out" in reason, seed
        else:
            assert_nothing_left_behind(run)


@pytest.mark.parametrize(("flag", "outcome"), [("aborting", "aborted"), ("paused", "paused")])
def test_stopping_at_any_moment_restarts_every_replica_and_lifts_every_hold(flag, outcome):
    def interfere(run, dice):
        run.after(dice.uniform(0, 8000), lambda: setattr(run.state, flag, True))

    runs = [watched_run(seed, 0, interfere) for seed in range(2000, 2100)]
    for run in runs:
        for pod in run.state.pods.values():
            pod.holding &= pod.step is not PodStep.CLOSING  # a pause keeps busy pods closed
        assert_nothing_left_behind(run)
    assert sum(run.outcome == outcome for run in runs) > 80
