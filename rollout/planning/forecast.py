"""What a rollout is likely to take and to cost, from seeded simulations."""

from collections import Counter
from collections.abc import Callable, Mapping
from statistics import fmean

from rollout.model.plan import Forecast
from rollout.model.platform import Kind, Platform, Via
from rollout.model.policy import Policy
from rollout.model.release import Release
from rollout.planning.cost import lost_gpu_hours
from rollout.planning.draws import Dice, ImageWork, PodDraw, Work
from rollout.planning.gates import nearest_rank
from rollout.planning.simulation import Simulation
from rollout.planning.state import FleetState, PodView

DRAWS = 20
# Beyond this many pods of a platform, a simulation reuses its earlier draws.
_DISTINCT_PODS = 200


def work_for(
    release: Release, platform: Platform, staging: bool, shelves_in_a_rack: int = 0
) -> Work:
    def images(kind: Kind) -> tuple[ImageWork, ...]:
        dialect = platform.dialect(kind)
        # A device gets only one of the variants that `match` chooses between.
        variants = {(i.target, *i.expect): i for i in release.images_for(platform, kind)}
        targets = [dialect.targets[image.target] for image in variants.values() if dialect]
        return tuple(
            ImageWork(
                lane="" if release.order(kind) else target.controller,
                seconds=platform.times.write(kind, target),
                staged=staging and target.via[0] is Via.MULTIPART,
            )
            for target in targets
        )

    trays, switches, shelves = images(Kind.COMPUTE), images(Kind.SWITCH), images(Kind.POWER)
    return Work(platform, trays, switches, shelves, shelves_in_a_rack, release.keeps_power)


def pod_draws(work: Mapping[str, Work], dice: Dice) -> Callable[[PodView], PodDraw]:
    """`work` is by platform."""
    drawn: dict[str, list[PodDraw]] = {name: [] for name in work}

    def draw(pod: PodView) -> PodDraw:
        earlier = drawn[pod.pool[1]]
        if len(earlier) == _DISTINCT_PODS:
            return dice.random.choice(earlier)
        earlier.append(dice.pod(work[pod.pool[1]]))
        return earlier[-1]

    return draw


def simulate(state: FleetState, work: Mapping[str, Work], policy: Policy, dice: Dice) -> Simulation:
    simulation = Simulation(state, policy, pod_draws(work, dice))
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
