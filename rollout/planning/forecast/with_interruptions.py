"""Forecasts a rollout with interruptions, and warns of the jobs that they would stop."""

from collections.abc import Iterator
from itertools import chain
from statistics import fmean, median
from typing import Any

from rollout.model.jobs import Job
from rollout.model.plan import WithInterruptions
from rollout.model.text import count, some
from rollout.planning.audit.cost import outage_details
from rollout.planning.forecast.added_cost import Run, added_cost
from rollout.planning.forecast.forecast import REPAIRS_TAKE, ForecastResult, pod_sampler, summarize
from rollout.planning.forecast.interruptions import (
    InterruptedSimulation,
    all_interruptions,
)
from rollout.planning.forecast.request import Scenario

# A large fleet gets fewer draws, to keep `plan` quick. Each of its draws has many interruptions.
_PODS_IN_ALL_DRAWS, _FEWEST_DRAWS = 10_000, 2


class InterruptedForecast:
    """Repeats a forecast's draws with interruptions, and adds the difference to its figures.

    A pair of draws shares its pods' times, so a few pairs give a steadier figure than a few draws.
    """

    def __init__(self, scenario: Scenario, own: ForecastResult) -> None:
        self._scenario, self._own = scenario, own
        request = scenario.request
        # A job that the rollout never stops loses nothing more by it.
        placed = [each for each in scenario.index.placed.values() if each.job.name in own.most_down]
        self._jobs = {each.job.name: each.job for each in placed}
        self._replicas: dict[str, list[dict[str, Any]]] = {name: [] for name in self._jobs}
        for each in placed:
            platform = request.platforms[each.pods[0].pool[1]]
            details = outage_details(each.job, each.replica.name, len(each.pods), platform)
            self._replicas[each.job.name].append(details)
        planned = max(sum(map(len, scenario.waves)), 1)
        self._calm = own.draws[: max(_PODS_IN_ALL_DRAWS // planned, _FEWEST_DRAWS)]
        self._runs = [self._draw(seed, calm) for seed, calm in enumerate(self._calm)]
        costs = [
            added_cost(run, self._replicas, request.mtbi, seed)
            for seed, run in enumerate(self._runs)
        ]
        self._more_lost = fmean(lost for lost, _ in costs)
        self._more_lost -= fmean(calm.lost_gpu_hours for calm in self._calm)
        self._minutes_stopped = {
            job: max(fmean(stopped[job] for _, stopped in costs) / 60, 0) for job in self._jobs
        }

    def _draw(self, seed: int, calm: Run) -> Run:
        if not self._replicas:
            return calm
        request = self._scenario.request
        interruptions = all_interruptions(chain(*self._replicas.values()), request.mtbi, seed)
        if (first := next(interruptions))["t"] > calm.hours * 3600:
            return calm
        start, pods = self._scenario.opening_state(), pod_sampler(self._scenario, seed)
        run = InterruptedSimulation(
            start, request.policy, pods, request.mtbi, chain([first], interruptions)
        )
        run.repairs_take = REPAIRS_TAKE
        run.run()
        return summarize(run)

    def summary(self) -> WithInterruptions:
        request, forecast = self._scenario.request, self._own.forecast
        later = median(run.hours for run in self._runs) - median(run.hours for run in self._calm)
        gpus = {job: replicas[0]["job_gpus"] for job, replicas in self._replicas.items()}
        stopped = sum(self._minutes_stopped[job] * size for job, size in gpus.items())
        free = (sum(bool(move.get("free")) for move in run.moves) for run in self._runs)
        return WithInterruptions(
            mtbi=round(request.mtbi, 1),
            source=request.mtbi_source,
            hours_p50=round(forecast.hours_p50 + later, 2),
            lost_gpu_hours=round(max(forecast.lost_gpu_hours + self._more_lost, 0), 1),
            minutes_training_stopped=round(stopped / (sum(gpus.values()) or 1), 1),
            free_stops=round(fmean(free), 1),
            draws=len(self._runs),
        )

    def warnings(self) -> Iterator[str]:
        """Yield a warning if the rollout takes all of a job's slack, and that would stop it."""
        training, most_down = self._scenario.request.policy.training, self._own.most_down
        jobs = self._jobs.values()
        exposed = [job for job in jobs if 0 < job.spare_replicas == most_down[job.name]]
        worst = max(exposed, key=lambda job: self._minutes_stopped[job.name], default=None)
        if worst is None or (minutes := round(self._minutes_stopped[worst.name])) < 1:
            return
        others = some(sorted(job.name for job in exposed if job is not worst))
        more = round(self._more_lost)
        cost = f" Interruptions add {more:,} GPU-hours to this plan's cost." if more > 0 else ""
        yield (
            f"{worst.name} has no headroom. The rollout stops all that it can spare, "
            f"{count(worst.spare_replicas, 'replica')}, so an interruption meanwhile stops the "
            f"whole job. Expect that for {count(minutes, 'minute')} in all.{cost} "
            f"{_remedy(worst, training.headroom)}"
            + (f" These have no headroom either: {others}." if others else "")
        )


def _remedy(job: Job, headroom: int) -> str:
    setting = "set training.headroom to 1"
    if job.spare_replicas > 1:
        return f"To avoid it, {setting}."
    if (needed := len(job.replicas) - job.spare_replicas) == 1:
        return "Only another replica would avoid it."
    lower = f"lower its min_replicas to {needed - 1}"
    return f"To avoid it, {lower}." if headroom else f"To avoid it, {lower} and {setting}."
