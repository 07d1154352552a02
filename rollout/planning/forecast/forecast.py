"""Forecasts a rollout's duration and cost from seeded simulations, called draws."""

import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from rollout.model.events import Event
from rollout.model.plan import CostlyJob, Forecast
from rollout.model.states import RolloutState
from rollout.planning.audit.cost import MOVE_ENDS, lost_gpu_hours
from rollout.planning.forecast.added_cost import Run
from rollout.planning.forecast.canary_outlook import Load
from rollout.planning.forecast.costly_jobs import costly_jobs
from rollout.planning.forecast.request import Scenario
from rollout.planning.forecast.sampling import PodDraw
from rollout.planning.forecast.simulation import Simulation
from rollout.planning.forecast.sizing import spares_needed
from rollout.planning.gates.failures import nearest_rank
from rollout.planning.state import PodView

# Each draw simulates the whole rollout, so more would steady the P90 but slow down `plan`.
DRAWS = 20
# A plan of over 3,000 pods gets fewer. Each of its draws has many pods, so it varies less.
_PODS_IN_ALL_DRAWS, _FEWEST_DRAWS = 60_000, 4
# How long a simulated rollout waits for damaged pods to be repaired: the median outage in the
# InfiniteHBD trace (Shou et al., 2025). The plan warns when its forecast depends on it.
REPAIRS_TAKE = 20 * 3600.0


@dataclass
class ForecastResult:
    """Holds a forecast, with the details of its simulations that a plan also needs."""

    forecast: Forecast
    timeline: list[Event]  # of the first draw
    blocked: dict[str, str]  # even with no fault
    draws_paused: int
    canary_load: Load
    costly_jobs: list[CostlyJob]  # even with no fault
    draws: list[Run]  # by seed
    most_down: Counter[str]  # replicas at once, by job, in any draw
    fault_free: list[Event]


def pod_sampler(scenario: Scenario, seed: int | None) -> Callable[[PodView], PodDraw]:
    """Return a function that picks a random upgrade outcome for a pod.

    With no seed, every pod takes the typical time and nothing fails.
    """
    samples, rng = scenario.samples, random.Random(seed)
    if seed is None:
        return lambda pod: samples[pod.pool[1]].typical
    return lambda pod: rng.choice(samples[pod.pool[1]].draws)


def simulate(scenario: Scenario, seed: int | None) -> Simulation:
    """Run one simulation to its end. With no seed it has typical times and no faults."""
    request, pods = scenario.request, pod_sampler(scenario, seed)
    run = Simulation(scenario.opening_state(), request.policy, pods, request.mtbi)
    run.repairs_take = REPAIRS_TAKE
    run.run()
    return run


def summarize(run: Simulation) -> Run:
    moves = [each for each in run.events if each["event"] in ("replica_stop", *MOVE_ENDS)]
    return Run(run.now / 3600, lost_gpu_hours(run.events, run.now), moves)


def run_forecast(scenario: Scenario, draws: int = DRAWS) -> ForecastResult:
    """Simulate a rollout up to `draws` times with faults and once without, and summarize them."""
    planned = max(sum(map(len, scenario.waves)), 1)
    draws = min(draws, max(_PODS_IN_ALL_DRAWS // planned, _FEWEST_DRAWS))
    runs, restarts, most_down, paused = [], [], Counter[str](), 0
    seconds_out: list[int] = []
    timeline: list[Event] = []
    fault_free, repaired, unfinished = simulate(scenario, None), 0, 0
    for seed in range(draws):  # one at a time: twenty of a large fleet would fill the memory
        run = simulate(scenario, seed)
        timeline = timeline or run.events
        runs.append(summarize(run))
        restarts.append(Counter(e["job"] for e in run.events if e["event"] == "replica_stop"))
        most_down |= _most_down_by_job(run.events)
        paused += run.failed_gates > 0 or run.outcome is RolloutState.PAUSED
        repaired += run.repairs > 0
        unfinished += len(run.blocked) > len(fault_free.blocked)
        seconds_out += [
            round(pod.back_at - pod.out_at)
            for pod in run.state.pods.values()
            if pod.out_at is not None and pod.back_at is not None
        ]
    hours = [each.hours for each in runs]
    forecast = Forecast(
        hours_p50=round(nearest_rank(hours, 50), 2),
        hours_p90=round(nearest_rank(hours, 90), 2),
        pod_p90_minutes=round(nearest_rank(seconds_out, 90) / 60, 1) if seconds_out else 0.0,
        lost_gpu_hours=round(fmean(each.lost_gpu_hours for each in runs), 1),
        moves=Counter(e["move"] for e in fault_free.events if e["event"] == "replica_stop"),
        restarts={
            job.name: int(nearest_rank([draw[job.name] for draw in restarts], 50))
            for job in scenario.request.jobs
        },
        most_restarts=max(max(draw.values(), default=0) for draw in restarts),
        most_replicas_down=max(most_down.values(), default=0),
        spares_needed=sum(spares_needed(scenario).values()),
        draws=draws,
        draws_needing_repairs=repaired,
        draws_unfinished=unfinished,
    )
    costly = costly_jobs(scenario.request.jobs, fault_free.events, fault_free.now)
    return ForecastResult(
        forecast,
        timeline,
        fault_free.blocked,
        paused,
        fault_free.canary_load,
        costly,
        runs,
        most_down,
        fault_free.events,
    )


def most_replicas_down(events: list[Event]) -> int:
    """Return the most replicas of any one job that were down at the same time."""
    return max(_most_down_by_job(events).values(), default=0)


def _most_down_by_job(events: list[Event]) -> Counter[str]:
    down, most = Counter[str](), Counter[str]()
    for event in events:
        if event["event"] == "replica_stop":
            down[event["job"]] += 1
            most[event["job"]] = max(most[event["job"]], down[event["job"]])
        elif event["event"] in ("replica_running", "replica_gone"):
            down[event["job"]] -= 1
    return most
