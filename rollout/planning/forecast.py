"""What a rollout is likely to take and to cost, from seeded simulations."""

from collections import Counter
from collections.abc import Callable
from statistics import fmean

from rollout.model.bundle import Bundle
from rollout.model.plan import Forecast
from rollout.model.platform import Kind, Platform
from rollout.model.policy import Policy
from rollout.planning.cost import lost_gpu_hours
from rollout.planning.draws import Dice, PodDraw, Work
from rollout.planning.gates import nearest_rank
from rollout.planning.simulation import Simulation
from rollout.planning.state import FleetState, PodView

DRAWS = 20
# Beyond this many pods of a platform, a simulation reuses its earlier draws.
_DISTINCT_PODS = 200


def work_for(bundle: Bundle, platform: Platform, staged: bool) -> Work:
    targets = platform.compute.targets
    controllers = [targets[i.target].controller for i in bundle.images_for(platform, Kind.COMPUTE)]
    return Work(platform, tuple(controllers), len(bundle.images_for(platform, Kind.SWITCH)), staged)


def pod_draws(
    state: FleetState, bundle: Bundle, policy: Policy, dice: Dice
) -> Callable[[PodView], PodDraw]:
    work = {
        name: work_for(bundle, platform, policy.stage_while_running)
        for name, platform in state.platforms.items()
    }
    drawn: dict[str, list[PodDraw]] = {name: [] for name in work}

    def draw(pod: PodView) -> PodDraw:
        earlier = drawn[pod.pool[1]]
        if len(earlier) == _DISTINCT_PODS:
            return dice.random.choice(earlier)
        earlier.append(dice.pod(work[pod.pool[1]]))
        return earlier[-1]

    return draw


def simulate(state: FleetState, bundle: Bundle, policy: Policy, dice: Dice) -> Simulation:
    simulation = Simulation(state, policy, pod_draws(state, bundle, policy, dice))
    simulation.run()
    return simulation


def summarise(runs: list[Simulation], fault_free: Simulation) -> Forecast:
    hours = [run.now / 3600 for run in runs]
    minutes = [
        (pod.back_at - pod.out_at) / 60
        for run in runs
        for pod in run.state.pods.values()
        if pod.out_at is not None and pod.back_at is not None
    ]
    return Forecast(
        hours_p50=round(nearest_rank(hours, 50), 2),
        hours_p90=round(nearest_rank(hours, 90), 2),
        pod_p90_minutes=round(nearest_rank(minutes, 90), 1) if minutes else 0.0,
        lost_gpu_hours=round(fmean(lost_gpu_hours(run.events, run.now) for run in runs), 1),
        moves=Counter(e["move"] for e in fault_free.events if e["event"] == "replica_stop"),
    )
