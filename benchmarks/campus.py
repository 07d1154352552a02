"""`campus`: the planner against a full queue of jobs that can't be moved, in simulation.

A plan's own forecast knows no queue, so this one feeds the same simulation with new jobs.
"""

import random
from statistics import fmean, median

from benchmarks import scenarios
from benchmarks.harness import Targets
from rollout.model.jobs import Job
from rollout.model.states import PodStep, RolloutState
from rollout.planning.actions import Decision
from rollout.planning.audit.cost import lost_gpu_hours
from rollout.planning.decide.move_groups import trays_taken
from rollout.planning.forecast.forecast import DRAWS, pod_sampler
from rollout.planning.forecast.request import Scenario
from rollout.planning.forecast.simulation import Simulation
from rollout.planning.state import PodView

_TRAYS = (1, 2, 4, 9, 18, 36, 54, 72)  # from one tray to four pods
_BUSY_PODS = 40
_WAITING_JOBS = 50


class Queue:
    """It starts every job that fits, and leaves two pods' worth of the fleet spare."""

    def __init__(self, seed: int) -> None:
        self._dice = random.Random(seed)
        self._started = 0
        self._waiting = [self._dice.choice(_TRAYS) for _ in range(_WAITING_JOBS)]

    def next_job(self, room: dict[str, int], empty_pods: int) -> Job | None:
        """`room` is the free trays of each pod that takes new work."""
        for index, trays in enumerate(self._waiting):
            pods = -(-trays // 18)
            on = sorted((pod for pod in room if room[pod] >= trays / pods), key=room.__getitem__)
            if len(on) >= pods and sum(room[pod] == 18 for pod in on[:pods]) <= empty_pods:
                del self._waiting[index]
                self._waiting.append(self._dice.choice(_TRAYS))
                self._started += 1
                replica = {
                    "name": "r0",
                    "pods": on[:pods],
                    "gpus": 4 * trays if trays < 18 else None,
                }
                ends_in = f"{self._dice.randint(10, 24 * 60)}m"
                job = {"name": f"job-{self._started}", "ends_in": ends_in, "replicas": [replica]}
                return Job.model_validate(job)
        return None


class Busy(Simulation):
    def __init__(self, scenario: Scenario, queue: Queue, seed: int) -> None:
        super().__init__(
            scenario.opening_state(), scenario.request.policy, pod_sampler(scenario, seed)
        )
        self._queue = queue

    def decide(self) -> Decision:
        """The queue always looks first, so it takes any pod that we have not held."""
        self.fill()
        return super().decide()

    def fill(self) -> None:
        while job := self._queue.next_job(self._room(), _BUSY_PODS - len(self.index.occupants)):
            self.submit(job)

    def _room(self) -> dict[str, int]:
        def free(pod: PodView) -> int:
            platform = self.state.platforms[pod.pool[1]]
            taken = trays_taken(self.index.occupants.get(pod.name, ()), platform)
            return platform.compute_trays - pod.trays_lost - taken

        is_open = (
            pod for pod in self.state.pods.values() if not pod.holding and not pod.quarantined
        )
        return {pod.name: free(pod) for pod in is_open if pod.step is not PodStep.OUT}


def play(seed: int, **policy: object) -> Busy:
    request, queue = scenarios.campus().request(**policy), Queue(seed)
    opening = Busy(Scenario(request), queue, seed)
    opening.fill()
    request.jobs = opening.state.jobs
    run = Busy(Scenario(request), queue, seed)
    run.run()
    return run


def main() -> None:
    targets = Targets()
    everything = dict.fromkeys(("pods_closing", "pods_out", "pods_staging"), "100%")
    ours = [play(seed) for seed in range(DRAWS)]
    at_once = [play(seed, waves=["100%"], limits=everything) for seed in range(DRAWS)]
    ended = (RolloutState.COMPLETE, RolloutState.PARTIAL)
    targets.holds("every draw finishes", all(r.outcome in ended and not r.blocked for r in ours))
    events = [event for run in ours for event in run.events]
    targets.holds("no job is stopped", all(event["event"] != "replica_stop" for event in events))
    pauses = [event["reason"] for event in events if event["event"] == "paused"]
    targets.holds("the budget never trips", not any("budget" in reason for reason in pauses))
    print(f"       other pauses, in {DRAWS} draws: {pauses}")
    for name, runs in (("the reference policy", ours), ("closing every pod at once", at_once)):
        hours = median(run.now / 3600 for run in runs)
        idle = fmean(lost_gpu_hours(run.events, run.now) for run in runs)
        print(f"       {name}: {hours:.1f} hours, {idle:,.0f} GPU-hours idle")
    targets.exit()


if __name__ == "__main__":
    main()
