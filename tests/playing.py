"""Simulated rollouts that keep the record that a real one does, so that they can be audited."""

import random
from dataclasses import replace
from functools import cache

from rollout.model.states import NOT_OUT_YET, PodStep
from rollout.planning.audit import decision_log
from rollout.planning.audit.audit import AuditInput, audit
from rollout.planning.decide.decide import decide
from rollout.planning.forecast.forecast import pod_sampler
from rollout.planning.forecast.request import Scenario
from rollout.planning.forecast.sampling import PodSamples
from rollout.planning.forecast.simulation import Simulation
from rollout.planning.state import Tactics

from fleets import PLATFORMS, job, pods, policy, request

FRIDAY_NOON = 1_798_200_000  # 2026-12-25, UTC


class AuditedSimulation(Simulation):
    def __init__(self, scenario, seed=None):
        super().__init__(
            scenario.opening_state(), scenario.request.policy, pod_sampler(scenario, seed)
        )
        self._seen, self._looked_at, self._decisions = {}, 0.0, 0
        self.peers = {name: pod.peers for name, pod in self.state.pods.items() if pod.peers}

    def decide(self):
        seen = decision_log.observe(self.state)
        for name, details in decision_log.changes(self._seen, seen, self._looked_at):
            self.log(name, **details)
        self._seen, self._looked_at = seen, self.now
        self._decisions += 1
        assert self._decisions < 5000, "it goes round in circles"
        decision = super().decide()
        self.from_scratch = decide(self.state, self.policy, self.now)
        assert decision.actions == self.from_scratch.actions, "the index is stale"
        for pod in self.state.pods.values() if not decision.actions else ():
            if pod.step in NOT_OUT_YET and pod.step is not PodStep.PREPARING:
                assert self.from_scratch.waiting.get(pod.name), f"{pod.name} waits with no reason"
        return decision

    def apply(self, action):
        if entry := decision_log.choice(self.state, action):
            self.log(entry[0], **entry[1])
        super().apply(action)

    def happened(self, name):
        return [event for event in self.events if event["event"] == name]

    @property
    def moves(self):
        return [event["move"] for event in self.happened("replica_stop")]

    def violations(self):
        state = self.state
        pools = {name: pod.pool for name, pod in state.pods.items()}
        waves = {name: pod.wave for name, pod in state.pods.items()}
        ground = AuditInput(self.policy, state.platforms, pools, waves, state.reserves, state.began)
        ground.p90.update((platform, times.p90) for platform, times in state.times.items())
        ground = replace(ground, sharing_leaves=self.peers)
        return audit(self.events, ground) + self.leaves_not_out_together()

    def leaves_not_out_together(self):
        """Each set of peers either has its leaf blocked, or goes out in one decision."""
        blocked = {tuple(event["pods"]) for event in self.happened("leaves_blocked")}
        went = {event["pod"]: event["t"] for event in reversed(self.happened("pod_out"))}
        return [p for p in {*self.peers.values()} - blocked if len({*map(went.get, p)}) > 1]


def play(fleet, jobs, now=FRIDAY_NOON, image_size=0, audited=True, **settings):
    """With typical times and no faults."""
    asked = request(fleet, jobs, policy(**{"limits": {"pods_out": "100%"}} | settings))
    asked.now, asked.image_sizes = now, {"": image_size}
    run = AuditedSimulation(Scenario(asked))
    run.run()
    assert not audited or run.violations() == []
    return run


def sharing(name, on, gpus, **settings):
    small = job(name, on, **settings)
    small.replicas[0].gpus = gpus
    return small


def random_jobs(rng, free, platform, first):
    jobs = []
    while free:
        size, replicas = rng.randint(1, 3), rng.choice([1, 1, 2, 3])
        taken, free = free[: size * replicas], free[size * replicas :]
        shares = platform != "hgx-h100" and rng.random() < 0.2
        for _ in range(rng.randint(2, 4) if shares else 1):
            movable = rng.random() < 0.8
            ends = rng.random() < (0.2 if movable else 0.9)
            settings = {"movable": movable, "ends_in": f"{rng.randint(1, 600)}m" if ends else None}
            settings["end_after"] = "3h" if (first + len(jobs)) % 3 == 0 else None
            name = f"j{first + len(jobs)}"
            if shares:
                on = rng.sample(taken, min(len(taken), rng.choice([1, 1, 2])))
                jobs.append(
                    sharing(name, " ".join(on), rng.choice([4, 8, 16]) * len(on), **settings)
                )
            else:
                on = [" ".join(taken[i : i + size]) for i in range(0, len(taken), size)]
                jobs.append(job(name, *on, min_replicas=rng.randint(1, len(on)), **settings))
    return jobs


def share_leaves(fleet, size):
    """Each `size` neighbours in a fabric share a leaf switch."""
    for fabric in {pod.pool[0] for pod in fleet.values()}:
        names = [name for name, pod in fleet.items() if pod.pool[0] == fabric]
        for peers in (tuple(sorted(names[i : i + size])) for i in range(0, len(names), size)):
            for name in peers if len(peers) > 1 else ():
                fleet[name].peers = peers
    return fleet


def random_run(seed, dead_tray=0.0, pods_per_leaf=1):
    """A random fleet, with random jobs and a random policy, ready to run."""
    rng, fleet, jobs = random.Random(seed), {}, []
    for pool in range(rng.randint(1, 3)):
        platform = rng.choice(["clemente", "gb200-nvl72", "hgx-h100"])
        here = pods(rng.randint(1, 14), f"p{pool}-", f"f{pool % 2}", platform)
        fleet |= here
        jobs += random_jobs(rng, list(here)[rng.choice([0, 0, 1, 2, 3, 5]) :], platform, len(jobs))
    window = {"days": ["mon", "fri"], "from": "22:00", "to": "02:30", "timezone": "Asia/Tokyo"}
    rules = policy(
        waves=rng.choice([["100%"], [1, "50%", "100%"], [1, "2%", "10%", "100%"]]),
        stage_while_running=rng.random() < 0.5,
        windows=[window] * (rng.random() < 0.2),
        canary={"soak": rng.choice(["0s", "1h"]), "rule_out": 10 if seed % 4 == 0 else None},
        approve_after=[1] * (seed % 7 == 0),
        training={"allow_pause": rng.random() < 0.3, "spare_reserve": rng.choice(["25%", 0, 2])},
        limits={
            "pods_out": rng.choice(["10%", "50%", "100%", 1, 3]),
            "power_mw_per_minute": rng.choice([None, None, 0.1, 0.5]),
            "upload_gbps": rng.choice([None, None, 0.2]),
        },
    )
    asked = request(share_leaves(fleet, pods_per_leaf), jobs, rules)
    asked.now, asked.image_sizes = FRIDAY_NOON, {"": 10**8}
    scenario = Scenario(asked, Tactics(aim=rng.choice([None, None, 0, 4 * 3600])))
    scenario.samples = {
        pod.pool[1]: _samples(pod.pool[1], asked.staging, dead_tray) for pod in fleet.values()
    }
    return AuditedSimulation(scenario, seed), rng


@cache
def _samples(name, staging, dead_tray):
    asked = request({}, [], policy(stage_while_running=staging))
    faults = PLATFORMS[name].faults.model_copy(update={"dead_tray": dead_tray})
    asked.platforms = {name: PLATFORMS[name].model_copy(update={"faults": faults})}
    asked.image_sizes = {"": 10**8}
    return PodSamples(asked.work(name), 300)
