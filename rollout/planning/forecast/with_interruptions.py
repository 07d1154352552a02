"""Forecasts a rollout with interruptions, and warns of the jobs that they would stop."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from statistics import fmean, median

from rollout.model.jobs import Job
from rollout.model.plan import WithInterruptions
from rollout.model.text import count, some
from rollout.planning.forecast.forecast import REPAIRS_TAKE, ForecastResult, pod_sampler
from rollout.planning.forecast.interruptions import (
    Added,
    InterruptedSimulation,
    interruptions_of,
)
from rollout.planning.forecast.request import Scenario

# A large fleet gets fewer draws, to keep `plan` quick. Each of its draws has many interruptions.
_PODS_IN_ALL_DRAWS, _FEWEST_DRAWS = 10_000, 4


class InterruptedForecast:
    """Repeats a forecast's draws with interruptions, and adds the difference to its figures.

    A pair of draws shares its pods' times, so a few pairs give a steadier figure than a few draws.
    """

    def __init__(self, scenario: Scenario, own: ForecastResult) -> None:
        self._scenario, self._own = scenario, own
        # A job that the rollout never stops loses nothing more by it.
        placed = scenario.index.placed.values()
        self._replicas = [each for each in placed if each.job.name in own.most_down]
        self._gpus = Counter[str]()
        for each in self._replicas:
            platform = scenario.request.platforms[each.pods[0].pool[1]]
            self._gpus[each.job.name] += each.gpus(platform)
        draws = own.draws[: max(_PODS_IN_ALL_DRAWS // len(scenario.request.fleet), _FEWEST_DRAWS)]
        self._pairs = [(calm, self._draw(seed, calm)) for seed, calm in enumerate(draws)]

    def _draw(self, seed: int, calm: Added) -> Added:
        if not self._replicas:
            return calm
        request, start = self._scenario.request, self._scenario.opening_state()
        interruptions = interruptions_of(self._replicas, start, request.mtbi, seed)
        if (first := next(interruptions))["t"] > calm.hours * 3600:
            return calm
        pods = pod_sampler(self._scenario, seed)
        run = InterruptedSimulation(
            start, request.policy, pods, request.mtbi, chain([first], interruptions)
        )
        run.repairs_take = REPAIRS_TAKE
        run.run()
        return run.added()

    def summary(self) -> WithInterruptions:
        request, forecast = self._scenario.request, self._own.forecast
        later = median(hit.hours for _, hit in self._pairs)
        later -= median(calm.hours for calm, _ in self._pairs)
        stopped = sum(self._minutes_stopped(job) * gpus for job, gpus in self._gpus.items())
        return WithInterruptions(
            mtbi=round(request.mtbi, 1),
            source=request.mtbi_source,
            hours_p50=round(forecast.hours_p50 + later, 2),
            lost_gpu_hours=round(max(forecast.lost_gpu_hours + self._more_lost(), 0), 1),
            minutes_training_stopped=round(stopped / (self._gpus.total() or 1), 1),
            draws=len(self._pairs),
        )

    def _more_lost(self) -> float:
        return fmean(hit.lost_gpu_hours - calm.lost_gpu_hours for calm, hit in self._pairs)

    def _minutes_stopped(self, job: str) -> float:
        return max(fmean(hit.seconds_stopped[job] for _, hit in self._pairs) / 60, 0)

    def warnings(self) -> Iterator[str]:
        """Yield a warning if the rollout takes all of a job's slack, and that would stop it."""
        training, most_down = self._scenario.request.policy.training, self._own.most_down
        jobs = {each.job.name: each.job for each in self._replicas}.values()
        exposed = [job for job in jobs if 0 < job.spare_replicas == most_down[job.name]]
        worst = max(exposed, key=lambda job: self._minutes_stopped(job.name), default=None)
        if worst is None or (minutes := round(self._minutes_stopped(worst.name))) < 1:
            return
        others = some(sorted(job.name for job in exposed if job is not worst))
        more = round(self._more_lost())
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
